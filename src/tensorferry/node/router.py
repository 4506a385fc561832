"""Passes each request to the service that has a handler for its type."""

import functools
import operator
from collections.abc import Mapping, Sequence

from tensorferry.errors import Corrupt, StoreFull
from tensorferry.node.calls import Calls
from tensorferry.node.owners import Call, Handler, Owner, ReplyChannel
from tensorferry.store.protocol import Release, Request

MAX_OUTSTANDING = 1 << 16  # Waits, reservations and loans of one client.


class Service:
    """Answers some types of request, under the reactor's lock."""

    # Those that change nothing and can have large replies. They wait while a client lags behind.
    READS: frozenset[type] = frozenset()

    def handlers(self) -> Mapping[type, Handler]:
        raise NotImplementedError

    def on_disconnect(self, channel: ReplyChannel) -> None:
        """End whatever the service holds for this connection."""


class Router:
    """Used under the reactor's lock. `request_types` is the union of all that it takes."""

    def __init__(self, calls: Calls, services: Sequence[Service]) -> None:
        self._calls, self._services = calls, services
        self._handlers = {k: v for service in services for k, v in service.handlers().items()}
        self._reads = {kind for service in services for kind in service.READS}
        self.request_types = functools.reduce(operator.or_, self._handlers, Release)

    def on_request(self, owner: Owner, channel: ReplyChannel, request: Request) -> None:
        if owner.ended:  # Its last requests were still on their way.
            return
        calls, kind = self._calls, type(request)
        if isinstance(request, Release):
            calls.release(owner, request.id)
            if handler := self._handlers.get(kind):
                handler(Call(owner, channel, request, handler), request)
            return
        if request.id in owner.calls or request.id in owner.loans:
            raise Corrupt("The client used a request's id twice.")
        call = owner.calls[request.id] = Call(owner, channel, request, self._handlers[kind])
        if len(owner.calls) + len(owner.reserved) + len(owner.loans) > MAX_OUTSTANDING:
            calls.resume(call, StoreFull(f"This client has {MAX_OUTSTANDING:,} calls under way."))
        elif kind in self._reads and channel.is_congested:
            calls.read_queue(channel).when_drained(lambda: calls.resume(call))
        else:
            calls.resume(call)

    def on_disconnect(self, owner: Owner, channel: ReplyChannel) -> None:
        self._calls.on_disconnect(owner, channel)
        for service in self._services:
            service.on_disconnect(channel)
