"""One queue on its node: its ledger, the writes that it has let in, and the calls that wait."""

import time
from typing import Any, NamedTuple

from tensorferry.errors import Corrupt, StoreFull
from tensorferry.node.owners import Call
from tensorferry.node.queues.dispatch import Dispatcher
from tensorferry.node.queues.ledger import Ledger
from tensorferry.queue import protocol
from tensorferry.queue.protocol import BatchSpec, Requester, Settings
from tensorferry.store.protocol import Invalid


class Admission(NamedTuple):
    queue: "QueueState"
    request: protocol.Admit
    packs: range


class QueueState:
    def __init__(self, name: str, uid: str, ledger: Ledger) -> None:
        self.name, self.uid, self.ledger = name, uid, ledger
        self.dispatcher = Dispatcher(ledger)
        self.puts: dict[Call, None] = {}
        self.takes: dict[
            tuple[BatchSpec, Requester], dict[Call, None]
        ] = {}  # Equal takes wait in order.
        self.is_deleted = False
        self.last_settled = 0.0  # When a batch was last acknowledged or returned.
        self.end_timer = -1  # Ends the wait for ranks that are behind.
        self.next_compaction = 0.0  # The earliest time, after a pass has failed.
        self._incoming_bytes = self._incoming_rows = 0

    @property
    def nbytes(self) -> int:
        return self.ledger.packs.nbytes + self._incoming_bytes

    def agree(self, asked: Settings) -> None:
        """Processes start in any order, so a later one may give what the first left out."""
        ledger, settings = self.ledger, {}
        for option in Settings.__struct_fields__:
            ours, theirs = getattr(ledger.settings, option), getattr(asked, option)
            is_free = ours is None and not (option == "group_size" and ledger.next_row)
            is_same = theirs == ours or (option == "tasks" and set(theirs or ()) == set(ours))
            if not (theirs is None or is_free or is_same):
                raise Invalid(f"Queue {self.name!r} exists with {option}={ours!r}, not {theirs!r}.")
            settings[option] = theirs if is_free else ours
        ledger.configure(Settings(**settings))

    def has_room(self, request: protocol.Admit, space: int) -> bool:
        """`space` is what the store would have if this queue were empty."""
        ledger, max_bytes = self.ledger, self.ledger.settings.max_bytes
        if not request.new_rows:
            return True
        if max_bytes and request.nbytes > max_bytes:
            raise StoreFull(
                f"These rows take {request.nbytes:,} bytes, but queue {self.name!r} has "
                f"max_bytes={max_bytes:,}. Put fewer at once."
            )
        if len(ledger.rows) + self._incoming_rows + request.new_rows > protocol.MAX_BACKLOG:
            return False
        if self.nbytes + request.nbytes <= min(space // 2, max_bytes or space):
            return True
        return not self._incoming_rows and (not ledger.rows or self.dispatcher.is_stuck(self.takes))

    def admit(self, request: protocol.Admit) -> Admission:
        first = self.ledger.next_pack
        self.ledger.next_pack += request.packs
        self._incoming_bytes += request.nbytes
        self._incoming_rows += request.new_rows or 0
        return Admission(self, request, range(first, first + request.packs))

    def end(self, admission: Admission, append: protocol.Append | None) -> int:
        """Enter its packs in the ledger, or else discard them. Returns the first new row's id."""
        self._incoming_bytes -= admission.request.nbytes
        self._incoming_rows -= admission.request.new_rows or 0
        first, entered = 0, False
        try:
            if append:
                _check(append, admission)
                columns, pack = append.columns, admission.packs.start
                if append.rows is None:
                    first = self.ledger.add(
                        columns, pack, append.groups, time.monotonic(), append.version
                    )
                else:
                    self.ledger.write(append.rows, columns, pack, version=append.version)
                entered = True
        finally:
            self.ledger.packs.garbage += () if entered else admission.packs
        return first

    def stats(self) -> dict[str, Any]:
        ledger, now = self.ledger, time.monotonic()
        return {
            "rows": len(ledger.rows),
            "bytes": ledger.packs.nbytes,
            "set_aside": ledger.set_aside_ids.count,
            "finished": ledger.finished,
            "waiting_puts": len(self.puts),
            "min_version": ledger.versions.minimum,
            "max_version": ledger.versions.newest,
            "dropped": ledger.dropped,
            "dropped_stale": ledger.dropped_stale,
            "tasks": {
                name: {
                    "depth": task.rows.count,
                    "in_flight": task.in_flight,
                    "oldest_wait": sum(now - ledger.rows[n].born for n in task.rows.first(0, 1)),
                    "taken": task.taken,
                    "taken_age": task.taken_age,
                    "taken_wait": task.taken_wait,
                    "last_age": task.last_age,
                    "waiting_takes": sum(
                        len(waiters)
                        for (spec, _), waiters in self.takes.items()
                        if spec.task == name
                    ),
                }
                for name, task in ledger.tasks.items()
            },
        }


def _check(append: protocol.Append, admission: Admission) -> None:
    columns, rows = append.columns, append.rows
    count = admission.request.new_rows if rows is None else len(set(rows))
    lists = [column.lengths for column in columns] + [rows, append.groups]
    if (
        any(each is not None and len(each) != count for each in lists)
        or any(sum(c.counts) != count or len(c.counts) != len(c.sizes) for c in columns)
        or sum(len(column.counts) for column in columns) != len(admission.packs)
        or len({column.field for column in columns}) != len(columns)
    ):
        raise Corrupt("The rows differ from those that were announced.")
