"""Commits the store, and decides when to do so unasked.

A commit writes the store as it was at one moment. A committed value that is deleted or replaced
afterwards is *garbage*: a restart still needs it, so it stays until the next commit.
"""

import contextlib
import sqlite3
from typing import Protocol

from tensorferry.errors import StoreFull
from tensorferry.net.reactor import Monitor, log
from tensorferry.node.arena import Arena
from tensorferry.node.disk.catalogue import errors
from tensorferry.node.disk.folder import UNLIMITED, Disk, worst_cost
from tensorferry.node.disk.locations import DiskLocations, Stored
from tensorferry.node.disk.writer import Garbage, Records, Writer, total_cost

# The most that `tidy` writes while the garbage is within its allowance.
_TIDY_BYTES, _TIDY_KEYS = 64 << 20, 16_384


class Journal(Protocol):
    """State of a layer above, which is committed together with the values."""

    def backlog(self) -> tuple[int, int]:
        """Under the lock: how many records a commit would write, and about how many bytes."""

    def take(self) -> None:
        """Under the lock: note the present state. `prepare`, `write` and `end` follow."""

    def prepare(self) -> int | None:
        """About how many bytes it will grow by, or None if it has nothing to write."""

    def keys_in_use(self, db: sqlite3.Connection) -> set[str]:
        """Keys that its saved state needs for records that have changed since, but not gone."""

    def write(self, db: sqlite3.Connection) -> None: ...

    def end(self, *, written: bool) -> None:
        """Under the lock."""


class Committer:
    """The disk's thread calls its methods, without the lock."""

    def __init__(
        self,
        lock: Monitor,
        arena: Arena,
        disk: Disk,
        locations: DiskLocations,
        writer: Writer,
        journal: Journal,
    ) -> None:
        self._lock, self._arena, self._disk, self._locations = lock, arena, disk, locations
        self._writer, self._journal = writer, journal
        self.allowance = disk.capacity // 8  # For garbage, beyond the limit.
        # Whether it has been flushed, by this node or by an earlier one.
        self._is_flushed = disk.used - locations.cache_cost > self.allowance
        self._garbage = Garbage()
        self._is_closed = False

    @property
    def is_behind(self) -> bool:
        """Whether a commit would gain anything that `tidy` cares for. Any thread may ask."""
        return self._gain() > 0

    def flush(self) -> None:
        self._is_flushed = True
        self._commit(with_cache=True, is_needed=True)

    def close(self) -> None:
        self._disk.limit = None  # Better to pass it than to lose what was accepted.
        try:
            self.flush()
        except StoreFull as error:
            # A clean stop must not lose what has spilled. Its deletions may depend on what is lost.
            self._disk.commit(self._writer.cache_garbage.items, lambda _: None)
            raise StoreFull(
                f"{error} The values that fit were saved, but not the other changes since the "
                "last flush."
            ) from error
        finally:
            self._is_closed = True
            self._disk.close()

    def tidy(self) -> None:
        """Commit if that frees garbage or keeps cache values, for little writing."""
        if self._is_closed:
            return
        self._collect()
        is_urgent = self._garbage.cost > self.allowance
        need = self._need(UNLIMITED if is_urgent else _TIDY_KEYS) if self._gain() else UNLIMITED
        if self._is_worthwhile(need, self._gain()) and (is_urgent or need <= _TIDY_BYTES):
            with contextlib.suppress(StoreFull):
                self._commit(with_cache=False, is_needed=False)

    def spill(self, keys: list[str]) -> StoreFull | None:
        """Write those that are unsaved. Returns why a plain value did not fit, if one did not."""
        self._collect()
        if self._is_time_to_commit():
            with contextlib.suppress(StoreFull):
                self._commit(with_cache=False, is_needed=False)
        try:
            try:
                self._write_keys(keys)
            except StoreFull:
                if not self._garbage.items or not self._would_fit(self._need()):
                    raise
                self._commit(with_cache=False, is_needed=True)
        except StoreFull as error:
            return self._explained(error)
        return None

    def _gain(self) -> int:
        return self._garbage.cost + self._writer.cache_garbage.cost + self._writer.uncommitted_cache

    def _is_time_to_commit(self) -> bool:
        """Garbage is near its allowance, and would soon displace cache values or refuse writes."""
        garbage, credit = self._garbage.cost, min(self._garbage.cost, self.allowance)
        if not garbage or self._writer.shortfall(self._arena.plain_bytes, credit) <= 0:
            return False
        need = self._need()
        return self._writer.shortfall(need, credit) > 0 and self._is_worthwhile(need, garbage)

    def _is_worthwhile(self, need: int, gain: int) -> bool:
        """For a commit that nobody has asked for.

        A store that is never flushed may hold more than its disk. So it commits no more plain
        values than the allowance, or their garbage could take room that no commit can free.
        """
        plain = (
            self._disk.used - self._locations.cache_cost - self._writer.cache_garbage.cost + need
        )
        is_safe = self._is_flushed or plain - self._garbage.cost <= self.allowance
        return need <= 2 * gain and is_safe and self._would_fit(need)

    def _would_fit(self, need: int) -> bool:
        """Whether there is room for this much, once the garbage and the cache values have gone."""
        with self._lock:
            cached = self._locations.cache_cost + self._writer.cache_garbage.cost
        return need <= self._garbage.cost + max(0, min(self._disk.room()) + cached)

    def _explained(self, error: StoreFull) -> StoreFull:
        if not self._garbage.items:
            return error
        return StoreFull(
            f"{error} {self._garbage.cost:,} bytes of deleted values are kept for a restart, "
            "until all that the store holds fits on the disk."
        )

    def _write_keys(self, keys: list[str]) -> None:
        with self._writer.lending():
            with self._lock:
                plain, cached = self._writer.lend(
                    key for key in keys if key in self._locations.unsaved
                )
            credit = min(self._garbage.cost, self.allowance)
            try:
                self._writer.write(plain, credit)
            finally:
                with contextlib.suppress(StoreFull):
                    self._writer.write(cached, credit)

    def _commit(self, *, with_cache: bool, is_needed: bool) -> None:
        """Cache values that it does not write count as evicted after a restart."""
        locations, written = self._locations, False
        with self._writer.lending():
            with self._lock:
                plain, cached = self._writer.lend(
                    locations.unsaved if with_cache else locations.unsaved_plain
                )
                dead = locations.take_dead()
                self._journal.take()
            try:
                self._sort_dead(dead)
                self._write_state(plain, cached, may_drop_first=is_needed)
                self._garbage = Garbage()
                self._writer.was_committed()
                written = True
            finally:
                with self._lock:
                    self._journal.end(written=written)

    def _write_state(self, plain: Records, cached: Records, *, may_drop_first: bool) -> None:
        disk, writer, growth = self._disk, self._writer, self._journal.prepare()
        cached.sort(key=lambda each: each[1].last_use)
        # A folder that is over its limit may still shrink.
        grows = total_cost(plain) + (growth or 0) > self._garbage.cost

        def credit() -> int:
            """How far the folder may pass its limit until the garbage has gone."""
            return self._garbage.cost - (growth or 0)

        def is_over_limit() -> bool:
            return grows and total_cost(plain) > disk.room()[0] + credit()

        def write() -> None:
            writer.write(plain, credit() if grows else UNLIMITED)
            if growth:
                writer.evict(0, credit())
                if is_over_limit():
                    raise disk.full(over_limit=True)
            with contextlib.suppress(StoreFull):
                writer.write(cached, credit())
            dropped = [*self._garbage.items, *writer.cache_garbage.items]
            if growth is not None or dropped or disk.is_behind:
                disk.commit(dropped, self._journal.write)

        try:
            write()
        except StoreFull:
            if not may_drop_first or is_over_limit() or not self._drop_deleted(plain, growth or 0):
                raise
            write()

    def _drop_deleted(self, unwritten: Records, growth: int) -> bool:
        """The last resort on a full disk, taken only if the commit is then sure of its room.

        A value that has been replaced stays, since the store must not lose both versions.
        """
        disk, locations, garbage = self._disk, self._locations, self._garbage
        _, free = disk.room()
        with errors(disk.folder):
            kept = self._journal.keys_in_use(disk.catalogue.db) | {key for key, _ in unwritten}
        keys = zip(garbage.items, disk.keys_of(list(garbage.items)), strict=True)
        with self._lock:
            deleted = [
                item
                for item, key in keys
                if not (key in kept or key in locations.stored or key in locations.unsaved)
            ]
        need = sum(worst_cost(key, record.nbytes) for key, record in unwritten) + 2 * max(0, growth)
        if not deleted or (need and need > free + sum(map(garbage.items.__getitem__, deleted))):
            return False
        log.warning(
            "The disk that holds %s has no room for the old state beside the new one. Deleted "
            "values go first, so a kill during this commit could leave a mix of the two.",
            disk.folder,
        )
        disk.drop(deleted)
        garbage.cost -= sum(map(garbage.items.pop, deleted))
        return True

    def _collect(self) -> None:
        with self._lock:
            dead = self._locations.take_dead()
        self._sort_dead(dead)

    def _sort_dead(self, dead: list[Stored]) -> None:
        """Dead values are garbage if they were committed, and else of no use to anyone."""
        for stored in dead:
            if stored.item <= self._disk.committed:
                garbage = self._writer.cache_garbage if stored.cache else self._garbage
                garbage.add(stored)
        self._disk.remove(stored.item for stored in dead if stored.item > self._disk.committed)

    def _need(self, most_records: int = UNLIMITED) -> int:
        """What a commit would write, or UNLIMITED if that is more keys and rows than given."""
        with self._lock:
            rows, nbytes = self._journal.backlog()
            if rows + len(self._locations.unsaved_plain) > most_records:
                return UNLIMITED
            records = self._writer.find(self._locations.unsaved_plain)
        return nbytes + total_cost(records)
