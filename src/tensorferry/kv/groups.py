"""Groups: the layers of a model that cache alike, and so share a block table. No I/O."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tensorferry.arguments import integer
from tensorferry.handoff.messages import MAX_TABLES
from tensorferry.handoff.ranks import Rank
from tensorferry.kv.geometry import Geometry, shards_of
from tensorferry.kv.heads import entries_of, serves
from tensorferry.kv.layout import held_layers
from tensorferry.tensors.shard import Shard

UNNAMED = ""  # The group of a cache that was passed without a dict.

_T = TypeVar("_T")


def by_name(given: _T | Mapping[str, _T]) -> dict[str, _T]:
    """In the order in which every rank numbers them."""
    if not isinstance(given, Mapping):
        return {UNNAMED: given}
    if not all(isinstance(name, str) and name for name in given):
        raise TypeError(f"Groups are named by text that is not empty, and these by {list(given)}.")
    if not 0 < len(given) <= MAX_TABLES:
        raise ValueError(f"A cache has 1 to {MAX_TABLES} groups, not {len(given)}.")
    return dict(sorted(given.items()))


class Groups:
    """One rank's. Group n has a request's table n, and layers are numbered through all groups."""

    def __init__(self, geometries: dict[str, Geometry]) -> None:
        self.geometries = geometries
        layouts = [geometry.layout for geometry in geometries.values()]
        *firsts, total = itertools.accumulate((layout.layers for layout in layouts), initial=0)
        self.first_layers = dict(zip(geometries, firsts, strict=True))
        if len(places := {(layout.tp_rank, layout.tp_size) for layout in layouts}) > 1:
            raise ValueError(f"All groups need one tp_rank and tp_size, not {sorted(places)}.")
        held = sum(1 << layer for name in geometries for layer in self.layers_of(name))
        self.rank = Rank(*places.pop(), (1 << total) - 1 - held, total)
        self._lone_layers = self.layers_of(UNNAMED) if UNNAMED in geometries else range(0)

    def __str__(self) -> str:
        layouts = {name: geometry.layout for name, geometry in self.geometries.items()}
        return str(layouts.get(UNNAMED, layouts))

    def layers_of(self, name: str) -> range:
        """The numbers of those that this rank holds."""
        first, held = self.first_layers[name], held_layers(self.geometries[name].layout)
        return range(first + held.start, first + held.stop)

    def shards(self, wanted: Callable[[int, int], bool] = lambda layer, heads: True) -> list[Shard]:
        return [
            shard
            for table, (name, geometry) in enumerate(self.geometries.items())
            for shard in shards_of(geometry, table, self.first_layers[name], wanted)
        ]

    def is_served_by(self, sender: Rank) -> bool:
        return any(
            any(not sender.absent_layers >> layer & 1 for layer in self.layers_of(name))
            and any(
                serves(sender, self.rank, heads)
                for entry in entries_of(geometry.layout).values()
                for heads, _ in entry.segments
            )
            for name, geometry in self.geometries.items()
        )

    def find_layer(self, layer: Any) -> tuple[str, int]:
        """The group and the number of a caller's `layer`, which this rank must hold."""
        if type(layer) is int and layer in self._lone_layers:  # This runs for each layer's write.
            return UNNAMED, layer
        if UNNAMED in self.geometries:
            name, index = UNNAMED, layer
        elif isinstance(layer, tuple | list) and len(layer) == 2 and isinstance(layer[0], str):
            name, index = layer
            self._check_names([name])
        else:
            raise TypeError(f"This cache has groups, so layer is (group, index), not {layer!r}.")
        if not (held := held_layers(self.geometries[name].layout)):
            raise ValueError(f"This rank's stage has no layer of group {name!r}.")
        return name, self.first_layers[name] + integer("layer", index, held.start, held.stop - 1)

    def layer_number(self, layer: Any) -> int:
        return self.find_layer(layer)[1]

    def tables(self, block_ids: Any) -> Mapping[str, Any]:
        """A caller's `block_ids`, by group. Some may be left out."""
        if UNNAMED in self.geometries:
            return {UNNAMED: block_ids}
        if not isinstance(block_ids, Mapping):
            raise TypeError(
                f"block_ids must be a dict with a table for each of {list(self.geometries)}, "
                f"not {type(block_ids).__name__}."
            )
        self._check_names(block_ids)
        return block_ids

    def _check_names(self, names: Any) -> None:
        for name in names:
            if name not in self.geometries:
                raise ValueError(f"There is no group {name!r}, only {list(self.geometries)}.")
