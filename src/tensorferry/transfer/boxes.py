"""Copies many boxes of a few forms within this process, as one plan."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from tensorferry._native import Walk
from tensorferry.tensors.shard import Box, Shard
from tensorferry.tensors.sharded import Axes
from tensorferry.transfer.plan import Numbers, Pieces, Plan
from tensorferry.transfer.planner import Planner
from tensorferry.transfer.regions import ADDRESS_SPACE, Place
from tensorferry.transfer.windows import copy_locally


class Located(NamedTuple):
    """Boxes with the same strides. Each one's first element is at `offset` from its address."""

    addresses: Numbers
    offset: int
    strides: Axes
    device: int | None = None


class BoxCopy(NamedTuple):
    """The nth box of `source` goes to the nth of `destination`. At most one side is on a GPU."""

    extent: Axes
    itemsize: int
    source: Located
    destination: Located


def distance(outer: Box, inner: Box, strides: Axes) -> int:
    """Bytes from one box's first element to that of another within it."""
    return sum((b.start - a.start) * n for a, b, n in zip(outer, inner, strides, strict=True))


@functools.lru_cache(maxsize=1024)
def plan_at_zero(shape: Axes, itemsize: int, *strides: Axes) -> Plan:
    """From a tensor with the first strides to one with the second, if both were at address 0."""
    box = tuple(map(range, shape or (1,)))
    return Planner(*([Shard("", box, itemsize, 0, 0, each or (0,))] for each in strides)).plan()


def pieces_of(copy: BoxCopy) -> Iterable[tuple[Pieces, ...]]:
    """The source's pieces and the destination's, by address. Nothing for an empty box."""
    sides = copy.source, copy.destination
    for pair in zip(*plan_at_zero(*copy[:2], sides[0].strides, sides[1].strides), strict=True):
        yield tuple(
            Pieces(each.regions, each.rows + side.offset, side.addresses, each.loops, each.run)
            for each, side in zip(pair, sides, strict=True)
        )


def copy_boxes(copies: Iterable[BoxCopy]) -> None:
    """The caller keeps the memory alive, and has checked that the boxes lie within it."""
    plans: dict[tuple[int | None, int | None], Plan] = {}
    for copy in copies:
        plan = plans.setdefault((copy.source.device, copy.destination.device), Plan([], []))
        for source, destination in pieces_of(copy):
            plan.source.append(source)
            plan.destination.append(destination)
    for devices, plan in plans.items():
        copy_locally(*map(Place, (Walk(ADDRESS_SPACE, side) for side in plan), devices))
