"""Saves the ledgers with each commit of the disk tier, and brings them back at start."""

import re
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from tensorferry.net.reactor import log
from tensorferry.node.disk import Disk
from tensorferry.node.disk.catalogue import errors
from tensorferry.node.disk.locations import Stored
from tensorferry.node.queues import saved, tables
from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.state import QueueState
from tensorferry.queue.protocol import PACK_PREFIX, pack_key

_PACK_KEY = re.compile(re.escape(PACK_PREFIX) + "[0-9a-f]{16}/[0-9]+")
_ROW_OVERHEAD = 48  # What a row takes in the catalogue beside its state.


@dataclass
class _Changes:
    """What a ledger has that the catalogue lacks."""

    ledger: Ledger
    state: bytes
    count: int
    snapshots: dict[int, saved.RowSnapshot | None]  # None for a row that has been freed.
    rows: dict[int, bytes] = field(default_factory=dict)  # The others, once they are encoded.


class Journal:
    """The queues' part of a commit, as `disk.committer.Journal` describes it."""

    def __init__(self, disk: Disk, queues: dict[str, QueueState]) -> None:
        self._disk, self._queues = disk, queues
        # By uid, each state and count of rows as the catalogue has them, if that is known.
        self._saved: dict[str, tuple[int, bytes]] | None = None
        self._changes: dict[str, _Changes] = {}
        self._row_bytes, self._saved_rows = 2 * _ROW_OVERHEAD, 0

    def restore(self, stored: Mapping[str, Stored]) -> list[str]:
        """Bring back the saved queues. Returns the keys of the packs that none of them names."""
        disk = self._disk
        sizes = {key: each.nbytes for key, each in stored.items() if _PACK_KEY.fullmatch(key)}
        tables.migrate(disk.catalogue)
        with errors(disk.folder):
            queues, unusable = tables.read(disk.catalogue.db)
        for uid, (state, _, rows) in queues.items():
            name, ledger = saved.restore(uid, state, rows, sizes.get)
            self._queues[name] = QueueState(name, uid, ledger)
            if lacking := len(rows) - len(ledger.rows):
                log.warning(
                    "%d rows of queue %r have lost a pack, and count as freed.", lacking, name
                )
            ledger.drop_old_rows()  # Those that were in flight.
            for number in ledger.packs:
                del sizes[pack_key(uid, number)]
        states = [state for queue in queues.values() for _, state in queue.rows[:1000]]
        self._measure(states)
        lost = sum(abs(queue.expected_rows - len(queue.rows)) for queue in queues.values())
        if unusable or lost or disk.found_damage:
            disk.keep_copies([stored[key].item for key in sizes])
        if unusable or lost:
            self._report(lost, unusable)
        self.take()
        self.prepare()
        with disk.catalogue.transaction() as db:  # Before any new id is issued.
            if unusable or lost:
                db.execute("DELETE FROM rows")
                db.execute("DELETE FROM queues")
            self.write(db)
        self.end(written=True)
        return list(sizes)

    def backlog(self) -> tuple[int, int]:
        rows = sum(len(queue.ledger.changed or ()) for queue in self._queues.values())
        return rows, rows * self._row_bytes

    def take(self) -> None:
        for queue in self._queues.values():
            ledger = queue.ledger
            rows = {number: saved.snapshot(ledger, number) for number in ledger.changed or ()}
            ledger.changed, ledger.first_unsaved = set(), ledger.next_row
            state = saved.queue_state(queue.name, ledger)
            self._changes[queue.uid] = _Changes(ledger, state, len(ledger.rows), rows)

    def prepare(self) -> int | None:
        changes = self._changes.values()
        for queue in changes:
            rows = sorted(queue.snapshots.items())
            queue.rows = {number: saved.row_state(number, row) for number, row in rows if row}
        self._measure([state for queue in changes for state in queue.rows.values()])
        if self._taken() == self._saved and not any(queue.snapshots for queue in changes):
            return None
        return (sum(queue.count for queue in changes) - self._saved_rows) * self._row_bytes

    def keys_in_use(self, db: sqlite3.Connection) -> set[str]:
        query = "SELECT state FROM rows WHERE uid = ? AND id = ?"
        return {
            pack_key(uid, pack)
            for uid, queue in self._changes.items()
            for number in queue.rows
            for [state] in db.execute(query, [uid, number])
            for pack in saved.packs_of(state)
        }

    def write(self, db: sqlite3.Connection) -> None:
        """A queue that is not among those taken has been deleted."""
        for [uid] in db.execute("SELECT uid FROM queues").fetchall():
            if uid not in self._changes:
                db.execute("DELETE FROM rows WHERE uid = ?", [uid])
                db.execute("DELETE FROM queues WHERE uid = ?", [uid])
        for uid, queue in self._changes.items():
            if (self._saved or {}).get(uid) != (queue.count, queue.state):
                tables.put(db, "queues", [(uid, queue.count, queue.state)])
            freed = sorted(queue.snapshots.keys() - queue.rows.keys())
            db.executemany("DELETE FROM rows WHERE uid = ? AND id = ?", ((uid, n) for n in freed))
            tables.put(db, "rows", ((uid, *row) for row in queue.rows.items()))

    def end(self, *, written: bool) -> None:
        self._saved = self._taken() if written else None
        if written:
            self._saved_rows = sum(queue.count for queue in self._changes.values())
            self._disk.journal_bytes = self._saved_rows * self._row_bytes
        for queue in () if written else self._changes.values():
            queue.ledger.changed = queue.snapshots.keys() | (queue.ledger.changed or ())
        self._changes = {}

    def _taken(self) -> dict[str, tuple[int, bytes]]:
        return {uid: (queue.count, queue.state) for uid, queue in self._changes.items()}

    def _measure(self, states: list[bytes]) -> None:
        if states:
            self._row_bytes = _ROW_OVERHEAD + sum(map(len, states)) // len(states)

    def _report(self, lost: int, unusable: list[tuple[object, ...]]) -> None:
        """Keep what is damaged, and have every row written anew."""
        log.warning(
            "The queues in %s were damaged: %d rows are missing, and %d records could not be used. "
            "Their packs are kept in unexplained/.",
            *(self._disk.folder, lost, len(unusable)),
        )
        self._disk.keep_bytes("queues", msgspec.msgpack.encode(unusable))
        for queue in self._queues.values():
            queue.ledger.changed = set(queue.ledger.rows)
