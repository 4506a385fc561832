"""Caches as the transfer code sees them: their tensors, checked once against their layouts."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorferry.kv.geometry import Geometry, Location, Part
from tensorferry.kv.groups import Groups
from tensorferry.kv.heads import Entry, entries_of
from tensorferry.kv.layout import KVLayout, Layout, held_layers, is_encoded
from tensorferry.tensors.autograd import VersionCounters
from tensorferry.tensors.bits import Bits, is_read_only, overlaps_itself, view_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.memory import Memory
from tensorferry.transfer.mirror import Mirror, MirroredLayers, needs_mirror
from tensorferry.transfer.regions import Region, Regions, locate


class CacheMemory(NamedTuple):
    """One cache's. With a mirror, the regions are the mirror's."""

    geometry: Geometry
    regions: Regions
    versions: VersionCounters
    mirror: Mirror | None
    unwritable: str | None  # Why it cannot receive, if it cannot.


class GroupedMemory(Memory):
    """Several caches, whose geometries number the regions of all of them."""

    def __init__(self, caches: dict[str, CacheMemory]) -> None:
        held = {name: cache for name, cache in caches.items() if cache.regions.all}
        if not held:
            raise ValueError("This rank's stage has no layer in any group.")
        _check_one_device({_device_of(cache) for cache in held.values()})
        regions: dict[tuple[int, int], tuple[int, Region]] = {}
        self.groups = Groups({name: _renumbered(cache, regions) for name, cache in caches.items()})
        self.unwritable = next((c.unwritable for c in held.values() if c.unwritable), None)
        super().__init__(
            Regions(region for _, region in regions.values()),
            VersionCounters.joined(cache.versions for cache in held.values()),
            [
                MirroredLayers(cache.mirror, self.groups.layers_of(name), table)
                for table, (name, cache) in enumerate(caches.items())
                if cache.mirror
            ],
        )


def _renumbered(cache: CacheMemory, known: dict[tuple[int, int], tuple[int, Region]]) -> Geometry:
    numbers = [
        known.setdefault((region.address, region.nbytes), (len(known), region))[0]
        for region in cache.regions.all
    ]
    parts = {
        name: Part(dtype, [each._replace(region=numbers[each.region]) for each in layers])
        for name, (dtype, layers) in cache.geometry.parts.items()
    }
    return dataclasses.replace(cache.geometry, parts=parts)


def _device_of(cache: CacheMemory) -> str:
    if cache.mirror:
        return "an accelerator"
    return "the host" if cache.regions.device is None else f"GPU {cache.regions.device}"


def _check_one_device(devices: set[str]) -> None:
    if len(devices) > 1:
        raise ValueError(f"A cache is on one device, not on {' and '.join(sorted(devices))}.")


def describe(layout: Layout, given: dict[str, Any]) -> CacheMemory:
    """`given` has, under each name, a tensor for each layer of the stage."""
    mirror, is_paged = None, isinstance(layout, KVLayout)
    if needs_mirror(next(iter(given.values()))):
        mirror = Mirror(given, layout.block_size if is_paged else None, is_encoded(layout))
        given = mirror.host
    arrays = {name: _layers(name, tensors, layout) for name, tensors in given.items()}
    flat = [array for layers in arrays.values() for array, _ in layers]
    if not flat:
        return CacheMemory(Geometry(layout, 0, {}), Regions([]), VersionCounters(), None, None)
    blocks, entries = max(1, *flat[0].shape[:1], 0), entries_of(layout)
    for name, layers in arrays.items():
        _check_part(name, layers, layout, entries[name], blocks)
    _check_one_device(
        {f"GPU {a.device}" if isinstance(a, DeviceArray) else "the host" for a in flat}
    )
    regions, places = locate(flat)
    locations = (
        Location(*place, _strides(array, is_paged))
        for array, place in zip(flat, places, strict=True)
    )
    parts = {
        name: Part(layers[0].dtype, [next(locations) for _ in layers])
        for name, layers in arrays.items()
    }
    versions = VersionCounters(
        tensor
        for tensors in given.values()
        for tensor in (tensors if isinstance(tensors, Sequence) else [tensors])
    )
    geometry = Geometry(layout, blocks, parts)
    return CacheMemory(geometry, regions, versions, mirror, _why_unwritable(flat))


def _strides(array: Array | DeviceArray, is_paged: bool) -> tuple[int, ...]:
    """Scales come without an axis of elements, and states without one of tokens."""
    if is_paged:
        return (*array.strides, array.itemsize)[:4]
    return array.strides[0], 0, *array.strides[1:]


def _layers(name: str, tensors: Any, layout: Layout) -> list[Bits]:
    if isinstance(tensors, Sequence):
        arrays = [view_bits(tensor) for tensor in tensors]
    else:
        stacked, dtype = view_bits(tensors)
        arrays = [Bits(layer, dtype) for layer in stacked]
    if len(arrays) != (held := len(held_layers(layout))):
        whose = "layout" if layout.stage is None else "layout's stage"
        raise ValueError(f"{name} has {len(arrays)} layers, but the {whose} has {held}.")
    return arrays


def _check_part(name: str, layers: list[Bits], layout: Layout, entry: Entry, blocks: int) -> None:
    if not isinstance(layout, KVLayout):
        shape, axes = (blocks, *entry.shape), "slots, and this rank's part of the state"
    elif entry.dtype:
        shape = blocks, layout.block_size, *entry.shape
        axes = "blocks, block_size, this rank's heads, dim"
    else:
        shape = blocks, layout.block_size, entry.shape[0]
        axes = "blocks, block_size, this rank's heads"
    dtype = entry.dtype or layers[0].dtype
    for layer, (array, found) in enumerate(layers):
        if array.shape != shape:
            raise ValueError(
                f"{name}[{layer}] has shape {array.shape}, but the layout needs {shape}: {axes}. "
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
