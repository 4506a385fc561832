"""Sorts a rank's layers into the groups that the hand-off and the prefix cache move.

One of vLLM's groups may have layers that cache unalike, such as a drafter's or an indexer's. Each
kind becomes a group here, and they share vLLM's table.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorferry.integrations.vllm.metadata import NULL_BLOCK, Group, Tables
from tensorferry.kv.cache import Cache, PagedCache, StateCache
from tensorferry.kv.layout import KVLayout, Layout, StateLayout, first_needed, keeps_every_token
from tensorferry.kv.prefix import step_of
from tensorferry.kv.prefix_keys import digest


class LayerKind(NamedTuple):
    """Equal for layers that cache alike. The layouts are those of one such layer."""

    table: int  # The number of vLLM's group.
    block_size: int  # Tokens for each entry of that table.
    handed_off: Layout
    stored: Layout | None
    packing: str  # What else two engines must have in common for a hand-off.


class Layer(NamedTuple):
    """Its tensors have the names that a PagedCache or its StateLayout gives them."""

    kind: LayerKind
    handed_off: dict[str, Any]
    stored: dict[str, Any]


class View:
    """A rank's cache as one of the two jobs sees it."""

    def __init__(self, groups: dict[str, tuple[LayerKind, Cache]], *, is_lone: bool) -> None:
        """A lone group is passed on without its name, as a model with one kind of layer has it."""
        self._groups, self._is_lone = groups, is_lone
        layouts = {name: cache.layout for name, (_, cache) in groups.items()}
        self.step = step_of(layouts)
        self.layouts = self._passed(layouts)
        self.caches = self._passed({name: cache for name, (_, cache) in groups.items()})

    def block_ids(self, tables: Tables, start: int = 0) -> Any:
        return self._passed(
            {
                name: _kernel_blocks(tables[kind.table], kind, cache.layout, start)
                for name, (kind, cache) in self._groups.items()
                if kind.table in tables
            }
        )

    def _passed(self, by_group: dict[str, Any]) -> Any:
        return next(iter(by_group.values())) if self._is_lone else by_group


def _kernel_blocks(table: list[int], kind: LayerKind, layout: Layout, start: int) -> list[int]:
    """A kernel may split vLLM's blocks. From token `start` on, the null block is no block."""
    split = 1 if isinstance(layout, StateLayout) else kind.block_size // layout.block_size
    if split == 1 and keeps_every_token(layout):
        return table
    skipped = 0 if isinstance(layout, StateLayout) else start // kind.block_size
    return [
        -1 if block == NULL_BLOCK and index >= skipped else block * split + part
        for index, block in enumerate(table)
        for part in range(split)
    ]


Stage = dict[str, LayerKind]  # By the name of each layer, in the model's order.


class RankCaches:
    """`gather` returns every pipeline stage's value, in order, given this one's.

    With `needs_zeroing`, vLLM zeroes new blocks, since the bytes that another group has left there
    may read as NaN. It leaves out those that a connector fills.
    """

    def __init__(
        self, layers: dict[str, Layer], gather: Callable[[Stage], list[Stage]], needs_zeroing: bool
    ) -> None:
        members: dict[LayerKind, list[str]] = {}
        for kinds in gather({name: layer.kind for name, layer in layers.items()}):
            for name, kind in kinds.items():
                members.setdefault(kind, []).append(name)
        self.groups = {kind.table: Group(kind.block_size, kind.handed_off) for kind in members}
        self._to_zero = [
            (layer.kind, tensor)
            for layer in layers.values()
            if needs_zeroing and isinstance(layer.kind.handed_off, KVLayout)
            for tensor in layer.handed_off.values()
        ]
        handed_off, stored = {}, {}
        for kind, names in members.items():
            name = f"{names[0]} and {len(names) - 1} more, {digest(names)[:4].hex()}"
            ours = [layers[each] for each in names if each in layers]
            first = next((n for n, each in enumerate(names) if each in layers), 0)
            stage = None if len(ours) == len(names) else range(first, first + len(ours))
            cache = _cache(kind.handed_off, len(names), stage, [each.handed_off for each in ours])
            handed_off[f"{name}, {kind.packing}"] = kind, cache
            if kind.stored:
                tensors = [each.stored for each in ours]
                stored[name] = kind, _cache(kind.stored, len(names), stage, tensors)
        self.handed_off = View(handed_off, is_lone=False)
        self.stored = (
            View(stored, is_lone=len(stored) == 1) if len(stored) == len(members) else None
        )

    def clear_partial_blocks(self, tables: Tables, start: int, stop: int) -> None:
        """Zero the blocks that a transfer of these tokens fills only in part."""
        views = []
        for kind, tensor in self._to_zero:
            split = kind.block_size // kind.handed_off.block_size
            if (first := max(start, first_needed(kind.handed_off, stop))) < stop:
                for token in {first, stop}:
                    index, slot = divmod(token, kind.block_size)
                    if slot:
                        views.append(tensor[tables[kind.table][index] * split :][:split])
        if views:
            torch = sys.modules["torch"]
            with torch.inference_mode():
                torch._foreach_zero_(views)


def _cache(one: Layout, count: int, stage: range | None, layers: list[dict[str, Any]]) -> Cache:
    layout = dataclasses.replace(one, layers=count, stage=stage)
    if isinstance(layout, StateLayout):
        return StateCache(layout, {n: [layer[n] for layer in layers] for n in layout.tensors})
    names = ["keys", "values"][: 2 if layout.value_dim else 1]
    return PagedCache(layout, *([layer[name] for layer in layers] for name in names))
