"""What the node does with each request. Everything here runs under the reactor's lock."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry.errors import Aborted, Corrupt, Missing, StoreFull, TensorferryError
from tensorferry.store import protocol
from tensorferry.store.arena import Unsettled
from tensorferry.store.contents import Contents, NeedsSpill
from tensorferry.store.protocol import Reply
from tensorferry.transfer.channel import Channel
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.wire import Refusal

MAX_OUTSTANDING = 1 << 16  # Waits, reservations and loans of one client.
_PAGE_BYTES = 8 << 20
_SETTLE_SECONDS = 5


class Reserved(NamedTuple):
    reservation: _native.Reservation
    keys: list[str]
    sizes: list[int]
    gate: _native.Gate  # For a remote client's upload.


@dataclass(eq=False)
class Owner:
    """A local session, which ends with its lifeline, or one remote connection."""

    calls: dict[int, "_Call"] = field(default_factory=dict)
    reserved: dict[int, Reserved] = field(default_factory=dict)
    loans: dict[int, list[int]] = field(default_factory=dict)


class _Call:
    """A request that may have to wait: for a key, for the disk, or for a fork to finish."""

    def __init__(self, owner: Owner, channel: Channel, request: protocol.Request) -> None:
        self.owner, self.channel, self.request = owner, channel, request
        self.timer: int | None = None
        self.awaited: str | None = None
        self.out_of_time = False
        self.unsettled_since: float | None = None


class Service:
    def __init__(
        self, reactor: Reactor, contents: Contents, stats: Callable[[], dict[str, Any]]
    ) -> None:
        self.counters: Counter[str] = Counter()
        self._figures = stats
        self._reactor = reactor
        self._contents = contents
        self._arena = contents.arena
        self._waiting: dict[str, dict[_Call, None]] = {}
        self._handlers: dict[type, Callable[[_Call, Any], Reply | None]] = {
            protocol.Put: self._put,
            protocol.Reserve: self._reserve,
            protocol.Commit: self._commit,
            protocol.Get: self._get,
            protocol.Delete: self._delete,
            protocol.Has: self._has,
            protocol.List: self._list,
            protocol.Flush: self._flush,
            protocol.Stats: self._stats,
        }

    def on_request(self, owner: Owner, channel: Channel, request: protocol.Request) -> None:
        if type(request) is protocol.Release:
            return self._release(owner, request.id)
        if request.id in owner.calls or request.id in owner.loans:
            raise Corrupt("The client used a request's id twice.")
        call = owner.calls[request.id] = _Call(owner, channel, request)
        if len(owner.calls) + len(owner.reserved) + len(owner.loans) > MAX_OUTSTANDING:
            self._resume(call, StoreFull(f"This client has {MAX_OUTSTANDING:,} calls under way."))
        else:
            self._resume(call, None)

    def on_disconnect(self, owner: Owner, channel: Channel) -> None:
        """What a local client holds stays, since it may still be writing or about to pin."""
        for call in [call for call in owner.calls.values() if call.channel is channel]:
            self._forget(call)

    def on_end(self, owner: Owner) -> None:
        for number in [*owner.calls, *owner.reserved, *owner.loans]:
            self._release(owner, number)

    def _release(self, owner: Owner, number: int) -> None:
        if call := owner.calls.get(number):
            self._forget(call)
        if reserved := owner.reserved.pop(number, None):
            reserved.gate.close()
            self._arena.shelf.discard(reserved.reservation)
        self._arena.take_back(owner.loans.pop(number, ()))

    def _resume(self, call: _Call, failure: Exception | None) -> None:
        """Try the call, or fail it, unless it has been cancelled meanwhile."""
        request = call.request
        if call.owner.calls.get(request.id) is not call:
            return
        reply = None
        try:
            if failure:
                raise failure
            reply = self._handlers[type(request)](call, request)
        except NeedsSpill as need:
            self._on_disk(call, need.run)
        except Unsettled:
            call.unsettled_since = call.unsettled_since or time.monotonic()
            late = time.monotonic() > call.unsettled_since + _SETTLE_SECONDS
            error = StoreFull("No space can be freed while a client is stuck in a fork.")
            self._reactor.call_later(0.002, lambda: self._resume(call, error if late else None))
        except TensorferryError as error:
            reply = Reply(request.id, refusal=Refusal.of(error))
        if reply:
            self._answer(call, reply)

    def _answer(self, call: _Call, reply: Reply) -> None:
        if call.owner.calls.get(reply.id) is call:
            self._forget(call)
            call.channel.send(reply)

    def _forget(self, call: _Call) -> None:
        del call.owner.calls[call.request.id]
        if call.timer is not None:
            self._reactor.cancel(call.timer)
        self._stop_waiting(call)

    def _stop_waiting(self, call: _Call) -> None:
        key, call.awaited = call.awaited, None
        if key is not None:
            del self._waiting[key][call]
            if not self._waiting[key]:
                del self._waiting[key]

    def _on_disk(self, call: _Call, job: Callable[[], None]) -> None:
        assert self._contents.tier
        self._contents.tier.submit(job, functools.partial(self._resume, call))

    def _allocate(self, keys: list[str], sizes: list[int]) -> Reserved:
        if len(keys) != len(sizes) or 0 in sizes:
            raise Corrupt("Each key needs one value.")
        return Reserved(self._contents.reserve(keys, sizes), keys, sizes, _native.Gate())

    def _publish(self, reserved: Reserved, request: protocol.Put | protocol.Commit) -> Reply:
        self._contents.publish(reserved.reservation, reserved.keys, request.ttl, request.cache)
        self.counters["writes"] += len(reserved.keys)
        self.counters["written_bytes"] += sum(reserved.sizes)
        for key in self._waiting.keys() & reserved.keys if self._waiting else ():
            for call in list(self._waiting.get(key, ())):
                self._stop_waiting(call)
                self._resume(call, None)
        return Reply(request.id)

    def _put(self, call: _Call, request: protocol.Put) -> Reply:
        reserved = self._allocate(request.keys, list(map(len, request.values)))
        for offset, value in zip(reserved.reservation.offsets, request.values, strict=True):
            self._arena.view(offset, len(value))[:] = value
        return self._publish(reserved, request)

    def _reserve(self, call: _Call, request: protocol.Reserve) -> Reply:
        if request.id in call.owner.reserved:
            raise Corrupt("The client used a request's id twice.")
        reserved = call.owner.reserved[request.id] = self._allocate(request.keys, request.sizes)
        return Reply(request.id, reserved.reservation.offsets)

    def _commit(self, call: _Call, request: protocol.Commit) -> Reply:
        reserved = call.owner.reserved.pop(request.id, None)
        if reserved is None:
            raise Aborted(
                "The space was reserved in another process, or before the node restarted."
            )
        reserved.gate.close()
        return self._publish(reserved, request)

    def _get(self, call: _Call, request: protocol.Get) -> Reply | None:
        keys, tier = request.keys, self._contents.tier
        absent = next((key for key in reversed(keys) if not self._contents.look_up(key)), None)
        if absent is not None and request.timeout != 0 and not call.out_of_time:
            self._wait(call, absent, request.timeout)
            return None
        if absent is not None and request.need_all:
            raise Missing(f"The store has no key {absent!r}.")
        records = [self._contents.in_memory(key, touch=True) for key in keys]
        pairs = zip(keys, records, strict=True)
        if tier and any(not record and self._contents.on_disk(key) for key, record in pairs):
            self._on_disk(call, lambda: tier.reload(keys))
            return None
        found = [record for record in records if record]
        call.owner.loans[request.id] = offsets = [record.offset for record in found]
        self._arena.lend(offsets)
        self.counters["reads"] += len(found)
        self.counters["read_bytes"] += sum(record.nbytes for record in found)
        return Reply(request.id, [n for record in records for n in (record or (0, 0, 0))[:3]])

    def _wait(self, call: _Call, key: str, timeout: float | None) -> None:
        def give_up() -> None:
            call.out_of_time = True
            if call.awaited is not None:  # Otherwise it is with the disk, which will resume it.
                self._stop_waiting(call)
                self._resume(call, None)

        call.awaited = key
        self._waiting.setdefault(key, {})[call] = None
        if call.timer is None:
            call.timer = self._reactor.call_later(timeout, give_up)

    def _delete(self, call: _Call, request: protocol.Delete) -> Reply:
        present = [
            key
            for key in dict.fromkeys(request.keys)
            if (found := self._contents.look_up(key)) and request.version in (None, found.version)
        ]
        self._contents.remove(present)
        return Reply(request.id, [len(present)])

    def _has(self, call: _Call, request: protocol.Has) -> Reply:
        return Reply(request.id, [int(bool(self._contents.look_up(request.key)))])

    def _list(self, call: _Call, request: protocol.List) -> Reply:
        keys: list[str] = []
        sizes: list[int] = []
        room = _PAGE_BYTES
        for key in self._contents.keys(request.prefix, request.after):
            if room < 0:
                return Reply(request.id, [*sizes, 1], keys)
            if found := self._contents.look_up(key):
                keys.append(key)
                sizes.append(found.nbytes)
                room -= 16 + len(key.encode())
        return Reply(request.id, [*sizes, 0], keys)

    def _flush(self, call: _Call, request: protocol.Flush) -> Reply | None:
        def finish(failure: Exception | None) -> None:
            if failure:
                return self._resume(call, failure)
            self._answer(call, Reply(request.id))

        if tier := self._contents.tier:
            tier.submit(tier.flush, finish)
            return None
        return Reply(request.id)

    def _stats(self, call: _Call, request: protocol.Stats) -> Reply:
        return Reply(request.id, stats=self._figures())
