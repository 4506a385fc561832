"""Remembers the keys of the blocks that were evicted last, by their hashes."""

from collections import deque

from tensorferry.node.eviction.reuse import Cohort

MAX_KEYS = 1 << 21
_KEYS_PER_BLOCK = 6
_TABLES = 256  # One dict of millions would stall the node each time that it is rebuilt.


class History:
    """A block counts in its cohort's size until it is forgotten here."""

    def __init__(self) -> None:
        self._tables: list[dict[int, Cohort]] = [{} for _ in range(_TABLES)]
        # Oldest first. An entry is out of date if its table no longer has that cohort for it.
        self._hashes: deque[int] = deque()
        self._cohorts: deque[Cohort] = deque()

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, key: str, cohort: Cohort, held: int) -> None:
        """`held` is how many blocks the node has."""
        number = hash(key)
        self._tables[number % _TABLES][number] = cohort
        self._hashes.append(number)
        self._cohorts.append(cohort)
        # A large deletion lowers the limit by a long way, so the history shrinks bit by bit.
        for _ in range(min(2, len(self._hashes) - min(_KEYS_PER_BLOCK * held, MAX_KEYS))):
            number, cohort = self._hashes.popleft(), self._cohorts.popleft()
            if (table := self._tables[number % _TABLES]).get(number) is cohort:
                table.pop(number).size -= 1

    def take(self, key: str) -> Cohort | None:
        number = hash(key)
        return self._tables[number % _TABLES].pop(number, None)
