"""What the node does with each request to a queue. Everything here runs under its lock."""

import contextlib
import secrets
import time
from collections.abc import Callable

import msgspec

from tensorferry.errors import Aborted, Corrupt, Missing, StoreFull
from tensorferry.net.reactor import Reactor
from tensorferry.node.calls import Calls
from tensorferry.node.contents import Contents
from tensorferry.node.owners import Call, Handler, ReplyChannel
from tensorferry.node.queues.checkpoints import Checkpoints
from tensorferry.node.queues.compactor import Compactor
from tensorferry.node.queues.dispatch import Delivery
from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.state import Admission, QueueState
from tensorferry.node.queues.waiting import WaitingCalls
from tensorferry.node.router import Router, Service
from tensorferry.queue import protocol
from tensorferry.queue.protocol import name_is_taken, pack_key
from tensorferry.store.protocol import Invalid, Reply

MAX_QUEUES = 4096
# How long Finished waits for ranks that neither hold a batch nor take their next. Not for ever:
# they may run only after the caller.
RANK_WAIT_SECONDS = 5
# A batch that would keep this many times its own bytes, and at least that many, is copied out.
_COPY_OUT_RATIO, _COPY_OUT_BYTES = 8, 64 << 10
_DROPPED_AT_ONCE = 4096  # Other clients wait meanwhile.
_encode = msgspec.msgpack.Encoder().encode


class QueueService(Service):
    """`store` routes the compactor's own requests. `discard` removes packs that no row needs."""

    READS = frozenset({protocol.Locate, protocol.ListFailed, protocol.ReadRows})

    def __init__(
        self,
        reactor: Reactor,
        calls: Calls,
        contents: Contents,
        queues: dict[str, QueueState],
        waiting: WaitingCalls,
        store: Router,
        discard: Callable[[list[str]], None],
    ) -> None:
        self._reactor, self._calls, self._contents = reactor, calls, contents
        self._queues, self._waiting, self._discard = queues, waiting, discard
        # Each holder's deliveries, by their Take's id.
        self._holders: dict[int, dict[int, tuple[QueueState, Delivery]]] = {}
        self._holder_of: dict[ReplyChannel, int] = {}
        self._admissions: dict[ReplyChannel, dict[int, Admission]] = {}
        disk_capacity = contents.tier.disk.capacity if contents.tier else 0
        self._capacity = contents.arena.capacity + disk_capacity
        self._compactor = Compactor(reactor, store, contents.arena, self._changed)
        self._is_durable = contents.tier is not None
        self._checkpoints = Checkpoints(
            calls, self._find, self._delete_packs, durable=self._is_durable
        )

    def handlers(self) -> dict[type, Handler]:
        return self._checkpoints.handlers() | {
            protocol.Open: self._open,
            protocol.Join: self._join,
            protocol.Admit: self._admit,
            protocol.Append: self._append,
            protocol.Take: self._take,
            protocol.Settle: self._settle,
            protocol.Claim: self._claim,
            protocol.Abandon: self._abandon,
            protocol.Copied: self._copied,
            protocol.Locate: self._locate,
            protocol.Drop: self._change,
            protocol.DropOlder: self._drop_older,
            protocol.Retry: self._change,
            protocol.Finish: self._change,
            protocol.ListFailed: self._list_failed,
            protocol.Destroy: self._destroy,
            protocol.Describe: lambda _, ask: Reply(ask.id, stats=self._find(ask).stats()),
        }

    def _find(self, request: protocol.OnQueue) -> QueueState:
        queue = self._queues.get(request.name)
        if queue is None or queue.uid != request.uid:
            raise Missing(f"Queue {request.name!r} was deleted, or lost when its node restarted.")
        return queue

    def _open(self, call: Call, request: protocol.Open) -> Reply:
        name, settings = request.name, request.settings
        if queue := self._queues.get(name):
            if request.restore is not None:
                raise Invalid(name_is_taken(name))
            queue.agree(settings)
        elif settings.tasks is None:
            raise Missing(f"There is no queue {name!r}. To make it, give its tasks.")
        elif len(self._queues) >= MAX_QUEUES:
            raise StoreFull(f"A node has at most {MAX_QUEUES:,} queues. Delete one.")
        elif request.restore is not None:
            queue = self._queues[name] = self._checkpoints.restored(call.channel, request.restore)
            self._changed(queue)
        else:
            ledger = Ledger(settings, durable=self._is_durable)
            queue = self._queues[name] = QueueState(name, secrets.token_hex(8), ledger)
        return Reply(request.id, keys=[queue.uid, *queue.ledger.tasks])

    def _join(self, call: Call, request: protocol.Join) -> Reply:
        holder = self._holder_of.setdefault(call.channel, secrets.randbits(63))
        self._holders.setdefault(holder, {})
        return Reply(request.id, [holder])

    def _admit(self, call: Call, request: protocol.Admit) -> Reply | None:
        """A write waits for one pass of compaction, or it could take the room that passes need."""
        queue, arena = self._find(request), self._contents.arena
        is_first_try = not call.waited_for_compaction and call not in queue.puts
        if is_first_try and self._compactor.consider(queue):
            call.waited_for_compaction = True
            self._compactor.after_pass(queue, lambda: self._calls.resume(call))
            return None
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
        self._waiting.add_put(queue, call, request.timeout)
        return None

    def _append(self, call: Call, request: protocol.Append) -> Reply:
        admission = self._admissions.get(call.channel, {}).pop(request.id, None)
        if admission is None:
            raise Aborted("The node has not let these rows in.")
        queue = admission.queue
        try:
            first = queue.end(admission, None if queue.is_deleted else request)
        finally:
            self._changed(queue)
        self._find(request)
        return Reply(request.id, [first])

    def _take(self, call: Call, request: protocol.Take) -> Reply | None:
        queue, spec, requester = self._find(request), request.spec, request.requester
        if (deliveries := self._holders.get(requester.holder)) is None:
            raise Aborted("The queue was closed, or its connection was lost.")
        if request.id in deliveries:
            raise Corrupt("The client used a request's id twice.")
        queue.dispatcher.check(spec, requester)
        now = time.monotonic()
        rank_wait = 0 if call.out_of_time else queue.last_settled + RANK_WAIT_SECONDS - now
        left_out = len(queue.ledger.left_out)  # Setting one aside may let another task go on.
        try:
            delivery = queue.dispatcher.take(spec, requester, wait_for_ranks=rank_wait > 0, now=now)
        except BaseException:
            self._changed(queue)
            raise
        if delivery or queue.ledger.packs.garbage or len(queue.ledger.left_out) < left_out:
            self._changed(queue)
        if delivery:
            deliveries[request.id] = queue, delivery
            kept = sum(pack.nbytes for pack in delivery.packs)
            own = queue.ledger.packs.share(delivery.places)
            should_copy = kept >= max(_COPY_OUT_RATIO * own, _COPY_OUT_BYTES)
            return Reply(request.id, [1] if should_copy else [], data=_encode(delivery.places))
        if rank_wait > 0 and queue.ledger.finished:
            self._reactor.cancel(queue.end_timer)
            queue.end_timer = self._reactor.call_later(rank_wait, lambda: self._waiting.wake(queue))
        self._waiting.add_take(queue, call, request)
        return None

    def _pop_delivery(self, holder: int, take: int) -> tuple[QueueState, Delivery]:
        if found := self._holders.get(holder, {}).pop(take, None):
            return found
        raise Aborted(
            "This batch is no longer held: its queue was closed, or its connection was lost. "
            "Its rows are delivered again."
        )

    def _settle(self, call: Call, request: protocol.Settle) -> Reply:
        queue, delivery = self._pop_delivery(request.holder, request.take)
        if request.ack:
            queue.dispatcher.ack(delivery)
        else:
            queue.dispatcher.fail(delivery, request.failed)
        queue.last_settled = time.monotonic()
        self._changed(queue)
        return Reply(request.id)

    def _claim(self, call: Call, request: protocol.Claim) -> Reply:
        deliveries = self._holders.get(request.new_holder)
        if deliveries is None or request.id in deliveries:
            raise Aborted("The queue was closed, or its connection was lost.")
        queue, delivery = deliveries[request.id] = self._pop_delivery(request.holder, request.take)
        queue.dispatcher.claim(delivery, request.new_holder)
        self._waiting.wake(queue)
        return Reply(request.id)

    def _abandon(self, call: Call, request: protocol.Abandon) -> None:
        if request.holder is None:
            self._checkpoints.abandon(call.channel, request.id)
            if admission := self._admissions.get(call.channel, {}).pop(request.id, None):
                admission.queue.end(admission, None)
                self._changed(admission.queue)
        elif found := self._holders.get(request.holder, {}).pop(request.id, None):
            found[0].dispatcher.abandon(found[1])
            self._changed(found[0])

    def _copied(self, call: Call, request: protocol.Copied) -> None:
        if found := self._holders.get(request.holder, {}).get(request.id):
            found[0].dispatcher.let_go_of_packs(found[1])
            self._changed(found[0])

    def on_disconnect(self, channel: ReplyChannel) -> None:
        self._checkpoints.on_disconnect(channel)
        for admission in self._admissions.pop(channel, {}).values():
            admission.queue.end(admission, None)
            self._changed(admission.queue)
        if (holder := self._holder_of.pop(channel, None)) is None:
            return
        held: dict[QueueState, list[Delivery]] = {queue: [] for queue in self._queues.values()}
        for queue, delivery in self._holders.pop(holder).values():
            held.setdefault(queue, []).append(delivery)
            queue.last_settled = time.monotonic()
        for queue, deliveries in held.items():
            queue.dispatcher.end_holder(holder, deliveries)
            self._changed(queue)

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

    def _drop_older(self, call: Call, request: protocol.DropOlder) -> Reply:
        queue = self._find(request)
        count = queue.ledger.drop_older(request.version, _DROPPED_AT_ONCE)
        self._changed(queue)
        return Reply(request.id, [count, len(queue.ledger.versions.old_rows(1))])

    def _list_failed(self, call: Call, request: protocol.ListFailed) -> Reply:
        rows = [row for row in self._find(request).ledger.set_aside_ids if row > request.after]
        return Reply(request.id, rows[: protocol.MAX_ROWS])

    def _destroy(self, call: Call, request: protocol.Destroy) -> Reply:
        with contextlib.suppress(Missing):
            queue = self._queues.pop(self._find(request).name)
            queue.is_deleted = True
            queue.ledger.packs.garbage += queue.ledger.packs
            self._changed(queue)
        return Reply(request.id)

    def _delete_packs(self, queue: QueueState, numbers: list[int]) -> None:
        self._discard([pack_key(queue.uid, number) for number in numbers])

    def _changed(self, queue: QueueState) -> None:
        garbage, queue.ledger.packs.garbage = queue.ledger.packs.garbage, []
        if garbage:
            self._delete_packs(queue, queue.ledger.snapshots.keep_packs(garbage))
        self._compactor.consider(queue)
        self._waiting.wake(queue)
