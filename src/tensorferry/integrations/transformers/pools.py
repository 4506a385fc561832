"""Where each layer of a model's cache lies in a pool, or in a dict of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorferry.errors import LayoutMismatch
from tensorferry.integrations.transformers import blocks, layers
from tensorferry.kv.cache import Cache, StateCache
from tensorferry.kv.groups import UNNAMED, by_name
from tensorferry.kv.layout import Layout, StateLayout, held_layers

Pool = Cache | Mapping[str, Cache]


class Place(NamedTuple):
    """One layer's keys and values, or its state."""

    number: int  # Among the model's layers.
    group: str
    position: int  # Among the group's.
    pool: Any

    @property
    def is_state(self) -> bool:
        return isinstance(self.pool, StateCache)

    @property
    def layer(self) -> int | tuple[str, int]:
        """As `write_cache` takes it."""
        return (self.group, self.position) if self.group else self.position

    def write_tokens(self, block_ids: Any, end: int, keys: Any, values: Any) -> None:
        blocks.write_tokens(self.pool, self.position, self._table(block_ids), end, keys, values)

    def write_state(self, block_ids: Any, layer: Any) -> None:
        slot, state = blocks.slot_of(self.pool, self._table(block_ids)), layers.state_of(layer)
        if state.keys() != self.pool.tensors.keys():
            raise mismatch(self.pool.layout)
        for name, tensors in self.pool.tensors.items():
            blocks.write_state(tensors[self.position], slot, state[name])

    def fill(self, layer: Any, block_ids: Any, end: int, device: Any) -> None:
        """Copy into the model's empty layer what it needs to go on after `end` tokens."""
        table = self._table(block_ids)
        if not self.is_state:
            keys, values = blocks.read_tokens(self.pool, self.position, table, end)
            layers.set_tokens(layer, keys.to(device), values.to(device), end)
        elif end:
            slot = blocks.slot_of(self.pool, table)
            state = {
                name: blocks.read_state(tensors[self.position], slot).to(device)
                for name, tensors in self.pool.tensors.items()
            }
            layers.set_state(layer, state, end)

    def _table(self, block_ids: Any) -> Any:
        if not self.group:
            return block_ids
        if not isinstance(block_ids, Mapping) or self.group not in block_ids:
            raise ValueError(f"block_ids must be a dict with a table for group {self.group!r}.")
        return block_ids[self.group]


def places_of(cache: Any, pool: Pool) -> list[Place]:
    pools: dict[str, Cache] = by_name(pool)
    groups = {UNNAMED: list(range(len(cache.layers)))}
    if UNNAMED not in pools and (groups := layers.groups_of(cache)).keys() != pools.keys():
        raise LayoutMismatch(
            f"This model's groups are {sorted(groups)}, not {list(pools)}. Use layouts_of(model)."
        )
    for name, numbers in groups.items():
        if not _fits(pools[name].layout, name, [cache.layers[number] for number in numbers]):
            raise mismatch(pools[name].layout)
    return [
        Place(number, name, position, pools[name])
        for name, numbers in groups.items()
        for position, number in enumerate(numbers)
    ]


def _fits(layout: Layout, group: str, cached: list[Any]) -> bool:
    if held_layers(layout) != range(len(cached)) or layout.layers != len(cached):
        return False
    if isinstance(layout, StateLayout) != (group == layers.STATE):
        return False
    return isinstance(layout, StateLayout) or (
        layout.chunk is None and all(layout.window in (None, layers.window_of(c)) for c in cached)
    )


def mismatch(layout: Layout) -> LayoutMismatch:
    return LayoutMismatch(
        f"{layout} is not this model's layout. Use layout_of(model) or layouts_of(model)."
    )
