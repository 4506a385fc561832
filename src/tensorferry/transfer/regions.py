"""Regions: the stretches of memory that plans are written against and checked against."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorferry._native import address_of
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.shared_memory import find_segment


@dataclass(frozen=True)
class Region:
    address: int
    nbytes: int
    fd: int | None  # Set if it is shared memory of ours, which a peer can map.
    owner: object  # Keeps the memory, and the descriptor, alive.


def region_of(array: Array) -> Region:
    """The whole segment that holds the array, or else just the bytes that it spans."""
    reach = [(count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True)]
    low = address_of(array) + sum(step for step in reach if step < 0)
    high = address_of(array) + sum(step for step in reach if step > 0) + array.itemsize
    segment = find_segment(low, high)
    if segment is None:
        return Region(low, high - low, None, array)
    return Region(address_of(segment.memory), segment.memory.nbytes, segment.fd, segment.memory)


class Regions:
    """A process's own regions, numbered. Their memory lives at least as long as this object."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self.all = list(regions)
        self.table = region_table((region.address, region.nbytes) for region in self.all)


def region_table(spans: Iterable[tuple[int, int]]) -> NDArray[np.int64]:
    """Rows of (address, size), as the native code takes them."""
    return np.array(list(spans), np.int64).reshape(-1, 2)


def locate(arrays: Iterable[Array]) -> tuple[Regions, list[tuple[int, int]]]:
    """The regions that hold the arrays, and each one's (region number, offset of element 0)."""
    found: dict[tuple[int, int], tuple[int, Region]] = {}
    places = []
    for array in arrays:
        region = region_of(array)
        number, _ = found.setdefault((region.address, region.nbytes), (len(found), region))
        places.append((number, address_of(array) - region.address))
    return Regions(region for _, region in found.values()), places
