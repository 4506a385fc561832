"""Which keys have their current value on disk, and which have not. No I/O."""

import bisect
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorferry.node.disk.catalogue import Entry
from tensorferry.node.disk.folder import cost
from tensorferry.node.eviction import Blocks


class Stored(NamedTuple):
    nbytes: int
    version: int
    expires: int
    cache: bool
    item: int = 0  # Its id in the catalogue, and
    cost: int = 0  # the space that it takes.

    @classmethod
    def of(cls, entry: Entry, version: int) -> "Stored":
        space = cost(entry.key, entry.nbytes)
        return cls(entry.nbytes, version, entry.expires, entry.cache, entry.id, space)


class DiskLocations:
    """Used under the reactor's lock. Each key of the store is either `stored` or `unsaved`."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.stored: dict[str, Stored] = {}  # The value may be in memory too.
        self.unsaved: set[str] = set()
        self.unsaved_plain: set[str] = set()  # Those of them that may not be evicted.
        self.last_uses: dict[str, int] = {}  # Of the stored cache values, apart from blocks.
        self.cache_cost = 0  # The space that all stored cache values take.
        self.dead: list[Stored] = []  # Replaced or removed since `take_dead`.
        self.dead_bytes = 0
        self.changes = 0  # Grows with each removal and each dead value.

    def add(self, key: str, stored: Stored, last_use: int) -> None:
        """The key's current value has been written."""
        self.stored[key] = stored
        self.unsaved.discard(key)
        self.unsaved_plain.discard(key)
        if stored.cache:
            self.cache_cost += stored.cost
            if key not in self._blocks:
                self.last_uses[key] = last_use

    def add_dead(self, stored: Stored) -> None:
        self.dead.append(stored)
        self.dead_bytes += stored.cost
        self.changes += 1

    def take_dead(self) -> list[Stored]:
        dead, self.dead, self.dead_bytes = self.dead, [], 0
        return dead

    def was_set(self, keys: Iterable[str], cache: bool) -> None:
        for key in keys:
            if key in self.stored:
                self.add_dead(self.pop(key))
            self.unsaved.add(key)
            (self.unsaved_plain.discard if cache else self.unsaved_plain.add)(key)

    def was_used(self, keys: Iterable[str]) -> None:
        for key in filter(self.last_uses.__contains__, keys):
            self.last_uses[key] = time.monotonic_ns()

    def was_chained(self, keys: Iterable[str]) -> None:
        for key in filter(self.last_uses.__contains__, keys):
            del self.last_uses[key]

    def in_eviction_order(self) -> Iterator[str]:
        """The stored cache values. The caller may `pop` each as it comes."""
        last_use = self.last_uses.__getitem__
        others = sorted(self.last_uses, key=last_use)
        older = bisect.bisect_left(others, self._blocks.cutoff, key=last_use)
        yield from others[:older]
        yield from self._blocks.in_order(self.stored.__contains__)
        yield from others[older:]

    def was_removed(self, keys: Iterable[str]) -> None:
        self.changes += 1
        for key in keys:
            if key in self.stored:
                self.add_dead(self.pop(key))
            self.unsaved.discard(key)
            self.unsaved_plain.discard(key)

    def pop(self, key: str) -> Stored:
        if (stored := self.stored.pop(key)).cache:
            self.last_uses.pop(key, None)
            self.cache_cost -= stored.cost
        return stored
