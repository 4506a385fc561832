"""Writes, commits, reads and removes a folder's items, and counts the space that they take."""

import contextlib
import fcntl
import functools
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from tensorferry.errors import Corrupt, StoreFull, TensorferryError, Unavailable
from tensorferry.net.reactor import log
from tensorferry.node.disk import recovery
from tensorferry.node.disk.catalogue import Commit, Entry, disk_is_full, errors
from tensorferry.node.disk.files import ValueFiles
from tensorferry.node.disk.readers import run_reads

INLINE_BYTES = 32 << 10  # Smaller values lie in the catalogue.
_BLOCK_BYTES = 4096
_ENTRY_BYTES = 96  # Without the key.
_EMPTY_BYTES = 48 << 10  # A catalogue that holds no value is smaller than this.
_SPARE_BYTES = 1 << 20  # Left free, so that the catalogue can always record a deletion.
_LONG_LIST = 4096  # Of items' ids.
_LOCK_SECONDS = 2  # The last node may be just finishing.
UNLIMITED = 1 << 62


class Value(NamedTuple):
    key: str
    data: memoryview
    version: int
    expires: int
    cache: bool
    copies: int = 1


def cost(key: str, nbytes: int) -> int:
    """What a value takes on disk, apart from the unused parts of the catalogue's pages."""
    entry = len(key.encode()) + _ENTRY_BYTES
    return entry + (nbytes if nbytes < INLINE_BYTES else _file_cost(key, nbytes))


def worst_cost(key: str, nbytes: int) -> int:
    """With the most that it can leave unused, and its share of the spare room."""
    usual = cost(key, nbytes)
    return usual + min(usual, _BLOCK_BYTES // 2) + usual // 32 * (nbytes < INLINE_BYTES)


def _file_cost(key: str, nbytes: int) -> int:
    length = nbytes + len(key.encode()) + _ENTRY_BYTES
    return length + -length % _BLOCK_BYTES + 64  # With its name in the folder.


def _checksum(key: str, data: memoryview) -> bytes:
    name = key.encode()
    digest = xxhash.xxh3_128(len(name).to_bytes(8, "little") + name)
    digest.update(data)
    return digest.digest()


class Disk:
    """One thread uses it, though any may read `used`. `found` is what it held at the start."""

    def __init__(self, folder: str, limit: int | None, *, clustered: bool = False) -> None:
        self.folder = Path(folder)
        self.limit = limit
        self.used = self._cost = self._file_cost = self._items = 0
        self.journal_bytes = 0  # About what the layer above has in the catalogue.
        self._stuck: set[int] = set()  # Dropped, but with files that the next start must remove.
        with errors(self.folder), contextlib.ExitStack() as opened:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock(opened.enter_context(open(self.folder / "lock", "ab")).fileno())
            self._files = ValueFiles(self.folder)
            self.catalogue = recovery.open_catalogue(self.folder, self._files)
            opened.callback(self.catalogue.db.close)
            survey = recovery.survey(self.catalogue, self._files)
            self.found, self.found_damage = survey.live, survey.found_damage
            self._commit = survey.last  # As the catalogue has it.
            self.committed = survey.last  # Items with higher ids are certainly uncommitted.
            self._dropped = {entry.id for entry in survey.dead}  # Until they have been removed.
            self._last = max([survey.last, *self._dropped])
            self._count([*survey.live, *survey.dead], 1)
            self.remove(())
            self.node = self._identify(clustered)  # Its id in a cluster.
            self.capacity = max(0, self.used + min(self.room()))  # As it was at the start.
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def version(self, entry: Entry) -> int:
        """0 outside a cluster."""
        # Older than any that a directory gives, odd for cache values, and apart by content.
        early = 2 + 2 * int.from_bytes(entry.checksum[:6], "big") + entry.cache
        return (entry.version or early) if self.node else 0

    def room(self) -> tuple[int, int]:
        """Bytes left under the limit, and on the file system."""
        # A commit may drop every item and rewrite every queue, in the log and then the catalogue.
        spare = _SPARE_BYTES + 12 * self._items + 2 * self.journal_bytes
        with errors(self.folder):
            free = shutil.disk_usage(self.folder).free - spare
        return (UNLIMITED if self.limit is None else self.limit - self.used), free

    def full(self, *, over_limit: bool) -> StoreFull:
        if over_limit:
            return StoreFull(f"{self.folder} has reached its limit of {self.limit:,} bytes.")
        return disk_is_full(self.folder)

    def read(self, key: str, number: int, into: memoryview) -> None:
        self.read_all([(key, number, into)])

    def read_all(self, items: list[tuple[str, int, memoryview]]) -> None:
        """Each is a key, its item and its destination. Files are read side by side."""
        reads = []
        with errors(self.folder):
            for key, number, into in items:
                entry = self.catalogue.entry(number)
                if entry and entry.file:
                    reads.append(functools.partial(self._read_file, key, entry, into))
                    continue
                if is_whole := len(data := self.catalogue.item(number)[1] or b"") == len(into):
                    into[:] = data
                self._check(key, entry if is_whole else None, into)
            run_reads(reads)

    def write(self, values: list[Value]) -> list[Entry]:
        """Write them all, or else none. They count from the next commit."""
        items = [(self._entry(value), value.data) for value in values]
        entries = [entry for entry, _ in items]
        try:
            with self.catalogue.transaction():
                self.catalogue.insert((e, None if e.file else data) for e, data in items)
            self._count(entries, 1)
            with errors(self.folder):
                self._files.write([(entry, data) for entry, data in items if entry.file])
        except BaseException:
            self._dropped.update(entry.id for entry in entries)
            self.remove(())
            raise
        return entries

    @property
    def is_behind(self) -> bool:
        """Whether a restart would find other items than those that count now."""
        return self._last > self._commit or bool(self._dropped)

    def commit(self, dropped: Iterable[int], also: Callable[[sqlite3.Connection], None]) -> None:
        """In one transaction: all written items count, `dropped` no longer do, and `also` runs."""
        self.committed = self._last  # Even if this fails, since it may yet count.
        self._record(self._last, dropped, also)

    def drop(self, numbers: list[int]) -> None:
        """Take items out of the last commit, in steps that need little room."""
        for start in range(0, len(numbers), _LONG_LIST):
            self._record(self._commit, numbers[start : start + _LONG_LIST], lambda _: None)

    def remove(self, numbers: Iterable[int]) -> bool:
        """For uncommitted items and cache values. After False, the next call tries again."""
        self._dropped.update(numbers)
        left = sorted(self._dropped - self._stuck)
        try:
            while left:
                self._remove_some(left)
        except TensorferryError as error:
            log.warning("Cannot free the disk space of deleted values: %s", error)
            return False
        return True

    def keys_of(self, numbers: list[int]) -> list[str | None]:
        with errors(self.folder):
            return [entry.key if entry else None for entry in map(self.catalogue.entry, numbers)]

    def keep_bytes(self, name: str, data: bytes) -> None:
        with errors(self.folder):
            recovery.keep_bytes(self.folder, name, data)

    def keep_copies(self, numbers: list[int]) -> None:
        with errors(self.folder):
            recovery.keep_copies(self.catalogue, self._files, numbers)

    def _read_file(self, key: str, entry: Entry, into: memoryview) -> None:
        """Any thread may call this."""
        self._check(key, entry if self._files.read(entry, into) else None, into)

    def _check(self, key: str, entry: Entry | None, data: memoryview) -> None:
        if not (entry and entry.checksum == _checksum(key, data)):
            raise Corrupt(f"The value of {key!r} in {self.folder} is damaged. Set or delete it.")

    def _remove_some(self, numbers: list[int]) -> None:
        """From the list's end. It takes room in the log, for the pages that move into the gaps."""
        room = min(self.room()[1] // 2, (self.limit or UNLIMITED) // 16)
        entries, gone = [], set[int]()
        with self.catalogue.transaction():
            while numbers and (room > 0 or len(gone) < 8) and len(gone) < _LONG_LIST:
                gone.add(number := numbers.pop())
                if entry := self.catalogue.entry(number):
                    entries.append(entry)
                    room -= _BLOCK_BYTES + (0 if entry.file else 2 * entry.nbytes)
            self._stuck |= self._files.remove(entries)
            self.catalogue.delete(sorted(gone := gone - self._stuck))
        self._dropped -= gone
        self._count([entry for entry in entries if entry.id in gone], -1)

    def _record(
        self, last: int, dropped: Iterable[int], also: Callable[[sqlite3.Connection], None]
    ) -> None:
        commit = Commit(last, sorted(self._dropped.union(dropped)))
        with self.catalogue.transaction() as db:
            self.catalogue.set_commit(commit)
            also(db)
        self._commit, self._dropped = last, set(commit.dropped)
        self.remove(())
        if len(commit.dropped) > _LONG_LIST and not self._dropped:
            with contextlib.suppress(TensorferryError), self.catalogue.transaction():
                self.catalogue.set_commit(Commit(last, []))
        self._count([], 0)

    def _entry(self, value: Value) -> Entry:
        key, data, version, expires, cache, copies = value
        self._last += 1
        file = secrets.token_hex(16) if len(data) >= INLINE_BYTES else None
        version = version if self.node else 0
        return Entry(
            self._last, key, len(data), version, expires, cache, _checksum(key, data), file, copies
        )

    def _count(self, entries: list[Entry], sign: int) -> None:
        self._items += sign * len(entries)
        self._cost += sign * sum(cost(entry.key, entry.nbytes) for entry in entries)
        self._file_cost += sign * sum(_file_cost(e.key, e.nbytes) for e in entries if e.file)
        with errors(self.folder):
            self.used = max(self._cost, self._file_cost + self.catalogue.nbytes - _EMPTY_BYTES)

    def _lock(self, fd: int) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        raise Unavailable(f"Another node is using {self.folder}. Connect to it, or stop it.")

    def _identify(self, clustered: bool) -> str | None:
        """A folder that has been used outside its cluster comes back to it as a new node."""
        with self.catalogue.transaction() as db:
            known = db.execute("SELECT id FROM node").fetchone()
            if known and not clustered:
                db.execute("DELETE FROM node")
            if clustered and not known:
                db.execute("INSERT INTO node VALUES (?)", known := [secrets.token_hex(8)])
        return str(known[0]) if clustered else None
