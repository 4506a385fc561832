"""A paged KV cache: the tensors, checked once against their layout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorferry.arguments import integer
from tensorferry.cuda import copies
from tensorferry.cuda import memory as gpu_memory
from tensorferry.cuda.driver import context_of
from tensorferry.cuda.streams import Event, Stream, callers_stream, mark
from tensorferry.kv.layout import KVLayout, head_range, value_dim
from tensorferry.kv.mirror import Mirror, needs_mirror
from tensorferry.tensors.accelerators import check_device, is_host, to_device
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.bits import Bits, is_read_only, overlaps_itself, view_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array, carrier, dtype_name, itemsize
from tensorferry.tensors.frameworks import converter
from tensorferry.transfer import shared_memory
from tensorferry.transfer.regions import Regions, locate


class Placement(NamedTuple):
    """Where one layer's tensor lies. Strides are in bytes, for block, token, head and element."""

    region: int
    offset: int
    strides: tuple[int, int, int, int]


class Part(NamedTuple):
    """Keys, values, or the scales of either."""

    dtype: str
    width: int  # Elements for each token and head.
    layers: list[Placement]


@dataclass(frozen=True)
class Geometry:
    """All that a peer needs in order to find a cache's bytes within its regions."""

    layout: KVLayout
    blocks: int
    parts: dict[str, Part]


class Memory(NamedTuple):
    """A cache as the transfer code sees it. It keeps the tensors' memory alive."""

    geometry: Geometry
    regions: Regions
    unwritable: str | None  # Why it cannot receive, if it cannot.
    mirror: Mirror | None = None  # If set, the regions are that, and not the caller's tensors.

    def emptied(self) -> "Memory":
        """The description alone. Plans against it are refused."""
        return self._replace(regions=Regions([]), mirror=None)

    def mark(self, stream: object) -> Event | None:
        """The work that the caller has queued on a GPU cache so far. None for one on the host."""
        if self.mirror and stream is not None:
            stream.synchronize()  # type: ignore[attr-defined]  # Its copies follow the current one.
        if self.regions.device is None:
            return None
        keys = self.regions.all[0].owner
        assert isinstance(keys, DeviceArray)
        return mark(keys.device, callers_stream(keys, stream))


class PagedCache:
    """One rank's KV blocks, as views of the caller's own tensors.

    `keys[layer]` and `values[layer]` are [blocks, block_size, this rank's heads, dim], and scales
    are [blocks, block_size, heads], all with any strides. Each argument is a sequence with a tensor
    for each layer, or one tensor with a leading axis of layers. All are in host memory, or all on
    one device.
    """

    def __init__(
        self,
        layout: KVLayout,
        keys: Any,
        values: Any = None,
        *,
        key_scales: Any = None,
        value_scales: Any = None,
    ) -> None:
        _check_layout(layout)
        if value_dim(layout) and values is None:
            raise ValueError("values is None, so the layout needs value_dim=0.")
        if not value_dim(layout) and (values is not None or value_scales is not None):
            raise ValueError("The layout has value_dim=0, so values and value_scales must be None.")
        self.layout = layout
        self.keys, self.values = keys, values
        self.key_scales, self.value_scales = key_scales, value_scales
        given = {"keys": keys} | {
            name: getattr(self, name)
            for name in ("values", "key_scales", "value_scales")
            if getattr(self, name) is not None
        }
        mirror = Mirror(layout, given) if needs_mirror(keys) else None
        memory = _describe(layout, mirror.host if mirror else given)
        self._memory: Memory | None = memory._replace(mirror=mirror)
        self.blocks = self._memory.geometry.blocks

    @classmethod
    def allocate(
        cls,
        layout: KVLayout,
        blocks: int,
        *,
        framework: str = "numpy",
        device: object = None,
        scale_dtype: object = None,
    ) -> "PagedCache":
        """A zeroed cache in shared memory or on a GPU, of the kind that is fastest to send from.

        Heads are outermost in a block. With `scale_dtype`, it has quantisation scales too.
        """
        _check_layout(layout)
        blocks = integer("blocks", blocks, 1)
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
            carve = (
                _host_pool(nbytes, framework) if gpu is None else _gpu_pool(nbytes, framework, gpu)
            )
        tensors: dict[str, list[Any]] = {name: [] for name in shapes}
        offset = 0
        for _ in range(layout.layers):
            for name, (shape, dtype) in shapes.items():
                tensors[name].append(carve(shape, dtype, offset))
                offset += sizes[name]
        return cls(layout, **tensors)

    def close(self) -> None:
        """Let go of the tensors. Their memory ends with the last view or endpoint that uses it."""
        self.keys = self.values = self.key_scales = self.value_scales = self._memory = None

    def __enter__(self) -> "PagedCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def memory_of(cache: PagedCache) -> Memory:
    if not isinstance(cache, PagedCache):
        raise TypeError(f"Expected a PagedCache, not {type(cache).__name__}.")
    if cache._memory is None:
        raise ValueError("This PagedCache is closed.")
    return cache._memory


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


def _check_layout(layout: KVLayout) -> None:
    if not isinstance(layout, KVLayout):
        raise TypeError(f"layout must be a KVLayout, not {type(layout).__name__}.")


def _describe(layout: KVLayout, given: dict[str, Any]) -> Memory:
    arrays = {name: _layers(name, tensors, layout) for name, tensors in given.items()}
    blocks = max(1, *arrays["keys"][0].array.shape[:1], 0)
    for name, layers in arrays.items():
        _check_part(name, layers, layout, blocks)
    flat = [array for layers in arrays.values() for array, _ in layers]
    homes = {f"GPU {a.device}" if isinstance(a, DeviceArray) else "the host" for a in flat}
    if len(homes) > 1:
        raise ValueError(f"A cache is on one device, not on {' and '.join(sorted(homes))}.")
    regions, places = locate(flat)
    placements = (
        Placement(*place, (*array.strides, array.itemsize)[:4])  # type: ignore[arg-type]
        for array, place in zip(flat, places, strict=True)
    )
    parts = {
        name: Part(
            first.dtype, math.prod(first.array.shape[3:]), [next(placements) for _ in layers]
        )
        for name, layers in arrays.items()
        for first in layers[:1]
    }
    return Memory(Geometry(layout, blocks, parts), regions, _why_unwritable(flat))


def _layers(name: str, tensors: Any, layout: KVLayout) -> list[Bits]:
    if isinstance(tensors, Sequence):
        arrays = [view_bits(tensor) for tensor in tensors]
    else:
        stacked, dtype = view_bits(tensors)
        arrays = [Bits(layer, dtype) for layer in stacked]
    if len(arrays) != layout.layers:
        raise ValueError(f"{name} has {len(arrays)} layers, but the layout has {layout.layers}.")
    return arrays


def _check_part(name: str, layers: list[Bits], layout: KVLayout, blocks: int) -> None:
    width = {"keys": (layout.head_dim,), "values": (value_dim(layout),)}.get(name, ())
    shape = (blocks, layout.block_size, len(head_range(layout)), *width)
    dtype = layout.dtype if width else layers[0].dtype
    for layer, (array, found) in enumerate(layers):
        if array.shape != shape:
            raise ValueError(
                f"{name}[{layer}] has shape {array.shape}, but the layout needs {shape}: blocks, "
                f"block_size, this rank's heads{', dim' if width else ''}. "
                "If your axes are in another order, pass a permuted view."
            )
        if found != dtype:
            raise ValueError(f"{name}[{layer}] is {found}, but it must be {dtype}.")


def _why_unwritable(arrays: list[Array | DeviceArray]) -> str | None:
    if any(map(is_read_only, arrays)):
        return "its tensors are read-only"
    if any(map(overlaps_itself, arrays)) or _overlap_each_other(arrays):
        return "its tensors overlap in memory"
    return None


def _overlap_each_other(arrays: list[Array | DeviceArray]) -> bool:
    # Comparing the first blocks finds a tensor that was passed twice, and stays quick.
    firsts: list[Any] = [next(iter(array)) for array in arrays]
    share: Any = np.shares_memory if type(firsts[0]) is np.ndarray else DeviceArray.shares_memory
    return any(share(a, b) for i, a in enumerate(firsts) for b in firsts[:i])
