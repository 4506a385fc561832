"""Cuts what a reader needs of a group into *slices*: the units that pass between hosts. No I/O.

The cuts follow a grid of *cells* that depends only on the version. So readers that need the same
bytes ask for the same slices, and can have them from each other.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from tensorferry.tensors.dtypes import itemsize
from tensorferry.tensors.shard import Box, intersection, overlap
from tensorferry.tensors.sharded import Axes
from tensorferry.tensors.survey import dense_strides, groups_of
from tensorferry.transfer.boxes import BoxCopy, Located, distance, pieces_of
from tensorferry.transfer.plan import Numbers, Pieces, runs
from tensorferry.weights.layout import PACK_BYTES, Framing, Group, framing

# More cells spread a version over more hosts at once, and each costs the directory some work.
_CELLS = 256
_LEAST_CELL_BYTES = 1 << 20


class Slice(NamedTuple):
    """One box of some slots of a pack. It is stored as an array with an entry for each slot."""

    group: int
    pack: int
    box: Box
    slots: bytes  # Rising int64, counted from the pack's first.

    @property
    def name(self) -> str:
        facts = repr([(axis.start, axis.stop) for axis in self.box]).encode() + self.slots
        return f"{self.group}.{self.pack}.{xxhash.xxh3_128_hexdigest(facts)}"

    @property
    def extent(self) -> Axes:
        return tuple(map(len, self.box))

    def covers(self, other: "Slice") -> bool:
        """For a slice of the same pack."""
        ours, theirs = (np.frombuffer(each.slots, np.int64) for each in (self, other))
        has_slots = self.slots == other.slots or np.isin(theirs, ours).all()
        return bool(has_slots) and intersection(self.box, other.box) == other.box

    def frame(self, group: Group) -> Framing:
        return framing(group.dtype, (len(self.slots) // 8, *self.extent))

    def pieces(self, group: Group) -> Pieces:
        """Its bytes within the pack's value, in row-major order."""
        size, slots = itemsize(group.dtype), np.frombuffer(self.slots, np.int64)
        strides = dense_strides(group.extent, size)
        offset = len(group.frame(self.pack).header) + distance(group.box, self.box, strides)
        source = Located(slots * group.slot_bytes, offset, strides)
        dense = source._replace(strides=dense_strides(self.extent, size))
        [(pieces, _)] = pieces_of(BoxCopy(self.extent, size, source, dense))
        rows = pieces.rows + pieces.offsets
        if not pieces.loops and (np.diff(rows) == pieces.run).all():
            return runs(pieces.run * len(rows), rows[:1])
        return runs(pieces.run, rows)._replace(loops=pieces.loops)


class Cut(NamedTuple):
    """The part of a request that lies in one cell."""

    exact: Slice
    cell: Slice
    places: Numbers  # Among the slots that were asked for.
    slots: Numbers  # Theirs, counted from the pack's first.


def cell_bytes(version_bytes: int) -> int:
    return min(max(version_bytes // _CELLS, _LEAST_CELL_BYTES), PACK_BYTES)


def cut(number: int, group: Group, box: Box, slots: Numbers, limit: int) -> Iterator[Cut]:
    """For one box of some of the group's slots. A cell has at most `limit` bytes."""
    per_cell = max(1, limit // group.slot_bytes)
    packs, within = np.divmod(slots, group.per_pack)
    cells = list(_cells(group, box, limit))
    for first, places in groups_of(slots - within % per_cell):
        pack, chosen = int(packs[places[0]]), within[places]
        start = first - pack * group.per_pack
        stop = min(start + per_cell, group.per_pack, group.slots - pack * group.per_pack)
        some, everyone = np.unique(chosen).tobytes(), np.arange(start, stop).tobytes()
        for cell in cells:
            exact = Slice(number, pack, tuple(map(overlap, cell, box)), some)
            yield Cut(exact, Slice(number, pack, cell, everyone), places, chosen)


def _cells(group: Group, box: Box, limit: int) -> Iterator[Box]:
    """The boxes of the grid that this one touches."""
    axes = []
    for axis, (stored, wanted) in enumerate(zip(group.box, box, strict=True)):
        step = max(1, limit // (math.prod(group.extent[axis + 1 :]) * itemsize(group.dtype)))
        first = wanted.start - (wanted.start - stored.start) % step
        axes.append(
            [overlap(stored, range(at, at + step)) for at in range(first, wanted.stop, step)]
        )
    return itertools.product(*axes)
