"""Keeps what a node holds, and what the directory says that it holds, in step."""

import itertools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.node.cluster.directory import lifetime
from tensorferry.node.cluster.outbox import Job, Outbox
from tensorferry.node.cluster.replaced import ReplacedValues
from tensorferry.node.contents import Contents

MAX_JOBS = 256  # In one round trip. The directory keeps as many receipts for a node.
BATCH_KEYS = 1000  # Keys in one operation, where they need not be atomic.

Announces = Callable[[str, int, bool], bool]  # Of a key, its version, and whether it has copies.


@dataclass(eq=False)
class Write:
    """It stays out of sight until the directory has it, so one that fails replaces nothing."""

    reservation: _native.Reservation
    keys: list[str]
    expires: int
    cache: bool
    copies: int
    sizes: list[int]
    is_staged: bool = False  # It is another node's, of which this one is to keep a copy.
    unwanted: set[str] = field(default_factory=set)


class Inventory:
    """Used under the reactor's lock."""

    def __init__(self, contents: Contents, replaced: ReplacedValues, outbox: Outbox) -> None:
        self.writes: dict[str, Write] = {}  # By name: those whose outcome is not known yet.
        self.locks: dict[str, tuple[list[str], bool]] = {}  # By holder: names, and if shared.
        self._contents, self._replaced, self._outbox = contents, replaced, outbox
        self._slots = itertools.count()

    def unlock(self, holder: str) -> None:
        """Even during a join, which may have claimed the locks again already."""
        self.locks.pop(holder, None)
        self._outbox.add_job(Job("unlock", [holder], lambda _: None))

    def updates(self) -> list[Job]:
        """They tell the present state, so they must go ahead of any write still to be sent."""
        keys = self._outbox.take_changed(4 * BATCH_KEYS)
        values = self.describe(keys, lambda *_: False)
        held = {value[0] for value in values}
        jobs = [Job("hold", [values], lambda stale: self.drop_stale(values, stale))] if held else []
        if gone := [key for key in keys if key not in held]:
            jobs.append(Job("release", [gone], lambda _: None))
        return jobs

    def write_arguments(self, name: str, stages: list[tuple[str, str, str]]) -> tuple[Any, ...]:
        """Those of the directory's `write`."""
        write, slot = self.writes[name], next(self._slots) % MAX_JOBS
        facts = write.sizes, lifetime(write.expires, write.copies), write.cache
        return write.keys, *facts, slot, name, stages

    def rejoin(self, receipts: list[str], *, may_be_lost: bool) -> list[str]:
        """End the writes that were in doubt. Returns every key, for a fresh account of them.

        A directory that has lost a write may have had the older value's keepers drop that. So one
        with copies stays in `writes`, to be made again.
        """
        firsts = dict(map(str.split, receipts))
        for name, write in list(self.writes.items()):
            if name in firsts or write.is_staged or not (may_be_lost and write.copies > 1):
                self.end_write(name, int(firsts.get(name, 0)))
        self._outbox.changed.clear()
        return self._contents.keys("", None)

    def describe(self, keys: list[str], announce: Announces) -> list[list[Any]]:
        """Those that are here, as `hold` takes them. A copy that was fetched is never announced."""
        copies = self._contents.arena.copies
        return [
            [
                key,
                str(each.version),
                f"{each.nbytes} {lifetime(each.expires, copies.get(key, 1))}",
                not each.cache,
                bool(each.version & 1 or not each.cache)
                and announce(key, each.version, key in copies),
            ]
            for key, each in zip(keys, self._contents.look_up(keys), strict=True)
            if each
        ]

    def drop_stale(self, values: list[list[Any]], places: list[int] | Exception) -> None:
        if not isinstance(places, Exception):
            stale = ((values[place][0], [int(values[place][1])]) for place in places)
            self._outbox.add_changed(self.drop(stale))

    def drop(self, versions: Iterable[tuple[str, Container[int]]]) -> list[str]:
        """Remove those that are here at one of their versions. The directory knows."""
        wanted = list(versions)
        found = self._contents.look_up([key for key, _ in wanted])
        pairs = zip(wanted, found, strict=True)
        keys = [key for (key, stale), each in pairs if each and each.version in stale]
        if keys:
            self._replaced.keep(keys)
            self._contents.remove(keys)
        for key in keys:
            self._outbox.changed.pop(key, None)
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
            self._contents.arena.index.discard(write.reservation)
            return None
        self._replaced.keep(write.keys)
        count = len(write.keys)
        versions, expiries = list(range(first, first + 2 * count, 2)), [write.expires] * count
        if write.is_staged:  # It may have been replaced or deleted since, which `hold` will tell.
            self._outbox.add_changed(write.keys)
        try:
            self._contents.publish_each(
                write.reservation,
                write.keys,
                versions,
                expiries,
                write.cache,
                [write.copies] * count,
            )
        except StoreFull as error:
            self._contents.remove(write.keys)
            return error
        if write.unwanted:
            self._contents.remove(list(write.unwanted))
        return None
