"""A small model's tensors, and their shards as a trainer and an engine hold them."""

import numpy as np

from tensorferry import Shard
from tests.support import random_bits

SENTINEL = 0x5A


def model(seed, width=24, layers=3):
    shapes = {"embed.weight": (2 * width + 1, width), "norm.weight": (width,), "step": ()}
    for n in range(layers):
        shapes[f"layers.{n}.up.weight"] = 2 * width, width
        shapes[f"layers.{n}.down.weight"] = width, 2 * width
        shapes[f"layers.{n}.norm.weight"] = (width,)
    return {
        name: random_bits(shape, "u2", [seed, number])
        for number, (name, shape) in enumerate(shapes.items())
    }


def box(array, axis, rank, ranks):
    """Its offset, and the view. As with torch, the last ranks' may be short or empty."""
    size, offset = -(-array.shape[axis] // ranks), [0] * array.ndim
    offset[axis] = start = min(rank * size, array.shape[axis])
    return offset, array[(slice(None),) * axis + (slice(start, start + size),)]


def shard(array, axis, rank, ranks):
    offset, view = box(array, axis, rank, ranks)
    return Shard(view, array.shape, offset)


def fully_sharded(tensors, rank, ranks):
    return {name: shard(a, 0, rank, ranks) if a.ndim else a for name, a in tensors.items()}


def tensor_parallel(tensors, rank, ranks):
    return {
        name: shard(a, int("down" in name), rank, ranks) if a.ndim == 2 else a
        for name, a in tensors.items()
    }


def blank(tensors):
    """Destinations like these, each with memory of its own."""

    def like(array):
        return np.full(array.nbytes, SENTINEL, "u1").view(array.dtype).reshape(array.shape)

    return {
        name: Shard(like(v.tensor), v.shape, v.offset) if isinstance(v, Shard) else like(v)
        for name, v in tensors.items()
    }


def contents(tensors):
    plain = {name: v.tensor if isinstance(v, Shard) else v for name, v in tensors.items()}
    return {name: (array.shape, array.tobytes()) for name, array in plain.items()}


def publish(sync, version, ranks=2, only=None, **options):
    tensors = model(version, **options)
    for rank in range(ranks) if only is None else only:
        sync.publish(version, fully_sharded(tensors, rank, ranks), rank, ranks)
    return tensors


def loads_right(weights, rank=0, ranks=1, **options):
    expected = tensor_parallel(model(weights.version, **options), rank, ranks)
    weights.copy_to(destinations := blank(expected))
    return contents(destinations) == contents(expected)


def nbytes(tensors):
    return sum(len(data) for _, data in contents(tensors).values())
