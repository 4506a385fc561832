"""Queues in a cluster. Each lives on the node that first opened it, and so do its packs."""

import contextlib
from typing import Any

from tensorferry.errors import Unavailable
from tensorferry.net.reactor import Reactor
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.handlers import Resumable, ask, handler
from tensorferry.node.cluster.member import Member
from tensorferry.node.contents import Contents
from tensorferry.node.owners import Call, Handler
from tensorferry.node.queues.service import QueueService
from tensorferry.node.queues.state import QueueState
from tensorferry.node.queues.waiting import WaitingCalls
from tensorferry.node.router import Router
from tensorferry.queue import protocol
from tensorferry.store.protocol import Reply


class ClusterQueueService(QueueService):
    def __init__(
        self,
        reactor: Reactor,
        calls: Calls,
        contents: Contents,
        queues: dict[str, QueueState],
        waiting: WaitingCalls,
        store: Router,
        member: Member,
    ) -> None:
        super().__init__(reactor, calls, contents, queues, waiting, store, member.inventory.discard)
        self._member = member

    def handlers(self) -> dict[type, Handler]:
        return super().handlers() | {protocol.Open: handler(self._open_or_refer)}

    def _open_or_refer(self, call: Call, request: protocol.Open) -> Resumable[Reply]:
        if request.name not in self._queues:
            may_make = request.settings.tasks is not None
            homes = yield from ask(self._member, self._calls, call, "home", request.name, may_make)
            for node, address, alive in homes:
                if node != self._member.node and not alive:
                    raise Unavailable(
                        f"Queue {request.name!r} is on the node at {address}, which is down."
                    )
                if node != self._member.node:
                    return Reply(request.id, stats={"home": address})
        return self._open(call, request)

    def _destroy(self, call: Call, request: protocol.Destroy) -> Reply:
        def vacated(_: Any) -> None:
            if request.name in self._queues:  # An Open that was ahead of this has made it again.
                with contextlib.suppress(Unavailable):
                    self._member.submit("home", [request.name, True], lambda _: None)

        reply = super()._destroy(call, request)
        if request.name not in self._queues:
            with contextlib.suppress(Unavailable):  # Joining again does the same.
                self._member.submit("vacate", [request.name], vacated)
        return reply
