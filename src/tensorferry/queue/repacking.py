"""A smaller pack, with some of another's entries. It imports no framework, so a node can run it."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.errors import Corrupt
from tensorferry.queue.packs import read_shapes
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.codec import Frame, Part, Pieced, encode, outline
from tensorferry.tensors.dtypes import Array, itemsize
from tensorferry.tensors.selection import select_items


def repack(pack: Any, positions: Sequence[int]) -> bytes:
    """`pack` is a buffer. The result has the same form, and these entries in this order."""
    memory, value = np.frombuffer(pack, np.uint8), outline(pack)
    try:
        if type(value) is list:
            return _native.join(select_items(memory, positions))
        if type(value) is tuple:
            flat, axes = value
            return _native.join(encode(_select_joined(memory, flat, axes, positions)).parts)
        entries = value.view(memory)[list(positions)]
        return _native.join(encode(_flat(value, [entries.view(np.uint8)])).parts)
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise Corrupt(f"A value under a queue's key is not one of its packs: {error}.") from error


def _select_joined(
    memory: Array, flat: Frame, axes: bytes, positions: Sequence[int]
) -> tuple[Pieced, bytes]:
    shapes = read_shapes(axes)
    sizes = [math.prod(shape) * itemsize(flat.dtype) for shape in shapes]
    edges = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    data = flat.view(memory).view(np.uint8)
    kept = [
        number for position in positions for number in (len(shapes[position]), *shapes[position])
    ]
    pieces = [data[edges[position] : edges[position + 1]] for position in positions]
    return _flat(flat, pieces), struct.pack(f"<{len(kept)}q", *kept)


def _flat(like: Frame, pieces: list[Array]) -> Pieced:
    parts: list[Part] = [*pieces]
    return Pieced(parts, sum(piece.nbytes for piece in pieces), like.dtype, like.framework)
