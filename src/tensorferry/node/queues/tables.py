"""The catalogue's two tables of queues' states, with their checksums, and the move into them."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from tensorferry.errors import Corrupt, Unavailable
from tensorferry.node.disk.catalogue import Catalogue, errors, sync_folder
from tensorferry.node.disk.migration import OLD_QUEUES
from tensorferry.node.queues import saved

_MIGRATION_ROWS = 2048  # In one transaction.
_Record = tuple[str, int, bytes]  # A uid, a row's id or a queue's count of rows, and a state.


class SavedQueue(NamedTuple):
    state: bytes
    expected_rows: int
    rows: list[tuple[int, bytes]]


def _checksum(record: tuple[Any, ...]) -> bytes:
    return xxhash.xxh3_64_digest(msgspec.msgpack.encode(record))


def put(db: sqlite3.Connection, table: str, records: Iterable[_Record]) -> None:
    rows = ((*record, _checksum(record)) for record in records)
    db.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?)", rows)


def read(db: sqlite3.Connection) -> tuple[dict[str, SavedQueue], list[tuple[Any, ...]]]:
    """The queues by uid, with their rows in order; and the records that are damaged or stray."""
    queues: dict[str, SavedQueue] = {}
    unusable = []
    for record in db.execute("SELECT uid, count, state, checksum FROM queues"):
        if record[3] == _checksum(record[:3]):
            queues[record[0]] = SavedQueue(record[2], record[1], [])
        else:
            unusable.append(record)
    for record in db.execute("SELECT uid, id, state, checksum FROM rows"):
        if record[3] == _checksum(record[:3]) and record[0] in queues:
            queues[record[0]].rows.append(record[1:3])
        else:
            unusable.append(record)
    for queue in queues.values():
        queue.rows[:] = sorted(dict(queue.rows).items())
    return queues, unusable


def migrate(catalogue: Catalogue) -> None:
    """Folders before format 3 have the states in a file of their own, with no checksums."""
    if not (path := catalogue.folder / OLD_QUEUES).exists():
        return
    with errors(catalogue.folder), contextlib.closing(sqlite3.connect(path)) as old:
        with _reading(path):
            [version] = old.execute("PRAGMA user_version").fetchone()
            if version > 1:
                raise Unavailable(f"{path} is in format {version}. Upgrade tensorferry.")
            queues = old.execute("SELECT uid, state FROM queues").fetchall() if version else []
        for uid, state in queues:
            with _reading(path):
                query = "SELECT id, state FROM rows WHERE uid = ? ORDER BY id"
                rows = old.execute(query, [uid]).fetchall()
                saved.restore(uid, state, rows, lambda _: None)  # It checks every state.
            records = ((uid, *row) for row in rows)
            while step := list(itertools.islice(records, _MIGRATION_ROWS)):
                with catalogue.transaction() as db:
                    put(db, "rows", step)
            with catalogue.transaction() as db:
                put(db, "queues", [(uid, len(rows), state)])
        path.unlink()
        sync_folder(catalogue.folder)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (Corrupt, msgspec.DecodeError, TypeError, sqlite3.DatabaseError) as error:
        raise Corrupt(f"{path} is damaged: {error}. Move it away to start without it.") from error
