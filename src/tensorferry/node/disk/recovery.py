"""At start: which items count, and what becomes of those that the catalogue cannot explain.

An item's row is written before its file and removed after it. So a kill never leaves a file that
has no row, and such a file means damage. Nothing that damage has put in doubt is deleted.
"""

import contextlib
import os
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.net.reactor import log
from tensorferry.node.disk import migration
from tensorferry.node.disk.catalogue import (
    DAMAGED_NAME,
    FORMAT,
    NAME,
    READ_ERRORS,
    Catalogue,
    Commit,
    Entry,
    connect,
    sync_folder,
)
from tensorferry.node.disk.files import ValueFiles

_UNEXPLAINED = "unexplained"
_QUERIES = {
    "items": "SELECT id, entry, data FROM items ORDER BY id",
    "last_commit": "SELECT id, record FROM last_commit ORDER BY id",
    "node": "SELECT id FROM node ORDER BY rowid",
    "queues": "SELECT uid, count, state, checksum FROM queues ORDER BY rowid",
    "rows": "SELECT uid, id, state, checksum FROM rows ORDER BY uid {0}, id",
}
_OLD_TABLE = "SELECT name FROM sqlite_master WHERE name = 'entries' ORDER BY name"


class Survey(NamedTuple):
    last: int  # The highest id that has been committed.
    live: list[Entry]  # Oldest first.
    dead: list[Entry]  # To be removed.
    found_damage: bool


def open_catalogue(folder: Path, files: ValueFiles) -> Catalogue:
    """In today's format, and rebuilt from a damaged one if the user has asked for that."""
    old, log_file = folder / DAMAGED_NAME, folder / f"{NAME}-wal"
    if old.exists() and log_file.exists() and not (folder / NAME).exists():
        log_file.rename(f"{old}-wal")
    catalogue = Catalogue(folder)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(catalogue.db.close)
        if 0 < catalogue.version() < FORMAT:
            migration.check(catalogue)
        catalogue.prepare(may_be_empty=old.exists() or not files.names())
        migration.migrate(catalogue)
        if old.exists() and catalogue.commit() == Commit(0, []):
            _copy_readable_rows(old, catalogue)
        on_failure.pop_all()
    return catalogue


def survey(catalogue: Catalogue, files: ValueFiles) -> Survey:
    """Leaves the catalogue with a row for every file, and a sound commit."""
    folder, names, commit = catalogue.folder, files.names(), catalogue.commit()
    items = dict(catalogue.entries())
    entries = {number: entry for number, entry in items.items() if entry}
    unnamed = names - {entry.file for entry in entries.values()}
    restored = {e.id: e for e in map(files.entry, unnamed) if e and e.id not in entries}
    old_catalogues = list(folder.glob(f"{DAMAGED_NAME}*"))
    is_whole = commit and len(entries) == len(items) == catalogue.item_count()
    found_damage = bool(unnamed or old_catalogues or not is_whole)
    last = max([commit.last, *restored] if commit else [0, *items, *restored])
    dropped = set(commit.dropped if commit else ())

    live: dict[str, Entry] = {}
    dead, superseded = [], []
    for _, entry in sorted((entries | restored).items()):
        was_evicted = entry.cache and entry.file and entry.file not in names
        if entry.id > last or entry.id in dropped or was_evicted:
            dead.append(entry)
            continue
        if older := live.pop(entry.key, None):
            superseded.append(older)
        live[entry.key] = entry

    if found_damage:
        unreadable = items.keys() - entries.keys() - restored.keys()
        doubtful = [entry.id for entry in dead + superseded if entry.id not in dropped]
        keep_copies(catalogue, files, [*unreadable, *doubtful])
        leftovers = unnamed - {entry.file for entry in live.values()}
        with catalogue.transaction():
            catalogue.delete(unreadable)
            catalogue.insert((entry, None) for entry in restored.values())
            catalogue.set_commit(Commit(last, sorted(dropped)))
            catalogue.recount()
        _move_to_unexplained(folder, [*(files.path / name for name in leftovers), *old_catalogues])
        log.warning(
            "The catalogue in %s was damaged or out of date, so values and queues may be missing "
            "or old. %d values were restored from their files, %d files could not be used, and %d "
            "entries could not be read.",
            *(folder, len(unnamed) - len(leftovers), len(leftovers), len(unreadable)),
        )
    if (folder / _UNEXPLAINED).exists():
        log.warning(
            "%s has what the catalogue could not explain. It may be deleted.", folder / _UNEXPLAINED
        )
    return Survey(last, list(live.values()), dead + superseded, found_damage)


def keep_copies(catalogue: Catalogue, files: ValueFiles, numbers: list[int]) -> None:
    """Keep the bytes of these items for the user, before the items are removed."""
    for number in numbers:
        entry, (record, data) = catalogue.entry(number), catalogue.item(number)
        if entry and entry.file:
            with contextlib.suppress(FileNotFoundError):
                os.link(files.path / entry.file, _unexplained_path(catalogue.folder, entry.file))
        elif record or data:
            keep_bytes(catalogue.folder, f"item-{number}", (data or b"") + (record or b""))
    _move_to_unexplained(catalogue.folder, [])


def keep_bytes(folder: Path, name: str, data: bytes) -> None:
    with open(_unexplained_path(folder, name), "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _unexplained_path(folder: Path, name: str) -> Path:
    (folder / _UNEXPLAINED).mkdir(mode=0o700, exist_ok=True)
    return folder / _UNEXPLAINED / f"{name}.{secrets.token_hex(4)}"


def _move_to_unexplained(folder: Path, paths: list[Path]) -> None:
    for path in paths:
        path.rename(_unexplained_path(folder, path.name))
    for changed in filter(Path.exists, {folder / _UNEXPLAINED, folder, *(p.parent for p in paths)}):
        sync_folder(changed)


def _copy_readable_rows(path: Path, catalogue: Catalogue) -> None:
    with contextlib.closing(connect(path)) as old, catalogue.transaction() as db:
        db.execute("DELETE FROM last_commit")
        catalogue.insert(map(migration.convert, _from_both_ends(old, migration.OLD_ROWS)))
        for table, query in _QUERIES.items():
            for row in _from_both_ends(old, query):
                marks = ", ".join("?" * len(row))
                db.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row)
        if list(_from_both_ends(old, _OLD_TABLE)):  # Its commit covers only what was converted.
            db.execute("DELETE FROM last_commit")


def _from_both_ends(db: sqlite3.Connection, query: str) -> Iterator[tuple[Any, ...]]:
    """The rows before the first damaged page, and those after the last."""
    for order in ("ASC", "DESC"):
        with contextlib.suppress(*READ_ERRORS):
            yield from db.execute(f"{query.format(order)} {order}")
            return
