"""The disk tier: which values are on disk, and the thread that moves them there and back."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from tensorferry import _native
from tensorferry.capacity import require_memory
from tensorferry.errors import StoreFull, TensorferryError, Unavailable
from tensorferry.store.arena import Arena, Unsettled, footprint
from tensorferry.store.disk import Disk, Value
from tensorferry.transfer.reactor import Reactor, log

_BATCH_KEYS = 4096
_PURGE_SECONDS = 1


class Stored(NamedTuple):
    nbytes: int
    version: int
    expires: int
    cache: bool


Unhoused = dict[str, tuple[int, memoryview]]  # Values outside the arena, with their versions.
_Then = Callable[[Exception | None], None]


class Tier:
    """`spill`, `reload`, `flush` and `close` are jobs for `submit`. The rest needs the lock.

    A flushed value's row stays until its successor is on disk, so a crash finds one or the other.
    """

    def __init__(
        self, reactor: Reactor, arena: Arena, disk: Disk, on_evict: Callable[[list[str]], None]
    ) -> None:
        self.disk = disk
        self._on_evict = on_evict
        # For a layer above, whose own records may name values only once those are on disk.
        self.around_flush: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        self._reactor = reactor
        self._lock = reactor.lock
        self._arena = arena
        # Keys whose current value is on disk. It may be in memory too.
        self.stored = {
            key: Stored(nbytes, version or arena.new_versions(1), expires, cache)
            for key, nbytes, version, expires, cache in disk.entries()
        }
        # Of the stored cache values. Those from before this start count as used in their order.
        self._last_uses = {k: n for n, (k, each) in enumerate(self.stored.items()) if each.cache}
        self._unsaved: set[str] = set()  # In memory only.
        self._shadowed: set[str] = set()  # Unsaved, but with an older row, or one being written.
        self._deleted: set[str] = set()  # With a row that must go.
        self._reloaded: list[int] = []  # Lent until the job's request has been tried again.
        self._purge_is_due = False
        self.evictions = 0
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], _Then]] = queue.SimpleQueue()
        reactor.spawn("disk", self._run)

    @property
    def count(self) -> int:
        return len(self.stored) + len(self._unsaved)

    def was_set(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._last_uses.pop(key, None)
            if self.stored.pop(key, None):
                self._shadowed.add(key)
            self._unsaved.add(key)

    def was_used(self, keys: Iterable[str]) -> None:
        for key in filter(self._last_uses.__contains__, keys):
            self._last_uses[key] = time.monotonic_ns()

    def was_removed(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._last_uses.pop(key, None)
            if self.stored.pop(key, None) or key in self._shadowed:
                self._deleted.add(key)
            self._shadowed.discard(key)
            self._unsaved.discard(key)
        if self._deleted and not self._purge_is_due:
            self._purge_is_due = True
            self._reactor.call_later(_PURGE_SECONDS, self._purge_soon)

    def submit(self, job: Callable[[], None], then: _Then) -> None:
        """Run the job on the disk's thread, and `then` under the lock, with its error or None."""
        self._jobs.put((job, then))

    def flush(self) -> None:
        with self.around_flush():
            with self._lock:
                keys = sorted(self._unsaved, key=self._last_use_in_memory)
            refusal = None
            for start in range(0, len(keys), _BATCH_KEYS):
                refusal = self._save(keys[start : start + _BATCH_KEYS]) or refusal
            self._delete_rows()
            if refusal:
                raise refusal

    def close(self) -> None:
        self.disk.limit = None  # Better to pass it than to lose what was accepted.
        try:
            self.flush()
        finally:
            self.disk.close()

    def spill(self, nbytes: int) -> None:
        """Take cold values out of memory: about `nbytes`, and at least one, or else StoreFull."""
        arena = self._arena
        with self._lock:
            victims = arena.coldest(max(nbytes, arena.capacity // 16), cache_only=False)
        if not victims:
            raise StoreFull("Everything in its memory is pinned by readers or being written.")
        try:
            refusal = self._save(list(victims))
        except StoreFull as error:
            refusal = error
        with self._lock:
            saved = [key for key in victims if key in self.stored]
            for key in self._last_uses.keys() & saved:
                self._last_uses[key] = max(self._last_uses[key], victims[key].last_use)
            evicted = [
                k for k in victims if k in self._unsaved and (r := arena.find(k)) and r.cache
            ]
            if refusal and not saved and not evicted:
                # The disk takes no more, but warmer values may need none of it.
                others = arena.coldest(arena.capacity, cache_only=False)
                saved = [key for key in others if key in self.stored]
                evicted = [k for k, r in others.items() if r.cache and k not in self.stored]
                if not saved and not evicted:
                    raise refusal
            arena.shelf.remove(saved + evicted)
            self.was_removed(evicted)
            self._on_evict(evicted)
            self.evictions += len(evicted)

    def reload(self, keys: list[str], unhoused: Unhoused) -> None:
        """Bring these keys into the arena, and keep them there until `then` has run.

        Those that find no room go into `unhoused`, so that a full store can still be drained.
        """
        with self._lock:
            self._hold(keys)
        has_room = True
        for key in keys:
            with self._lock:
                stored = None if self._hold([key]) else self.stored.get(key)
            if not stored or (key in unhoused and unhoused[key][0] == stored.version):
                continue
            if has_room and (reservation := self._reserve(key, stored.nbytes)):
                self._read(key, stored, reservation)
            elif self.stored.get(key) is stored:
                has_room = False
                require_memory(stored.nbytes, f"to read {key!r} from disk")
                self.disk.read(key, data := memoryview(bytearray(stored.nbytes)))
                unhoused[key] = stored.version, data

    def _last_use_in_memory(self, key: str) -> int:
        record = self._arena.find(key)
        return record.last_use if record else 0

    def _hold(self, keys: list[str]) -> bool:
        offsets = [record.offset for record in map(self._arena.find, keys) if record]
        self._arena.lend(offsets)
        self._reloaded += offsets
        return bool(offsets)

    def _read(self, key: str, stored: Stored, reservation: _native.Reservation) -> None:
        try:
            if self.stored.get(key) is stored:  # Making room may have evicted it.
                self.disk.read(key, self._arena.view(reservation.offsets[0], stored.nbytes))
            with self._lock:
                if self.stored.get(key) is stored:
                    self._arena.publish(reservation, stored.version, stored.expires, stored.cache)
                    self._hold([key])
        finally:
            with self._lock:
                self._arena.shelf.discard(reservation)

    def _reserve(self, key: str, nbytes: int) -> _native.Reservation | None:
        arena, needed = self._arena, footprint([key], [nbytes])
        with contextlib.suppress(StoreFull, Unsettled):
            while nbytes < arena.capacity:
                with self._lock:
                    found = arena.reserve([key], [nbytes]) or arena.compact([key], [nbytes])
                    short = needed - arena.shelf.free
                if found:
                    return found
                self.spill(short)
        return None

    def _save(self, keys: list[str]) -> StoreFull | None:
        """Write those that are unsaved. Returns why a plain value did not fit, if one did not."""
        self._delete_rows()
        with self._borrow(keys) as (values, states):
            if not values:
                return None
            self._evict(self.disk.shortfall(values))
            saved, refusal = self.disk.write(values)
        with self._lock:
            for key in saved:
                state = states.pop(key)
                if (record := self._arena.find(key)) and record.version == state.version:
                    self.stored[key] = state
                    if state.cache:
                        self._last_uses[key] = record.last_use
                    self._unsaved.discard(key)
                    self._shadowed.discard(key)
            # A cache value may be lost, but an older one must not come back in its place.
            self._deleted |= {key for key, state in states.items() if state.cache}
        return None if all(state.cache for state in states.values()) else refusal

    def _evict(self, nbytes: int) -> None:
        """Take the least recently used cache values off the disk."""
        if nbytes <= 0:
            return
        evicted = []
        with self._lock:
            for key in sorted(self._last_uses, key=self._last_uses.__getitem__):
                if nbytes <= 0:
                    break
                nbytes -= self.stored.pop(key).nbytes
                del self._last_uses[key]
                evicted.append(key)
                if self._arena.find(key):
                    self._unsaved.add(key)
            self._deleted.update(evicted)  # In case this fails.
            self._on_evict(evicted)
        self.disk.delete(evicted)

    @contextlib.contextmanager
    def _borrow(self, keys: list[str]) -> Iterator[tuple[list[Value], dict[str, Stored]]]:
        arena = self._arena
        with self._lock:
            records = {key: r for key in keys if key in self._unsaved and (r := arena.find(key))}
            # A deletion since `_delete_rows` must not be applied after the row written now.
            self._deleted -= records.keys()
            self._shadowed |= records.keys()
            arena.lend(record.offset for record in records.values())
        try:
            values = [
                Value(key, arena.view(r.offset, r.nbytes), r.version, r.expires, r.cache)
                for key, r in records.items()
            ]
            yield (
                values,
                {v.key: Stored(len(v.data), v.version, v.expires, v.cache) for v in values},
            )
        finally:
            with self._lock:
                arena.take_back(record.offset for record in records.values())

    def _delete_rows(self) -> None:
        with self._lock:
            keys, self._deleted = self._deleted, set()
        try:
            self.disk.delete(list(keys))
        except TensorferryError:
            with self._lock:
                self._deleted |= keys
            raise

    def _purge_soon(self) -> None:
        def report(error: Exception | None) -> None:
            if error:
                log.warning("Cannot free the disk space of deleted values: %s", error)

        self._purge_is_due = False
        self.submit(self._delete_rows, report)

    def _run(self) -> None:
        while True:
            job, then = self._jobs.get()
            failure: Exception | None = None
            try:
                job()
            except (TensorferryError, Unsettled) as error:
                failure = error
            except Exception as error:  # noqa: BLE001 - Requests are waiting for this thread.
                log.exception("The disk tier hit an unexpected error.")
                failure = Unavailable(f"The disk tier failed: {error!r}.")
            with self._lock:
                held, self._reloaded = self._reloaded, []
                then(failure)
                self._arena.take_back(held)
