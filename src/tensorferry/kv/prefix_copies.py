"""Copies between one rank's groups and a store. The caller has checked the arguments."""

import contextlib
from typing import NamedTuple

import numpy as np

from tensorferry.handoff.messages import Span
from tensorferry.kv.layout import StateLayout, held_layers, is_encoded, keeps_every_token
from tensorferry.kv.prefix_blocks import Blocks
from tensorferry.kv.prefix_group import StoredGroup, cover, covered, up_to_the_last
from tensorferry.store.client import Store, run_on
from tensorferry.transfer.plan import Numbers

Guard = contextlib.AbstractContextManager[object]
Stages = dict[str, list[range]]  # For each group, those whose stored blocks have our layers.


class Copies(NamedTuple):
    """`groups` has those in which this rank has layers, in the order of `loading_order`."""

    store: Store
    step: int
    groups: dict[str, tuple[StoredGroup, Blocks]]
    guard: Guard

    def save(self, name: str, names: list[str], span: Span) -> int:
        """Returns how many tokens were new."""
        group, blocks = self.groups[name]
        form, table = blocks.form(held_layers(group.layout)), _last(span, group.needed(span.end))

        def gather(places: Numbers, addresses: Numbers) -> None:
            with self.guard:
                blocks.gather(table[places], addresses)

        return group.size * run_on(self.store, group.save, names, span.positions, form, gather)

    def find(self, names: list[str], start: int) -> tuple[int, Stages]:
        """How many steps this rank can load, and from where."""
        ends, found = np.ones(len(names) + 1, bool), {}
        for name, (group, _) in self.groups.items():
            layers, shares, count = held_layers(group.layout), [group.own_share], len(ends) - 1
            found[name] = run_on(self.store, group.find, names[:count], start, layers, shares)
            ends &= covered(found[name], layers, count)
            if loading_order(group) == _WINDOW:
                # Entries before the window of all the tokens may name another request's blocks.
                first = group.needed(len(names) * self.step).start
                usable = np.arange(count * self.step // group.size) >= first
                ends &= group.ends_where(usable, count, start)
            ends = up_to_the_last(ends)
        steps = len(ends) - 1
        return steps, {
            name: cover(found[name], held_layers(group.layout), steps)
            for name, (group, _) in self.groups.items()
        }

    def load(self, names: list[str], spans: dict[str, Span], stages: Stages, start: int) -> int:
        """Returns how many tokens are in place. An eviction meanwhile makes that fewer."""
        stop = end = len(names) * self.step
        has_changed_a_state = False
        for name, (group, _) in self.groups.items():
            order = loading_order(group)
            for stage in stages[name]:
                if order == _FULL or stop == end:
                    stop = min(stop, self._load_stage(name, names, spans[name], stage))
                    has_changed_a_state |= order == _STATE and stop == end
            if order != _FULL and stop < end:  # It is of no use at any other length.
                return 0 if has_changed_a_state else start
        return max(start, stop - stop % self.step)

    def _load_stage(self, name: str, names: list[str], span: Span, stage: range) -> int:
        """Returns the token before which it stopped."""
        group, blocks = self.groups[name]
        needed = group.needed(span.end)
        table = _last(span, needed)
        first, skip = divmod(span.start - needed.start * group.size, group.size)
        if is_encoded(group.layout) or isinstance(group.layout, StateLayout):
            skip = 0

        def scatter(places: Numbers, addresses: Numbers, description: bytes) -> None:
            with self.guard:
                unwanted = skip * (places[0] == first)
                blocks.scatter(table[places], addresses, description, stage, unwanted)

        count = run_on(self.store, group.load, names, stage, first, blocks.form(stage), scatter)
        return (needed.start + count) * group.size


_FULL, _WINDOW, _STATE = range(3)


def loading_order(group: StoredGroup) -> int:
    """Full attention's misses are the cheapest to find, and loading a state destroys another."""
    if isinstance(group.layout, StateLayout):
        return _STATE
    return _FULL if keeps_every_token(group.layout) else _WINDOW


def _last(span: Span, blocks: range) -> Numbers:
    """The table's entries for the blocks that end the span. A state's table is its one slot."""
    return span.blocks[len(span.blocks) - len(blocks) :]
