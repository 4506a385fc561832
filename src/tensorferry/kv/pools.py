"""New tensors for a cache: in shared memory, on a GPU, or on another accelerator."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry.cuda import copies
from tensorferry.cuda import memory as gpu_memory
from tensorferry.cuda.driver import context_of
from tensorferry.cuda.streams import Stream
from tensorferry.kv.layout import KVLayout, head_range, value_dim
from tensorferry.tensors.accelerators import check_device, is_host, to_device
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.dtypes import carrier, dtype_name, itemsize
from tensorferry.tensors.frameworks import converter
from tensorferry.transfer import shared_memory


def allocate(
    layout: KVLayout, blocks: int, framework: str, device: object, scale_dtype: object
) -> dict[str, list[Any]]:
    """Zeroed tensors for each layer, by the names that PagedCache takes."""
    converter(framework)  # Fails before any memory is taken.
    gpu = None if is_host(device) else copies.gpu_named(device, framework)
    if elsewhere := gpu is None and not is_host(device):
        check_device(device, framework)
    cell = (blocks, len(head_range(layout)), layout.block_size)
    widths = {"key": layout.head_dim, "value": value_dim(layout)}
    shapes: dict[str, tuple[tuple[int, ...], str]] = {}
    for name, width in widths.items():
        if width:
            shapes[f"{name}s"] = (*cell, width), layout.dtype
        if width and scale_dtype is not None:
            shapes[f"{name}_scales"] = cell, dtype_name(scale_dtype)
    alignment = ALIGNMENT if gpu is None else gpu_memory.ALIGNMENT
    sizes = {
        name: -(-math.prod(shape) * itemsize(dtype) // alignment) * alignment
        for name, (shape, dtype) in shapes.items()
    }
    nbytes = layout.layers * sum(sizes.values())
    if elsewhere:
        carve = _frameworks_pool(framework, device)
    else:
        carve = _host_pool(nbytes, framework) if gpu is None else _gpu_pool(nbytes, framework, gpu)
    tensors: dict[str, list[Any]] = {name: [] for name in shapes}
    offset = 0
    for _ in range(layout.layers):
        for name, (shape, dtype) in shapes.items():
            tensors[name].append(carve(shape, dtype, offset))
            offset += sizes[name]
    return tensors


# The tensor at an offset in a new pool, with axes 1 and 2 of its shape swapped.
_Carve = Callable[[tuple[int, ...], str, int], Any]


def _host_pool(nbytes: int, framework: str) -> _Carve:
    memory = shared_memory.allocate(nbytes)
    return lambda shape, dtype, offset: converter(framework)(
        np.ndarray(shape, carrier(dtype), memory, offset).swapaxes(1, 2), dtype
    )


def _frameworks_pool(framework: str, device: object) -> _Carve:
    def carve(shape: tuple[int, ...], dtype: str, _: int) -> Any:
        zeros = converter(framework)(np.zeros(shape, carrier(dtype)).swapaxes(1, 2), dtype)
        return to_device(zeros, framework, device)

    return carve


def _gpu_pool(nbytes: int, framework: str, device: int) -> _Carve:
    context = context_of(device)
    memory = gpu_memory.allocate(context, nbytes)
    with Stream(context) as stream:
        context.call("cuMemsetD8Async", memory.address, 0, nbytes, stream.handle)
        stream.synchronize()

    def carve(shape: tuple[int, ...], dtype: str, offset: int) -> Any:
        strides = memory.view(shape, dtype, offset).strides
        shape, strides = ((axes[0], axes[2], axes[1], *axes[3:]) for axes in (shape, strides))
        return copies.as_tensor(memory.view(shape, dtype, offset, strides), framework)

    return carve
