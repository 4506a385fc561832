"""A ledger as it was at one moment, to be read a page at a time while it changes. No I/O.

Nothing is copied at the start but the rows' ids. The ledger shows a snapshot each row, and each
group, before it changes.
"""

import copy
from collections.abc import Iterable, Mapping

from tensorferry.node.queues.records import Group, Row


class Snapshot:
    def __init__(self, rows: Mapping[int, Row], left_out: Iterable[int], next_pack: int) -> None:
        self.left_out = set(left_out)
        self.garbage: list[int] = []  # Packs that the ledger has freed, but that this may need.
        self._rows, self._next_pack = rows, next_pack
        self._unread = list(rows)
        self._unread.reverse()
        self._earlier_rows: dict[int, Row] = {}
        self._earlier_joined: dict[int, int] = {}

    def keep_rows(self, rows: list[Row]) -> None:
        if self._unread:
            first, last, earlier = self._unread[-1], self._unread[0], self._earlier_rows
            for row in rows:
                if first <= row.id <= last and row.id not in earlier:
                    earlier[row.id] = copy.copy(row)

    def keep_group(self, group: Group) -> None:
        if self._unread and group.id <= self._unread[0]:
            self._earlier_joined.setdefault(group.id, group.joined)

    def keep_packs(self, garbage: list[int]) -> list[int]:
        self.garbage += [number for number in garbage if number < self._next_pack]
        return [number for number in garbage if number >= self._next_pack]

    def joined(self, group: Group) -> int:
        return self._earlier_joined.get(group.id, group.joined)

    def read(self, count: int) -> list[Row]:
        """The next rows, in order. Use them before the ledger changes again."""
        ids = self._unread[: -count - 1 : -1]
        del self._unread[-count:]
        if not (earlier := self._earlier_rows):
            return list(map(self._rows.__getitem__, ids))
        return [earlier.pop(n) if n in earlier else self._rows[n] for n in ids]


class Snapshots(list[Snapshot]):
    """Those of one ledger that are open, oldest first."""

    def keep_rows(self, rows: list[Row]) -> None:
        for snapshot in self:
            snapshot.keep_rows(rows)

    def keep_packs(self, garbage: list[int]) -> list[int]:
        """Takes packs that the ledger has just freed, and returns those that may be deleted."""
        return self[-1].keep_packs(garbage) if self else garbage

    def end(self, snapshot: Snapshot) -> list[int]:
        """Returns the packs that may now be deleted. No later snapshot needs any that it kept."""
        del self[(at := self.index(snapshot))]
        return self[at - 1].keep_packs(snapshot.garbage) if at else snapshot.garbage
