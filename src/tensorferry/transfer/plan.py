"""Plans: which bytes go where, in a size that does not depend on how small the pieces are.

Each side of a plan lists pieces of memory, and the two lists hold the same bytes in the same order.
A side merges its own adjacent pieces, so one may be cut finer than the other.
"""

import math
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

    @property
    def nbytes(self) -> int:
        counts = (count for count, _ in self.loops)
        return len(self.offsets) * len(self.rows) * math.prod(counts) * self.run


def runs(nbytes: int, offsets: ArrayLike = _ZERO, region: int = 0) -> Pieces:
    """`nbytes` at each of the offsets within one region."""
    regions = np.array([region], np.int64) if region else _ZERO
    return Pieces(regions, _ZERO, np.ascontiguousarray(offsets, np.int64), (), nbytes)


class Plan(NamedTuple):
    source: list[Pieces]
    destination: list[Pieces]

    @property
    def nbytes(self) -> int:
        return sum(pieces.nbytes for pieces in self.destination)
