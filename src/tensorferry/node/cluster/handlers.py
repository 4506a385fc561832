"""A handler that waits for the directory or a pull is a generator, which yields while it waits.

It may be resumed at any time, so each wait is a loop. It is closed if its call is cancelled.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from tensorferry.node.calls import Calls
from tensorferry.node.cluster.member import Member
from tensorferry.node.owners import Call, Handler
from tensorferry.store.protocol import Reply

_T = TypeVar("_T")
Resumable = Generator[None, None, _T]


def handler(start: Callable[[Call, Any], Resumable[Reply]]) -> Handler:
    """One that raises NeedsSpill or ForkInProgress starts afresh when its call is tried again."""

    def handle(call: Call, request: Any) -> Reply | None:
        generator, call.generator = call.generator or start(call, request), None
        try:
            next(generator)
        except StopIteration as finished:
            reply: Reply = finished.value
            return reply
        call.generator, call.on_end = generator, generator.close
        return None

    return handle


def ask(
    member: Member,
    calls: Calls,
    call: Call,
    operation: str,
    *args: Any,
    effect: Callable[[], object] | None = None,
) -> Resumable[Any]:
    """The operation's result. `effect` follows its success, even if the call has been cancelled."""
    outcome: list[Any] = []

    def then(result: Any) -> None:
        if effect and not isinstance(result, Exception):
            effect()
        outcome.append(result)
        calls.resume(call)

    member.submit(operation, args, then)
    while not outcome:
        yield
    if isinstance(outcome[0], Exception):
        raise type(outcome[0])(*outcome[0].args)  # The same one goes to many calls.
    return outcome[0]
