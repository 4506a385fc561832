"""Hand the KV cache of a Hugging Face transformers model to another process.

    cache = SendingCache(model, endpoint.cache, link, "request-1", block_ids)   # prefill
    model(input_ids, cache=cache)
    cache.wait()

    endpoint.expect("request-1", block_ids, num_tokens).wait()                  # decode
    model(next_ids, cache=received_cache(model, endpoint.cache, block_ids, num_tokens))

    cache, count = stored_cache(model, prefixes, tokens, block_ids)             # a prefix cache
    model(input_ids[:, count:], cache=cache)
    save_cache(cache, prefixes, tokens, block_ids)

One sequence at a time, on the CPU or a GPU. Full and sliding-window attention are supported.
"""

from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tensorferry.errors import LayoutMismatch
from tensorferry.kv.cache import PagedCache, memory_of
from tensorferry.kv.job import Report
from tensorferry.kv.layout import KVLayout
from tensorferry.kv.link import Link
from tensorferry.kv.prefix import PrefixCache
from tensorferry.kv.selection import check_destination, select
from tensorferry.tensors.bits import to_numpy, view_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array
from tensorferry.tensors.frameworks import from_numpy

__all__ = ["SendingCache", "layout_of", "received_cache", "save_cache", "stored_cache"]


def layout_of(model: Any, *, block_size: int = 16) -> KVLayout:
    """The layout of the model's cache, found by running it on one token."""
    cache = _checked(DynamicCache(config=model.config), model)
    with torch.no_grad():
        model(
            torch.zeros((1, 1), dtype=torch.long, device=model.device), cache=cache, use_cache=True
        )
    shapes = {
        (*layer.keys.shape[1::2], *layer.values.shape[1::2], layer.keys.dtype)
        for layer in cache.layers
        if layer.is_initialized
    }
    if len(shapes) != 1 or not all(layer.is_initialized for layer in cache.layers):
        raise LayoutMismatch(f"The layers of {type(model).__name__} do not all cache alike.")
    [(heads, head_dim, value_heads, value_dim, dtype)] = shapes
    if heads != value_heads:
        raise LayoutMismatch(f"{type(model).__name__} has unequal numbers of K and V heads.")
    return KVLayout(len(cache.layers), heads, head_dim, block_size, dtype, value_dim=value_dim)


class SendingCache(DynamicCache):
    """A cache that sends each layer's new tokens as the model computes them.

    They pass through `block_ids` of `pool`, which is the cache of the link's endpoint. A prompt
    may be run in several chunks. If the model raises, call `link.abort(request_id)`.
    """

    def __init__(
        self,
        model: Any,
        pool: PagedCache,
        link: Link,
        request_id: str,
        block_ids: Any,
        *,
        timeout: float | None = 60,
        digest: str | bytes | None = None,
    ) -> None:
        super().__init__(config=model.config)
        _checked(self, model, pool)
        self._pool, self._link = pool, link
        self._request = request_id, block_ids
        self._options: dict[str, Any] = {"timeout": timeout, "digest": digest}
        self._tokens_sent = [0] * pool.layout.layers
        self._sent: list[Future[Report]] = []

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        start = self._tokens_sent[layer_idx]
        end = start + keys.shape[-2]
        if self.layers[layer_idx].get_seq_length() != start:
            raise ValueError("A SendingCache cannot be cropped or reset: its tokens have left.")
        where = _slots(self._pool, self._request[1], start, end)
        for paged, states in ((self._pool.keys, keys), (self._pool.values, values)):
            _store(paged[layer_idx], where, states)
        self._sent.append(
            self._link.write_cache(
                *self._request, end, start=start, layer=layer_idx, **self._options
            )
        )
        self._tokens_sent[layer_idx] = end
        return super().update(keys, values, layer_idx, *args, **kwargs)

    def wait(self) -> None:
        """Returns once decode has all that was computed. However it ends, the blocks are free."""
        sent, self._sent = self._sent, []
        for error in [future.exception() for future in sent]:
            if error:
                raise error


def received_cache(model: Any, pool: PagedCache, block_ids: Any, num_tokens: int) -> Any:
    """A cache for the model to continue from. It is a copy, so the blocks are free afterwards."""
    cache = _checked(DynamicCache(config=model.config), model, pool)
    blocks = select(memory_of(pool).geometry, "-", block_ids, num_tokens, 0, None).blocks
    for number, layer in enumerate(cache.layers):
        keys, values = (
            _gather(paged[number], blocks, num_tokens).to(model.device)
            for paged in (pool.keys, pool.values)
        )
        if type(layer) is DynamicLayer:  # `update` would copy them again.
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        else:
            layer.update(keys, values)
    return cache


def stored_cache(
    model: Any,
    prefixes: PrefixCache,
    tokens: Any,
    block_ids: Any,
    *,
    salt: str | bytes | None = None,
) -> tuple[Any, int]:
    """A cache of the prompt's stored prefix, and its length. At least one token is left to run."""
    pool = _pool_of(prefixes)
    if count := prefixes.load(tokens[:-1], block_ids, salt=salt):
        return received_cache(model, pool, block_ids, count), count
    return _checked(DynamicCache(config=model.config), model, pool), 0


def save_cache(
    cache: Any,
    prefixes: PrefixCache,
    tokens: Any,
    block_ids: Any,
    *,
    salt: str | bytes | None = None,
) -> int:
    """Store what a model's cache holds of `tokens`. Returns how many tokens were new."""
    pool = _pool_of(prefixes)
    size = pool.layout.block_size
    tokens = tokens[: min(len(tokens), cache.get_seq_length()) // size * size]
    if len(cache.layers) != pool.layout.layers and len(tokens):
        raise LayoutMismatch(f"{pool.layout} is not this model's layout. Use layout_of(model).")
    start = prefixes.match(tokens, salt=salt)
    where = _slots(pool, block_ids, start, len(tokens))
    for number, layer in enumerate(cache.layers if start < len(tokens) else ()):
        if layer.keys.shape[-2] != layer.get_seq_length():
            raise LayoutMismatch(f"Layer {number}'s sliding window has lost the first tokens.")
        for paged, states in ((pool.keys, layer.keys), (pool.values, layer.values)):
            _store(paged[number], where, states[:, :, start : len(tokens)])
    return prefixes.save(tokens, block_ids, start=start, salt=salt)


def _pool_of(prefixes: PrefixCache) -> PagedCache:
    if not isinstance(prefixes.cache, PagedCache):
        raise ValueError("This PrefixCache has only a layout. Give it a PagedCache.")
    return prefixes.cache


def _checked(cache: Any, model: Any, pool: PagedCache | None = None) -> Any:
    kinds = {type(layer) for layer in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}
    if kinds or model.config.is_encoder_decoder:
        names = ", ".join(sorted(kind.__name__ for kind in kinds)) or "an encoder"
        raise LayoutMismatch(
            f"{type(model).__name__} keeps state other than keys and values ({names}), "
            "which a paged KV cache cannot carry."
        )
    if pool and (pool.layout.layers != len(cache.layers) or pool.layout.tp_size != 1):
        raise LayoutMismatch(f"{pool.layout} is not this model's layout. Use layout_of(model).")
    return cache


def _slots(pool: PagedCache, block_ids: Any, start: int, end: int) -> tuple[Array, Array]:
    """The block, and the place within it, of each token."""
    selection = select(memory_of(pool).geometry, "-", block_ids, end, start, None)
    check_destination(selection, pool.layout)
    index, slot = np.divmod(np.arange(start, end), pool.layout.block_size)
    return selection.blocks[index], slot


def _on_gpu(paged: Any) -> Any:
    """A layer of the pool as a torch tensor, or None if it is in host memory."""
    if isinstance(paged, torch.Tensor):
        return None if paged.is_cpu else paged
    return torch.from_dlpack(paged) if isinstance(view_bits(paged).array, DeviceArray) else None


def _store(paged: Any, where: tuple[Array, Array], states: Any) -> None:
    if (there := _on_gpu(paged)) is None:
        paged, states = to_numpy(paged), to_numpy(states.cpu())
    else:
        paged, states = there, states.detach().to(there.device)
    if len(states) != 1:
        raise ValueError(f"This takes one sequence, not a batch of {len(states)}.")
    tokens = states[0].swapaxes(0, 1)
    if tokens.shape[1:] != paged.shape[2:] or tokens.dtype != paged.dtype:
        raise LayoutMismatch(
            f"The model gives {tokens.dtype} of (heads, dim) {tokens.shape[1:]}, but the pool "
            f"holds {paged.dtype} of {paged.shape[2:]}. Use layout_of(model)."
        )
    paged[where] = tokens


def _gather(paged: Any, blocks: Array, num_tokens: int) -> Any:
    """[1, heads, tokens, dim], as the model keeps it."""
    if (there := _on_gpu(paged)) is not None:
        return there[blocks.tolist()].permute(2, 0, 1, 3).flatten(1, 2)[None, :, :num_tokens]
    source = to_numpy(paged)
    _, block_size, heads, dim = source.shape
    states = np.empty((heads, len(blocks), block_size, dim), source.dtype)
    for head in range(heads):
        states[head] = source[blocks, :, head]
    tokens = states.reshape(1, heads, len(blocks) * block_size, dim)[:, :, :num_tokens]
    return from_numpy(tokens, "torch")
