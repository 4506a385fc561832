"""A paged KV cache: the tensors, checked once against their layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorferry.arguments import integer
from tensorferry.kv.layout import KVLayout, head_range, value_dim
from tensorferry.tensors.dtypes import Array, DType, dtype_name, numpy_dtype
from tensorferry.tensors.frameworks import (
    ALIGNMENT,
    converter,
    from_numpy,
    overlaps_itself,
    require_host,
    to_numpy,
)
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

    def emptied(self) -> "Memory":
        """The description alone. Plans against it are refused."""
        return self._replace(regions=Regions([]))


class PagedCache:
    """One rank's KV blocks, as views of the caller's own tensors.

    `keys[layer]` and `values[layer]` are [blocks, block_size, this rank's heads, dim], and scales
    are [blocks, block_size, heads], all with any strides. Each argument is a sequence with a tensor
    for each layer, or one tensor with a leading axis of layers.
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
        self._memory: Memory | None = _describe(layout, given)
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
        """A zeroed cache in shared memory, which is the fastest to send from.

        Heads are outermost in a block. With `scale_dtype`, it has quantisation scales too.
        """
        _check_layout(layout)
        blocks = integer("blocks", blocks, 1)
        require_host(device)
        converter(framework)  # Fails before any memory is taken.
        cell = (blocks, len(head_range(layout)), layout.block_size)
        widths = {"key": layout.head_dim, "value": value_dim(layout)}
        shapes: dict[str, tuple[tuple[int, ...], DType]] = {}
        for name, width in widths.items():
            if width:
                shapes[f"{name}s"] = (*cell, width), numpy_dtype(layout.dtype)
            if width and scale_dtype is not None:
                shapes[f"{name}_scales"] = cell, numpy_dtype(dtype_name(scale_dtype))
        sizes = {
            name: -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
            for name, (shape, dtype) in shapes.items()
        }
        memory = shared_memory.allocate(layout.layers * sum(sizes.values()))
        tensors: dict[str, list[Any]] = {name: [] for name in shapes}
        offset = 0
        for _ in range(layout.layers):
            for name, (shape, dtype) in shapes.items():
                array = np.ndarray(shape, dtype, memory, offset).swapaxes(1, 2)
                tensors[name].append(from_numpy(array, framework))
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


def _check_layout(layout: KVLayout) -> None:
    if not isinstance(layout, KVLayout):
        raise TypeError(f"layout must be a KVLayout, not {type(layout).__name__}.")


def _describe(layout: KVLayout, given: dict[str, Any]) -> Memory:
    arrays = {name: _layers(name, tensors, layout) for name, tensors in given.items()}
    blocks = max(1, *arrays["keys"][0].shape[:1], 0)
    for name, layers in arrays.items():
        _check_part(name, layers, layout, blocks)
    flat = [array for layers in arrays.values() for array in layers]
    regions, places = locate(flat)
    placements = (
        Placement(*place, (*array.strides, array.itemsize)[:4])  # type: ignore[arg-type]
        for array, place in zip(flat, places, strict=True)
    )
    parts = {
        name: Part(
            dtype_name(first.dtype), math.prod(first.shape[3:]), [next(placements) for _ in layers]
        )
        for name, layers in arrays.items()
        for first in layers[:1]
    }
    return Memory(Geometry(layout, blocks, parts), regions, _why_unwritable(flat))


def _layers(name: str, tensors: Any, layout: KVLayout) -> list[Array]:
    if isinstance(tensors, Sequence):
        arrays = [to_numpy(tensor) for tensor in tensors]
    else:
        arrays = list(to_numpy(tensors))
    if len(arrays) != layout.layers:
        raise ValueError(f"{name} has {len(arrays)} layers, but the layout has {layout.layers}.")
    return arrays


def _check_part(name: str, layers: list[Array], layout: KVLayout, blocks: int) -> None:
    width = {"keys": (layout.head_dim,), "values": (value_dim(layout),)}.get(name, ())
    shape = (blocks, layout.block_size, len(head_range(layout)), *width)
    dtype = numpy_dtype(layout.dtype) if width else layers[0].dtype
    for layer, array in enumerate(layers):
        if array.shape != shape:
            raise ValueError(
                f"{name}[{layer}] has shape {array.shape}, but the layout needs {shape}: blocks, "
                f"block_size, this rank's heads{', dim' if width else ''}. "
                "If your axes are in another order, pass a permuted view."
            )
        if array.dtype != dtype:
            raise ValueError(f"{name}[{layer}] is {array.dtype}, but it must be {dtype}.")


def _why_unwritable(arrays: list[Array]) -> str | None:
    if not all(array.flags.writeable for array in arrays):
        return "its tensors are read-only"
    if any(map(overlaps_itself, arrays)) or _overlap_each_other(arrays):
        return "its tensors overlap in memory"
    return None


def _overlap_each_other(arrays: list[Array]) -> bool:
    # Comparing the first blocks finds a tensor that was passed twice, and stays quick.
    firsts = [array[0] for array in arrays]
    return any(np.shares_memory(a, b) for i, a in enumerate(firsts) for b in firsts[:i])
