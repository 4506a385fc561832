"""A cache as the transfer code sees it: its tensors, checked once against their layout."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorferry.cuda.streams import Event, callers_stream, mark
from tensorferry.kv.geometry import Geometry, Part, Placement
from tensorferry.kv.layout import KVLayout, head_range, value_dim
from tensorferry.kv.mirror import Arrival, Mirror, needs_mirror
from tensorferry.kv.selection import Selection
from tensorferry.tensors.bits import Bits, is_read_only, overlaps_itself, view_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.regions import Regions, locate


class Memory(NamedTuple):
    """It keeps the tensors' memory alive. Call its methods on the caller's thread, unlocked."""

    geometry: Geometry
    regions: Regions
    unwritable: str | None  # Why it cannot receive, if it cannot.
    mirror: Mirror | None  # If set, the regions are that, and not the caller's tensors.

    def emptied(self) -> "Memory":
        """The description alone. Plans against it are refused."""
        return self._replace(regions=Regions([]), mirror=None)

    def before_reading(
        self, selection: Selection, layer: int | None, stream: object
    ) -> Event | None:
        """Makes the regions hold these tokens, once the event, if there is one, is done."""
        queued = self._queued(stream)
        if self.mirror:
            self.mirror.to_host(selection, layer)
        return queued

    def before_writing(self, stream: object) -> Event | None:
        """The regions may be written once the event, if there is one, is done."""
        return self._queued(stream)

    def arrival(self, selection: Selection) -> Arrival | None:
        """What must be called once these tokens are in the regions, if anything must."""
        return self.mirror.arrival(selection) if self.mirror else None

    def _queued(self, stream: object) -> Event | None:
        """The caller's unfinished work on a GPU cache, if any."""
        if self.mirror and stream is not None:
            stream.synchronize()  # type: ignore[attr-defined]  # Its copies follow the current one.
        if self.regions.device is None:
            return None
        keys = self.regions.all[0].owner
        assert isinstance(keys, DeviceArray)
        event = mark(keys.device, callers_stream(keys, stream))
        return None if event.done() else event


def describe(layout: KVLayout, given: dict[str, Any]) -> Memory:
    mirror = Mirror(layout, given) if needs_mirror(given["keys"]) else None
    given = mirror.host if mirror else given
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
    return Memory(Geometry(layout, blocks, parts), regions, _why_unwritable(flat), mirror)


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
