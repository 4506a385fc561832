"""Ledgers on disk, as of the last flush. docs/formats.md is the spec.

A pack leaves the disk only after every row that the journal has in it was freed. So a saved row
whose pack has gone was freed after the flush, and stays so.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from tensorferry.errors import Corrupt, Unavailable
from tensorferry.queue.ledger import Ledger
from tensorferry.queue.protocol import Label, Settings, pack_key
from tensorferry.queue.records import Cell, Pack, Row
from tensorferry.store.disk import Disk

FORMAT = 1
_ID_GAP = 1 << 36  # More ids than a node can issue between two flushes.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE queues (uid TEXT PRIMARY KEY, state BLOB NOT NULL);
CREATE TABLE rows (
    uid TEXT NOT NULL, id INTEGER NOT NULL, state BLOB NOT NULL, PRIMARY KEY (uid, id)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class _Queue(msgspec.Struct, array_like=True):
    name: str
    tasks: tuple[str, ...]
    group_size: int | None
    max_bytes: int | None
    max_tries: int | None
    next_row: int
    next_pack: int
    finished: bool


class _Row(msgspec.Struct, array_like=True, gc=False):
    cells: dict[str, tuple[int, int, int]]
    owed: int
    aside: int
    tries: dict[int, int] | None
    group: tuple[int, Label, int] | None


_encode = msgspec.msgpack.Encoder().encode
_decode_row = msgspec.msgpack.Decoder(_Row).decode


class Changes(NamedTuple):
    """What a ledger has that the journal lacks."""

    uid: str
    ledger: Ledger
    state: bytes
    rows: dict[int, bytes | None]
    replaced: dict[int, list[Pack]]

    @classmethod
    def take(cls, name: str, uid: str, ledger: Ledger) -> "Changes":
        rows = {n: _saved(ledger.rows.get(n)) for n in sorted(ledger.changed or ())}
        changes = cls(uid, ledger, _state(name, ledger), rows, ledger.replaced)
        ledger.changed, ledger.replaced, ledger.first_unsaved = set(), {}, ledger.next_row
        return changes

    def end(self, *, written: bool) -> None:
        ledger = self.ledger
        if not written:
            ledger.changed = self.rows.keys() | (ledger.changed or ())
        for number, packs in self.replaced.items():
            if written or number not in ledger.rows:
                ledger.let_go(packs)
            else:
                ledger.replaced.setdefault(number, []).extend(packs)


def _state(name: str, ledger: Ledger) -> bytes:
    settings = msgspec.structs.astuple(ledger.settings)
    return _encode([name, *settings, ledger.next_row, ledger.next_pack, ledger.finished])


def _saved(row: Row | None) -> bytes | None:
    if row is None:
        return None
    for cell in row.cells.values():
        cell.pack.saved = True
    cells = {
        name: (c.pack.number, c.index(row.id), c.length(row.id)) for name, c in row.cells.items()
    }
    group = (row.group.id, row.group.label, row.group.joined) if row.group else None
    return _encode(_Row(cells, row.owed, row.aside, row.tries, group))


class Journal:
    """The disk's thread writes it. Its file is made by the first flush that finds a queue."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._path = disk.folder / "queues.sqlite"
        self._states: dict[str, bytes] = {}

    def load(self, size_of: Callable[[str], int | None]) -> list[tuple[str, str, Ledger]]:
        """Each queue's name, uid and ledger. `size_of` tells a key's size, if the store has it."""
        if not self._path.exists():
            return []
        with self._transaction() as db:
            self._states = dict(db.execute("SELECT uid, state FROM queues"))
            try:
                queues = [_load(db, uid, state, size_of) for uid, state in self._states.items()]
            except (msgspec.DecodeError, TypeError) as error:
                raise Corrupt(f"{self._path} is damaged: {error}.") from error
        self.write([Changes.take(*queue) for queue in queues])  # Before any new id is issued.
        return queues

    def write(self, queues: list[Changes]) -> None:
        """All at once. A queue that is not among them has been deleted."""
        states = {queue.uid: queue.state for queue in queues}
        if states == self._states and not any(queue.rows for queue in queues):
            return
        self._states = {"": b""}  # If this fails, it may yet count.
        with self._transaction() as db:
            for [uid] in db.execute("SELECT uid FROM queues").fetchall():
                if uid not in states:
                    db.execute("DELETE FROM rows WHERE uid = ?", [uid])
            db.execute("DELETE FROM queues")
            db.executemany("INSERT INTO queues VALUES (?, ?)", states.items())
            for uid, _, _, rows, _ in queues:
                gone = ((uid, number) for number, state in rows.items() if not state)
                db.executemany("DELETE FROM rows WHERE uid = ? AND id = ?", gone)
                kept = ((uid, number, state) for number, state in rows.items() if state)
                db.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", kept)
        self._states = states

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._disk.errors():
            os.close(os.open(self._path, os.O_CREAT, 0o600))
            with contextlib.closing(sqlite3.connect(self._path)) as db:
                db.execute("PRAGMA synchronous = EXTRA")
                [version] = db.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    raise Unavailable(f"{self._path} is in format {version}. Upgrade tensorferry.")
                if not version:
                    db.executescript(_SCHEMA)
                with db:
                    yield db


def _load(
    db: sqlite3.Connection, uid: str, state: bytes, size_of: Callable[[str], int | None]
) -> tuple[str, str, Ledger]:
    queue, now = msgspec.msgpack.decode(state, type=_Queue), time.monotonic()
    ledger = Ledger(Settings(queue.tasks, queue.group_size, queue.max_bytes, queue.max_tries))
    ledger.next_row, ledger.next_pack = queue.next_row + _ID_GAP, queue.next_pack
    ledger.finished, freed, packs = queue.finished, set(), ledger.packs
    saved: Any
    vacated: list[int] = []
    for number, saved in db.execute("SELECT id, state FROM rows WHERE uid = ? ORDER BY id", [uid]):
        row = _decode_row(saved)
        sizes = {n: size_of(pack_key(uid, n)) for n, _, _ in row.cells.values() if n not in packs}
        if None in sizes.values():
            freed.add(number)
            vacated += row.group[:1] if row.group else ()
            continue
        for pack, nbytes in sizes.items():
            packs[pack] = Pack(pack, nbytes or 0, saved=True)
            ledger.nbytes += nbytes or 0
        cells = {
            name: Cell(packs[n], number, i, (length,)) for name, (n, i, length) in row.cells.items()
        }
        for cell in cells.values():
            cell.pack.users += 1
        restored = Row(number, now, row.owed, cells, aside=row.aside, tries=row.tries)
        ledger.restore(restored, *row.group or (None, None, 0))
    ledger.changed = freed
    ledger.vacate(vacated)
    return queue.name, uid, ledger
