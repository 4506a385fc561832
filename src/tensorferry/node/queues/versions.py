"""A ledger's rows by their version, and the bound below which they are stale. No I/O."""

import bisect
import itertools
import operator
from collections import OrderedDict
from collections.abc import Sequence

from tensorferry.node.queues.ready_rows import IdSet
from tensorferry.node.queues.records import Row
from tensorferry.queue.protocol import Label

MAX_LATE_GROUPS = 1 << 16
_version_of = operator.attrgetter("version")


class Versions:
    """It has the rows that have a version, until they are found to be stale."""

    def __init__(self) -> None:
        self.minimum: int | None = None  # The highest that `drop_older` was given.
        self.newest: int | None = None
        # By label, the rows that groups still lacked when they were dropped. Those may never come.
        self.late: OrderedDict[Label, int] = OrderedDict()
        self._ids: dict[int, IdSet] = {}
        self._order: list[int] = []

    def is_old(self, version: int | None) -> bool:
        return version is not None and self.minimum is not None and version < self.minimum

    def add(self, rows: Sequence[Row]) -> None:
        for version, some in itertools.groupby(rows, _version_of):
            if version is not None:
                if version not in self._ids:
                    self._ids[version] = IdSet()
                    bisect.insort(self._order, version)
                    self.newest = version if self.newest is None else max(self.newest, version)
                self._ids[version].add([row.id for row in some])

    def remove(self, rows: Sequence[Row]) -> None:
        """Their versions must be as they were when they were added."""
        for version, some in itertools.groupby(rows, _version_of) if self._ids else ():
            if version is not None:
                self._ids[version].remove([row.id for row in some])
                if not self._ids[version].count:
                    del self._ids[version], self._order[bisect.bisect_left(self._order, version)]

    def old_rows(self, limit: int | None) -> list[int]:
        sets = map(self._ids.__getitem__, itertools.takewhile(self.is_old, self._order))
        return list(itertools.islice(itertools.chain.from_iterable(sets), limit))

    def expect_late(self, label: Label, count: int) -> None:
        self.late[label] = self.late.pop(label, 0) + count
        if len(self.late) > MAX_LATE_GROUPS:
            self.late.popitem(last=False)

    def count_if_late(self, label: Label) -> bool:
        """Whether a new row with this label belongs to a group that has been dropped."""
        if (count := self.late.get(label, 0)) > 1:
            self.late[label] = count - 1
        elif count:
            del self.late[label]
        return bool(count)
