"""Keeps what a node holds, and what the directory says that it holds, in step."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.store.cluster.grace import Grace
from tensorferry.store.contents import Contents

MAX_JOBS = 256  # In one round trip. The directory keeps as many receipts for a node.
STEP = 1000  # Keys in one operation, where they need not be atomic.


class Job(NamedTuple):
    """`then` runs under the reactor's lock, with the operation's result or its error."""

    operation: str
    args: Sequence[Any]
    then: Callable[[Any], None]


@dataclass(eq=False)
class Write:
    """It stays out of sight until the directory has it, so one that fails replaces nothing."""

    reservation: _native.Reservation
    keys: list[str]
    expires: int
    cache: bool
    unwanted: set[str] = field(default_factory=set)


class Holdings:
    """Used under the reactor's lock. `on_change` tells that there are `chores`."""

    def __init__(self, contents: Contents, grace: Grace, on_change: Callable[[], None]) -> None:
        self.writes: dict[str, Write] = {}  # By name: those whose outcome is not known yet.
        self._contents, self._grace, self._on_change = contents, grace, on_change
        self._changed: dict[str, None] = {}
        contents.on_drop = self.note

    def note(self, keys: Iterable[str]) -> None:
        """These keys have come or gone here, and the directory does not know."""
        self._changed |= dict.fromkeys(keys)
        if self._changed:
            self._on_change()

    def chores(self) -> list[Job]:
        """They tell the present state, so they must go ahead of any write still to be sent."""
        keys = list(itertools.islice(self._changed, 4 * STEP))
        for key in keys:
            del self._changed[key]
        self.note(())
        values = self.describe(keys, lambda _: False)
        held = {value[0] for value in values}
        jobs = [Job("hold", [values], lambda stale: self.drop_stale(values, stale))] if held else []
        if gone := [key for key in keys if key not in held]:
            jobs.append(Job("release", [gone], lambda _: None))
        return jobs

    def begin_again(self, receipts: list[str]) -> list[str]:
        """End the writes that were in doubt. Returns every key, for a fresh account of them."""
        firsts = dict(map(str.split, receipts))
        for name in list(self.writes):
            self.end_write(name, int(firsts.get(name, 0)))
        self._changed.clear()
        return self._contents.keys("", None)

    def describe(self, keys: list[str], announce: Callable[[str], bool]) -> list[list[Any]]:
        """Those that are here, as the directory's `hold` takes them. No copy is announced."""
        return [
            [
                key,
                str(each.version),
                f"{each.nbytes} {each.expires}",
                not each.cache,
                bool(each.version & 1 or not each.cache) and announce(key),
            ]
            for key, each in zip(keys, self._contents.look_up(keys), strict=True)
            if each
        ]

    def drop_stale(self, values: list[list[Any]], places: list[int] | Exception) -> None:
        if not isinstance(places, Exception):
            self.note(self.drop((values[place][0], int(values[place][1])) for place in places))

    def drop(self, versions: Iterable[tuple[str, int | None]]) -> list[str]:
        """Remove those that are here at that version, or at any for None. The directory knows."""
        wanted = list(versions)
        found = self._contents.look_up([key for key, _ in wanted])
        pairs = zip(wanted, found, strict=True)
        keys = [key for (key, version), each in pairs if each and version in (None, each.version)]
        if keys:
            self._grace.keep(keys)
            self._contents.remove(keys)
        for key in keys:
            self._changed.pop(key, None)
        return keys

    def discard(self, keys: list[str]) -> None:
        """Remove this node's own values, even those whose writes are still under way."""
        self._contents.remove(keys)
        for write in self.writes.values():
            write.unwanted |= set(write.keys).intersection(keys)

    def end_write(self, name: str, first: int) -> StoreFull | None:
        """Publish it with versions from `first`, or discard it if that is 0."""
        write = self.writes.pop(name)
        if not first:
            self._contents.arena.shelf.discard(write.reservation)
            return None
        self._grace.keep(write.keys)
        count = len(write.keys)
        versions, expiries = list(range(first, first + 2 * count, 2)), [write.expires] * count
        try:
            self._contents.publish_each(
                write.reservation, write.keys, versions, expiries, write.cache
            )
        except StoreFull as error:
            self._contents.remove(write.keys)
            return error
        if write.unwanted:
            self._contents.remove(list(write.unwanted))
        return None
