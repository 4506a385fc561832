"""What the node does with each of the store's requests.

A new call has its request in store/protocol.py, its steps in store/calls.py, and its handler in
`StoreService.handlers`. If it must see other nodes' keys, cluster/service.py overrides that.
"""

from tensorferry import _native
from tensorferry.errors import Aborted, Corrupt, Missing, Unavailable
from tensorferry.net.reactor import Reactor
from tensorferry.node.calls import Calls
from tensorferry.node.contents import Contents
from tensorferry.node.loans import Lender
from tensorferry.node.locks import LockTable
from tensorferry.node.owners import Call, Handler, Loan, Reserved
from tensorferry.node.router import Service
from tensorferry.store import protocol
from tensorferry.store.protocol import Reply

PAGE_BYTES = 16 << 20  # Of a listing or an excerpt.


class StoreService(Service):
    READS = frozenset({protocol.Get, protocol.Excerpt, protocol.Has, protocol.List})

    def __init__(self, reactor: Reactor, calls: Calls, contents: Contents, lender: Lender) -> None:
        self.writes = self.written_bytes = 0
        self._reactor, self._calls, self._lender = reactor, calls, lender
        self._contents, self._arena = contents, contents.arena
        self._waiting: dict[str, dict[Call, None]] = {}  # Gets, in order, by the key they await.
        self._awaited: dict[Call, str] = {}
        self._locks = LockTable()

    def handlers(self) -> dict[type, Handler]:
        return {
            protocol.Put: self._put,
            protocol.Reserve: self._reserve,
            protocol.Commit: self._commit,
            protocol.Get: self._get,
            protocol.Excerpt: self._excerpt,
            protocol.Delete: self._delete,
            protocol.Has: self._has,
            protocol.List: self._list,
            protocol.Flush: self._flush,
            protocol.Lock: self._lock,
        }

    def written(self) -> tuple[int, int]:
        """Values and bytes, since the node started."""
        return self.writes, self.written_bytes

    def _put(self, call: Call, request: protocol.Put) -> None:
        sizes = list(map(len, request.values))
        reservation = self._contents.reserve(request.keys, sizes)
        self._arena.index.fill(reservation, request.values)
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
        if request.copies > 1:
            self._arena.index.discard(reservation)
            raise Unavailable(f"{request.copies} copies need a cluster, and this node is in none.")
        self._contents.publish(reservation, keys, request.ttl, request.cache)
        self._written(call, sizes)  # Now, so that the client need not wait for the rest.
        self._wake(keys)

    def _wake(self, keys: list[str]) -> None:
        for key in self._waiting.keys() & keys if self._waiting else ():
            for waiter in list(self._waiting.get(key, ())):
                self._stop_waiting(waiter)
                self._calls.resume(waiter)

    def _written(self, call: Call, sizes: list[int]) -> None:
        self._calls.answer(call, Reply(call.request.id))
        self.writes += len(sizes)
        self.written_bytes += sum(sizes)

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
        return self._lender.lend(call, keys, found)

    def _excerpt(self, call: Call, request: protocol.Excerpt) -> Reply:
        loan = call.owner.loans.get(request.get)
        if not loan or request.key not in loan.off_arena:
            raise Aborted(f"The node no longer holds {request.key!r} for this read.")
        data = loan.off_arena[request.key][1][request.start : request.start + PAGE_BYTES]
        return Reply(request.id, data=bytes(data))

    def _wait(self, call: Call, key: str, timeout: float | None) -> None:
        def give_up() -> None:
            call.out_of_time = True
            if call in self._awaited:  # Otherwise it is with the disk, which will resume it.
                self._stop_waiting(call)
                self._calls.resume(call)

        self._awaited[call] = key
        self._waiting.setdefault(key, {})[call] = None
        if call.timer is None:
            call.timer = self._reactor.call_later(timeout, give_up)
            call.on_end = lambda: self._stop_waiting(call)

    def _stop_waiting(self, call: Call) -> None:
        if (key := self._awaited.pop(call, None)) is not None:
            del self._waiting[key][call]
            if not self._waiting[key]:
                del self._waiting[key]

    def _delete(self, call: Call, request: protocol.Delete) -> Reply:
        keys = list(dict.fromkeys(request.keys))
        found = zip(keys, self._contents.look_up(keys), strict=True)
        present = [key for key, each in found if each and request.version in (None, each.version)]
        self._contents.remove(present)
        return Reply(request.id, [len(present)])

    def _has(self, call: Call, request: protocol.Has) -> Reply:
        found = self._contents.look_up(request.keys, touch=request.touch)
        if request.touch and request.chain:
            self._contents.use_chain(request.keys, found, request.chain)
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

    def _lock(self, call: Call, request: protocol.Lock) -> Reply:
        places = self._locks.take(request.names, request.shared, request.limit)
        names = [request.names[place] for place in places]
        call.owner.loans[request.id] = Loan([], {}, lambda: self._locks.release(names))
        return Reply(request.id, places)

    def _flush(self, call: Call, request: protocol.Flush) -> Reply | None:
        def finish(failure: Exception | None) -> None:
            if failure:
                return self._calls.resume(call, failure)
            self._calls.answer(call, Reply(request.id))

        if tier := self._contents.tier:
            tier.submit(tier.flush, finish)
            return None
        return Reply(request.id)
