"""The public `Shard`: a caller's tensor, and its place in a larger one. Also a DTensor's shards."""

import functools
import itertools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorferry.arguments import integer
from tensorferry.tensors.shard import Box

Axes = tuple[int, ...]
Position = tuple[Axes, Axes]  # The whole tensor's shape, and a shard's offset in it.


class Shard:
    """`tensor` is the box at `offset` of a whole tensor of `shape`. It may be empty or strided."""

    __slots__ = ("_position", "tensor")

    def __init__(self, tensor: Any, shape: Iterable[int], offset: Iterable[int]) -> None:
        if not hasattr(tensor, "shape") or is_dtensor(tensor):
            raise TypeError(f"A Shard takes a plain tensor, not a {type(tensor).__name__}.")
        self.tensor = tensor
        self._position = _shared((_axes("shape", shape), _axes("offset", offset)))
        box_at(self._position, tuple(tensor.shape))

    @property
    def shape(self) -> Axes:
        return self._position[0]

    @property
    def offset(self) -> Axes:
        return self._position[1]

    def __repr__(self) -> str:
        return f"<Shard {tuple(self.tensor.shape)} at {self.offset} of {self.shape}>"


def _axes(name: str, values: Iterable[int]) -> Axes:
    if not isinstance(values, Iterable):
        raise TypeError(f"A Shard's {name} must have an integer for each axis, not be {values!r}.")
    return tuple([integer(f"A Shard's {name}", value, 0, 1 << 62) for value in values])


@functools.lru_cache(maxsize=4096)
def _shared(position: Position) -> Position:
    """Equal positions are mostly one object, so that many shards are told apart quickly."""
    return position


@functools.lru_cache(maxsize=4096)
def box_at(position: Position, extent: Axes) -> Box:
    shape, offset = position
    if not len(shape) == len(offset) == len(extent) or any(
        start + count > length for start, count, length in zip(offset, extent, shape, strict=True)
    ):
        raise ValueError(f"A shard of shape {extent} at {offset} does not lie within {shape}.")
    return tuple(range(at, at + count) for at, count in zip(offset, extent, strict=True))


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_shards(dtensor: Any) -> list[Shard]:
    """Views of what this rank holds: one box, several for a strided sharding, or none."""
    mesh, splits = dtensor.device_mesh, tuple(map(_split, dtensor.placements))
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    local = dtensor._local_tensor
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.wait()
    shards = []
    for position, part in _boxes(dtensor.shape, local.shape, splits, mesh.shape, *coordinate):
        shards.append(shard := Shard.__new__(Shard))  # Its checks would take most of the time.
        shard.tensor, shard._position = local.detach()[part] if part else local, position
    return shards


@functools.lru_cache(maxsize=1024)
def _boxes(
    shape: Axes, held: Axes, splits: tuple[tuple[int, int] | None, ...], mesh: Axes, *place: int
) -> list[tuple[Position, tuple[slice, ...] | None]]:
    """Each box's position, and its part of the local tensor, or None for all of that."""
    shape, held = tuple(shape), tuple(held)
    runs = _runs(shape, [(*each, mesh[n], place[n]) for n, each in enumerate(splits) if each])
    if held != (extent := tuple(sum(n for *_, n in r) for r in runs)):
        raise ValueError(
            f"its placements give this rank a shard of shape {extent}, but it holds {held}. "
            "Pass a Shard with the true offset."
        )
    boxes = []
    for box in itertools.product(*runs):
        is_all = tuple(count for *_, count in box) == held
        part = None if is_all else tuple(slice(at, at + count) for _, at, count in box)
        boxes.append((_shared((shape, tuple(start for start, _, _ in box))), part))
    return boxes


def _split(placement: Any) -> tuple[int, int] | None:
    """The axis that it shards, and the number of stretches that are each dealt to all ranks."""
    kind = type(placement).__name__
    if placement.is_partial():
        raise ValueError(
            f"it is a DTensor with the placement Partial ({placement!r}), so each rank holds only "
            "a term of its values. Reduce it with .redistribute() first."
        )
    if kind not in ("Replicate", "Shard", "_StridedShard"):
        raise ValueError(f"it is a DTensor with the unknown placement {kind}. Pass Shards instead.")
    return None if kind == "Replicate" else (placement.dim, getattr(placement, "split_factor", 1))


def _runs(shape: Axes, splits: list[tuple[int, int, int, int]]) -> list[list[tuple[int, int, int]]]:
    """For each axis, the stretches that a rank holds: their global start, local start and length.

    Each split is an axis, its stretches, the number of ranks, and this one's place among them.
    """
    held = [np.arange(length) for length in shape]
    for axis, stretches, ranks, rank in splits:
        parts = [_chunk(_chunk(held[axis], stretches, n), ranks, rank) for n in range(stretches)]
        held[axis] = np.concatenate(parts)
    runs = []
    for indexes in held:
        edges = [0, *(np.flatnonzero(np.diff(indexes) != 1) + 1).tolist(), len(indexes)]
        runs.append([(int(indexes[a]) if b else 0, a, b - a) for a, b in itertools.pairwise(edges)])
    return runs


def _chunk(indexes: Any, count: int, number: int) -> Any:
    """As `torch.chunk`: the first chunks are of one size, and the last may be short or empty."""
    size = -(-len(indexes) // count)
    return indexes[number * size : (number + 1) * size]
