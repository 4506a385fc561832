"""The node's memory: the arena and its index, and when to grow, reuse or compact them."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

import msgspec

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.store.protocol import INDEX_BYTES
from tensorferry.transfer.shared_memory import Sparse

_CHUNK = 32 << 20
_ANY_TIME = 1 << 63
_RECORD_OVERHEAD = 8 + 63  # A time of last use and padding; the key comes on top.


class ForkInProgress(Exception):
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
    """`client_pins` returns the offsets that clients have pinned, or raises ForkInProgress."""

    def __init__(self, capacity: int, client_pins: Callable[[], list[int]]) -> None:
        self.capacity = capacity
        self.backed = 0
        self.copies: dict[str, int] = {}  # How many nodes are to keep a key, where that is not 1.
        self.growth_error = ""  # Why the arena last failed to grow towards its capacity.
        self.data = Sparse(capacity, peers_write=True)
        self.index_memory = Sparse(INDEX_BYTES, peers_write=False)
        self._slots = _native.FIRST_SLOTS
        self.index_memory.back(0, 2 * self._slots * _native.ENTRY_BYTES)
        self.index = _native.IndexWriter(self.index_memory.memory, self.data.memory)
        self._client_pins = client_pins
        self._lent: Counter[int] = Counter()
        self._cold: deque[tuple[str, int]] = deque()
        self._cold_is_cache_only = False
        self._cold_until = 0  # `_cold` has had every value that was last used before this time.

    @property
    def used(self) -> int:
        return self.backed - self.index.free

    @property
    def plain_bytes(self) -> int:
        """What the values that cannot be evicted take."""
        return self.index.plain_bytes

    def find(self, key: str) -> Record | None:
        return self.find_all([key], touch=False)[0]

    def find_all(self, keys: Sequence[str], *, touch: bool) -> list[Record | None]:
        """Even those that have expired. With `touch`, that counts as a use of each, in order."""
        return self.index.find(keys, touch, Record)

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
        index = self.index
        if index.should_reclaim():
            self.reclaim()
        if reservation := index.reserve(keys, sizes):
            return reservation
        self.reclaim()
        if reservation := index.reserve(keys, sizes):
            return reservation
        try:
            self.grow(footprint(keys, sizes))
        except StoreFull as error:
            self.growth_error = str(error)
        return index.reserve(keys, sizes)

    def grow(self, nbytes: int) -> None:
        nbytes = min(nbytes + -nbytes % _CHUNK, self.capacity - self.backed)
        if nbytes:
            self.data.back(self.backed, nbytes)
            self.index.extend(self.backed, nbytes)
            self.backed += nbytes
            self.growth_error = ""

    def compact(self, keys: Sequence[str], sizes: Sequence[int]) -> _native.Reservation | None:
        """Reserve by moving unpinned values together. Meanwhile, readers wait for the node."""
        if self.index.free < sum(sizes):
            self.pinned()  # Raises ForkInProgress if that may be the only reason.
            return None
        self.index.begin_change()
        try:
            self.index.compact(self.pinned(), footprint(keys, sizes))
        finally:
            self.index.end_change()
        return self.index.reserve(keys, sizes)

    def new_versions(self, count: int) -> int:
        """The first of `count` versions that no value has had."""
        return self.index.new_versions(count)

    def publish(
        self, reservation: _native.Reservation, version: int, expires: int, cache: bool
    ) -> None:
        """Make it visible, or else discard it."""
        self.prepare(reservation)
        self.index.publish(reservation, version, expires, cache)

    def prepare(self, reservation: _native.Reservation) -> None:
        """Make room in the index to publish it, or else discard it."""
        try:
            if not self.index.can_index(reservation.count):
                self._grow_index(self.index.count + reservation.count)
        except StoreFull:
            self.index.discard(reservation)
            raise

    def reclaim(self) -> None:
        """Free what nothing has pinned, unless a fork makes that unknown for now."""
        with contextlib.suppress(ForkInProgress):
            self.index.reclaim(self.pinned())

    def coldest(
        self, nbytes: int, *, cache_only: bool, before: int = _ANY_TIME
    ) -> dict[str, Record]:
        """The least recently used values that are not pinned: `nbytes` of them, if there are.

        `cache_only` leaves out the blocks of chains too. Each was last used `before` that time.
        """
        if cache_only and not self.index.cache_count:
            return {}
        if cache_only != self._cold_is_cache_only:
            self._cold.clear()
            self._cold_until = 0
        self._cold_is_cache_only = cache_only
        pinned, scanned = set(self.pinned()), False
        chosen: dict[str, Record] = {}
        while nbytes > 0:
            if not self._cold:
                if scanned or before <= self._cold_until:
                    break
                # One scan of the index serves many evictions.
                share = self.index.count if nbytes >= self.capacity else self.index.count // 8
                count = len(pinned) + len(chosen) + max(1024, share)
                now = time.monotonic_ns()
                self._cold, scanned = deque(self.index.coldest(count, cache_only)), True
                self._cold_until = now if len(self._cold) < count else self._cold[-1][1]
                continue
            if self._cold[0][1] >= before:
                break
            key, last_use = self._cold.popleft()
            record = self.find(key)
            if not record or record.offset in pinned or (cache_only and not record.cache):
                continue
            if scanned or record.last_use == last_use:  # An old scan may be out of date.
                nbytes -= 0 if key in chosen else footprint([key], [record.nbytes])
                chosen[key] = record
        return chosen

    def pinned(self) -> list[int]:
        _native.fence()  # Pins are read after the index has changed: see native/store/index.h.
        return sorted([*self._client_pins(), *self._lent])

    def _grow_index(self, keys: int) -> None:
        slots = self._slots
        while keys > slots * 3 // 4:
            slots *= 2
        nbytes = slots * _native.ENTRY_BYTES
        if 2 * nbytes > INDEX_BYTES:
            raise StoreFull(f"The store cannot index {keys:,} keys.")
        self.index_memory.back(nbytes, nbytes)
        self.index.rehash(slots)
        self._slots = slots
