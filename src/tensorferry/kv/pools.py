"""New tensors for a cache: in shared memory, on a GPU, or on another accelerator."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorferry.cuda import copies
from tensorferry.cuda import memory as gpu_memory
from tensorferry.cuda.driver import context_of
from tensorferry.cuda.streams import Stream
from tensorferry.kv.heads import entries_of
from tensorferry.kv.layout import KVLayout, StateLayout, held_layers
from tensorferry.tensors.accelerators import check_device, is_host, to_device
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.dtypes import carrier, dtype_name, itemsize
from tensorferry.tensors.frameworks import converter
from tensorferry.transfer import shared_memory


class _Form(NamedTuple):
    shape: tuple[int, ...]  # In memory order.
    dtype: str
    axes: tuple[int, ...]  # The permutation in which the caller sees it.


def paged(
    layout: KVLayout, blocks: int, framework: str, device: object, scale_dtype: object
) -> dict[str, list[Any]]:
    """Zeroed tensors for each layer, by the names that PagedCache takes."""
    forms = {}
    for name, ((heads, width), dtype, _, _) in entries_of(layout).items():
        if dtype:
            forms[name] = _Form((blocks, heads, layout.block_size, width), dtype, (0, 2, 1, 3))
        elif scale_dtype is not None:
            shape = blocks, heads, layout.block_size
            forms[name] = _Form(shape, dtype_name(scale_dtype), (0, 2, 1))
    return _allocate(forms, len(held_layers(layout)), framework, device)


def states(layout: StateLayout, slots: int, framework: str, device: object) -> dict[str, list[Any]]:
    forms = {
        name: _Form((slots, *shape), str(dtype), tuple(range(1 + len(shape))))
        for name, (shape, dtype, _, _) in entries_of(layout).items()
    }
    return _allocate(forms, len(held_layers(layout)), framework, device)


def _allocate(
    forms: dict[str, _Form], layers: int, framework: str, device: object
) -> dict[str, list[Any]]:
    converter(framework)  # Fails before any memory is taken.
    gpu = None if is_host(device) else copies.gpu_named(device, framework)
    if other_device := gpu is None and not is_host(device):
        check_device(device, framework)
    tensors: dict[str, list[Any]] = {name: [] for name in forms}
    alignment = ALIGNMENT if gpu is None else gpu_memory.ALIGNMENT
    sizes = {
        name: -(-math.prod(shape) * itemsize(dtype) // alignment) * alignment
        for name, (shape, dtype, _) in forms.items()
    }
    if not (nbytes := layers * sum(sizes.values())):
        return tensors
    if other_device:
        carve = _frameworks_pool(framework, device)
    else:
        carve = _host_pool(nbytes, framework) if gpu is None else _gpu_pool(nbytes, framework, gpu)
    offset = 0
    for _ in range(layers):
        for name, form in forms.items():
            tensors[name].append(carve(form, offset))
            offset += sizes[name]
    return tensors


_Carve = Callable[[_Form, int], Any]  # Gives the tensor at an offset in a new pool.


def _host_pool(nbytes: int, framework: str) -> _Carve:
    memory = shared_memory.allocate(nbytes)
    return lambda form, offset: converter(framework)(
        np.ndarray(form.shape, carrier(form.dtype), memory, offset).transpose(form.axes), form.dtype
    )


def _frameworks_pool(framework: str, device: object) -> _Carve:
    def carve(form: _Form, _: int) -> Any:
        zeros = np.zeros(form.shape, carrier(form.dtype)).transpose(form.axes)
        return to_device(converter(framework)(zeros, form.dtype), framework, device)

    return carve


def _gpu_pool(nbytes: int, framework: str, device: int) -> _Carve:
    context = context_of(device)
    memory = gpu_memory.allocate(context, nbytes)
    with Stream(context) as stream:
        context.call("cuMemsetD8Async", memory.address, 0, nbytes, stream.handle)
        stream.synchronize()

    def carve(form: _Form, offset: int) -> Any:
        strides = memory.view(form.shape, form.dtype, offset).strides
        shape, strides = (tuple(each[axis] for axis in form.axes) for each in (form.shape, strides))
        return copies.as_tensor(memory.view(shape, form.dtype, offset, strides), framework)

    return carve
