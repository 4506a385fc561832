"""Ids in order, by the fields that they have. No call costs more for a longer backlog."""

import bisect
import heapq
import itertools
from collections.abc import Iterator

_PAGE_BITS = 8


class IdSet:
    """Sorted. Ids are dense, so they lie in small pages, and only the pages are kept in order."""

    def __init__(self) -> None:
        self.count = 0
        self._pages: dict[int, set[int]] = {}
        self._order: list[int] = []

    def add(self, new: int) -> None:
        number = new >> _PAGE_BITS
        if (page := self._pages.get(number)) is None:
            page = self._pages[number] = set()
            bisect.insort(self._order, number)
        page.add(new)
        self.count += 1

    def remove(self, old: int) -> None:
        number = old >> _PAGE_BITS
        page = self._pages[number]
        page.remove(old)
        self.count -= 1
        if not page:
            del self._pages[number], self._order[bisect.bisect_left(self._order, number)]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(sorted(self._pages[n]) for n in self._order)


class Index:
    """A set of fields is a mask. Few distinct masks occur, and each has its own ids."""

    def __init__(self) -> None:
        self.count = 0
        self._sets: dict[int, IdSet] = {}

    def add(self, fields: int, new: int) -> None:
        if (ids := self._sets.get(fields)) is None:
            ids = self._sets[fields] = IdSet()
        ids.add(new)
        self.count += 1

    def remove(self, fields: int, old: int) -> None:
        ids = self._sets[fields]
        ids.remove(old)
        self.count -= 1
        if not ids.count:
            del self._sets[fields]

    def ready(self, wanted: int) -> int:
        return sum(ids.count for ids in self._having(wanted))

    def first(self, wanted: int, count: int) -> list[int]:
        return list(itertools.islice(heapq.merge(*self._having(wanted)), count))

    def _having(self, wanted: int) -> list[IdSet]:
        return [ids for fields, ids in self._sets.items() if fields & wanted == wanted]
