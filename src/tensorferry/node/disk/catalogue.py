"""The folder's SQLite database: its tables, its checksummed records and its transactions."""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import xxhash

from tensorferry.errors import Corrupt, StoreFull, TensorferryError, Unavailable
from tensorferry.limits import exhausted

FORMAT = 3
NAME = "catalogue.sqlite"
DAMAGED_NAME = "catalogue.damaged"  # The user gives it this name to ask for a recovery.
FILE_NAME = "[0-9a-f]{32}"
_TABLES = (
    "items (id INTEGER PRIMARY KEY, entry BLOB, data BLOB)",
    "item_count (count INTEGER)",
    "last_commit (id INTEGER PRIMARY KEY, record BLOB)",
    "node (id TEXT)",
    "queues (uid TEXT PRIMARY KEY, count INTEGER, state BLOB, checksum BLOB)",
    "rows (uid TEXT, id INTEGER, state BLOB, checksum BLOB, PRIMARY KEY (uid, id)) WITHOUT ROWID",
)
# What reading a damaged database raises. A length that is absurd gives a MemoryError.
READ_ERRORS = sqlite3.DatabaseError, MemoryError, UnicodeDecodeError
# SQLite's operational errors that are about the file's contents, and not about the disk.
_BAD_CONTENTS = "no such ", "table ", "malformed ", "unsupported file format", "Could not decode"


class Entry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Describes one written value. Its bytes are in `file`, or else beside it in the catalogue."""

    id: int
    key: str
    nbytes: int
    version: int
    expires: int
    cache: bool
    checksum: bytes
    file: Annotated[str, msgspec.Meta(pattern=rf"\A{FILE_NAME}\Z")] | None
    copies: int = 1


class Commit(msgspec.Struct, array_like=True, frozen=True):
    """The items that count: those with ids up to `last`, except for `dropped`."""

    last: int
    dropped: list[int]


_Record = TypeVar("_Record", Entry, Commit)


def encode(record: Entry | Commit) -> bytes:
    fields = msgspec.structs.astuple(record)
    # A file ends with these very bytes, and those from before there were copies lack the field.
    is_single = isinstance(record, Entry) and record.copies == 1
    body = msgspec.msgpack.encode(fields[:-1] if is_single else fields)
    return body + xxhash.xxh3_64_digest(body)


def decode(data: object, kind: type[_Record]) -> _Record | None:
    """None if it is damaged."""
    if isinstance(data, bytes) and xxhash.xxh3_64_digest(data[:-8]) == data[-8:]:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(data[:-8], type=kind)
    return None


def disk_is_full(folder: Path) -> StoreFull:
    return StoreFull(f"The disk that holds {folder} is full.")


def damaged(folder: Path, problem: str) -> Corrupt:
    return Corrupt(
        f"The catalogue in {folder} is {problem}. To recover what can be, rename {NAME} to "
        f"{DAMAGED_NAME}, or make an empty file of that name if it is missing, and start again."
    )


@contextlib.contextmanager
def errors(folder: Path) -> Iterator[None]:
    """Turns the errors of files and of SQLite into ours."""
    try:
        yield
    except TensorferryError:
        raise
    except (OSError, *READ_ERRORS) as error:
        no_space = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        if no_space or "disk is full" in str(error):  # SQLite has only its message.
            raise disk_is_full(folder) from error
        is_operational = isinstance(error, OSError | sqlite3.OperationalError)
        limit = exhausted(error)
        if limit or (is_operational and not str(error).startswith(_BAD_CONTENTS)):
            raise Unavailable(f"Cannot use {folder}: {limit or f'{error}.'}") from error
        raise damaged(folder, f"damaged: {str(error) or 'a row is too long'}") from error


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    db.text_factory = lambda text: text.decode(errors="replace")  # A checksum finds the damage.
    return db


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class Catalogue:
    """One thread uses it at a time. Only `version` may be called before `prepare`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        os.close(os.open(folder / NAME, os.O_CREAT, 0o600))
        self.db = connect(folder / NAME)

    def version(self) -> int:
        self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
        return int(self.db.execute("PRAGMA user_version").fetchone()[0])

    def prepare(self, *, may_be_empty: bool) -> None:
        """Give it this format's tables. `migration` then moves an older one's values into them."""
        db, version = self.db, self.version()
        if not 0 <= version <= FORMAT:
            raise Unavailable(f"{self.folder} is in format {version}. Upgrade tensorferry.")
        if not version and not may_be_empty:
            raise damaged(self.folder, "missing or empty, though there are values")
        if not version:
            db.execute("PRAGMA page_size = 1024")  # A row wastes up to half a page.
            db.execute("PRAGMA auto_vacuum = FULL")  # Deleted rows give their space back.
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA wal_autocheckpoint = 0")
        self._empty_log()
        if version < FORMAT:
            with self.transaction():
                for table in _TABLES:
                    db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
                db.execute(f"PRAGMA user_version = {FORMAT}")
                self.set_commit(Commit(0, []))
                self.recount()
            sync_folder(self.folder)
            sync_folder(self.folder.absolute().parent)

    @property
    def nbytes(self) -> int:
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        return int(self.db.execute(query).fetchone()[0])

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """It is durable when the block ends. One whose commit fails may count after a restart."""
        with errors(self.folder):
            self.db.execute("BEGIN")
            try:
                with self.db:
                    yield self.db
            finally:  # After a failure too, since the log may have taken the disk's last room.
                self._empty_log()

    def entries(self) -> Iterator[tuple[int, Entry | None]]:
        """Each item's id and entry, oldest first. A damaged entry is None."""
        for number, data in self.db.execute("SELECT id, CAST(entry AS BLOB) FROM items"):
            entry = decode(data, Entry)
            yield number, entry if entry and entry.id == number else None

    def item(self, number: int) -> tuple[bytes | None, bytes | None]:
        """The encoded entry and the data, as they are."""
        query = "SELECT CAST(entry AS BLOB), CAST(data AS BLOB) FROM items WHERE id = ?"
        return self.db.execute(query, [number]).fetchone() or (None, None)

    def entry(self, number: int) -> Entry | None:
        query = "SELECT CAST(entry AS BLOB) FROM items WHERE id = ?"
        row = self.db.execute(query, [number]).fetchone()
        return decode(row[0], Entry) if row else None

    def insert(self, items: Iterable[tuple[Entry, bytes | memoryview | None]]) -> None:
        rows = ((entry.id, encode(entry), data) for entry, data in items)
        self._add(self.db.executemany("INSERT OR REPLACE INTO items VALUES (?, ?, ?)", rows), 1)

    def delete(self, numbers: Iterable[int]) -> None:
        self._add(self.db.executemany("DELETE FROM items WHERE id = ?", zip(numbers)), -1)

    def item_count(self) -> object:
        """As it was written down, so that rows which damage has taken away are noticed."""
        return self.db.execute("SELECT sum(count) FROM item_count").fetchone()[0]

    def recount(self) -> None:
        self.db.execute("DELETE FROM item_count")
        self.db.execute("INSERT INTO item_count SELECT count(*) FROM items")

    def _add(self, changed: sqlite3.Cursor, sign: int) -> None:
        self.db.execute("UPDATE item_count SET count = count + ?", [sign * changed.rowcount])

    def commit(self) -> Commit | None:
        row = self.db.execute("SELECT CAST(record AS BLOB) FROM last_commit").fetchone()
        return decode(row[0], Commit) if row else None

    def set_commit(self, commit: Commit) -> None:
        self.db.execute("DELETE FROM last_commit")
        self.db.execute("INSERT INTO last_commit VALUES (0, ?)", [encode(commit)])

    def _empty_log(self) -> None:
        """SQLite ignores a damaged log without a word, so no finished transaction stays in it."""
        with contextlib.suppress(sqlite3.OperationalError):  # The next transaction tries again.
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
