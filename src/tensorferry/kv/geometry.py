"""Where a cache's bytes lie, in the form that peers exchange, and as shards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tensorferry.kv.heads import entries_of
from tensorferry.kv.layout import KVLayout, Layout, held_layers, is_encoded
from tensorferry.tensors.dtypes import itemsize
from tensorferry.tensors.shard import UNBOUNDED, Paging, Shard


class Location(NamedTuple):
    """Where one layer's tensor lies. Strides are in bytes, for block, token and entry axes."""

    region: int
    offset: int
    strides: tuple[int, ...]


class Part(NamedTuple):
    """Keys, values, the scales of either, or one tensor of a state."""

    dtype: str
    layers: list[Location]  # Those of this rank's stage.


@dataclass(frozen=True)
class Geometry:
    """All that a peer needs in order to find a cache's bytes within its regions."""

    layout: Layout
    blocks: int
    parts: dict[str, Part]


def tokens_in_block(layout: Layout) -> int:
    """A state's slot is a block that never ends, in which all tokens have the same place."""
    return layout.block_size if isinstance(layout, KVLayout) else len(UNBOUNDED)


def shards_of(
    geometry: Geometry,
    table: int = 0,
    first_layer: int = 0,
    wanted: Callable[[int, int], bool] = lambda layer, heads: True,
) -> list[Shard]:
    """Each segment of a layer's tensor is a tensor of [token, *entry], and a rank has a box.

    Layers are numbered from `first_layer`. `wanted` gets that number, and the segment's heads.
    """
    layout, shards = geometry.layout, []
    entries, size, whole = entries_of(layout), tokens_in_block(layout), is_encoded(layout)
    for index, layer in enumerate(first_layer + each for each in held_layers(layout)):
        for name, part in geometry.parts.items():
            shape, _, axis, segments = entries[name]
            region, offset, (block_stride, *strides) = part.layers[index]
            paging, box = Paging(size, block_stride, geometry.blocks, whole), [*map(range, shape)]
            for number, (heads, elements) in enumerate(segments):
                box[axis] = elements
                if wanted(layer, heads):
                    place = itemsize(part.dtype), region, offset, tuple(strides), paging
                    shards.append(
                        Shard(f"{name}/{number}", (UNBOUNDED, *box), *place, layer, table)
                    )
                offset += len(elements) * strides[1 + axis]
    return shards
