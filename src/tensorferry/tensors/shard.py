"""Shards: boxes of logical tensors, and where their bytes lie."""

from collections.abc import Iterator
from typing import NamedTuple

Box = tuple[range, ...]  # The indexes along each axis. It has at least one axis, and steps of 1.

UNBOUNDED = range(1 << 62)  # The first axis of a pool of blocks, which a table makes any length.


class Paging(NamedTuple):
    """The first axis is cut into blocks, and a block table says where each one lies.

    An index along that axis is a *position*. Position p is in block `table[p // size]`. The table
    is not part of the shard, so that one shard, and all that is derived from it, serves any table.
    """

    size: int  # Positions in a block.
    stride: int  # Bytes from one block to the next.
    blocks: int  # In the pool.
    whole: bool = False  # The order within a block is unknown, so a part of one cannot be copied.


class Shard(NamedTuple):
    """Shards with the same `name` and `layer` are boxes of one logical tensor."""

    name: str
    box: Box
    itemsize: int
    region: int
    offset: int  # Of the box's first element within the region; if it is paged, of block 0's.
    strides: tuple[int, ...]  # In bytes.
    paging: Paging | None = None
    layer: int = 0
    table: int = 0  # Which of a request's block tables it is paged by.


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def intersection(a: Box, b: Box) -> Box | None:
    """None if they have no element in common."""
    common = a if a == b else tuple(map(overlap, a, b))
    return common if all(common) else None


def difference(box: Box, inner: Box) -> Iterator[Box]:
    """Disjoint boxes that, with `inner`, make up `box`. The first axis is cut last."""
    for axis in reversed(range(len(box))):
        outer, kept = box[axis], inner[axis]
        for side in range(outer.start, kept.start), range(kept.stop, outer.stop):
            if side:
                yield (*box[:axis], side, *inner[axis + 1 :])


def whole_blocks(positions: range, size: int) -> range:
    """The positions of all the blocks that these touch."""
    if not positions:
        return positions
    return range(positions.start - positions.start % size, positions.stop + -positions.stop % size)
