"""A storage backend for SGLang's HiCache, on its zero-copy interface. See docs/sglang.md."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

from tensorferry import _native
from tensorferry.errors import LayoutMismatch, TensorferryError, Unavailable
from tensorferry.kv.prefix_keys import digest
from tensorferry.store import alike, calls
from tensorferry.store.client import Store, run_on
from tensorferry.transfer.plan import Numbers, runs

__all__ = ["TensorferryStorage"]

_log = logging.getLogger(__name__)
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
        self._weights = options.get("model") or config.model_name, options.get("version")
        if not self._weights[0]:
            raise ValueError('tensorferry needs a "model" to tell this model\'s pages from others.')
        self._store = Store(options["store"])

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config, pool = self._config, mem_pool_host
        facts = [str(getattr(pool, name, None)) for name in _POOL_FIELDS]
        facts.append(dtype := config.extra_config.get("kv_cache_dtype", ""))
        if pool.dtype.itemsize == 1 and not dtype:  # The pool calls every such format uint8.
            raise ValueError('tensorferry needs "kv_cache_dtype", as given to --kv-cache-dtype.')
        ranks = [getattr(config, name) for name in _RANK_FIELDS]
        # Where all ranks hold the same bytes, only one of them writes.
        heads = None if config.is_rank_replicated else (config.tp_rank, config.tp_size)
        self._family = f"sglang/1/{digest(self._weights)[:16].hex()}/"
        self._share = digest(type(pool).__name__, facts, ranks, heads)[:16].hex()

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: object) -> None:
        if str(host_pool_name) != "kv":
            raise Unavailable(
                f"tensorferry stores keys and values, but not this model's {host_pool_name} pool."
            )

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._attempt(alike.leading, self._keys(keys)) or 0

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        chain, first, pages = self._chain(keys, host_indices, extra_info)

        def gather(places: Numbers, addresses: Numbers) -> None:
            _native.copy(*pages.walks(places - first, addresses), _native.Gate())

        if self._attempt(alike.save, chain, first, pages.form, gather) is None:
            return [False] * len(keys)
        return self._attempt(calls.present, chain[first:]) or [False] * len(keys)

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        chain, first, pages = self._chain(keys, host_indices, extra_info)

        def scatter(places: Numbers, addresses: Numbers, description: bytes) -> None:
            if description != pages.form.description:
                raise LayoutMismatch("A stored page is cut up in another way than this pool's.")
            there, here = pages.walks(places - first, addresses)
            _native.copy(here, there, _native.Gate())

        stop = self._attempt(alike.load, chain, first, pages.form, scatter) or 0
        return [place < stop for place in range(first, len(chain))]

    def clear(self) -> None:
        run_on(self._store, alike.clear, self._family)

    def close(self) -> None:
        self._store.close()

    def _copying(self, *_: object, **__: object) -> NoReturn:
        raise Unavailable("tensorferry serves SGLang by its zero-copy interface alone.")

    get = set = batch_get = batch_set = _copying

    def _keys(self, keys: list[str]) -> list[str]:
        return [f"{self._family}{self._share}/{key}" for key in keys]

    def _chain(
        self, keys: list[str], host_indices: Any, extra_info: Any
    ) -> tuple[list[str], int, "_Pages"]:
        """The keys from the start of the prompt, where SGLang gives those, and the first new."""
        earlier = (extra_info and extra_info.prefix_keys) or []
        addresses, sizes = self.mem_pool_host.get_page_buffer_meta(host_indices)
        pages = _Pages(addresses, sizes, len(keys))
        return self._keys([*earlier, *keys]), len(earlier), pages

    def _attempt(self, call: Callable[..., Any], *arguments: object) -> Any:
        try:
            return run_on(self._store, call, *arguments)
        except TensorferryError as error:
            _log.warning("tensorferry: %s", error)
            return None


class _Pages:
    """Pages of the host pool. Each lies in the same number of pieces, of the same sizes."""

    def __init__(self, addresses: list[int], sizes: list[int], count: int) -> None:
        self._sizes = sizes[: len(sizes) // max(count, 1)]
        if sizes != self._sizes * count:
            raise ValueError(f"host_indices must be those of {count} whole pages.")
        self._addresses = np.array(addresses, np.int64).reshape(count, len(self._sizes))
        self.form = alike.Form.of(digest(self._sizes)[:16], sum(self._sizes))

    def walks(self, pages: Numbers, stored: Numbers) -> tuple[_native.Walk, _native.Walk]:
        """Over the pages in the pool, and over their stored values."""
        pool, values, offset = [], [], 0
        for piece, size in enumerate(self._sizes):
            pool.append(runs(size, self._addresses[pages, piece]))
            values.append(runs(size, stored + offset))
            offset += size
        return _native.Walk(alike.ADDRESS_SPACE, pool), _native.Walk(alike.ADDRESS_SPACE, values)
