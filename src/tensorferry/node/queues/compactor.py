"""Rewrites packs that are mostly unused, so that a few rows do not keep many dead ones' bytes.

The node does this as a client of its own store, so a pack may be on disk, and a cluster's directory
hears of the new one. Readers keep the old pack for as long as they use it.
"""

import itertools
import time
from collections.abc import Callable, Generator

from tensorferry.errors import Corrupt, Missing, TensorferryError
from tensorferry.net.reactor import Reactor, log
from tensorferry.node.arena import Arena
from tensorferry.node.owners import Owner
from tensorferry.node.queues.records import Pack
from tensorferry.node.queues.state import QueueState
from tensorferry.node.router import Router
from tensorferry.queue.protocol import Column, pack_key
from tensorferry.queue.repacking import repack
from tensorferry.store.protocol import Get, Put, Release, Reply, Request

_TOLERATED_BYTES = 4 << 20  # Taking rows in order leaves a half-used pack of each field.
_PASS_BYTES = 8 << 20
_PAUSE_SECONDS = 0.001  # Before each pass, so that the node also serves its clients.
_RETRY_SECONDS = 0.1
_Steps = Generator[Request, Reply, None]


class Compactor:
    """Used under the reactor's lock. It makes one *pass* at a time, over a few packs of a queue."""

    is_congested = False  # It is the ReplyChannel of its own requests.

    def __init__(
        self,
        reactor: Reactor,
        store: Router,
        arena: Arena,
        on_change: Callable[[QueueState], None],
    ) -> None:
        self._reactor, self._store, self._arena = reactor, store, arena
        self._on_change = on_change
        self._owner, self._ids = Owner(), itertools.count()
        self._due: dict[QueueState, list[Callable[[], None]]] = {}  # With what waits for each.
        self._steps: _Steps | None = None

    def consider(self, queue: QueueState) -> bool:
        """Plan a pass if the queue needs one. Returns whether one is planned or under way."""
        packs, max_bytes = queue.ledger.packs, queue.ledger.settings.max_bytes
        if packs.sparse and queue not in self._due and not queue.is_deleted:
            room = min(self._arena.capacity // 16, max_bytes // 4 if max_bytes else 1 << 62)
            tolerated = max(min(_TOLERATED_BYTES, room), packs.nbytes // 8)
            if packs.sparse_bytes > tolerated and time.monotonic() >= queue.next_compaction:
                if not self._due:
                    self._reactor.call_later(_PAUSE_SECONDS, self._start)
                self._due[queue] = []
        return queue in self._due

    def after_pass(self, queue: QueueState, then: Callable[[], None]) -> None:
        self._due[queue].append(then)

    def send(self, message: Reply) -> None:
        self._reactor.call_later(0, lambda: self._advance(message))

    def _start(self) -> None:
        self._steps = self._pass(next(iter(self._due)))
        self._advance(None)

    def _advance(self, reply: Reply | None) -> None:
        assert self._steps
        try:
            if reply is None:
                request = next(self._steps)
            elif reply.refusal:
                request = self._steps.throw(reply.refusal.error())
            else:
                request = self._steps.send(reply)
            self._ask(request)
        except StopIteration:
            self._end()
        except Exception as error:  # noqa: BLE001 - Writes are waiting for this pass.
            if not isinstance(error, TensorferryError):  # No room, or no directory, for now.
                log.exception("Compacting a queue hit an unexpected error.")
            self._postpone(next(iter(self._due)))
            self._end()

    def _postpone(self, queue: QueueState) -> None:
        """An idle queue waits for its next change. But a put may wait for just this room."""

        def retry() -> None:
            if queue.puts:
                self.consider(queue)

        queue.next_compaction = time.monotonic() + _RETRY_SECONDS
        self._reactor.call_later(_RETRY_SECONDS, retry)

    def _ask(self, request: Request) -> None:
        self._store.on_request(self._owner, self, request)

    def _end(self) -> None:
        waiters = self._due.pop(queue := next(iter(self._due)))
        if self._due:
            self._reactor.call_later(_PAUSE_SECONDS, self._start)
        for then in waiters:
            then()
        self._on_change(queue)

    def _pass(self, queue: QueueState) -> _Steps:
        """The emptiest first, since they free the most and need the least room."""
        packs, left = queue.ledger.packs, _PASS_BYTES
        for pack in sorted(map(packs.__getitem__, packs.sparse), key=lambda p: p.used / p.weight):
            if left <= 0 or queue.is_deleted:
                return
            if pack.number in packs.sparse:
                left -= pack.nbytes
                try:
                    yield from self._compact(queue, pack)
                except (Missing, Corrupt):  # Its rows' readers are told.
                    packs.leave_whole(pack)
                self._on_change(queue)

    def _compact(self, queue: QueueState, pack: Pack) -> _Steps:
        ledger, key, get = queue.ledger, pack_key(queue.uid, pack.number), next(self._ids)
        try:
            offset, nbytes, _ = (yield Get(get, [key], 0, True)).numbers
            if not (cells := ledger.cells_in(pack)):
                return
            outside_arena = self._owner.loans[get].off_arena
            memory = outside_arena[key][1] if offset < 0 else self._arena.view(offset, nbytes)
            value = repack(memory, [cell.position(row) for row, cell in cells.items()])
        finally:
            self._ask(Release(get))
        number, ledger.next_pack = ledger.next_pack, ledger.next_pack + 1
        is_entered = False
        try:
            yield Put(next(self._ids), [pack_key(queue.uid, number)], [value], None, False)
            if not queue.is_deleted:
                lengths = [cell.length(row) for row, cell in cells.items()]
                column = Column(pack.field, [len(cells)], [len(value)], lengths)
                ledger.write(list(cells), [column], number, moved_from=pack)
                is_entered = True
        finally:
            ledger.packs.garbage += () if is_entered else [number]
