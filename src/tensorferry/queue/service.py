"""What the node does with each request to a queue. All but `_flushing` runs under its lock."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from tensorferry.errors import Aborted, Corrupt, Missing, StoreFull, Timeout
from tensorferry.queue import protocol
from tensorferry.queue.dealer import Seat
from tensorferry.queue.hosted import Admission, Hosted
from tensorferry.queue.journal import Changes, Journal
from tensorferry.queue.ledger import Ledger
from tensorferry.queue.protocol import PACK_PREFIX, pack_key
from tensorferry.store.contents import Contents
from tensorferry.store.owners import Call
from tensorferry.store.protocol import Invalid, Reply
from tensorferry.store.service import Service
from tensorferry.transfer.channel import Channel
from tensorferry.transfer.reactor import Reactor

MAX_QUEUES = 4096
_PACK_KEY = re.compile(re.escape(PACK_PREFIX) + "[0-9a-f]{16}/[0-9]+")
_encode = msgspec.msgpack.Encoder().encode


class QueueService:
    """A call that waits is tried again by `_serve`, after whatever may have let it go on."""

    def __init__(self, reactor: Reactor, service: Service, contents: Contents) -> None:
        self._reactor, self._service, self._contents = reactor, service, contents
        self._queues: dict[str, Hosted] = {}
        self._holders: dict[int, dict[int, tuple[Hosted, Seat]]] = {}  # Seats by their Take's id.
        self._holder_of: dict[Channel, int] = {}
        self._admissions: dict[Channel, dict[int, Admission]] = {}
        self._stirred: dict[Hosted, None] = {}
        self._short_of_room: set[Hosted] = set()
        self._capacity = contents.arena.capacity
        self._discard = contents.remove
        service.handlers |= {
            protocol.Open: self._open,
            protocol.Join: self._join,
            protocol.Admit: self._admit,
            protocol.Append: self._append,
            protocol.Take: self._take,
            protocol.Settle: self._settle,
            protocol.Claim: self._claim,
            protocol.Abandon: self._abandon,
            protocol.Locate: self._locate,
            protocol.Drop: self._change,
            protocol.Retry: self._change,
            protocol.Finish: self._change,
            protocol.ListAside: self._list_aside,
            protocol.Destroy: self._destroy,
            protocol.Describe: lambda _, ask: Reply(ask.id, stats=self._find(ask).stats()),
        }
        service.on_close.append(self._on_close)
        contents.on_remove = lambda: self._stir(*self._short_of_room)
        if tier := contents.tier:
            self._capacity += max(0, tier.disk.used + min(tier.disk.room()))
            self._journal, tier.around_flush = Journal(tier.disk), self._flushing
            sizes = {k: each.nbytes for k, each in tier.stored.items() if _PACK_KEY.fullmatch(k)}
            for name, uid, ledger in self._journal.load(sizes.get):
                self._queues[name] = Hosted(name, uid, ledger)
                for number in ledger.packs:
                    del sizes[pack_key(uid, number)]
            contents.remove(list(sizes))

    def stats(self) -> dict[str, Any]:
        return {name: queue.stats() for name, queue in sorted(self._queues.items())}

    def _find(self, request: protocol.OnQueue) -> Hosted:
        queue = self._queues.get(request.name)
        if queue is None or queue.uid != request.uid:
            raise Missing(f"Queue {request.name!r} was deleted, or lost when its node restarted.")
        return queue

    def _open(self, call: Call, request: protocol.Open) -> Reply:
        name, settings = request.name, request.settings
        if queue := self._queues.get(name):
            queue.agree(settings)
        elif settings.tasks is None:
            raise Missing(f"There is no queue {name!r}. To make it, give its tasks.")
        elif len(self._queues) >= MAX_QUEUES:
            raise StoreFull(f"A node has at most {MAX_QUEUES:,} queues. Delete one.")
        else:
            ledger = Ledger(settings, durable=self._contents.tier is not None)
            queue = self._queues[name] = Hosted(name, secrets.token_hex(8), ledger)
        return Reply(request.id, keys=[queue.uid, *queue.ledger.tasks])

    def _join(self, call: Call, request: protocol.Join) -> Reply:
        holder = self._holder_of.setdefault(call.channel, secrets.randbits(63))
        self._holders.setdefault(holder, {})
        return Reply(request.id, [holder])

    def _admit(self, call: Call, request: protocol.Admit) -> Reply | None:
        queue, arena = self._find(request), self._contents.arena
        if request.new_rows is not None:
            queue.ledger.check_new(request.grouped)
        if request.nbytes >= arena.capacity:
            raise StoreFull(
                f"These values take {request.nbytes:,} bytes, but the store's capacity is "
                f"{arena.capacity:,}."
            )
        if self._contents.tier:
            others = sum(each.nbytes for each in self._queues.values()) - queue.nbytes
        else:
            others = max(0, arena.plain_bytes - queue.nbytes)
        is_next = not request.new_rows or next(iter(queue.puts), call) is call
        if queue.has_room(request, self._capacity - others) and is_next:
            admissions = self._admissions.setdefault(call.channel, {})
            if request.id in admissions:
                raise Corrupt("The client used a request's id twice.")
            admissions[request.id] = admission = queue.admit(request)
            return Reply(request.id, [admission.packs.start])

        def leave() -> None:
            del queue.puts[call]
            if not queue.puts:
                self._short_of_room.discard(queue)
            self._stir(queue)

        if call not in queue.puts:
            queue.puts[call] = None
            self._short_of_room.add(queue)
            self._wait(call, request.timeout, leave, f"Queue {queue.name!r} had no room")
        return None

    def _append(self, call: Call, request: protocol.Append) -> Reply:
        admission = self._admissions.get(call.channel, {}).pop(request.id, None)
        if admission is None:
            raise Aborted("The node has not let these rows in.")
        queue = admission.queue
        try:
            first = queue.end(admission, request if self._is_live(queue) else None)
        finally:
            self._changed(queue)
        self._find(request)
        return Reply(request.id, [first])

    def _take(self, call: Call, request: protocol.Take) -> Reply | None:
        queue, want, asker = self._find(request), request.want, request.asker
        if (seats := self._holders.get(asker.holder)) is None:
            raise Aborted("The queue was closed, or its connection was lost.")
        if request.id in seats:
            raise Corrupt("The client used a request's id twice.")
        queue.dealer.check(want, asker)
        try:
            seat = queue.dealer.take(want, asker, self._holders)
        except BaseException:
            self._changed(queue)
            raise
        if seat:
            seats[request.id] = queue, seat
            self._stir(queue)
            return Reply(request.id, data=_encode(seat.places))

        def leave() -> None:
            del queue.takes[want, asker][call]
            if not queue.takes[want, asker]:
                del queue.takes[want, asker]

        if call.on_end is None:
            queue.takes.setdefault((want, asker), {})[call] = None
            self._stir(queue)  # First, so that even a take that never waits can let rows in.
            late = f"Task {want.task!r} of queue {queue.name!r} had no batch with {[*want.fields]}"
            self._wait(call, request.timeout, leave, late)
        return None

    def _wait(
        self, call: Call, timeout: float | None, leave: Callable[[], None], late: str
    ) -> None:
        def give_up() -> None:
            self._service.resume(call, None)
            self._service.resume(call, Timeout(f"{late} within {timeout:g} s."))

        call.on_end, call.timer = leave, self._reactor.call_later(timeout, give_up)

    def _unseat(self, holder: int, take: int) -> tuple[Hosted, Seat]:
        if found := self._holders.get(holder, {}).pop(take, None):
            return found
        raise Aborted(
            "This batch is no longer held: its queue was closed, or its connection was lost. "
            "Its rows are delivered again."
        )

    def _settle(self, call: Call, request: protocol.Settle) -> Reply:
        queue, seat = self._unseat(request.holder, request.take)
        if request.ack:
            queue.dealer.ack(seat)
        else:
            queue.dealer.fail(seat, request.failed)
        self._changed(queue)
        return Reply(request.id)

    def _claim(self, call: Call, request: protocol.Claim) -> Reply:
        if (seats := self._holders.get(request.new_holder)) is None or request.id in seats:
            raise Aborted("The queue was closed, or its connection was lost.")
        queue, seat = seats[request.id] = self._unseat(request.holder, request.take)
        seat.holder = request.new_holder
        self._stir(queue)
        return Reply(request.id)

    def _abandon(self, call: Call, request: protocol.Abandon) -> None:
        if request.holder is None:
            if admission := self._admissions.get(call.channel, {}).pop(request.id, None):
                admission.queue.end(admission, None)
                self._changed(admission.queue)
        elif found := self._holders.get(request.holder, {}).pop(request.id, None):
            found[0].dealer.abandon(found[1])
            self._changed(found[0])

    def _on_close(self, channel: Channel) -> None:
        for admission in self._admissions.pop(channel, {}).values():
            admission.queue.end(admission, None)
            self._changed(admission.queue)
        if (holder := self._holder_of.pop(channel, None)) is None:
            return
        for queue, seat in self._holders.pop(holder).values():
            never_left_its_worker = seat.asker.turn and seat.holder == seat.asker.holder
            queue.dealer.fail(seat, () if never_left_its_worker else None)
            self._changed(queue)
        self._stir(*(queue for queue in self._queues.values() if queue.takes))

    def _locate(self, call: Call, request: protocol.Locate) -> Reply:
        if len(request.rows) * len(request.fields) > protocol.MAX_READ:
            raise Invalid(f"A read has at most {protocol.MAX_READ:,} values.")
        places = self._find(request).ledger.locate(request.rows, request.fields)
        return Reply(request.id, data=_encode(places))

    def _change(self, call: Call, request: protocol.OnQueue) -> Reply:
        queue = self._find(request)
        if isinstance(request, protocol.Drop):
            queue.ledger.drop(request.rows)
        elif isinstance(request, protocol.Retry):
            queue.ledger.retry(request.rows)
        else:
            queue.ledger.finished = True
        self._changed(queue)
        return Reply(request.id)

    def _list_aside(self, call: Call, request: protocol.ListAside) -> Reply:
        rows = [row for row in self._find(request).ledger.aside if row > request.after]
        return Reply(request.id, rows[: protocol.MAX_ROWS])

    def _destroy(self, call: Call, request: protocol.Destroy) -> Reply:
        with contextlib.suppress(Missing):
            queue = self._queues.pop(self._find(request).name)
            queue.ledger.garbage += queue.ledger.packs
            self._changed(queue)
        return Reply(request.id)

    def _is_live(self, queue: Hosted) -> bool:
        return self._queues.get(queue.name) is queue

    def _changed(self, queue: Hosted) -> None:
        garbage, queue.ledger.garbage = queue.ledger.garbage, []
        if garbage:
            self._discard([pack_key(queue.uid, number) for number in garbage])
        self._stir(queue)

    def _stir(self, *queues: Hosted) -> None:
        for queue in queues:
            if queue.takes or queue.puts:
                if not self._stirred:
                    self._reactor.call_later(0, self._serve)
                self._stirred[queue] = None

    def _serve(self) -> None:
        stirred, self._stirred = self._stirred, {}
        for queue in stirred:
            lines = list(queue.takes)
            while lines:  # One from each line in turn, and the line then goes to the back.
                lines = [key for key in lines if self._serve_first(queue.takes.get(key))]
                for key in filter(queue.takes.__contains__, lines):
                    queue.takes[key] = queue.takes.pop(key)
            while self._serve_first(queue.puts):
                pass

    def _serve_first(self, line: dict[Call, None] | None) -> bool:
        if not line:
            return False
        self._service.resume(call := next(iter(line)), None)
        return call not in line

    @contextlib.contextmanager
    def _flushing(self) -> Iterator[None]:
        """On the disk's thread. The ledgers are read before the values are saved, written after."""
        with self._reactor.lock:
            queues = list(self._queues.values())
            changes = [Changes.take(queue.name, queue.uid, queue.ledger) for queue in queues]
        written = False
        try:
            yield
            self._journal.write(changes)
            written = True
        finally:
            with self._reactor.lock:
                for queue, each in zip(queues, changes, strict=True):
                    each.end(written=written)
                    self._changed(queue)
