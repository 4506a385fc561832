"""Regions: the stretches of memory that plans are written against and checked against."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry._native import Walk, address_of
from tensorferry.tensors.device import DeviceArray, bounds, start_of
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.shared_memory import find_segment


@dataclass(frozen=True)
class Region:
    address: int
    nbytes: int
    fd: int | None  # Set if it is shared memory of ours, which a peer can map.
    owner: object  # Keeps the memory, and the descriptor, alive.
    device: int | None = None  # Set if it is on a GPU.


class Place(NamedTuple):
    """A walk, and the GPU that it is on. Only with None can the host follow it."""

    walk: Walk
    device: int | None = None

    def part(self, begin: int, nbytes: int) -> "Place":
        return Place(self.walk.part(begin, nbytes), self.device)


def region_of(array: Array | DeviceArray) -> Region:
    """The whole segment that holds the array, or else just the bytes that it spans."""
    low, high = bounds(start_of(array), array.shape, array.strides, array.itemsize)
    if isinstance(array, DeviceArray):
        return Region(low, high - low, None, array, array.device)
    segment = find_segment(low, high)
    if segment is None:
        return Region(low, high - low, None, array)
    return Region(address_of(segment.memory), segment.memory.nbytes, segment.fd, segment.memory)


class Regions:
    """A process's own regions, numbered. Their memory lives at least as long as this object.

    Some may be on one GPU. In `table` those are empty, so that no plan can lead the host into them.
    """

    def __init__(self, regions: Iterable[Region]) -> None:
        self.all = list(regions)
        self.device = next((r.device for r in self.all if r.device is not None), None)
        self.table = self._table_of(None)
        self._gpu_table = self.table if self.device is None else self._table_of(self.device)

    def resolve(self, pieces: Sequence[Pieces]) -> Place:
        """ValueError unless they lie within the regions, and all on the host or all on the GPU."""
        if self.device is not None and pieces and len(pieces[0].regions):
            first = int(pieces[0].regions[0])
            if 0 <= first < len(self.all) and self.all[first].device is not None:
                return Place(Walk(self._gpu_table, pieces), self.device)
        return Place(Walk(self.table, pieces))

    def _table_of(self, device: int | None) -> NDArray[np.int64]:
        return region_table((r.address, r.nbytes * (r.device == device)) for r in self.all)


def region_table(spans: Iterable[tuple[int, int]]) -> NDArray[np.int64]:
    """Rows of (address, size), as the native code takes them."""
    return np.array(list(spans), np.int64).reshape(-1, 2)


ADDRESS_SPACE = region_table([(0, 2**63 - 1)])  # For local plans whose offsets are addresses.


def locate(arrays: Iterable[Array | DeviceArray]) -> tuple[Regions, list[tuple[int, int]]]:
    """The regions that hold the arrays, and each one's (region number, offset of element 0)."""
    found: dict[tuple[int, int], tuple[int, Region]] = {}
    places = []
    for array in arrays:
        region = region_of(array)
        number, _ = found.setdefault((region.address, region.nbytes), (len(found), region))
        places.append((number, start_of(array) - region.address))
    return Regions(region for _, region in found.values()), places
