"""Keeps replaced values for a moment, so that a busy writer cannot starve another node's reader.

That reader asks for the version which the directory gave it, and a writer in a loop has always
replaced that by then. Only keys for which this has just happened are treated so.
"""

from collections.abc import Iterable

from tensorferry.store.arena import Record
from tensorferry.store.contents import Contents
from tensorferry.transfer.reactor import Reactor

_SECONDS = 1


class Grace:
    """Used under the reactor's lock. What it keeps gives way to any write that needs the room."""

    def __init__(self, reactor: Reactor, contents: Contents) -> None:
        self._reactor, self._contents = reactor, contents
        self._chased: set[str] = set()
        self._kept: dict[tuple[str, int], Record] = {}
        contents.on_pressure = self._let_go

    def find(self, key: str, version: int) -> Record | None:
        """A version that is not the current one."""
        if not self._chased:
            self._reactor.call_later(_SECONDS, self._end)
        self._chased.add(key)
        return self._kept.get((key, version))

    def keep(self, keys: Iterable[str]) -> None:
        """These are about to be replaced or removed."""
        for key in self._chased.intersection(keys) if self._chased else ():
            record = self._contents.arena.find(key)
            if record and (key, record.version) not in self._kept:
                self._kept[key, record.version] = record
                self._contents.arena.lend([record.offset])

    def _let_go(self) -> None:
        kept, self._kept = self._kept, {}
        self._contents.arena.take_back(record.offset for record in kept.values())

    def _end(self) -> None:
        self._chased.clear()
        self._let_go()
