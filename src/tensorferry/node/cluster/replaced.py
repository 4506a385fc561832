"""Keeps replaced values for a moment, so that a busy writer cannot starve another node's reader.

That reader asks for the version which the directory gave it, and a writer in a loop has always
replaced that by then. Only keys for which this has just happened are treated so.
"""

from collections.abc import Iterable

from tensorferry.net.reactor import Reactor
from tensorferry.node.arena import Arena, Record

_SECONDS = 1


class ReplacedValues:
    """Used under the reactor's lock. What it keeps gives way to any write that needs the room."""

    def __init__(self, reactor: Reactor, arena: Arena) -> None:
        self._reactor, self._arena = reactor, arena
        self._contended: set[str] = set()
        self._kept: dict[tuple[str, int], Record] = {}

    def find(self, key: str, version: int) -> Record | None:
        """A version that is not the current one."""
        if not self._contended:
            self._reactor.call_later(_SECONDS, self._end)
        self._contended.add(key)
        return self._kept.get((key, version))

    def keep(self, keys: Iterable[str]) -> None:
        """These are about to be replaced or removed."""
        for key in self._contended.intersection(keys) if self._contended else ():
            record = self._arena.find(key)
            if record and (key, record.version) not in self._kept:
                self._kept[key, record.version] = record
                self._arena.lend([record.offset])

    def release_all(self) -> None:
        kept, self._kept = self._kept, {}
        self._arena.take_back(record.offset for record in kept.values())

    def _end(self) -> None:
        self._contended.clear()
        self.release_all()
