"""What the node does with each request. Everything here runs under the reactor's lock."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

from tensorferry import _native
from tensorferry.errors import Aborted, Corrupt, Missing, StoreFull, TensorferryError, Unavailable
from tensorferry.store import protocol
from tensorferry.store.arena import Record, Unsettled
from tensorferry.store.contents import Contents, NeedsSpill
from tensorferry.store.owners import Call, Owner, Reserved
from tensorferry.store.protocol import Reply
from tensorferry.store.tier import Stored, Tier
from tensorferry.transfer.channel import Channel
from tensorferry.transfer.reactor import Reactor, log
from tensorferry.transfer.wire import Refusal

MAX_OUTSTANDING = 1 << 16  # Waits, reservations and loans of one client.
PAGE_BYTES = 16 << 20  # Of a listing or an excerpt.
_SETTLE_SECONDS = 5


class Service:
    """A layer above may add to `handlers` and `on_close`, before the first client comes.

    A handler returns its reply, or None and later calls `answer` or `resume`.
    """

    clustered = False

    def __init__(
        self, reactor: Reactor, contents: Contents, stats: Callable[[], dict[str, Any]]
    ) -> None:
        self.counters = dict.fromkeys(("reads", "read_bytes", "writes", "written_bytes"), 0)
        self.on_close: list[Callable[[Channel], None]] = []
        self._figures = stats
        self._reactor = reactor
        self._contents = contents
        self._arena = contents.arena
        self._waiting: dict[str, dict[Call, None]] = {}
        self.handlers: dict[type, Callable[[Call, Any], Reply | None]] = {
            protocol.Put: self._put,
            protocol.Reserve: self._reserve,
            protocol.Commit: self._commit,
            protocol.Get: self._get,
            protocol.Excerpt: self._excerpt,
            protocol.Delete: self._delete,
            protocol.Has: self._has,
            protocol.List: self._list,
            protocol.Flush: self._flush,
            protocol.Stats: self._stats,
        }

    def on_request(self, owner: Owner, channel: Channel, request: protocol.Request) -> None:
        if owner.ended:  # Its last requests were still on their way.
            return
        if isinstance(request, protocol.Release):
            self._release(owner, request.id)
            if handler := self.handlers.get(type(request)):
                handler(Call(owner, channel, request), request)
            return
        if request.id in owner.calls or request.id in owner.loans:
            raise Corrupt("The client used a request's id twice.")
        call = owner.calls[request.id] = Call(owner, channel, request)
        if len(owner.calls) + len(owner.reserved) + len(owner.loans) > MAX_OUTSTANDING:
            self.resume(call, StoreFull(f"This client has {MAX_OUTSTANDING:,} calls under way."))
        else:
            self.resume(call, None)

    def on_disconnect(self, owner: Owner, channel: Channel) -> None:
        """What a local client holds stays, since it may still be writing or about to pin."""
        for call in [call for call in owner.calls.values() if call.channel is channel]:
            self._forget(call)
        for notify in self.on_close:
            notify(channel)

    def on_end(self, owner: Owner) -> None:
        owner.ended = True
        for number in [*owner.calls, *owner.reserved, *owner.loans]:
            self._release(owner, number)

    def _release(self, owner: Owner, number: int) -> None:
        if call := owner.calls.get(number):
            self._forget(call)
        if reserved := owner.reserved.pop(number, None):
            reserved.gate.close()
            self._arena.shelf.discard(reserved.reservation)
        if loan := owner.loans.pop(number, None):
            self._arena.take_back(loan[0])

    def resume(self, call: Call, failure: Exception | None) -> None:
        """Try the call, or fail it, unless it has been cancelled meanwhile."""
        request = call.request
        if call.owner.calls.get(request.id) is not call:
            return
        reply = None
        try:
            if failure:
                raise failure
            reply = self.handlers[type(request)](call, request)
        except NeedsSpill as need:
            reply = self._spill(call, need)
        except Unsettled:
            call.unsettled_since = call.unsettled_since or time.monotonic()
            late = time.monotonic() > call.unsettled_since + _SETTLE_SECONDS
            error = StoreFull("No space can be freed while a client is stuck in a fork.")
            self._reactor.call_later(0.002, lambda: self.resume(call, error if late else None))
        except TensorferryError as error:
            reply = Reply(request.id, refusal=Refusal.of(error))
        except Exception as error:  # noqa: BLE001 - The client is waiting, and so are others.
            log.exception("A request hit an unexpected error.")
            reply = Reply(
                request.id, refusal=Refusal.of(Unavailable(f"The node failed: {error!r}."))
            )
        if reply:
            self.answer(call, reply)

    def answer(self, call: Call, reply: Reply) -> None:
        if call.owner.calls.get(reply.id) is call:
            call.channel.send(reply)
            self._forget(call)

    def _forget(self, call: Call) -> None:
        del call.owner.calls[call.request.id]
        if call.timer is not None:
            self._reactor.cancel(call.timer)
        if call.awaited is not None:
            self._stop_waiting(call)
        if call.on_end:
            call.on_end()

    def _stop_waiting(self, call: Call) -> None:
        key, call.awaited = call.awaited, None
        if key is not None:
            del self._waiting[key][call]
            if not self._waiting[key]:
                del self._waiting[key]

    def _on_disk(self, call: Call, job: Callable[[Tier], None]) -> None:
        tier, call.unsettled_since = self._contents.tier, None
        assert tier
        tier.submit(functools.partial(job, tier), functools.partial(self.resume, call))

    def _spill(self, call: Call, need: NeedsSpill) -> Reply | None:
        """A spill that fails gets one more try at the call: another's may have made the room."""

        def spill(tier: Tier) -> None:
            try:
                tier.spill(need.short)
            except StoreFull as error:
                call.spill_failure = error

        if call.spill_failure:
            refusal = Refusal.of(StoreFull(f"{need} {call.spill_failure}"))
            return Reply(call.request.id, refusal=refusal)
        self._on_disk(call, spill)
        return None

    def _put(self, call: Call, request: protocol.Put) -> None:
        sizes = list(map(len, request.values))
        reservation = self._contents.reserve(request.keys, sizes)
        self._arena.shelf.fill(reservation, request.values)
        self._publish(call, request, reservation, request.keys, sizes)

    def _reserve(self, call: Call, request: protocol.Reserve) -> Reply:
        if request.id in call.owner.reserved:
            raise Corrupt("The client used a request's id twice.")
        reservation = self._contents.reserve(request.keys, request.sizes)
        call.owner.reserved[request.id] = Reserved(
            reservation, request.keys, request.sizes, _native.Gate()
        )
        return Reply(request.id, reservation.offsets)

    def _commit(self, call: Call, request: protocol.Commit) -> None:
        reserved = call.owner.reserved.pop(request.id, None)
        if reserved is None:
            raise Aborted("The space was reserved before the node restarted.")
        reserved.gate.close()
        self._publish(call, request, reserved.reservation, reserved.keys, reserved.sizes)

    def _publish(
        self,
        call: Call,
        request: protocol.Put | protocol.Commit,
        reservation: _native.Reservation,
        keys: list[str],
        sizes: list[int],
    ) -> None:
        self._contents.publish(reservation, keys, request.ttl, request.cache)
        self._written(call, sizes)  # Now, so that the client need not wait for the rest.
        for key in self._waiting.keys() & keys if self._waiting else ():
            for waiter in list(self._waiting.get(key, ())):
                self._stop_waiting(waiter)
                self.resume(waiter, None)

    def _written(self, call: Call, sizes: list[int]) -> None:
        self.answer(call, Reply(call.request.id))
        self.counters["writes"] += len(sizes)
        self.counters["written_bytes"] += sum(sizes)

    def _get(self, call: Call, request: protocol.Get) -> Reply | None:
        keys = request.keys
        found = self._contents.look_up(keys, touch=True)
        # Batches mostly fill in order, so waiting for the last saves waking for each.
        absent = next((keys[i] for i in reversed(range(len(keys))) if not found[i]), None)
        if absent is not None and request.timeout != 0 and not call.out_of_time:
            self._wait(call, absent, request.timeout)
            return None
        if absent is not None and request.need_all:
            raise Missing(f"The store has no key {absent!r}.")
        return self.lend(call, keys, found)

    def lend(
        self, call: Call, keys: list[str], found: list[Record | Stored | None]
    ) -> Reply | None:
        """A Get's answer, or None if the call will be resumed once the disk has been read."""
        request, unhoused = call.request, call.unhoused or {}
        numbers: list[int] = []
        offsets: list[int] = []
        for key, each in zip(keys, found, strict=True):
            if each is None:
                numbers += 0, 0, 0
            elif isinstance(each, Record):
                numbers += each.offset, each.nbytes, each.version
                offsets.append(each.offset)
            elif key in unhoused and unhoused[key][0] == each.version:
                numbers += -1, each.nbytes, each.version
            else:
                call.unhoused = unhoused
                wanted = list(itertools.compress(keys, found))
                self._on_disk(call, functools.partial(Tier.reload, keys=wanted, unhoused=unhoused))
                return None
        call.owner.loans[request.id] = offsets, unhoused
        self._arena.lend(offsets)
        self.counters["reads"] += len(found) - numbers[2::3].count(0)
        self.counters["read_bytes"] += sum(numbers[1::3])
        return Reply(request.id, numbers)

    def _excerpt(self, call: Call, request: protocol.Excerpt) -> Reply:
        _, unhoused = call.owner.loans.get(request.get, ([], {}))
        if request.key not in unhoused:
            raise Aborted(f"The node no longer holds {request.key!r} for this read.")
        data = unhoused[request.key][1][request.start : request.start + PAGE_BYTES]
        return Reply(request.id, data=bytes(data))

    def _wait(self, call: Call, key: str, timeout: float | None) -> None:
        def give_up() -> None:
            call.out_of_time = True
            if call.awaited is not None:  # Otherwise it is with the disk, which will resume it.
                self._stop_waiting(call)
                self.resume(call, None)

        call.awaited = key
        self._waiting.setdefault(key, {})[call] = None
        if call.timer is None:
            call.timer = self._reactor.call_later(timeout, give_up)

    def _delete(self, call: Call, request: protocol.Delete) -> Reply:
        keys = list(dict.fromkeys(request.keys))
        found = zip(keys, self._contents.look_up(keys), strict=True)
        present = [key for key, each in found if each and request.version in (None, each.version)]
        self._contents.remove(present)
        return Reply(request.id, [len(present)])

    def _has(self, call: Call, request: protocol.Has) -> Reply:
        found = self._contents.look_up(request.keys, touch=request.touch)
        return Reply(request.id, [int(each is not None) for each in found])

    def _list(self, call: Call, request: protocol.List) -> Reply:
        keys: list[str] = []
        sizes: list[int] = []
        room = PAGE_BYTES
        for key in self._contents.keys(request.prefix, request.after):
            if room < 0:
                return Reply(request.id, [*sizes, 1], keys)
            if found := self._contents.look_up([key])[0]:
                keys.append(key)
                sizes.append(found.nbytes)
                room -= 16 + len(key.encode())
        return Reply(request.id, [*sizes, 0], keys)

    def _flush(self, call: Call, request: protocol.Flush) -> Reply | None:
        def finish(failure: Exception | None) -> None:
            if failure:
                return self.resume(call, failure)
            self.answer(call, Reply(request.id))

        if tier := self._contents.tier:
            tier.submit(tier.flush, finish)
            return None
        return Reply(request.id)

    def _stats(self, call: Call, request: protocol.Stats) -> Reply:
        return Reply(request.id, stats=self._figures())
