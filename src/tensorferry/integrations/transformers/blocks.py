"""Copies between a model's own tensors and those of a pool, on the CPU or a GPU."""

from typing import Any

import numpy as np
import torch

from tensorferry.errors import LayoutMismatch
from tensorferry.kv.cache import Cache, PagedCache, memory_of
from tensorferry.kv.selection import integers, span_of
from tensorferry.tensors.autograd import VersionCounters
from tensorferry.tensors.bits import to_numpy, view_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array
from tensorferry.tensors.frameworks import from_numpy


def write_tokens(
    pool: PagedCache, layer: int, table: Any, end: int, keys: Any, values: Any
) -> None:
    """They are [1, heads, tokens, dim], and end at token `end`. Only the pool's window is kept."""
    ids, count = integers("block_ids", table), keys.shape[-2]
    span = span_of(memory_of(pool).geometry, ids, end - count, end, to_write=True)
    index, slot = np.divmod(np.arange(span.start, end), pool.layout.block_size)
    for paged, states in (pool.keys, keys), (pool.values, values):
        tokens = _only(states)[:, count - len(index) :].swapaxes(0, 1)
        _write(paged[layer], (span.blocks[index], slot), tokens, 1)


def read_tokens(pool: PagedCache, layer: int, table: Any, end: int) -> list[Any]:
    """The keys and the values in the pool's window, as the model keeps them."""
    span = span_of(memory_of(pool).geometry, integers("block_ids", table), 0, end)
    first, skip = divmod(span.start, pool.layout.block_size)
    tokens = slice(skip, skip + end - span.start)
    return [
        _gather(paged[layer], span.blocks[first:], tokens) for paged in (pool.keys, pool.values)
    ]


def slot_of(pool: Cache, table: Any) -> int:
    return int(span_of(memory_of(pool).geometry, integers("block_ids", table), 0, 1).blocks[0])


def write_state(slots: Any, slot: int, state: Any) -> None:
    _write(slots, (slot,), _only(state), 0)


def read_state(slots: Any, slot: int) -> Any:
    """A view, as a batch of one."""
    there = _on_gpu(slots)
    return (from_numpy(to_numpy(slots), "torch") if there is None else there)[slot : slot + 1]


def _only(batch: Any) -> Any:
    if len(batch) != 1:
        raise ValueError(f"This takes one sequence, not a batch of {len(batch)}.")
    return batch[0]


def _on_gpu(paged: Any) -> Any:
    """A layer of the pool as a torch tensor, or None if it is in host memory."""
    if isinstance(paged, torch.Tensor):
        return None if paged.is_cpu else paged
    return torch.from_dlpack(paged) if isinstance(view_bits(paged).array, DeviceArray) else None


def _write(pooled: Any, where: tuple[Any, ...], given: Any, leading_axes: int) -> None:
    if (there := _on_gpu(pooled)) is None:
        VersionCounters([pooled]).increment()
        pooled, given = to_numpy(pooled), to_numpy(given.cpu())
    else:
        pooled, given = there, given.detach().to(there.device)
    shape, held = tuple(given.shape[leading_axes:]), tuple(pooled.shape[len(where) :])
    if shape != held or given.dtype != pooled.dtype:
        raise LayoutMismatch(
            f"The model gives {given.dtype} of {shape}, but the pool holds {pooled.dtype} of "
            f"{held}. Use layout_of(model) or layouts_of(model)."
        )
    pooled[where] = given


def _gather(paged: Any, blocks: Array, tokens: slice) -> Any:
    """[1, heads, tokens, dim], as the model keeps it."""
    if (there := _on_gpu(paged)) is not None:
        return there[blocks.tolist()].permute(2, 0, 1, 3).flatten(1, 2)[None, :, tokens]
    source = to_numpy(paged)
    _, block_size, heads, dim = source.shape
    states = np.empty((heads, len(blocks), block_size, dim), source.dtype)
    for head in range(heads):
        states[head] = source[blocks, :, head]
    return from_numpy(
        states.reshape(1, heads, len(blocks) * block_size, dim)[:, :, tokens], "torch"
    )
