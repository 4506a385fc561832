"""Holds another node's write out of sight, until it is known whether the directory took it."""

import contextlib
import functools
import time
from typing import Any

from tensorferry.errors import Corrupt, Unavailable
from tensorferry.net.reactor import Reactor
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import Holder
from tensorferry.node.cluster.exchange import Exchange, ExchangeSteps
from tensorferry.node.cluster.handlers import Resumable, exchange, handler
from tensorferry.node.cluster.inventory import Write
from tensorferry.node.cluster.member import Member
from tensorferry.node.contents import Contents
from tensorferry.node.owners import Call, Handler
from tensorferry.node.router import Service
from tensorferry.store.protocol import Install, Reply, Stage

_ASK_SECONDS = 0.5  # With no word from the writer, which may have died, it asks the directory.
_LONGEST_SECONDS = 120


class StagingService(Service):
    def __init__(self, reactor: Reactor, calls: Calls, contents: Contents, member: Member) -> None:
        self._reactor, self._calls, self._contents, self._member = reactor, calls, contents, member
        self._inventory = member.inventory
        self._timers: dict[str, tuple[int, Stage]] = {}  # By the write's name.

    def handlers(self) -> dict[type, Handler]:
        return {Stage: handler(self._stage), Install: self._install}

    def _stage(self, call: Call, request: Stage) -> Resumable[Reply]:
        member, arena, sizes = self._member, self._contents.arena, request.sizes
        self._require_member()
        if member.is_draining:
            raise Unavailable("It is draining.")
        if len(request.offsets) != len(sizes) or len(request.data) not in (0, sum(sizes)):
            raise Corrupt("Each staged value needs its place or its bytes.")
        reservation = self._contents.reserve(request.keys, sizes)
        discard = functools.partial(arena.index.discard, reservation)
        rest = memoryview(request.data)
        for offset, size in zip(reservation.offsets, sizes, strict=True) if rest else ():
            arena.view(offset, size)[:], rest = rest[:size], rest[size:]

        def copy() -> ExchangeSteps:
            yield list(zip(sizes, request.offsets, reservation.offsets, strict=True))

        # The writer keeps these bytes as they are for as long as it may yet commit this stage.
        writer, failure = Holder(request.node, request.address, True), None
        for _ in range(0 if request.data else 2):  # The first connection may have been old.
            pull = Exchange(writer, copy(), arena.data.memory)
            yield from exchange(member, self._calls, call, [pull], discard)
            if not ((failure := pull.error) and time.monotonic() < pull.redial_until):
                break
        if failure or member.problem or request.name in self._inventory.writes:
            discard()
            raise Unavailable(f"It cannot take the copy: {failure or member.problem}")
        self._inventory.writes[request.name] = Write(
            reservation, request.keys, request.expires, False, request.copies, sizes, is_staged=True
        )
        self._ask_later(request, time.monotonic() + _LONGEST_SECONDS)
        return Reply(request.id, keys=[member.epoch])

    def _install(self, call: Call, request: Install) -> Reply:
        write = self._inventory.writes.get(request.name)
        if request.first:
            self._require_member()
        if not (write and write.is_staged):
            if request.first and request.name not in self._timers:
                raise Unavailable("It no longer has the copy.")
            return Reply(request.id)
        timer, stage = self._timers.pop(request.name)
        self._reactor.cancel(timer)
        if request.first:
            self._ask(stage, False, lambda _: None)  # Which clears the directory's record.
        if refusal := self._inventory.end_write(request.name, request.first):
            raise refusal
        return Reply(request.id)

    def _require_member(self) -> None:
        if self._member.problem:
            raise Unavailable(self._member.problem)

    def _ask_later(self, stage: Stage, deadline: float) -> None:
        def ask() -> None:
            if stage.name not in self._inventory.writes:  # A join has settled it.
                forget()
            elif not self._ask(stage, time.monotonic() > deadline, then):
                self._ask_later(stage, deadline)

        def then(first: Any) -> None:
            if stage.name not in self._inventory.writes:
                forget()
            elif isinstance(first, Exception) or first < 0:
                self._ask_later(stage, deadline)
            else:
                is_installed = not self._inventory.end_write(stage.name, first) and first
                # A slow writer's Install then still finds that it was done.
                self._reactor.call_later(_LONGEST_SECONDS, forget) if is_installed else forget()

        def forget() -> None:
            self._timers.pop(stage.name, None)

        self._timers[stage.name] = self._reactor.call_later(_ASK_SECONDS, ask), stage

    def _ask(self, stage: Stage, gives_up: bool, then: Any) -> bool:
        with contextlib.suppress(Unavailable):
            self._member.submit("outcome", [stage.name, stage.node, stage.epoch, gives_up], then)
            return True
        return False
