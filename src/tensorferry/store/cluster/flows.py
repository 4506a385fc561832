"""A handler that waits for the directory or a peer is a generator, which yields while it waits.

It may be resumed at any time, so each wait is a loop. It is closed if its call is cancelled.
"""

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from tensorferry.store.cluster.member import Member
from tensorferry.store.owners import Call
from tensorferry.store.protocol import Reply
from tensorferry.store.service import Service

_T = TypeVar("_T")
Flow = Generator[None, None, _T]


def handler(start: Callable[[Call, Any], Flow[Reply]]) -> Callable[[Call, Any], Reply | None]:
    """One that raises NeedsSpill or Unsettled starts afresh when the service tries again."""

    def handle(call: Call, request: Any) -> Reply | None:
        flow, call.flow = call.flow or start(call, request), None
        try:
            next(flow)
        except StopIteration as finished:
            reply: Reply = finished.value
            return reply
        call.flow, call.on_end = flow, flow.close
        return None

    return handle


def waker(service: Service, call: Call) -> Callable[[], None]:
    return functools.partial(service.resume, call, None)


def ask(
    member: Member,
    wake: Callable[[], None],
    operation: str,
    *args: Any,
    effect: Callable[[], object] | None = None,
) -> Flow[Any]:
    """The operation's result. `effect` follows its success, even if the call has been cancelled."""
    outcome: list[Any] = []

    def then(result: Any) -> None:
        if effect and not isinstance(result, Exception):
            effect()
        outcome.append(result)
        wake()

    member.submit(operation, args, then)
    while not outcome:
        yield
    if isinstance(outcome[0], Exception):
        raise type(outcome[0])(*outcome[0].args)  # The same one goes to many calls.
    return outcome[0]
