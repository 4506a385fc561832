"""The node's memory: the arena and its index, and when to grow, reuse or compact them."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

import msgspec

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.store.protocol import INDEX_BYTES
from tensorferry.transfer.shared_memory import Sparse

_CHUNK = 32 << 20
_RECORD_OVERHEAD = 8 + 63  # A time of last use and padding; the key comes on top.


class Unsettled(Exception):
    """A client is forking, so for a moment any value may be pinned. Try again soon."""


class Record(msgspec.Struct, gc=False):
    offset: int
    nbytes: int
    version: int
    expires: int  # Nanoseconds since 1970, or 0.
    cache: bool
    last_use: int


def footprint(keys: Sequence[str], sizes: Sequence[int]) -> int:
    """An upper bound on what these records take."""
    return sum(sizes) + len("".join(keys).encode()) + _RECORD_OVERHEAD * len(keys)


class Arena:
    """`client_pins` returns the offsets that clients have pinned, or raises Unsettled."""

    def __init__(self, capacity: int, client_pins: Callable[[], list[int]]) -> None:
        self.capacity = capacity
        self.backed = 0
        self.growth_error = ""  # Why the arena last failed to grow towards its capacity.
        self.data = Sparse(capacity, peers_write=True)
        self.index = Sparse(INDEX_BYTES, peers_write=False)
        self._slots = _native.FIRST_SLOTS
        self.index.back(0, 2 * self._slots * _native.ENTRY_BYTES)
        self.shelf = _native.Shelf(self.index.memory, self.data.memory)
        self._client_pins = client_pins
        self._lent: Counter[int] = Counter()
        self._pins_seen = 0
        self._version = 1
        self._cold: deque[tuple[str, int]] = deque()
        self._cold_is_cache_only = False

    @property
    def used(self) -> int:
        return self.backed - self.shelf.free

    @property
    def plain_bytes(self) -> int:
        """What the values that cannot be evicted take."""
        return self.shelf.plain_bytes

    def find(self, key: str) -> Record | None:
        return self.find_all([key], touch=False)[0]

    def find_all(self, keys: Sequence[str], *, touch: bool) -> list[Record | None]:
        """Even those that have expired. With `touch`, that counts as a use of each, in order."""
        return self.shelf.find(keys, touch, Record)

    def view(self, offset: int, nbytes: int) -> memoryview:
        return self.data.memory.data[offset : offset + nbytes]

    def lend(self, offsets: Iterable[int]) -> None:
        """Pin records for the node's own use, or for a client that has yet to pin them."""
        self._lent.update(offsets)

    def take_back(self, offsets: Iterable[int]) -> None:
        for offset in offsets:
            if left := self._lent.pop(offset) - 1:
                self._lent[offset] = left

    def reserve(self, keys: Sequence[str], sizes: Sequence[int]) -> _native.Reservation | None:
        """From free space, or else by growing. Warm space is reused before any is added."""
        shelf = self.shelf
        # Reading the pins costs in proportion to their number, so it waits for enough to free.
        if shelf.newly_retired_bytes >= 1 << 20 or shelf.newly_retired > 256 + self._pins_seen // 8:
            self.reclaim()
        if reservation := shelf.reserve(keys, sizes):
            return reservation
        self.reclaim()
        if reservation := shelf.reserve(keys, sizes):
            return reservation
        try:
            self.grow(footprint(keys, sizes))
        except StoreFull as error:
            self.growth_error = str(error)
        return shelf.reserve(keys, sizes)

    def grow(self, nbytes: int) -> None:
        nbytes = min(nbytes + -nbytes % _CHUNK, self.capacity - self.backed)
        if nbytes:
            self.data.back(self.backed, nbytes)
            self.shelf.extend(self.backed, nbytes)
            self.backed += nbytes
            self.growth_error = ""

    def compact(self, keys: Sequence[str], sizes: Sequence[int]) -> _native.Reservation | None:
        """Reserve by moving unpinned values together. Meanwhile, readers wait for the node."""
        if self.shelf.free < sum(sizes):
            self._pinned()  # Raises Unsettled if that may be the only reason.
            return None
        self.shelf.begin_change()
        try:
            self.shelf.compact(self._pinned(), footprint(keys, sizes))
        finally:
            self.shelf.end_change()
        return self.shelf.reserve(keys, sizes)

    def new_versions(self, count: int) -> int:
        """The first of `count` versions that no value has had."""
        self._version += count
        return self._version - count

    def publish(
        self, reservation: _native.Reservation, version: int, expires: int, cache: bool
    ) -> None:
        """Make it visible, or else discard it."""
        self.prepare(reservation)
        self.shelf.publish(reservation, version, expires, cache)

    def prepare(self, reservation: _native.Reservation) -> None:
        """Make room in the index to publish it, or else discard it."""
        keys = self.shelf.count + reservation.count
        try:
            if keys > self._slots * 3 // 4:
                self._grow_index(keys)
        except StoreFull:
            self.shelf.discard(reservation)
            raise

    def reclaim(self) -> None:
        """Free what nothing has pinned, unless a fork makes that unknown for now."""
        with contextlib.suppress(Unsettled):
            self.shelf.reclaim(self._pinned())

    def coldest(self, nbytes: int, *, cache_only: bool) -> dict[str, Record]:
        """The least recently used values that are not pinned: `nbytes` of them, if there are."""
        if cache_only and not self.shelf.cache_count:
            return {}
        if cache_only != self._cold_is_cache_only:
            self._cold.clear()
        self._cold_is_cache_only = cache_only
        pinned, scanned = set(self._pinned()), False
        chosen: dict[str, Record] = {}
        while nbytes > 0:
            if not self._cold:
                if scanned:
                    break
                # One scan of the index serves many evictions.
                share = self.shelf.count if nbytes >= self.capacity else self.shelf.count // 8
                count = len(pinned) + len(chosen) + max(1024, share)
                self._cold, scanned = deque(self.shelf.coldest(count, cache_only)), True
                continue
            key, last_use = self._cold.popleft()
            record = self.find(key)
            if not record or record.offset in pinned or (cache_only and not record.cache):
                continue
            if scanned or record.last_use == last_use:  # An old scan may be out of date.
                nbytes -= 0 if key in chosen else footprint([key], [record.nbytes])
                chosen[key] = record
        return chosen

    def _pinned(self) -> list[int]:
        _native.fence()  # Pins are read after the index has changed: see native/index.h.
        pinned = sorted([*self._client_pins(), *self._lent])
        self._pins_seen = len(pinned)
        return pinned

    def _grow_index(self, keys: int) -> None:
        slots = self._slots
        while keys > slots * 3 // 4:
            slots *= 2
        nbytes = slots * _native.ENTRY_BYTES
        if 2 * nbytes > INDEX_BYTES:
            raise StoreFull(f"The store cannot index {keys:,} keys.")
        self.index.back(nbytes, nbytes)
        self.shelf.rehash(slots)
        self._slots = slots
