"""A handler that waits for the directory or a pull is a generator, which yields while it waits.

It may be resumed at any time, so each wait is a loop. It is closed if its call is cancelled.
"""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from tensorferry.node.calls import Calls
from tensorferry.node.cluster.exchange import Exchange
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
    effect: Callable[[Any], object] | None = None,
) -> Resumable[Any]:
    """The operation's result. `effect` gets it too, even if the call has been cancelled."""
    outcome: list[Any] = []

    def then(result: Any) -> None:
        if effect and not isinstance(result, Exception):
            effect(result)
        outcome.append(result)
        calls.resume(call)

    member.submit(operation, args, then)
    while not outcome:
        yield
    if isinstance(outcome[0], Exception):
        raise type(outcome[0])(*outcome[0].args)  # The same one goes to many calls.
    return outcome[0]


def exchange(
    member: Member,
    calls: Calls,
    call: Call,
    exchanges: Sequence[Exchange],
    undo: Callable[[], None] = lambda: None,
) -> Resumable[None]:
    """Run them side by side. If the call is cancelled, `undo` follows once all have ended."""

    def undo_after_last() -> None:
        if all(each.done for each in exchanges):
            undo()

    wake = functools.partial(calls.resume, call)
    for each in exchanges:
        member.start_exchange(each)
    try:
        for each in exchanges:
            each.users.add(wake)
        while not all(each.done for each in exchanges):
            yield
    except GeneratorExit:
        for each in exchanges:
            each.users.add(undo_after_last)
        undo_after_last()
        raise
    finally:
        for each in exchanges:
            each.users.discard(wake)
