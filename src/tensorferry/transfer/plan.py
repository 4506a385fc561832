"""Plans: which bytes go where, in a size that does not depend on how small the pieces are.

Each side of a plan lists pieces of memory, and the two lists hold the same bytes in the same order.
A side merges its own adjacent pieces, so one may be cut finer than the other.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.int64]
_ZERO = np.zeros(1, np.int64)


class Pieces(NamedTuple):
    """`run` bytes at every `offsets[i] + rows[j] + index * stride`, within region `regions[i]`.

    i turns slowest, then j, then each of the (count, stride) loops.
    """

    regions: Numbers
    offsets: Numbers
    rows: Numbers
    loops: tuple[tuple[int, int], ...]
    run: int


def runs(nbytes: int, offsets: ArrayLike = _ZERO, region: int = 0) -> Pieces:
    """`nbytes` at each of the offsets within one region."""
    regions = np.array([region], np.int64) if region else _ZERO
    return Pieces(regions, _ZERO, np.ascontiguousarray(offsets, np.int64), (), nbytes)


class Plan(NamedTuple):
    source: list[Pieces]
    destination: list[Pieces]


class Axis(NamedTuple):
    """An axis of a strided tensor that is to be copied. Strides are in bytes."""

    length: int
    source_stride: int
    destination_stride: int


class Pattern(NamedTuple):
    """The `loops` and `run` of Pieces."""

    loops: tuple[tuple[int, int], ...]
    run: int


def patterns(axes: Iterable[Axis], itemsize: int) -> tuple[Pattern, Pattern]:
    """How the source and the destination walk a strided tensor, in the longest runs possible.

    The source is walked in its memory order, since a remote piece costs far more than a local one.
    """
    ordered = sorted((a for a in axes if a.length != 1), key=lambda a: -abs(a.source_stride))
    return (
        _merge([(axis.length, axis.source_stride) for axis in ordered], itemsize),
        _merge([(axis.length, axis.destination_stride) for axis in ordered], itemsize),
    )


def _merge(loops: list[tuple[int, int]], run: int) -> Pattern:
    while loops and loops[-1][1] == run:
        run *= loops.pop()[0]
    return Pattern(tuple(loops), run)
