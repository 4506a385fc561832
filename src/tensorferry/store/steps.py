"""A call is written once, as a generator of steps. These drivers run it blocking or on a loop."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from tensorferry.store.line import AsyncLine, Line
from tensorferry.store.protocol import Delete, Invalid, Release, Reply, Request
from tensorferry.store.session import Session
from tensorferry.store.streams import Streams

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Callable[..., Any])
_OFF_LOOP_BYTES = 1 << 20
_GRACE_SECONDS = 5


class Copy(NamedTuple):
    """Work in this process's memory."""

    work: Callable[[], Any]
    nbytes: int


class Stream(NamedTuple):
    """Work on the payload connections of the line that this call has been using."""

    work: Callable[[Streams], Any]


class Via(NamedTuple):
    """Steps on another node."""

    session: Session
    steps: "Steps[Any]"


# A Request is answered with its Reply, or its refusal is raised; a Release has no answer.
Steps = Generator[Request | Copy | Stream | Via, Any, _T]


def documented(method: _M, call: Callable[..., Any], *, hidden: int) -> _M:
    """Give a method the call's documentation, and its arguments after the first `hidden`."""
    functools.update_wrapper(method, call)
    parameters = list(inspect.signature(call).parameters.values())[hidden:]
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(method)["__signature__"] = inspect.Signature([this, *parameters])
    return method


def _patience(session: Session, request: Request) -> float | None:
    """The node times a wait. This is for one that is stopped; a disk or a peer takes any time."""
    timeout: float | None = getattr(request, "timeout", None)
    return timeout + _GRACE_SECONDS if timeout and not session.has_more else None


def _accepted(reply: Reply) -> Reply:
    if refusal := reply.refusal:
        raise ValueError(refusal.text) if refusal.kind == Invalid.__name__ else refusal.error()
    return reply


def run(session: Session, steps: Steps[_T]) -> _T:
    line: Line | None = None
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    unreachable = False
    try:
        while True:
            step = resume(outcome)
            try:
                resume, outcome = steps.send, None
                if type(step) is Copy:
                    outcome = step.work()
                    continue
                if type(step) is Via:
                    outcome = run(*step)
                    continue
                if unreachable and isinstance(step, Release):
                    continue
                if not line:
                    unreachable = True
                    line, unreachable = session.borrow(), False
                if isinstance(step, Release):
                    line.tell(step)
                elif type(step) is Stream:
                    assert line.streams
                    outcome = step.work(line.streams)
                else:
                    outcome = _accepted(line.ask(step, _patience(session, step)))
            except BaseException as error:  # noqa: BLE001 - The call cleans up, and raises it.
                resume, outcome = steps.throw, error
    except StopIteration as finished:
        result: _T = finished.value
        return result
    finally:
        outcome = step = None  # A traceback must not keep values pinned.
        if line:
            session.give_back(line)


async def run_async(session: Session, steps: Steps[_T]) -> _T:
    line: AsyncLine | None = None
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    unreachable = False
    try:
        while True:
            step = resume(outcome)
            try:
                resume, outcome = steps.send, None
                if type(step) is Copy:
                    small = step.nbytes < _OFF_LOOP_BYTES
                    outcome = step.work() if small else await _on_thread(step.work)
                    continue
                if type(step) is Via:
                    outcome = await run_async(*step)
                    continue
                if unreachable and isinstance(step, Release):
                    continue
                if not line:
                    unreachable = True
                    line, unreachable = await session.async_line(), False
                if isinstance(step, Release):
                    line.tell(step)
                elif type(step) is Stream:
                    outcome = await _on_thread(step.work, line.streams)
                elif type(step) is Delete and step.version is not None:
                    outcome = _accepted(await line.claim(step, _GRACE_SECONDS))
                else:
                    outcome = _accepted(await line.ask(step, _patience(session, step)))
            except GeneratorExit:  # The loop has gone, so no more steps can run.
                raise
            except BaseException as error:  # noqa: BLE001 - The call cleans up, and raises it.
                resume, outcome = steps.throw, error
    except StopIteration as finished:
        result: _T = finished.value
        return result
    finally:
        outcome = step = None


async def _on_thread(work: Callable[..., _T], *args: object) -> _T:
    """A cancellation waits for the work, since the memory that it writes is released next."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *args)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        future.exception()
        raise cancelled
    return future.result()
