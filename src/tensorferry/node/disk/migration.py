"""Converts a catalogue of format 1 or 2 in place. After a kill, the next start carries on."""

import contextlib
import shutil
import sqlite3
from typing import Any

from tensorferry.errors import StoreFull
from tensorferry.node.disk.catalogue import Catalogue, Commit, Entry

OLD_QUEUES = "queues.sqlite"  # The layer above moves these.
OLD_ROWS = "SELECT rowid, * FROM entries ORDER BY rowid"
_STEP_BYTES = 256 << 10  # So that a step fits in the space that a node leaves free.


def check(catalogue: Catalogue) -> None:
    """Raise now if the conversion would fail, while the release that wrote it can still open it."""
    for _ in catalogue.db.execute(OLD_ROWS):
        pass
    queues = catalogue.folder / OLD_QUEUES
    needed = 3 * _STEP_BYTES + (2 * queues.stat().st_size if queues.exists() else 0)
    if shutil.disk_usage(catalogue.folder).free < needed:
        raise StoreFull(
            f"Converting {catalogue.folder} to this release's format needs {needed:,} free bytes "
            "on its disk. Free them, or delete keys with the earlier release."
        )


def migrate(catalogue: Catalogue) -> None:
    db = catalogue.db
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'entries'").fetchone():
        return
    while rows := _first_rows(db):
        last = rows[-1][0]
        with catalogue.transaction():
            db.execute("DELETE FROM entries WHERE rowid <= ?", [last])
            catalogue.insert(map(convert, rows))
            catalogue.set_commit(Commit(last, []))
    with catalogue.transaction():
        db.execute("DROP TABLE entries")


def convert(row: tuple[Any, ...]) -> tuple[Entry, bytes | None]:
    """A row of OLD_ROWS. Format 1 lacks the last column."""
    number, key, nbytes, expires, cache, checksum, file, data, version, *_ = *row, 0
    # Columns that damage has given other types make an entry that does not decode.
    name: Any = key.decode(errors="replace") if isinstance(key, bytes) else None
    return Entry(number, name, nbytes, version, expires, bool(cache), checksum, file), data


def _first_rows(db: sqlite3.Connection) -> list[tuple[Any, ...]]:
    rows, room = [], _STEP_BYTES
    with contextlib.closing(db.execute(OLD_ROWS)) as cursor:
        while room > 0 and (row := cursor.fetchone()):
            rows.append(row)
            room -= 128 + sum(len(column) for column in row if isinstance(column, bytes))
    return rows
