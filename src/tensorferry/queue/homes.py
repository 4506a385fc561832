"""Queues in a cluster. Each lives on the node that first opened it, and so do its packs."""

import contextlib
from typing import Any

from tensorferry.errors import Unavailable
from tensorferry.queue import protocol
from tensorferry.queue.protocol import PACK_PREFIX
from tensorferry.queue.service import QueueService
from tensorferry.store.cluster.flows import Flow, handler
from tensorferry.store.cluster.service import ClusterService
from tensorferry.store.contents import Contents
from tensorferry.store.owners import Call
from tensorferry.store.protocol import Reply
from tensorferry.transfer.reactor import Reactor


class ClusterQueueService(QueueService):
    def __init__(self, reactor: Reactor, service: ClusterService, contents: Contents) -> None:
        super().__init__(reactor, service, contents)
        self._cluster, self._member = service, service.member
        self._discard = service.member.holdings.discard
        service.handlers[protocol.Open] = handler(self._open_or_refer)
        service.member.queues = lambda: list(self._queues)
        # The journal may bring back a row whose pack the directory has seen go.
        service.member.vouches_for = lambda key: key.startswith(PACK_PREFIX)

    def _open_or_refer(self, call: Call, request: protocol.Open) -> Flow[Reply]:
        if request.name not in self._queues:
            may_make = request.settings.tasks is not None
            for node, address, alive in (
                yield from self._cluster.ask(call, "home", request.name, may_make)
            ):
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
