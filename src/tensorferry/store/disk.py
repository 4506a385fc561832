"""A folder of values with an SQLite catalogue. docs/formats.md is the spec. One thread uses it."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from tensorferry.errors import Corrupt, StoreFull, Unavailable

FORMAT = 2  # A folder is in format 1 until it first joins a cluster.
_INLINE_BYTES = 32 << 10  # Smaller values lie in the catalogue.
_SPARE_BYTES = 1 << 20  # Left free, so that the catalogue can always record a deletion.
_TIGHT_BYTES = 64 << 20
_LOCK_SECONDS = 2  # The last node may be just finishing.
_FILE_NAME = re.compile("[0-9a-f]{32}")
_SCHEMA = """
BEGIN;
CREATE TABLE entries (
    key BLOB PRIMARY KEY, nbytes INTEGER NOT NULL, expires INTEGER NOT NULL,
    cache INTEGER NOT NULL, checksum BLOB NOT NULL, file TEXT, data BLOB
);
CREATE INDEX evictable ON entries (cache) WHERE cache;
PRAGMA user_version = 1;
COMMIT;
"""
_CLUSTER_SCHEMA = """
BEGIN;
ALTER TABLE entries ADD COLUMN version INTEGER NOT NULL DEFAULT 0;
CREATE TABLE node (id TEXT NOT NULL);
PRAGMA user_version = 2;
COMMIT;
"""
_INSERT = """
INSERT INTO entries (key, nbytes, expires, cache, checksum, file, data{})
VALUES (?, ?, ?, ?, ?, ?, ?{})
"""


class Value(NamedTuple):
    key: str
    data: memoryview
    version: int
    expires: int
    cache: bool


def _checksum(key: bytes, data: memoryview) -> bytes:
    digest = xxhash.xxh3_128(len(key).to_bytes(8, "little") + key)
    digest.update(data)
    return digest.digest()


def _cost(key: bytes, nbytes: int) -> int:
    """Room on the file system. A row is written twice, to SQLite's log and then to its file."""
    row = 2 * len(key) + 200
    return 3 * (row + nbytes) if nbytes < _INLINE_BYTES else 3 * row + nbytes + 4096


class Disk:
    """Every change is durable when its call returns. A file is whole before a row names it."""

    def __init__(self, folder: str, limit: int | None, *, clustered: bool = False) -> None:
        self.folder = Path(folder)
        self.limit = limit
        self._values = self.folder / "values"
        catalogue = self.folder / "catalogue.sqlite"
        with self.errors(), contextlib.ExitStack() as opened:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock(opened.enter_context(open(self.folder / "lock", "ab")).fileno())
            self._values.mkdir(mode=0o700, exist_ok=True)
            os.close(os.open(catalogue, os.O_CREAT, 0o600))
            self._db = sqlite3.connect(catalogue, check_same_thread=False)
            opened.callback(self._db.close)
            self.node = self._identify(self._prepare(), clustered)  # Its id in a cluster.
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def entries(self) -> list[tuple[str, int, int, int, bool]]:
        """Key, size, version (0 outside a cluster), expiry, and whether it is a cache value."""
        columns = f"key, nbytes, {'version' if self.node else 0}, expires, cache"
        with self.errors():
            rows = self._db.execute(f"SELECT {columns} FROM entries ORDER BY rowid")
            return [(key.decode(errors="replace"), n, v, e, bool(c)) for key, n, v, e, c in rows]

    def read(self, key: str, into: memoryview) -> None:
        with self.errors():
            query = "SELECT checksum, file, data FROM entries WHERE key = ?"
            checksum, file, data = self._db.execute(query, [key.encode()]).fetchone() or [None] * 3
            if isinstance(data, bytes) and len(data) == len(into):
                into[:] = data
            elif _FILE_NAME.fullmatch(str(file)):
                with contextlib.suppress(FileNotFoundError), open(self._values / file, "rb") as f:
                    checksum = checksum if f.readinto(into) == len(into) else None
                    file = None
        if file or checksum != _checksum(key.encode(), into):
            raise Corrupt(f"The value of {key!r} in {self.folder} is damaged. Set or delete it.")

    def delete(self, keys: list[str]) -> None:
        # Deleting takes room in the log, so on a nearly full disk it goes in small steps.
        step = 16 if self.room()[1] < _TIGHT_BYTES else 1024
        for start in range(0, len(keys), step):
            self._replace([key.encode() for key in keys[start : start + step]], [])

    def shortfall(self, values: list[Value]) -> int:
        """The bytes that must go before these would fit."""
        allowed, free = self.room()
        return max(
            sum(len(value.data) for value in values) - allowed,
            sum(_cost(value.key.encode(), len(value.data)) for value in values) - free,
        )

    def write(self, values: list[Value]) -> tuple[list[str], StoreFull | None]:
        """Write those that fit, plain values first. Returns their keys, and why others did not."""
        rows: list[tuple[object, ...]] = []
        keys, files, refusal = [], [], None
        allowed, free = self.room()
        try:
            for key, data, version, expires, cache in sorted(values, key=lambda value: value.cache):
                name, nbytes = key.encode(), len(data)
                growth = nbytes - self._row(name)[0]
                cost = _cost(name, nbytes)
                if growth > max(allowed, 0) or cost > free:
                    refusal = refusal or self._full(over_limit=cost <= free)
                    continue
                allowed, free = allowed - growth, free - cost
                file = secrets.token_hex(16) if nbytes >= _INLINE_BYTES else None
                if file:
                    files.append(file)
                    self._write_file(file, data)
                keys.append(key)
                inline = None if file else data
                row = name, nbytes, expires, cache, _checksum(name, data), file, inline
                rows.append((*row, version) if self.node else row)
            if files:
                self.sync_folder(self._values)
        except BaseException:
            self._unlink(files)
            raise
        self._replace([key.encode() for key in keys], rows)
        return keys, refusal

    def _lock(self, fd: int) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        raise Unavailable(f"Another node is using {self.folder}. Connect to it, or stop it.")

    def _prepare(self) -> int:
        """Returns the format that the folder had."""
        files = set(filter(_FILE_NAME.fullmatch, os.listdir(self._values)))
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        [version] = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise Unavailable(f"{self.folder} is in format {version}. Upgrade tensorferry.")
        if files and not version:
            raise Corrupt(
                f"{self.folder} has values, but its catalogue.sqlite is missing or empty."
            )
        if not version:
            self._db.execute("PRAGMA auto_vacuum = FULL")  # Deleted rows give their space back.
        self._db.execute("PRAGMA secure_delete = OFF")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        if not version:
            self._db.executescript(_SCHEMA)
            self.sync_folder(self.folder)
            self.sync_folder(self.folder.absolute().parent)
        self.used = 0
        for file, nbytes in self._db.execute("SELECT file, nbytes FROM entries"):
            files.discard(file)
            self.used += nbytes
        self._unlink(list(files))  # Left by a kill between a file and its row.
        return int(version)

    def _identify(self, format: int, clustered: bool) -> str | None:
        """A folder that has been used outside its cluster comes back to it as a new node."""
        if format < 2 and not clustered:
            return None
        if format < 2:
            self._db.executescript(_CLUSTER_SCHEMA)
        with self._db as db:
            if not clustered:
                db.execute("DELETE FROM node")
                return None
            if known := db.execute("SELECT id FROM node").fetchone():
                return str(known[0])
            # Older than any that a directory gives, odd for cache values, and apart by content.
            db.create_function("early", 1, lambda digest: 2 + 2 * int.from_bytes(digest[:6], "big"))
            db.execute("UPDATE entries SET version = early(checksum) + cache WHERE NOT version")
            db.execute("INSERT INTO node VALUES (?)", [node := secrets.token_hex(8)])
            return node

    def room(self) -> tuple[int, int]:
        """Bytes left under the limit, and on the file system."""
        with self.errors():
            free = shutil.disk_usage(self.folder).free - _SPARE_BYTES
        return (1 << 62 if self.limit is None else self.limit - self.used), free

    def _full(self, *, over_limit: bool) -> StoreFull:
        if over_limit:
            return StoreFull(f"{self.folder} has reached its limit of {self.limit:,} bytes.")
        return StoreFull(f"The disk that holds {self.folder} is full.")

    def _row(self, key: bytes) -> tuple[int, str | None]:
        with self.errors():
            row = self._db.execute(
                "SELECT nbytes, file FROM entries WHERE key = ?", [key]
            ).fetchone()
        return row or (0, None)

    def _replace(self, keys: list[bytes], rows: list[tuple[object, ...]]) -> None:
        """In one transaction. If that fails, it may yet count, so its files wait for a restart."""
        old = [self._row(key) for key in keys]
        with self.errors(), self._db:
            self._db.executemany("DELETE FROM entries WHERE key = ?", zip(keys))
            self._db.executemany(
                _INSERT.format(*(", version", ", ?") if self.node else ("", "")), rows
            )
        self.used += sum(row[1] for row in rows) - sum(n for n, _ in old)  # type: ignore[misc]
        self._unlink([file for _, file in old if file])
        with contextlib.suppress(OSError, sqlite3.Error):  # The change is durable either way.
            if shutil.disk_usage(self.folder).free < _TIGHT_BYTES:
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _write_file(self, name: str, data: memoryview) -> None:
        with self.errors(), open(self._values / name, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def sync_folder(self, folder: Path) -> None:
        with self.errors():
            fd = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def _unlink(self, files: list[str]) -> None:
        for file in filter(_FILE_NAME.fullmatch, files):
            with contextlib.suppress(OSError):  # The next start tries again.
                (self._values / file).unlink()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turns the errors of files and of SQLite into ours."""
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            no_space = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            if no_space or "disk is full" in str(error):  # SQLite has only its message.
                raise self._full(over_limit=False) from error
            raise Unavailable(f"Cannot use {self.folder}: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise Corrupt(f"The catalogue in {self.folder} is damaged: {error}.") from error
