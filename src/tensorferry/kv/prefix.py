"""`PrefixCache`: the KV blocks and states of prompts' prefixes, as evictable values of a store."""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry.arguments import integer
from tensorferry.handoff.messages import NO_SPAN, Span
from tensorferry.kv import prefix_keys
from tensorferry.kv.cache import Cache, grouped
from tensorferry.kv.geometry import Geometry
from tensorferry.kv.groups import Groups, by_name
from tensorferry.kv.layout import (
    Layout,
    StateLayout,
    first_needed,
    held_layers,
    keeps_every_token,
)
from tensorferry.kv.memory import GroupedMemory
from tensorferry.kv.prefix_blocks import Blocks
from tensorferry.kv.prefix_copies import Copies, Guard, loading_order
from tensorferry.kv.prefix_group import StoredGroup, covered, up_to_the_last
from tensorferry.kv.prefix_keys import Hashes
from tensorferry.kv.selection import MAX_BLOCKS, integers, span_of, table_of
from tensorferry.store.client import Store, run_on


class PrefixCache:
    """One rank's whole blocks, shared through `store`. Thread-safe.

    `cache` is a cache or a dict of groups, or just their layouts where only `match` is needed. In
    every call, `hashes` may stand in for `tokens`, with an entry for each block; where block sizes
    differ, for each of their least common multiple. Prefixes with different salts never meet.
    On a GPU, a copy comes after the work queued on `stream`, or on the framework's current one.
    """

    def __init__(
        self,
        store: Store,
        cache: Cache | Layout | Mapping[str, Cache] | Mapping[str, Layout],
        *,
        model: str,
        version: str | None = None,
    ) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"Expected a Store, not {type(store).__name__}.")
        if not (isinstance(model, str) and isinstance(version, str | None)):
            raise TypeError("model must be a str, and version a str or None.")
        self.cache = cache
        self._store, self._model, self._version = store, model, version
        self._memory: GroupedMemory | None = None
        given: dict[str, Any] = by_name(cache)
        if all(isinstance(each, Layout) for each in given.values()):
            self._groups = Groups({name: Geometry(each, 0, {}) for name, each in given.items()})
        else:
            self._memory = grouped(cache)  # type: ignore[arg-type]
            self._groups = self._memory.groups
        geometries = self._groups.geometries
        layouts = {name: geometry.layout for name, geometry in geometries.items()}
        self._step = step = step_of(layouts)
        stored = [(n, StoredGroup(model, version, each, n, step)) for n, each in layouts.items()]
        self._stored = dict(sorted(stored, key=lambda named: loading_order(named[1])))
        held = {
            name: (group, Blocks(geometries[name], self._memory.regions))
            for name, group in self._stored.items()
            if self._memory and geometries[name].parts
        }
        self._copies = Copies(store, step, held, contextlib.nullcontext())

    def __repr__(self) -> str:
        version = "" if self._version is None else f" at version {self._version!r}"
        return f"<PrefixCache of {self._model!r}{version} in {self._store.address!r}>"

    def match(
        self, tokens: Any = None, *, salt: str | bytes | None = None, hashes: Hashes | None = None
    ) -> int:
        """The longest prefix from which every group of every rank can go on. No side effect."""
        names = prefix_keys.chain(tokens, hashes, salt, self._step)
        ends = np.ones(len(names) + 1, bool)
        for group in self._stored.values():
            layers, count = range(group.layout.layers), len(ends) - 1
            found = run_on(self._store, group.find, names[:count], 0, layers, group.all_shares)
            ends = up_to_the_last(ends & covered(found, layers, count))
        return (len(ends) - 1) * self._step

    def save(
        self,
        tokens: Any = None,
        block_ids: Any = None,
        *,
        start: int = 0,
        salt: str | bytes | None = None,
        hashes: Hashes | None = None,
        stream: object = None,
    ) -> int:
        """Store whole blocks, from the one with token `start`. Returns how many tokens were new.

        `block_ids` is the request's block table from token 0. Groups that it leaves out are not
        saved. Windows and states are those at the end of `tokens`, whatever `start` is.
        """
        memory, names, start = self._prepare(tokens, hashes, salt, start, stream)
        end, tables = len(names) * self._step, self._groups.tables(block_ids)
        length = end if tokens is None else len(integers("tokens", tokens, stream))
        spans = {}
        for name in filter(tables.__contains__, self._copies.groups):
            group, ids = self._stored[name], table_of(tables, name, stream)
            _check_end(group.layout, name, length, end)
            first = start - start % group.size if keeps_every_token(group.layout) else 0
            spans[name] = span_of(self._groups.geometries[name], ids, first, end, name)
        with self._copies.guard:
            queued = memory.begin_read(self._in_order(spans), stream)
        if queued:
            queued.synchronize()
        return max((self._copies.save(name, names, spans[name]) for name in spans), default=0)

    def load(
        self,
        tokens: Any = None,
        block_ids: Any = None,
        *,
        start: int = 0,
        salt: str | bytes | None = None,
        hashes: Hashes | None = None,
        stream: object = None,
    ) -> int:
        """Fill in what is stored from `start` on. Returns how many leading tokens are now in place.

        An eviction may make that fewer than `match` gave. No other token is written. Windows and
        states are those at the point where it stops. It uses no table entry before the window at
        the end of `tokens`, so with a window, pass just as many as `match` gave.
        """
        memory, names, skipped = self._prepare(tokens, hashes, salt, start, stream)
        if memory.unwritable:
            raise ValueError(f"Cannot load into this cache, because {memory.unwritable}.")
        given, geometries = self._groups.tables(block_ids), self._groups.geometries
        tables = {name: table_of(given, name, stream) for name in self._copies.groups}

        def spans_to(end: int) -> dict[str, Span]:
            return {
                name: span_of(geometries[name], ids, skipped, end, name, to_write=True)
                for name, ids in tables.items()
            }

        spans = spans_to(len(names) * self._step)  # Refuses wrong tables, whatever is stored.
        steps, stages = self._copies.find(names, skipped)
        if (end := steps * self._step) <= skipped:
            return int(start)
        if steps < len(names):
            spans = spans_to(end)
        writing = memory.begin_write(stream)
        if writing.after:
            writing.after.synchronize()
        stop = self._copies.load(names[:steps], spans, stages, skipped)
        if stop > skipped:
            with self._copies.guard:
                writing.flush(self._in_order(spans if stop == end else spans_to(stop)))
        return stop

    def clear(self) -> int:
        """Delete every rank's blocks of this model, version and layout. Returns how many."""
        return sum(run_on(self._store, group.clear) for group in self._stored.values())

    def _prepare(
        self,
        tokens: Any,
        hashes: Hashes | None,
        salt: str | bytes | None,
        start: int,
        stream: object,
    ) -> tuple[GroupedMemory, list[str], int]:
        if self._memory is None:
            raise ValueError("This PrefixCache has only a layout, so it can only match.")
        names = prefix_keys.chain(tokens, hashes, salt, self._step, stream)
        start = integer("start", start, 0, MAX_BLOCKS * self._step)
        return self._memory, names, min(start, len(names) * self._step)

    def _in_order(self, spans: dict[str, Span]) -> list[Span]:
        return [spans.get(name, NO_SPAN) for name in self._groups.geometries]


def step_of(layouts: Mapping[str, Layout]) -> int:
    """The tokens from one prefix that can be stored to the next."""
    return math.lcm(*(layout.block_size for layout in layouts.values()))


def guarded(prefixes: PrefixCache, guard: Guard) -> PrefixCache:
    """One that touches the cache's memory only within `guard`, which raises in order to stop it."""
    other = copy.copy(prefixes)
    other._copies = prefixes._copies._replace(guard=guard)
    return other


def block_keys(prefixes: PrefixCache, group: str, hashes: Hashes) -> list[str]:
    """For each of the hashes, the key of this rank's last block of a group with every token."""
    stored, step = prefixes._stored[group], prefixes._step
    names, stage = prefix_keys.chain(None, hashes, None, step), held_layers(stored.layout)
    keys = stored.keys(names, len(names) * step, stage)
    return keys[step // stored.size - 1 :: step // stored.size]


def _check_end(layout: Layout, group: str, length: int, end: int) -> None:
    """The caller vouches only for the window or state at the end of its tokens."""
    if end and first_needed(layout, end) < first_needed(layout, length):
        what = "state" if isinstance(layout, StateLayout) else "window"
        whose = f"The {what} of group {group!r}" if group else f"The {what}"
        raise ValueError(
            f"{whose} after {length} tokens cannot be stored, since the last whole block ends at "
            f"{end}. Pass the first {end} tokens, while the cache has the {what} that follows them."
        )
