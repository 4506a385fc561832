"""A ledger as it was at one moment, to be read a page at a time while it changes. No I/O.

No row is copied at the start. The ledger shows a snapshot each row, and each group, before it
changes.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

from tensorferry.node.queues.ready_rows import PAGE_IDS, page_of
from tensorferry.node.queues.records import Group, Row


class Snapshot:
    """`pages` are those in which the ids of its rows lie."""

    def __init__(
        self,
        rows: Mapping[int, Row],
        pages: Iterable[int],
        left_out: Iterable[int],
        next_row: int,
        next_pack: int,
    ) -> None:
        self.left_out = set(left_out)
        self.garbage: list[int] = []  # Packs that the ledger has freed, but that this may need.
        self._rows, self._next_row, self._next_pack = rows, next_row, next_pack
        self._pages = sorted(pages, reverse=True)  # Those that it has yet to read.
        self._first_unread = 0
        self._earlier_rows: dict[int, Row] = {}
        self._earlier_joined: dict[int, int] = {}

    def keep_rows(self, rows: list[Row]) -> None:
        for row in rows:
            if self._first_unread <= row.id < self._next_row and row.id not in self._earlier_rows:
                self._earlier_rows[row.id] = copy.copy(row)

    def keep_group(self, group: Group) -> None:
        if group.id < self._next_row:
            self._earlier_joined.setdefault(group.id, group.joined)

    def keep_packs(self, garbage: list[int]) -> list[int]:
        self.garbage += [number for number in garbage if number < self._next_pack]
        return [number for number in garbage if number >= self._next_pack]

    def joined(self, group: Group) -> int:
        return self._earlier_joined.get(group.id, group.joined)

    def read(self, count: int) -> list[Row]:
        """Up to that many of the next rows, in order. Use them before the ledger changes again."""
        rows: list[Row] = []
        earlier = self._earlier_rows
        while self._pages and count > 0:
            first = max(self._first_unread, self._pages[-1] * PAGE_IDS)
            end = min((self._pages[-1] + 1) * PAGE_IDS, self._next_row)
            ids = range(first, min(end, first + count))
            if earlier:
                found = [earlier.pop(n) if n in earlier else self._rows.get(n) for n in ids]
                rows += filter(None, found)
            else:
                rows += filter(None, map(self._rows.get, ids))
            self._first_unread = ids.stop
            count -= len(ids) if rows else 0
            if ids.stop == end:
                self._pages.pop()
        return rows


class Snapshots:
    """Those of one ledger that are open. It is told of each row that comes and goes."""

    def __init__(self) -> None:
        self.open: list[Snapshot] = []  # Oldest first.
        self.pages: Counter[int] = Counter()  # How many rows have their ids in each.

    def count(self, rows: list[Row], change: int) -> None:
        for page, some in itertools.groupby([row.id for row in rows], page_of):
            self.pages[page] += change * len(list(some))
            if not self.pages[page]:
                del self.pages[page]

    def keep_rows(self, rows: list[Row]) -> None:
        for snapshot in self.open:
            snapshot.keep_rows(rows)

    def keep_packs(self, garbage: list[int]) -> list[int]:
        """Takes packs that the ledger has just freed, and returns those that may be deleted."""
        return self.open[-1].keep_packs(garbage) if self.open else garbage

    def end(self, snapshot: Snapshot) -> list[int]:
        """Returns the packs that may now be deleted. No later snapshot needs any that it kept."""
        del self.open[(at := self.open.index(snapshot))]
        return self.open[at - 1].keep_packs(snapshot.garbage) if at else snapshot.garbage
