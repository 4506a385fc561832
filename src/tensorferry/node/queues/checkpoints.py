"""The node's part in saving and restoring a queue. The client has the file, and moves the packs."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorferry.errors import Aborted, Corrupt
from tensorferry.node.calls import Calls
from tensorferry.node.owners import Call, Handler, ReplyChannel
from tensorferry.node.queues import saved
from tensorferry.node.queues.snapshot import Snapshot
from tensorferry.node.queues.state import QueueState
from tensorferry.queue import protocol
from tensorferry.store.protocol import Reply

# Other clients wait while the node works on one page.
_PAGE_ROWS, _PAGE_VALUES = 2048, 8192


@dataclass
class _Save:
    queue: QueueState
    snapshot: Snapshot
    sent: set[int] = field(default_factory=set)  # Packs.
    next_page: tuple[bytes, list[int]] | None = None

    def read_page(self) -> tuple[bytes, list[int]]:
        """The next runs of rows, and each new pack's number and size. Both are empty at the end."""
        count = min(_PAGE_ROWS, _PAGE_VALUES // max(1, self.queue.ledger.field_count))
        if not (rows := self.snapshot.read(count)):
            return b"", []
        runs, sizes = saved.runs_of(self.snapshot, rows)
        self.sent.update(new := sorted(sizes.keys() - self.sent))
        return runs, [number for pack in new for number in (pack, sizes[pack])]


@dataclass
class _Restore:
    queue: QueueState  # Nobody else sees it yet.
    sizes: dict[int, int] = field(default_factory=dict)  # Of the packs that the client writes.


class Checkpoints:
    """Used under the reactor's lock. A save or a restore ends with its connection."""

    def __init__(
        self,
        calls: Calls,
        find: Callable[[protocol.OnQueue], QueueState],
        delete_packs: Callable[[QueueState, list[int]], None],
        *,
        durable: bool,
    ) -> None:
        self._find, self._delete_packs, self._durable = find, delete_packs, durable
        self._calls = calls
        self._under_way: dict[ReplyChannel, dict[int, _Save | _Restore]] = {}

    def handlers(self) -> dict[type, Handler]:
        return {
            protocol.Save: self._save,
            protocol.ReadRows: self._read_rows,
            protocol.Restore: self._restore,
            protocol.RestoreRows: self._restore_rows,
        }

    def restored(self, channel: ReplyChannel, number: int) -> QueueState:
        """Ends that Restore, and gives its queue."""
        restore = self._restore_of(channel, number)
        del self._under_way[channel][number]
        ledger = restore.queue.ledger
        ledger.packs.garbage += restore.sizes.keys() - ledger.packs.keys()
        ledger.drop_old_rows()
        return restore.queue

    def abandon(self, channel: ReplyChannel, number: int) -> None:
        work = self._under_way.get(channel, {}).pop(number, None)
        if isinstance(work, _Save):
            self._delete_packs(work.queue, work.queue.ledger.snapshots.end(work.snapshot))
        elif work:
            self._delete_packs(work.queue, list(work.sizes))

    def on_disconnect(self, channel: ReplyChannel) -> None:
        for number in list(self._under_way.get(channel, ())):
            self.abandon(channel, number)
        self._under_way.pop(channel, None)

    def _works_of(self, call: Call) -> dict[int, _Save | _Restore]:
        if call.request.id in (works := self._under_way.setdefault(call.channel, {})):
            raise Corrupt("The client used a request's id twice.")
        return works

    def _save(self, call: Call, request: protocol.Save) -> Reply:
        queue, works = self._find(request), self._works_of(call)
        works[request.id] = _Save(queue, queue.ledger.begin_snapshot())
        return Reply(request.id, data=saved.queue_state(queue.name, queue.ledger))

    def _read_rows(self, call: Call, request: protocol.ReadRows) -> None:
        self._find(request)  # It may have been deleted.
        save = self._under_way.get(call.channel, {}).get(request.save)
        if not isinstance(save, _Save):
            raise Aborted("The node is not saving this queue.")
        runs, packs = save.next_page or save.read_page()
        save.next_page = None
        self._calls.answer(call, Reply(request.id, packs, data=runs))
        save.next_page = save.read_page()  # While the client writes.

    def _restore(self, call: Call, request: protocol.Restore) -> Reply:
        _, ledger = saved.empty_ledger(request.state, durable=self._durable)
        queue = QueueState(request.name, secrets.token_hex(8), ledger)
        self._works_of(call)[request.id] = _Restore(queue)
        return Reply(request.id, keys=[queue.uid, *ledger.tasks])

    def _restore_rows(self, call: Call, request: protocol.RestoreRows) -> Reply:
        restore = self._restore_of(call.channel, request.restore)
        restore.sizes.update(request.packs)
        try:
            saved.restore_runs(restore.queue.ledger, request.runs, restore.sizes)
        except BaseException:
            self.abandon(call.channel, request.restore)
            raise
        return Reply(request.id)

    def _restore_of(self, channel: ReplyChannel, number: int) -> _Restore:
        if isinstance(restore := self._under_way.get(channel, {}).get(number), _Restore):
            return restore
        raise Aborted("The node is not restoring this queue.")
