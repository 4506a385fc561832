"""Makes up lost copies, and takes over a draining node's values, at a bounded rate.

The directory lists the values that are short, and any node with room claims some and pulls them.
"""

import functools
import random
import time

from tensorferry.arguments import size_variable
from tensorferry.errors import Unavailable
from tensorferry.net.reactor import Reactor, log
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import Entry, Holder, entries
from tensorferry.node.cluster.handlers import Resumable, ask, exchange, handler
from tensorferry.node.cluster.member import Member
from tensorferry.node.cluster.outbox import Outbox
from tensorferry.node.cluster.pull import Pull
from tensorferry.node.contents import Contents
from tensorferry.node.owners import Call, Owner
from tensorferry.store.protocol import Reply, Request
from tensorferry.store.requests import next_id

RATE = "TENSORFERRY_REPAIR_RATE"
_BATCH_SECONDS = 0.25
_SHARE = 0.9  # Of its memory or disk. Beyond it a node takes no copies, so clients can write.


class Repairs:
    """Used under the reactor's lock. Each batch is a call, whose reply comes to `send`."""

    is_congested = False

    def __init__(
        self, reactor: Reactor, calls: Calls, contents: Contents, member: Member, outbox: Outbox
    ) -> None:
        self.repaired_bytes = 0
        self._reactor, self._calls, self._contents = reactor, calls, contents
        self._member, self._outbox, self._owner = member, outbox, Owner()
        self._rate = size_variable(RATE, 256 << 20)
        self._claimed: dict[Holder, dict[str, Entry]] = {}  # They outlast a wait for a spill.
        self._is_running = self._is_moving = False
        self._next_batch = 0.0
        member.on_repairs = self._start

    def send(self, message: Reply) -> None:
        self._claimed, self._is_running = {}, False
        if message.refusal:
            log.debug("Cannot make up copies: %s", message.refusal.text)
        elif message.numbers[0]:
            self._start()

    def _start(self) -> None:
        def run() -> None:
            request = Request(next_id())
            call = self._owner.calls[request.id] = Call(
                self._owner, self, request, handler(self._batch)
            )
            self._calls.resume(call)

        if not self._is_running:
            self._is_running = True
            self._reactor.call_later(max(0, self._next_batch - time.monotonic()), run)

    def _batch(self, call: Call, request: Request) -> Resumable[Reply]:
        more = 1
        if not self._claimed:
            nbytes = int(self._rate * _BATCH_SECONDS) + 1
            claim = ask(self._member, self._calls, call, "repairs", nbytes, self._room())
            more, self._is_moving, keys, *found = yield from claim
            for key, entry in zip(keys, entries(*found), strict=True):
                if entry and (sources := [each for each in entry.keepers if each.alive]):
                    self._claimed.setdefault(random.choice(sources), {})[key] = entry
        for source in list(self._claimed):
            yield from self._copy(call, source, self._claimed[source])
            del self._claimed[source]
        return Reply(request.id, [more])

    def _room(self) -> int:
        arena, tier = self._contents.arena, self._contents.tier
        in_memory = int(_SHARE * arena.capacity) - arena.plain_bytes
        on_disk = int(_SHARE * tier.disk.capacity) - tier.plain_cost if tier else 0
        return max(in_memory, min(on_disk, arena.capacity // 2))

    def _copy(self, call: Call, source: Holder, wanted: dict[str, Entry]) -> Resumable[None]:
        arena, keys, found = self._contents.arena, list(wanted), wanted.values()
        reservation = self._contents.reserve(keys, sizes := [entry.nbytes for entry in found])
        self._next_batch = max(self._next_batch, time.monotonic()) + sum(sizes) / self._rate
        pull = Pull(source, wanted, reservation, arena.data.memory)
        discard = functools.partial(arena.index.discard, reservation)
        yield from exchange(self._member, self._calls, call, [pull], discard)
        if pull.error:
            return discard()
        versions = [0 if key in pull.gone else entry.version for key, entry in wanted.items()]
        expiries, copies = [e.expires for e in found], [e.copies for e in found]
        kept = self._contents.publish_each(reservation, keys, versions, expiries, False, copies)
        self.repaired_bytes += sum(wanted[key].nbytes for key in kept)
        if self._is_moving and (tier := self._contents.tier):
            flushed: list[Exception | None] = []  # The draining node may have flushed them.

            def on_flushed(error: Exception | None) -> None:
                flushed.append(error)
                self._calls.resume(call)

            tier.submit(tier.flush, on_flushed)
            while not flushed:
                yield
            if flushed[0]:
                self._member.inventory.drop((key, [wanted[key].version]) for key in kept)
                raise Unavailable(f"This node cannot flush what it would take over. {flushed[0]}")
        self._outbox.add_changed(keys)
