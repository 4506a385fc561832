"""Tells cache-aware routers which blocks the prefix cache has, as vLLM's KV events.

The node tells nobody of an eviction, so the blocks that were announced are checked in turn.
"""

import functools
import itertools
import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, Protocol

from tensorferry.integrations.vllm.lookups import Lookups
from tensorferry.integrations.vllm.saves import Saved
from tensorferry.kv.groups import by_name
from tensorferry.kv.layout import Layout, held_layers, keeps_every_token
from tensorferry.kv.prefix import PrefixCache, block_keys, step_of
from tensorferry.store import chains
from tensorferry.store.client import Store, run_on

_MAX_BLOCKS = 1 << 20  # Past it, the oldest are announced as removed.
_CHECK_SECONDS = 1
_CHECK_BLOCKS = 4096


class EventFormat(Protocol):
    """vLLM's events for its first group of full attention."""

    block_size: int

    def hashes(self, request: Any, count: int) -> list[Hashable]:
        """vLLM's own, of up to `count` leading blocks."""

    def stored(self, request: Any, hashes: list[Hashable], first: int) -> Any:
        """For the blocks from `first` on."""

    def removed(self, hashes: list[Hashable]) -> Any: ...


class Events:
    """Used on the scheduler's thread. What has been announced belongs to the lookups' thread."""

    def __init__(
        self, form: EventFormat, store: Store, lookups: Lookups, layouts: Layout | dict[str, Layout]
    ) -> None:
        self._format, self._store, self._lookups = form, store, lookups
        named: dict[str, Layout] = by_name(layouts)
        full = [name for name, layout in named.items() if keeps_every_token(layout)]
        self._group = max(full, key=lambda name: len(held_layers(named[name])))
        self._step = step_of(named)
        self._announced: dict[Hashable, str] = {}  # Each block's key, the longest unchecked first.
        self._events: deque[Any] = deque()
        self._latest: Future[Any] | None = None
        self._version: str | None = None
        self._checked = time.monotonic()

    @property
    def are_pending(self) -> bool:
        return bool(self._latest and not self._latest.done()) or bool(self._events)

    def on_stored(self, saved: Saved, stop: int) -> None:
        self._version = saved.version
        announce = functools.partial(self._announce, saved, stop, self._announced, self._events)
        self._latest = self._lookups.run(saved.version, announce)

    def take(self) -> list[Any]:
        if self._announced and time.monotonic() > self._checked + _CHECK_SECONDS:
            self._checked = time.monotonic()
            check = functools.partial(self._check, self._announced, self._events)
            self._latest = self._lookups.run(self._version, check)
        return [self._events.popleft() for _ in range(len(self._events))]

    def forget(self) -> None:
        """vLLM is resetting its cache, after which the blocks are announced afresh."""
        announced, self._announced, self._events = self._announced, {}, deque()
        if announced:
            self._events.append(self._format.removed(list(announced.copy())))

    def _announce(
        self,
        saved: Saved,
        stop: int,
        announced: dict[Hashable, str],
        events: deque[Any],
        prefixes: PrefixCache,
    ) -> None:
        size, step = self._format.block_size, self._step
        keys = block_keys(prefixes, self._group, saved.hashes.up_to(stop))
        stored = run_on(self._store, chains.leading, keys) * step
        hashes = self._format.hashes(saved.request, stored // size)
        first = next((n for n, each in enumerate(hashes) if each not in announced), len(hashes))
        for number in range(first, len(hashes)):
            announced[hashes[number]] = keys[((number + 1) * size - 1) // step]
        if first < len(hashes):
            events.append(self._format.stored(saved.request, hashes, first))
        if excess := list(itertools.islice(announced, max(0, len(announced) - _MAX_BLOCKS))):
            for each in excess:
                del announced[each]
            events.append(self._format.removed(excess))

    def _check(self, announced: dict[Hashable, str], events: deque[Any], _: PrefixCache) -> None:
        hashes = list(itertools.islice(announced, _CHECK_BLOCKS))
        found = run_on(self._store, chains.present, [announced[each] for each in hashes])
        for each, is_present in zip(hashes, found, strict=True):
            key = announced.pop(each)
            if is_present:
                announced[each] = key
        if gone := [each for each in hashes if each not in announced]:
            events.append(self._format.removed(gone))
