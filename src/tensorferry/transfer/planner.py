"""Plans the copy from source shards to destination shards. No I/O.

The shards may differ in their boxes, strides and block sizes. Each element that both sides have is
copied, and a destination's other elements are left alone. native/copy/form.cpp has the arithmetic.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorferry._native import cut
from tensorferry.tensors.shard import UNBOUNDED, Box, Paging, Shard, intersection, overlap
from tensorferry.transfer.plan import Numbers, Pieces, Plan

_ONE_BLOCK = Paging(len(UNBOUNDED), 0, 1)  # Stands for the paging of a shard that has none.
_ONE_BLOCK_TABLE = np.zeros(1, np.int64)


class Slice(NamedTuple):
    """The same box of several destination shards, which are given by their numbers."""

    box: Box
    shards: frozenset[int]


class Form(NamedTuple):
    """Pairs of shards with the same form are walked in the same way, so one Pieces covers them."""

    box: Box  # What the two have in common.
    itemsize: int
    source_strides: tuple[int, ...]
    destination_strides: tuple[int, ...]
    source_paging: Paging
    destination_paging: Paging


class Planner:
    """Pairs the shards once, so that each plan costs only some arithmetic on its block tables.

    The shards of one tensor must agree in their itemsize and their number of axes.
    """

    def __init__(self, source: Sequence[Shard], destination: Sequence[Shard]) -> None:
        sources: dict[tuple[str, int], list[Shard]] = {}
        for shard in source:
            sources.setdefault((shard.name, shard.layer), []).append(shard)
        self.overlaps: list[tuple[Box, int]] = []  # With the destination shard's number.
        pairs: dict[Form, list[tuple[int, ...]]] = {}
        for number, here in enumerate(destination):
            for there in sources.get((here.name, here.layer), ()):
                if box := intersection(there.box, here.box):
                    self.overlaps.append((box, number))
                    paging = there.paging or _ONE_BLOCK, here.paging or _ONE_BLOCK
                    form = Form(box, here.itemsize, there.strides, here.strides, *paging)
                    pair = number, *_start(there, box), *_start(here, box)
                    pairs.setdefault(form, []).append(pair)
        # Rows of the destination's number, the source's region and offset, and the destination's.
        self.pairs = {form: np.array(each, np.int64).T.copy() for form, each in pairs.items()}
        self._itemsizes = [shard.itemsize for shard in destination]
        # Requests keep asking for the same sets of shards: all of them, or each layer's.
        self._select = functools.lru_cache(256)(functools.partial(_select, self.pairs))

    def plan(
        self,
        source_table: Numbers = _ONE_BLOCK_TABLE,
        destination_table: Numbers = _ONE_BLOCK_TABLE,
        positions: range = UNBOUNDED,
    ) -> Plan:
        """For all the shards, at these positions. Paged ones need tables that reach that far."""
        plan = Plan([], [])
        for form, pairs in self.pairs.items():
            _extend(plan, form, list(pairs[1:]), positions, source_table, destination_table)
        return plan

    def extend(
        self, plan: Plan, wanted: Slice, source_table: Numbers, destination_table: Numbers
    ) -> None:
        """Add what the source has of one slice to a plan."""
        for form, starts in self._select(wanted.box[1:], wanted.shards):
            _extend(plan, form, starts, wanted.box[0], source_table, destination_table)

    def nbytes(self, wanted: Slice) -> int:
        itemsizes = sum(map(self._itemsizes.__getitem__, wanted.shards))
        return itemsizes * math.prod(map(len, wanted.box))


def _start(shard: Shard, box: Box) -> tuple[int, int]:
    """The region and offset of the box's first element, if the box began at position 0."""
    first = 0 if shard.paging else shard.box[0].start * shard.strides[0]
    return shard.region, shard.offset - first + _distance(shard.box, box, shard.strides)


def _distance(outer: Box, inner: Box, strides: tuple[int, ...]) -> int:
    """Bytes between the two boxes' first elements, along all axes but the first."""
    if outer == inner:
        return 0
    return sum((inner[n].start - outer[n].start) * strides[n] for n in range(1, len(outer)))


def _select(
    all_pairs: dict[Form, Numbers], cross_section: Box, shards: frozenset[int]
) -> list[tuple[Form, list[Numbers]]]:
    """The pairs that end in these shards, narrowed along all axes but the first."""
    selected = []
    for form, pairs in all_pairs.items():
        chosen = [number in shards for number in pairs[0].tolist()]
        if any(chosen) and (box := intersection(form.box, (form.box[0], *cross_section))):
            starts = list(pairs[1:].compress(chosen, axis=1))
            if box != form.box:
                starts[1] += _distance(form.box, box, form.source_strides)
                starts[3] += _distance(form.box, box, form.destination_strides)
                form = form._replace(box=box)
            selected.append((form, starts))
    return selected


def _extend(
    plan: Plan,
    form: Form,
    starts: list[Numbers],
    positions: range,
    source_table: Numbers,
    destination_table: Numbers,
) -> None:
    positions = overlap(positions, form.box[0])
    for there, here in cut(form, positions.start, positions.stop, source_table, destination_table):
        plan.source.append(_pieces(starts[0], starts[1], *there))
        plan.destination.append(_pieces(starts[2], starts[3], *here))


def _pieces(
    regions: Numbers, offsets: Numbers, rows: bytes, loops: tuple[tuple[int, int], ...], run: int
) -> Pieces:
    return Pieces(regions, offsets, np.frombuffer(rows, np.int64), loops, run)
