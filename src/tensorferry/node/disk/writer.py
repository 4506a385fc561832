"""Writes values from the arena to the disk, in batches, and evicts cache values for them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from tensorferry.errors import StoreFull
from tensorferry.net.reactor import Monitor
from tensorferry.node.arena import Arena, Record
from tensorferry.node.disk.folder import INLINE_BYTES, UNLIMITED, Disk, Value, cost
from tensorferry.node.disk.locations import DiskLocations, Stored

_BATCH_BYTES = 8 << 20  # Of the catalogue, in one transaction.
_BATCH_FILE_BYTES = 64 << 20

Records = list[tuple[str, Record]]


class Garbage:
    """Committed values that have since been deleted or replaced."""

    def __init__(self) -> None:
        self.items: dict[int, int] = {}  # Their costs, by id.
        self.cost = 0

    def add(self, stored: Stored) -> None:
        self.items[stored.item] = stored.cost
        self.cost += stored.cost


class Writer:
    """The disk's thread uses it. `find` and `lend` need the lock, and the rest must not have it."""

    def __init__(
        self,
        lock: Monitor,
        arena: Arena,
        disk: Disk,
        locations: DiskLocations,
        on_evict: Callable[[list[str]], None],
    ) -> None:
        self._lock, self._arena, self._disk, self._locations = lock, arena, disk, locations
        self._on_evict = on_evict
        self.cache_garbage = Garbage()  # It may be evicted, as it could have been while it lived.
        self.uncommitted_cache = 0  # The cost of the cache values that a kill would lose.
        self._lent: set[int] = set()

    def was_committed(self) -> None:
        self.cache_garbage, self.uncommitted_cache = Garbage(), 0

    def write(self, records: Records, credit: int) -> None:
        """Write as many as fit, and leave the others in the list. `credit` may pass the limit."""
        left: Records = []
        refusal, start = None, 0
        try:
            for batch in self._batches(records):
                self.evict(total_cost(batch), credit)
                fitting, others, refusal_now = self._split(batch, credit)
                self._write_batch(fitting)
                left, refusal, start = left + others, refusal or refusal_now, start + len(batch)
        finally:
            records[:start] = left
        if refusal:
            raise refusal

    def _batches(self, records: Records) -> Iterator[Records]:
        """A transaction takes its size again in the log, and its real cost is known only after."""
        most = min(_BATCH_BYTES, (self._disk.limit or UNLIMITED) // 32)
        batch: Records = []
        for key, record in records:
            if not batch:
                rows = max(INLINE_BYTES, min(most, self._disk.room()[1] // 8))
                files = _BATCH_FILE_BYTES
            batch.append((key, record))
            is_inline = record.nbytes < INLINE_BYTES
            rows -= cost(key, record.nbytes if is_inline else 0)
            files -= 0 if is_inline else record.nbytes
            if min(rows, files) <= 0:
                yield batch
                batch = []
        if batch:
            yield batch

    def _split(self, batch: Records, credit: int) -> tuple[Records, Records, StoreFull | None]:
        """Those that fit, the others, and why they do not."""
        allowed, free = self._disk.room()
        fitting, others, refusal = [], [], None
        for key, record in batch:
            need = cost(key, record.nbytes)
            if need <= min(allowed + credit, free):
                fitting.append((key, record))
                allowed, free = allowed - need, free - need
            else:
                others.append((key, record))
                refusal = refusal or self._disk.full(over_limit=need <= free)
        return fitting, others, refusal

    def _write_batch(self, records: Records) -> None:
        if not records:
            return
        arena, locations, copies = self._arena, self._locations, self._arena.copies
        entries = self._disk.write(
            [
                Value(
                    k,
                    arena.view(r.offset, r.nbytes),
                    r.version,
                    r.expires,
                    r.cache,
                    copies.get(k, 1),
                )
                for k, r in records
            ]
        )
        written = [Stored.of(e, r.version) for e, (_, r) in zip(entries, records, strict=True)]
        self.uncommitted_cache += sum(stored.cost for stored in written if stored.cache)
        offsets = [record.offset for _, record in records]
        with self._lock:
            found = arena.find_all([key for key, _ in records], touch=False)
            for (key, record), now, stored in zip(records, found, written, strict=True):
                if now and now.offset == record.offset:  # While it is lent, no other has its place.
                    locations.add(key, stored, now.last_use)
                else:
                    locations.add_dead(stored)
            arena.take_back(offsets)
        self._lent.difference_update(offsets)

    def shortfall(self, need: int, credit: int) -> int:
        allowed, free = self._disk.room()
        return need - min(allowed + credit, free)

    def evict(self, need: int, credit: int) -> None:
        """Make room at the expense of cache values: dead ones first."""
        locations, factor = self._locations, 1
        while (short := factor * self.shortfall(need, credit)) > 0:
            items, self.cache_garbage, keys = list(self.cache_garbage.items), Garbage(), []
            with self._lock:
                for key in () if items else locations.in_eviction_order():
                    stored = locations.pop(key)
                    keys.append(key)
                    items.append(stored.item)
                    if self._arena.find(key):
                        locations.unsaved.add(key)
                    if (short := short - stored.cost) <= 0:
                        break
                if keys:
                    self._on_evict(keys)
            if not items or not self._disk.remove(items):
                return
            factor *= 2 if keys else 1  # Small values free a page only once enough have gone.

    def find(self, keys: Iterable[str]) -> Records:
        keys = list(keys)
        found = zip(keys, self._arena.find_all(keys, touch=False), strict=True)
        return [(key, record) for key, record in found if record]

    def lend(self, keys: Iterable[str]) -> tuple[Records, Records]:
        """The plain values and the cache values. Each keeps its bytes until it has been written."""
        records = self.find(keys)
        self._lent = {record.offset for _, record in records}
        self._arena.lend(self._lent)
        return [r for r in records if not r[1].cache], [r for r in records if r[1].cache]

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        try:
            yield
        finally:
            with self._lock:
                self._arena.take_back(self._lent)
            self._lent = set()


def total_cost(records: Records) -> int:
    return sum(cost(key, record.nbytes) for key, record in records)
