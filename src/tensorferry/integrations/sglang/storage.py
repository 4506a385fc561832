"""HiCache's zero-copy storage interface, in both its versions, on a store."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolTransferResult,
    l3_page_span,
)
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from tensorferry.arguments import seconds
from tensorferry.errors import Unavailable
from tensorferry.integrations.sglang import hits, server, shares
from tensorferry.integrations.sglang.node import Node
from tensorferry.integrations.sglang.pages import Pages
from tensorferry.integrations.sglang.weights import UNNAMED
from tensorferry.kv.prefix_keys import digest
from tensorferry.store import chains
from tensorferry.store.client import run_on
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps

_log = logging.getLogger(__package__)
_MAIN = "kv"


class _Pool(NamedTuple):
    host: Any
    share: str

    @property
    def has_bytes(self) -> bool:
        """DeepSeek V4's main pool only numbers the pages of the others."""
        return not isinstance(self.host, LogicalHostPool)


class TensorferryStorage(HiCacheStorage):
    """A page of a pool is one evictable value. A node that fails costs hits, never a request."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _: object = None) -> None:
        self._config = config = storage_config
        options = config.extra_config
        if not options.get("interface_v1") or not options.get("store"):
            raise ValueError(
                'tensorferry needs "interface_v1": 1 and "store": the address of a node, in '
                "--hicache-storage-backend-extra-config."
            )
        if config.unified_suffixes or config.unified_pool_plans or config.should_split_heads:
            raise Unavailable("tensorferry cannot share pages between SGLang's TP sizes.")
        self._model = options.get("model") or config.model_name, options.get("version")
        if not self._model[0]:
            raise ValueError('tensorferry needs a "model" to tell this model\'s pages from others.')
        if not (timeout := seconds('"store_timeout"', options.get("store_timeout", 5))):
            raise ValueError('"store_timeout" must be a number of seconds above 0.')
        self._family = f"sglang/1/{digest(self._model)[:16].hex()}/"
        self._weights, self._model_facts = server.observe()
        self._is_suspended = False
        self._pools: dict[str, _Pool] = {}
        self._node = Node(options["store"], timeout)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        pool = _Pool(mem_pool_host, shares.of_main_pool(self._config, mem_pool_host))
        # The pool calls every 8-bit format uint8. SGLang appends the real one to the model's name.
        is_named = self._config.extra_config.get("kv_cache_dtype") or "dtype_" in self._model[0]
        if pool.has_bytes and pool.host.dtype.itemsize == 1 and not is_named:
            raise ValueError('tensorferry needs "kv_cache_dtype", as given to --kv-cache-dtype.')
        self._pools[_MAIN] = pool

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: object) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if (name := str(host_pool_name)) == _MAIN:
            return
        main, draft = self._pools[_MAIN].share, server.draft_facts()
        pool = _Pool(host_pool, shares.of_further_pool(self._config, main, name, host_pool, draft))
        try:
            if pool.has_bytes:
                Pages(host_pool, torch.arange(l3_page_span(host_pool)), 1, 0)
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise Unavailable(
                f"tensorferry cannot store this model's {name} pool, since SGLang does not say "
                f"where its pages lie: {error}"
            ) from error
        self._pools[name] = pool

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys).kv_hit_pages)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        needs = [(_MAIN, None), *((each.name, _window(each)) for each in pool_transfers or ())]
        needs = [(name, window) for name, window in needs if self._pools[name].has_bytes]
        version = self._weights.current()
        if not (self._may_use(version) and needs):
            return PoolTransferResult(0, {}, [])
        wanted = [(self._prefix(name, version), window) for name, window in needs]
        if (stops := self._node.attempt(hits.look_up, wanted, keys)) is None:
            return PoolTransferResult(0, {}, [])
        longest = {name: max(each) for (name, _), each in zip(needs, stops, strict=True) if each}
        common = sorted(set.intersection(*stops))
        return PoolTransferResult(max(common, default=0), longest, common)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._save(_MAIN, _earlier(extra_info), keys, host_indices)

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        return self._load(_MAIN, _earlier(extra_info), keys, host_indices)

    def batch_set_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return _for_each(self._save, transfers, extra_info)

    def batch_get_v2(self, transfers: Any, extra_info: Any = None) -> dict[str, list[bool]]:
        return _for_each(self._load, transfers, extra_info)

    def clear(self) -> None:
        run_on(self._node.store, chains.clear, self._family)

    def close(self) -> None:
        self._node.close()

    def _copying(self, *_: object, **__: object) -> NoReturn:
        raise Unavailable("tensorferry serves SGLang by its zero-copy interface alone.")

    get = set = batch_get = batch_set = _copying

    def _save(self, name: str, earlier: list[str], keys: list[str], indices: Any) -> list[bool]:
        return self._move(_save, self._weights.current(), name, earlier, keys, indices)

    def _load(self, name: str, earlier: list[str], keys: list[str], indices: Any) -> list[bool]:
        return self._move(_load, self._weights.use(), name, earlier, keys, indices)

    def _move(
        self,
        call: Callable[[Session, list[str], int, Pages], Steps[list[bool]]],
        version: str | None,
        name: str,
        earlier: list[str],
        keys: list[str],
        host_indices: Any,
    ) -> list[bool]:
        pool, may_use = self._pools[name], self._may_use(version)
        if not (may_use and pool.has_bytes and keys):
            return [may_use] * len(keys)
        prefix, first = self._prefix(name, version), len(earlier)
        chain = [prefix + key for key in (*earlier, *keys)]
        pages = Pages(pool.host, host_indices, len(keys), first)
        moved = self._node.attempt(call, chain, first, pages, nbytes=pages.nbytes, gate=pages.gate)
        return moved or [False] * len(keys)

    def _may_use(self, version: str | None) -> bool:
        was_suspended, self._is_suspended = self._is_suspended, version is None
        if version is None and not was_suspended:
            _log.warning(
                "tensorferry: the weights have changed, so no page is stored or loaded until "
                "the update has ended and the cache has been flushed."
            )
        return version is not None

    def _prefix(self, name: str, version: str | None) -> str:
        """That of the pool's keys, for this weight version."""
        share = self._pools[name].share
        if version != UNNAMED or self._model_facts:
            share = digest(share, version, self._model_facts)[:16].hex()
        return f"{self._family}{share}/"


def _window(transfer: Any) -> int | None:
    """How many of a prefix's last pages the pool must have, or None for all."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return None
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        return len(transfer.keys or ()) or 1
    raise Unavailable(
        f"tensorferry does not have the {transfer.name} pool's {transfer.hit_policy}."
    )


def _earlier(extra_info: Any) -> list[str]:
    return (extra_info and extra_info.prefix_keys) or []


def _for_each(
    move: Callable[[str, list[str], list[str], Any], list[bool]], transfers: Any, extra_info: Any
) -> dict[str, list[bool]]:
    results: dict[str, list[bool]] = {}
    for each in transfers:
        # A window or a state is of use without the pages before it, so it starts a chain.
        earlier = [] if _window(each) else _earlier(extra_info)
        moved = move(each.name, earlier, each.keys or [], each.host_indices)
        results.setdefault(each.name, []).extend(moved)
    return results


def _save(session: Session, chain: list[str], first: int, pages: Pages) -> Steps[list[bool]]:
    yield from chains.save(session, chain, first, pages.form, pages.gather)
    return (yield from chains.present(session, chain[first:]))


def _load(session: Session, chain: list[str], first: int, pages: Pages) -> Steps[list[bool]]:
    stop = yield from chains.load(session, chain, first, pages.form, pages.scatter)
    return [place < stop for place in range(first, len(chain))]
