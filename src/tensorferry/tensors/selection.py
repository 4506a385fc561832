"""Copies some items of an encoded list into a new one, without decoding their tensors."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.dtypes import Array, itemsize
from tensorferry.tensors.encoder import Part, header_of
from tensorferry.tensors.format import BYTES, INSTANCE, LIST, PREFIX, TENSOR


def select_items(memory: Array, indexes: Sequence[int]) -> list[Part]:
    """The new value is these parts end to end. `outline` must have accepted the bytes."""
    end = PREFIX.size + PREFIX.unpack_from(memory.data)[1]
    _, *items = msgspec.msgpack.decode(memory[PREFIX.size : end].data)
    frames, nbytes, has_instances = memory[_padded(end) :], 0, False
    parts: list[Part] = []

    def moved(node: Any) -> Any:
        nonlocal nbytes, has_instances
        if type(node) is not list:
            return node
        tag, *fields = node
        has_instances |= tag == INSTANCE
        if tag not in (TENSOR, BYTES):
            return [tag, *map(moved, fields)]
        offset, *rest = fields
        size = _padded(rest[0] if tag == BYTES else itemsize(rest[0]) * math.prod(rest[1]))
        if offset + size > len(frames):
            raise ValueError("a frame lies outside it")
        parts.append(frames[offset : offset + size])
        nbytes += size
        return [tag, nbytes - size, *rest]

    tree = [LIST, *(moved(items[index]) for index in indexes)]
    return [header_of(tree, has_instances), *parts]


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
