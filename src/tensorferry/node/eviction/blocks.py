"""The order in which the blocks of chains are evicted, in memory or on disk.

Each level of reuse has a queue, least recently used first. The next to go is the block that is
oldest for its level's lifetime. A chain is used from its head, so a block is never older than its
children, nor of a lower level, and they go before it.
"""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from tensorferry.node.eviction.history import History
from tensorferry.node.eviction.reuse import LEVELS, Cohort, Reuse
from tensorferry.store.protocol import Step

# One request uses its chain many times: it loads it on each rank, and saves it for each chunk and
# for what it generates. So a load, or the return of an evicted block, is reuse only after this
# many turnovers, and a save only after the second number.
_REUSE_GAP = 1 / 16
_LONGEST_REQUEST = 1 / 2


class _Block(msgspec.Struct, eq=False, gc=False):
    key: str
    cohort: Cohort
    requested: int  # By the clock of `Reuse`: when its last request began, and
    used: int = 0  # its last use.
    last_use: int = 0  # The same in nanoseconds, as other values have it.
    children: set[str] = msgspec.field(default_factory=set)
    parent: _Block | None = None
    is_head: bool = False  # Of any chain, so it is of use without a parent.


class Blocks:
    """Knows the blocks that the node holds, from their first `use` until `evict` or `forget`.

    An *orphan* is a block whose parent is known to be gone. In a cluster there are none, since a
    parent that is not here may be on another node.
    """

    def __init__(self, *, clustered: bool = False) -> None:
        self._clustered = clustered
        self._blocks: dict[str, _Block] = {}
        self._queues: list[OrderedDict[str, _Block]] = [OrderedDict() for _ in range(LEVELS)]
        self._orphans: set[str] = set()
        self.history = History()
        self._reuse = Reuse()

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, key: str) -> bool:
        return key in self._blocks

    @property
    def cutoff(self) -> int:
        """Other cache values that were last used before this time go ahead of the blocks.

        It is the mean of the levels' oldest times, so those values last about as long as in LRU.
        """
        times = (len(q) * next(iter(q.values())).last_use for q in self._queues if q)
        return sum(times) // max(1, len(self._blocks))

    def use(self, chain: Sequence[str | None], now: int, step: Step, *, has_head: bool) -> None:
        """`chain` goes from tail to head, with None for each block that the node lacks."""
        reuse, queues, blocks = self._reuse, self._queues, self._blocks
        stored = len({key for key in chain if key is not None and key not in blocks})
        clock, level, reused = reuse.clock + stored, 0, 0
        recent = reuse.clock - _REUSE_GAP * len(blocks)
        same_request = math.inf if step == "load" else reuse.clock - _LONGEST_REQUEST * len(blocks)
        hits: list[Cohort] = []
        child: _Block | None = None
        for key in chain:
            if key is None:
                if child and step == "saved" and not child.is_head:
                    self._orphan(child)
                child = None
                continue
            if block := blocks.get(key):
                del queues[block.cohort.level][key]
                is_hit = block.requested < same_request
            else:
                block, is_hit = self._add(key, clock)
            cohort = block.cohort
            is_reused = is_hit and block.requested < recent
            level = max(level, min(cohort.level + is_reused, LEVELS - 1))
            if is_hit:
                hits.append(cohort)
                reused += is_reused
            if is_hit or level > cohort.level:
                cohort.size -= 1
                block.cohort, block.requested = reuse.current[level], clock
                block.cohort.size += 1
            block.used, block.last_use = clock, now
            queues[level][block.key] = block
            if child and child.parent is not block and not child.is_head:
                self._link(child, block)
            child = block
        if child and has_head:
            self._make_head(child)
        reuse.count(hits, reused)
        reuse.advance(stored, len(blocks))

    def in_order(self, only: Callable[[str], bool] = lambda _: True) -> Iterator[str]:
        """The first to go comes first. Nothing may change the blocks while this is read."""
        clock, lifetimes = self._reuse.clock, self._reuse.lifetimes

        def rank(key: str) -> tuple[float, int]:
            block = self._blocks[key]
            return (block.used - clock) / lifetimes[block.cohort.level], block.last_use

        return heapq.merge(*(filter(only, queue) for queue in self._queues), key=rank)

    def evict(self, keys: Iterable[str]) -> list[str]:
        """Returns the other blocks that must go: the orphans, and the descendants of all."""
        given = dict.fromkeys(keys)
        pending, others = [*self._orphans, *reversed(given)], []
        held = len(self._blocks)
        while pending:
            if not (block := self._blocks.get(pending.pop())):
                continue
            pending += block.children
            self._remove(block)
            self.history.add(block.key, block.cohort, held)
            if block.key not in given:
                others.append(block.key)
        return others

    def forget(self, keys: Iterable[str]) -> None:
        """They have been deleted, have expired, or have become plain values."""
        for key in filter(self._blocks.__contains__, keys) if self._blocks else ():
            block = self._blocks[key]
            block.cohort.size -= 1
            self._remove(block)

    def _add(self, key: str, clock: int) -> tuple[_Block, bool]:
        """Also returns whether it was remembered."""
        if cohort := self.history.take(key):
            block = _Block(key, cohort, cohort.start)
        else:
            block = _Block(key, self._reuse.current[0], clock)
            block.cohort.size += 1
        self._blocks[key] = block
        return block, cohort is not None

    def _remove(self, block: _Block) -> None:
        for key in list(block.children):
            self._orphan(self._blocks[key])
        self._unlink(block)
        del self._blocks[block.key], self._queues[block.cohort.level][block.key]

    def _link(self, child: _Block, parent: _Block) -> None:
        if child.parent or child is parent:  # It follows several blocks, so it needs none of them.
            self._make_head(child)
        else:
            self._orphans.discard(child.key)
            child.parent = parent
            parent.children.add(child.key)

    def _make_head(self, block: _Block) -> None:
        self._unlink(block)
        block.is_head = True

    def _orphan(self, block: _Block) -> None:
        self._unlink(block)
        if not self._clustered:
            self._orphans.add(block.key)

    def _unlink(self, block: _Block) -> None:
        self._orphans.discard(block.key)
        if block.parent:
            block.parent.children.remove(block.key)
            block.parent = None
