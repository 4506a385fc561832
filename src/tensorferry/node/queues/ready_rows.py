"""Ids in order, by the fields that they have. No call costs more for a longer backlog."""

import bisect
import heapq
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

PAGE_IDS = 256
page_of = PAGE_IDS.__rfloordiv__
_id_of, _fields_of = operator.attrgetter("id"), operator.attrgetter("fields")


class IdSet:
    """Sorted. Ids are dense, so they lie in small pages, and only the pages are kept in order."""

    def __init__(self) -> None:
        self.count = 0
        # Not sets: the garbage collector would visit each id, but it skips a dict of integers.
        self._pages: dict[int, dict[int, None]] = {}
        self._order: list[int] = []

    def add(self, ids: Iterable[int]) -> None:
        for number, some in itertools.groupby(ids, page_of):
            if (page := self._pages.get(number)) is None:
                page = self._pages[number] = {}
                bisect.insort(self._order, number)
            self.count -= len(page)
            page.update(dict.fromkeys(some))
            self.count += len(page)

    def remove(self, ids: Iterable[int]) -> None:
        for number, some in itertools.groupby(ids, page_of):
            page = self._pages[number]
            self.count -= len(page)
            for each in some:
                page.pop(each, None)
            self.count += len(page)
            if not page:
                del self._pages[number], self._order[bisect.bisect_left(self._order, number)]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(sorted(self._pages[n]) for n in self._order)


class Entry(Protocol):
    id: int
    fields: int


class ReadyRows:
    """A set of fields is a mask. Few distinct masks occur, and each has its own ids."""

    def __init__(self) -> None:
        self.count = 0
        self._sets: dict[int, IdSet] = {}

    def add(self, entries: Sequence[Entry]) -> None:
        for fields, some in itertools.groupby(entries, _fields_of):
            if (ids := self._sets.get(fields)) is None:
                ids = self._sets[fields] = IdSet()
            ids.add(map(_id_of, some))
        self.count += len(entries)

    def remove(self, entries: Sequence[Entry]) -> None:
        """Their fields must be as they were when they were added."""
        for fields, some in itertools.groupby(entries, _fields_of):
            ids = self._sets[fields]
            ids.remove(map(_id_of, some))
            if not ids.count:
                del self._sets[fields]
        self.count -= len(entries)

    def ready(self, wanted: int) -> int:
        return sum(ids.count for ids in self._having(wanted))

    def first(self, wanted: int, count: int) -> list[int]:
        return list(itertools.islice(self.in_order(wanted), count))

    def in_order(self, wanted: int) -> Iterable[int]:
        sets = self._having(wanted)
        return sets[0] if len(sets) == 1 else heapq.merge(*sets)

    def _having(self, wanted: int) -> list[IdSet]:
        return [ids for fields, ids in self._sets.items() if fields & wanted == wanted]
