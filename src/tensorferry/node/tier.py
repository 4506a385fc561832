"""The disk tier: the thread that moves values to the disk and back, and when it does so."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterable

from tensorferry import _native
from tensorferry.capacity import require_memory
from tensorferry.errors import StoreFull, TensorferryError, Unavailable
from tensorferry.net.reactor import Reactor, log
from tensorferry.node.arena import Arena, ForkInProgress, footprint
from tensorferry.node.disk import Disk
from tensorferry.node.disk.committer import Committer, Journal
from tensorferry.node.disk.locations import DiskLocations
from tensorferry.node.disk.locations import Stored as Stored
from tensorferry.node.disk.writer import Writer
from tensorferry.node.eviction import Blocks

_TIDY_SECONDS = 1

OffArena = dict[str, tuple[int, memoryview]]  # Values outside the arena, with their versions.
_Places = dict[str, tuple[Stored, _native.Reservation]]  # Where in the arena values will be read.
_Then = Callable[[Exception | None], None]


class Tier:
    """`spill`, `reload`, `flush` and `close` are jobs for `submit`. The rest needs the lock."""

    def __init__(
        self,
        reactor: Reactor,
        arena: Arena,
        blocks: Blocks,
        disk: Disk,
        journal: Journal,
        on_evict: Callable[[list[str]], None],
    ) -> None:
        self.disk = disk
        self._on_evict = on_evict
        self._reactor = reactor
        self._lock = reactor.lock
        self._arena, self._blocks = arena, blocks
        self._locations = DiskLocations(blocks)
        for order, entry in enumerate(disk.found):  # They count as used in the order of writing.
            version = disk.version(entry) or arena.new_versions(1)
            self._locations.add(entry.key, Stored.of(entry, version), last_use=order)
            if entry.copies > 1 and disk.node:
                arena.copies[entry.key] = entry.copies
        disk.found.clear()
        self.stored = self._locations.stored
        self.was_used = self._locations.was_used
        self.was_chained = self._locations.was_chained
        writer = Writer(reactor.lock, arena, disk, self._locations, self._was_evicted)
        self.committer = Committer(reactor.lock, arena, disk, self._locations, writer, journal)
        self._reloaded: list[int] = []  # Lent until the job's request has been tried again.
        self._tidy_timer: int | None = None
        self._tidy_is_queued = False
        self.evictions = self.flushes = self.failed_flushes = 0
        self._is_closed = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], _Then]] = queue.SimpleQueue()
        reactor.spawn("disk", self._run)

    @property
    def count(self) -> int:
        return len(self.stored) + len(self._locations.unsaved)

    @property
    def plain_cost(self) -> int:
        """About what the plain values would take on disk, were all of them written."""
        return self.disk.used - self._locations.cache_cost + self._arena.plain_bytes

    def was_set(self, keys: Iterable[str], cache: bool) -> None:
        self._locations.was_set(keys, cache)
        if self._locations.dead:
            self._plan_tidy()

    def was_removed(self, keys: Iterable[str]) -> None:
        self._locations.was_removed(keys)
        self._plan_tidy()

    def submit(self, job: Callable[[], None], then: _Then) -> None:
        """Run the job on the disk's thread, and `then` under the lock, with its error or None."""
        self._jobs.put((job, then))

    def flush(self) -> None:
        try:
            self.committer.flush()
            self.flushes += 1
        except Exception:
            self.failed_flushes += 1
            raise
        finally:
            with self._lock:
                self._plan_tidy()  # For values that were replaced while it wrote them.

    def flush_every(self, seconds: float) -> None:
        """From the start of one flush to that of the next. One with no changes writes nothing."""
        last_failed = False

        def begin() -> None:
            due = time.monotonic() + seconds
            self.submit(flush, lambda error: end(error, due))

        def flush() -> None:
            if not self._is_closed:
                self.flush()

        def end(error: Exception | None, due: float) -> None:
            nonlocal last_failed
            if error and not last_failed:
                log.warning("Cannot flush, so a kill would now lose more than usual: %s", error)
            last_failed = error is not None
            self._reactor.call_later(max(0, due - time.monotonic()), begin)

        self._reactor.call_later(seconds, begin)

    def close(self) -> None:
        self._is_closed = True
        self.committer.close()

    def spill(self, nbytes: int) -> None:
        """Take cold values out of memory: about `nbytes`, and at least one, or else StoreFull."""
        arena, locations = self._arena, self._locations
        with self._lock:
            victims = arena.coldest(max(nbytes, arena.capacity // 16), cache_only=False)
        if not victims:
            raise StoreFull("Everything in its memory is pinned by readers or being written.")
        refusal = self.committer.spill(list(victims))
        with self._lock:
            saved = [key for key in victims if key in self.stored]
            for key in locations.last_uses.keys() & saved:
                locations.last_uses[key] = max(locations.last_uses[key], victims[key].last_use)
            evicted = [
                k for k in victims if k in locations.unsaved and k not in locations.unsaved_plain
            ]
            if refusal and not saved and not evicted:
                # The disk takes no more, but warmer values may need none of it.
                others = arena.coldest(arena.capacity, cache_only=False)
                saved = [key for key in others if key in self.stored]
                evicted = [k for k, r in others.items() if r.cache and k not in self.stored]
                if not saved and not evicted:
                    raise refusal
            arena.index.remove(saved + evicted)
            self.was_removed(evicted)
            if evicted:
                self._was_evicted(evicted)
            self.evictions += len(evicted)

    def reload(self, keys: list[str], off_arena: OffArena) -> None:
        """Bring these keys into the arena, and keep them there until `then` has run.

        Those that find no room go into `off_arena`, so that a full store can still be drained.
        """
        with self._lock:
            self._hold(keys)
        has_room = True
        places: _Places = {}
        try:
            for key in dict.fromkeys(keys):
                with self._lock:
                    stored = None if self._hold([key]) else self.stored.get(key)
                if not stored or (key in off_arena and off_arena[key][0] == stored.version):
                    continue
                if has_room and (reservation := self._reserve(key, stored.nbytes)):
                    places[key] = stored, reservation
                elif self.stored.get(key) is stored:
                    has_room = False
                    require_memory(stored.nbytes, f"to read {key!r} from disk")
                    self.disk.read(key, stored.item, data := memoryview(bytearray(stored.nbytes)))
                    off_arena[key] = stored.version, data
            self._read(places)
        finally:
            with self._lock:
                for _, reservation in places.values():
                    self._arena.index.discard(reservation)

    def _was_evicted(self, keys: list[str]) -> None:
        """From memory or from the disk. A block that is now in neither takes its descendants."""
        found = zip(keys, self._arena.find_all(keys, touch=False), strict=True)
        if others := self._blocks.evict(key for key, record in found if not record):
            self.evictions += sum(map(bool, self._arena.find_all(others, touch=False)))
            self._arena.index.remove(others)
            self.was_removed(others)
        self._on_evict(keys + others)

    def _hold(self, keys: list[str]) -> bool:
        offsets = [record.offset for record in map(self._arena.find, keys) if record]
        self._arena.lend(offsets)
        self._reloaded += offsets
        return bool(offsets)

    def _read(self, places: _Places) -> None:
        self.disk.read_all(
            [
                (key, stored.item, self._arena.view(reservation.offsets[0], stored.nbytes))
                for key, (stored, reservation) in places.items()
                if self.stored.get(key) is stored  # Making room may have evicted it.
            ]
        )
        for key, (stored, reservation) in places.items():
            with self._lock:
                if self.stored.get(key) is stored:
                    self._arena.publish(reservation, stored.version, stored.expires, stored.cache)
                    self._hold([key])

    def _reserve(self, key: str, nbytes: int) -> _native.Reservation | None:
        arena, needed = self._arena, footprint([key], [nbytes])
        with contextlib.suppress(StoreFull, ForkInProgress):
            while nbytes < arena.capacity:
                with self._lock:
                    found = arena.reserve([key], [nbytes]) or arena.compact([key], [nbytes])
                    short = needed - arena.index.free
                if found:
                    return found
                self.spill(short)
        return None

    def _plan_tidy(self) -> None:
        """At once if much has been deleted, before later writes can make a commit too large."""
        if self._tidy_is_queued or not (self._locations.dead or self.committer.is_behind):
            return
        if self._locations.dead_bytes > self.committer.allowance:
            self._tidy()
        elif self._tidy_timer is None:
            self._tidy_timer = self._reactor.call_later(_TIDY_SECONDS, self._tidy)

    def _tidy(self) -> None:
        def report(error: Exception | None) -> None:
            self._tidy_is_queued = False
            if error:
                log.warning("Cannot free the disk space of deleted values: %s", error)
            elif self._locations.changes != changes:
                self._plan_tidy()

        if self._tidy_timer is not None:
            self._reactor.cancel(self._tidy_timer)
        self._tidy_timer, self._tidy_is_queued, changes = None, True, self._locations.changes
        self.submit(self.committer.tidy, report)

    def _run(self) -> None:
        while True:
            job, then = self._jobs.get()
            failure: Exception | None = None
            try:
                job()
            except (TensorferryError, ForkInProgress) as error:
                failure = error
            except Exception as error:  # noqa: BLE001 - Requests are waiting for this thread.
                log.exception("The disk tier hit an unexpected error.")
                failure = Unavailable(f"The disk tier failed: {error!r}.")
            with self._lock:
                held, self._reloaded = self._reloaded, []
                then(failure)
                self._arena.take_back(held)
