"""Measures when blocks are used again, and so chooses how long to keep those of each level.

A block's *level* is how often it has been reused. Time is the count of blocks stored so far, so
the speed of the traffic does not matter. In one *turnover*, as many are stored as are held.
Evicted blocks are measured too while they are remembered, so longer lifetimes can be judged
without being tried.
"""

import math
from collections import Counter

import msgspec
import numpy as np

LEVELS = 4
# Each level's lifetime, relative to the first's. None falls with the level, since a block must
# outlast its children. The first row is LRU.
_CHOICES = [(1.0,) * LEVELS] + [
    (1.0, *(factor * level**power for level in range(1, LEVELS)))
    for factor in (1.5, 2.0, 3.0, 5.0, 8.0, 16.0)
    for power in (0, 1)
]
_BINS_PER_OCTAVE = 4
_AGES = 2 ** (np.arange(64 * _BINS_PER_OCTAVE + 1) / _BINS_PER_OCTAVE) - 1  # The bins' edges.
_PERIODS = 16  # In one turnover.
_HALF_LIFE = 4  # Of a measurement, in turnovers.
_STANDARD_ERRORS = 2  # A choice must beat LRU by this many.


class Cohort(msgspec.Struct, eq=False, gc=False):
    """The blocks of one level whose last request began in one period."""

    level: int
    start: int
    size: int = 0


class Reuse:
    """The caller keeps each cohort's `size` up to date."""

    def __init__(self) -> None:
        self.clock = 0
        self.lifetimes = _CHOICES[0]
        self.current = [Cohort(level, 0) for level in range(LEVELS)]
        self._cohorts = list(self.current)
        # By level and age: the uses, and the space that keeping blocks takes, in blocks times time.
        self._hits = np.zeros((LEVELS, len(_AGES) - 1))
        self._space = np.zeros_like(self._hits)
        self._available_space = 0.0
        self._runs = np.zeros(2)  # The sum of the lengths of reused runs, and of their squares.

    def count(self, hits: list[Cohort], run: int) -> None:
        """The cohort of each block that one request wanted. `run` of them count as reused."""
        for cohort, count in Counter(hits).items():
            self._hits[cohort.level, self._bin(cohort)] += count
        self._runs += run, run * run

    def advance(self, stored: int, held: int) -> None:
        self.clock += stored
        elapsed, turnover = self.clock - self.current[0].start, max(held, 16 * _PERIODS)
        if elapsed * _PERIODS < turnover:
            return
        self._cohorts = [cohort for cohort in self._cohorts if cohort.size]
        for cohort in self._cohorts:
            self._space[cohort.level, self._bin(cohort)] += cohort.size * elapsed
        self._available_space += held * elapsed
        self.current = [Cohort(level, self.clock) for level in range(LEVELS)]
        self._cohorts += self.current
        self.lifetimes = self._choose()
        decay = 0.5 ** (elapsed / turnover / _HALF_LIFE)
        self._hits *= decay
        self._space *= decay
        self._available_space *= decay
        self._runs *= decay

    def _bin(self, cohort: Cohort) -> int:
        return int(_BINS_PER_OCTAVE * math.log2(1 + self.current[0].start - cohort.start))

    def _choose(self) -> tuple[float, ...]:
        """The lifetimes that would have had the most hits, in the space that there was."""
        hits, space = (
            np.pad(each.cumsum(1), ((0, 0), (1, 0))) for each in (self._hits, self._space)
        )
        expected = []
        for choice in _CHOICES:
            taken = sum(map(np.interp, np.outer(choice, _AGES), [_AGES] * LEVELS, space))
            ages = np.interp(self._available_space, taken, _AGES) * np.array(choice)
            expected.append(list(map(np.interp, ages, [_AGES] * LEVELS, hits)))
        changes = np.array(expected) - expected[0]
        # The blocks that one request reuses are one observation, and not many.
        run = max(1, self._runs[1] / max(1, self._runs[0]))
        gains = changes.sum(1) - _STANDARD_ERRORS * np.sqrt(run * abs(changes).sum(1))
        return _CHOICES[int(gains.argmax())]
