"""A call's life: it is tried, perhaps waits and is tried again, and is answered or cancelled."""

import time
from collections.abc import Callable

from tensorferry.errors import StoreFull, TensorferryError, Unavailable
from tensorferry.net.reactor import Reactor, log
from tensorferry.net.wire import Refusal
from tensorferry.node.arena import Arena, ForkInProgress
from tensorferry.node.contents import NeedsSpill
from tensorferry.node.owners import Call, Owner, ReplyChannel
from tensorferry.node.read_queue import ReadQueue
from tensorferry.node.tier import Tier
from tensorferry.store.protocol import Reply

_FORK_WAIT_SECONDS = 5
_FORK_RETRY_SECONDS = 0.002


class Calls:
    """Used under the reactor's lock.

    A handler that raises NeedsSpill or ForkInProgress is run again once that may have passed. Any
    other error is the call's refusal.
    """

    def __init__(self, reactor: Reactor, arena: Arena, tier: Tier | None) -> None:
        self._reactor, self._arena, self._tier = reactor, arena, tier
        self._read_queues: dict[ReplyChannel, ReadQueue] = {}

    def resume(self, call: Call, failure: Exception | None = None) -> None:
        """Run the call's handler, or fail the call, unless it has ended meanwhile."""
        request = call.request
        if call.owner.calls.get(request.id) is not call:
            return
        reply = None
        try:
            if failure:
                raise failure
            reply = call.handler(call, request)
        except NeedsSpill as need:
            reply = self._spill(call, need)
        except ForkInProgress as cause:
            self._retry_after_fork(call, cause)
        except TensorferryError as error:
            reply = _refusal(call, error)
        except Exception as error:  # noqa: BLE001 - The client is waiting, and so are others.
            log.exception("A request hit an unexpected error.")
            reply = _refusal(call, Unavailable(f"The node failed: {error!r}."))
        if reply:
            self.answer(call, reply)

    def answer(self, call: Call, reply: Reply) -> None:
        if call.owner.calls.get(reply.id) is call:
            call.channel.send(reply)
            self._end(call)

    def release(self, owner: Owner, number: int) -> None:
        """Cancel the request with this id, and end what it holds."""
        if call := owner.calls.get(number):
            self._end(call)
        if reserved := owner.reserved.pop(number, None):
            reserved.gate.close()
            self._arena.index.discard(reserved.reservation)
        if loan := owner.loans.pop(number, None):
            self._arena.take_back(loan.offsets)
            if loan.on_end:
                loan.on_end()

    def resume_after_disk(
        self, call: Call, job: Callable[[Tier], None], then: Callable[[], None] = lambda: None
    ) -> None:
        def finish(failure: Exception | None) -> None:
            self.resume(call, failure)
            then()

        tier, call.blocked_by_fork_since = self._tier, None
        assert tier
        tier.submit(lambda: job(tier), finish)

    def read_queue(self, channel: ReplyChannel) -> ReadQueue:
        if channel not in self._read_queues:
            self._read_queues[channel] = ReadQueue(channel)
        return self._read_queues[channel]

    def on_drain(self, channel: ReplyChannel) -> None:
        if read_queue := self._read_queues.get(channel):
            read_queue.on_drain()

    def on_disconnect(self, owner: Owner, channel: ReplyChannel) -> None:
        """What a local client holds stays, since it may still be writing or about to pin."""
        for call in [call for call in owner.calls.values() if call.channel is channel]:
            self._end(call)
        self._read_queues.pop(channel, None)

    def end_owner(self, owner: Owner) -> None:
        owner.ended = True
        for number in [*owner.calls, *owner.reserved, *owner.loans]:
            self.release(owner, number)

    def _end(self, call: Call) -> None:
        del call.owner.calls[call.request.id]
        if call.timer is not None:
            self._reactor.cancel(call.timer)
        if call.on_end:
            on_end, call.on_end = call.on_end, None  # It refers to the call.
            on_end()

    def _spill(self, call: Call, need: NeedsSpill) -> Reply | None:
        """A spill that fails gets one more try at the call: another's may have made the room."""

        def spill(tier: Tier) -> None:
            try:
                tier.spill(need.short)
            except StoreFull as error:
                call.spill_failure = error

        if call.spill_failure:
            return _refusal(call, StoreFull(f"{need} {call.spill_failure}"))
        self.resume_after_disk(call, spill)
        return None

    def _retry_after_fork(self, call: Call, cause: ForkInProgress) -> None:
        call.blocked_by_fork_since = call.blocked_by_fork_since or time.monotonic()
        failure = None
        if time.monotonic() > call.blocked_by_fork_since + _FORK_WAIT_SECONDS:
            text = f"No space can be freed while a client is stuck in a fork. {cause}"
            failure = StoreFull(text.strip())
        self._reactor.call_later(_FORK_RETRY_SECONDS, lambda: self.resume(call, failure))


def _refusal(call: Call, error: TensorferryError) -> Reply:
    return Reply(call.request.id, refusal=Refusal.of(error))
