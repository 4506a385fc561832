"""HiCache's zero-copy storage interface, on a store."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from tensorferry import _native
from tensorferry.errors import LayoutMismatch, TensorferryError, Unavailable
from tensorferry.integrations.sglang import server
from tensorferry.integrations.sglang.weights import UNNAMED
from tensorferry.kv.prefix_keys import digest
from tensorferry.store import calls, chains
from tensorferry.store.client import Store, run_on
from tensorferry.transfer.plan import Numbers, runs
from tensorferry.transfer.regions import ADDRESS_SPACE

_log = logging.getLogger(__package__)
# What gives a page's bytes their meaning. A kind of pool has only some of these.
_POOL_FIELDS = (
    *("layout", "dtype", "page_size", "start_layer", "layer_num", "size_per_token"),
    *("head_num", "head_dim", "v_head_dim", "head_group_num", "kv_cache_dim"),
    *("storage_format_tag", "dsa_kv_cache_store_fp8", "page_unified_layout"),
)
_RANK_FIELDS = "pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size"


class TensorferryStorage(HiCacheStorage):
    """A page is one evictable value. A node that fails costs hits, and never a request."""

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
        self._weights, self._model_facts = server.observe()
        self._is_suspended = False
        self._store = Store(options["store"])

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config, pool = self._config, mem_pool_host
        facts = [str(getattr(pool, name, None)) for name in _POOL_FIELDS]
        facts.append(dtype := config.extra_config.get("kv_cache_dtype", ""))
        # The pool calls every 8-bit format uint8. SGLang appends the real one to the model's name.
        if pool.dtype.itemsize == 1 and not dtype and "dtype_" not in self._model[0]:
            raise ValueError('tensorferry needs "kv_cache_dtype", as given to --kv-cache-dtype.')
        ranks = [getattr(config, name) for name in _RANK_FIELDS]
        # Where all ranks hold the same bytes, only one of them writes.
        heads = None if config.is_rank_replicated else (config.tp_rank, config.tp_size)
        self._family = f"sglang/1/{digest(self._model)[:16].hex()}/"
        self._share = digest(type(pool).__name__, facts, ranks, heads)[:16].hex()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: object) -> None:
        if str(host_pool_name) != "kv":
            raise Unavailable(
                f"tensorferry stores keys and values, but not this model's {host_pool_name} pool."
            )

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        if (prefix := self._prefix(self._weights.current())) is None:
            return 0
        return self._attempt(chains.leading, [prefix + key for key in keys]) or 0

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        if (prefix := self._prefix(self._weights.current())) is None:
            return [False] * len(keys)
        chain, first, pages = self._chain(prefix, keys, host_indices, extra_info)

        def gather(places: Numbers, addresses: Numbers) -> None:
            _native.copy(*pages.walks(places - first, addresses), _native.Gate())

        if self._attempt(chains.save, chain, first, pages.form, gather) is None:
            return [False] * len(keys)
        return self._attempt(calls.present, chain[first:]) or [False] * len(keys)

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        if (prefix := self._prefix(self._weights.use())) is None:
            return [False] * len(keys)
        chain, first, pages = self._chain(prefix, keys, host_indices, extra_info)

        def scatter(places: Numbers, addresses: Numbers, description: bytes) -> None:
            if description != pages.form.description:
                raise LayoutMismatch("A stored page is cut up in another way than this pool's.")
            there, here = pages.walks(places - first, addresses)
            _native.copy(here, there, _native.Gate())

        stop = self._attempt(chains.load, chain, first, pages.form, scatter) or 0
        return [place < stop for place in range(first, len(chain))]

    def clear(self) -> None:
        run_on(self._store, chains.clear, self._family)

    def close(self) -> None:
        self._store.close()

    def _copying(self, *_: object, **__: object) -> NoReturn:
        raise Unavailable("tensorferry serves SGLang by its zero-copy interface alone.")

    get = set = batch_get = batch_set = _copying

    def _prefix(self, version: str | None) -> str | None:
        """The key prefix for this weight version. None while storage must not be used."""
        was_suspended, self._is_suspended = self._is_suspended, version is None
        if version is None:
            if not was_suspended:
                _log.warning(
                    "tensorferry: the weights have changed, so no page is stored or loaded until "
                    "the update has ended and the cache has been flushed."
                )
            return None
        share = self._share
        if version != UNNAMED or self._model_facts:
            share = digest(share, version, self._model_facts)[:16].hex()
        return f"{self._family}{share}/"

    def _chain(
        self, prefix: str, keys: list[str], host_indices: Any, extra_info: Any
    ) -> tuple[list[str], int, "_Pages"]:
        """The prompt's keys that SGLang gives, the index of the first new, and their pages."""
        earlier = (extra_info and extra_info.prefix_keys) or []
        addresses, sizes = self.mem_pool_host.get_page_buffer_meta(host_indices)
        # An MXFP8 pool gives pairs, of a payload and its scales.
        pages = _Pages(addresses, np.ravel(sizes).tolist(), len(keys))
        return [prefix + key for key in (*earlier, *keys)], len(earlier), pages

    def _attempt(self, call: Callable[..., Any], *arguments: object) -> Any:
        try:
            return run_on(self._store, call, *arguments)
        except TensorferryError as error:
            _log.warning("tensorferry: %s", error)
            return None


class _Pages:
    """Pages of the host pool. Each lies in the same number of pieces, of the same sizes."""

    def __init__(self, addresses: list[Any], sizes: list[int], count: int) -> None:
        self._sizes = sizes[: len(sizes) // max(count, 1)]
        if sizes != self._sizes * count:
            raise ValueError(f"host_indices must be those of {count} whole pages.")
        self._addresses = np.array(addresses, np.int64).reshape(count, len(self._sizes))
        self.form = chains.Form.of(digest(self._sizes)[:16], sum(self._sizes))

    def walks(self, pages: Numbers, stored: Numbers) -> tuple[_native.Walk, _native.Walk]:
        """Over the pages in the pool, and over their stored values."""
        pool, values, offset = [], [], 0
        for piece, size in enumerate(self._sizes):
            pool.append(runs(size, self._addresses[pages, piece]))
            values.append(runs(size, stored + offset))
            offset += size
        return _native.Walk(ADDRESS_SPACE, pool), _native.Walk(ADDRESS_SPACE, values)
