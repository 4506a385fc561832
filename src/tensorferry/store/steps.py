"""A call is written once, as a generator of steps. One driver runs it, blocking or on a loop."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NamedTuple, TypeVar

from tensorferry.errors import PeerLost
from tensorferry.limits import naming_limits
from tensorferry.store.cancellation import delete_for_pop, on_thread
from tensorferry.store.protocol import Delete, Invalid, Release, Request
from tensorferry.store.session import Session
from tensorferry.store.streams import Streams

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Callable[..., Any])
_OFF_LOOP_BYTES = 1 << 20
_GRACE_SECONDS = 5
MAY_WAIT = 1 << 62  # As the size of a Copy that waits for a GPU or a dial, so it stays off a loop.


class Copy(NamedTuple):
    """Work in this process's memory."""

    work: Callable[[], Any]
    nbytes: int


class Stream(NamedTuple):
    """Work on the payload connections of the connection that this call has been using."""

    work: Callable[[Streams], Any]


class Via(NamedTuple):
    """Steps on a session that the call has chosen."""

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


def _reply_timeout(session: Session, request: Request) -> float | None:
    """The node times a wait. This is for one that is stopped; a disk or a peer takes any time."""
    timeout: float | None = getattr(request, "timeout", None)
    return timeout + _GRACE_SECONDS if timeout and not session.has_more else None


def run(session: Session | None, steps: Steps[_T]) -> _T:
    """`session` may be None if every request is within a Via."""
    try:
        _drive(session, steps, True).send(None)
    except StopIteration as finished:
        result: _T = finished.value
        return result
    raise AssertionError("A blocking call never awaits.")


def run_async(session: Session | None, steps: Steps[_T]) -> Coroutine[Any, Any, _T]:
    return _drive(session, steps, False)


async def _drive(session: Session | None, steps: Steps[_T], blocking: bool) -> _T:
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    connection: Any = None
    slot = None
    unreachable = False
    try:
        while True:
            step = resume(outcome)
            try:
                resume, outcome = steps.send, None
                if type(step) is Copy:
                    on_caller = blocking or step.nbytes < _OFF_LOOP_BYTES
                    outcome = step.work() if on_caller else await on_thread(step.work)
                    continue
                if type(step) is Via:
                    outcome = await _drive(*step, blocking)
                    continue
                assert session
                if is_release := isinstance(step, Release):
                    if unreachable:
                        session.release_later(step)
                        continue
                    if connection and connection.interrupted:
                        connection = None  # What a local call holds outlasts its connection.
                if connection is None:
                    unreachable = True
                    slot = slot or (session.enter() if blocking else None)
                    connection = slot.get() if slot else await session.loop_connection()
                    unreachable = False
                if is_release:
                    connection.tell(step)
                elif type(step) is Stream:
                    streams = connection.payloads
                    outcome = (
                        step.work(streams) if blocking else await on_thread(step.work, streams)
                    )
                else:
                    if blocking:
                        outcome = connection.ask(step, _reply_timeout(session, step))
                    elif type(step) is Delete and step.version is not None:
                        outcome = await delete_for_pop(connection, step, _GRACE_SECONDS)
                    else:
                        outcome = await connection.ask(step, _reply_timeout(session, step))
                    if refusal := outcome.refusal:
                        is_invalid = refusal.kind == Invalid.__name__
                        raise ValueError(refusal.text) if is_invalid else refusal.error()
            except GeneratorExit:  # The loop has gone, so no step will release the request.
                if connection and isinstance(step, Request):
                    connection.tell(Release(step.id))
                raise
            except BaseException as error:  # noqa: BLE001 - The call cleans up, and raises it.
                if session and isinstance(step, Release):
                    session.release_later(step)
                    if isinstance(error, PeerLost):  # It would hide why the call is ending.
                        continue
                resume, outcome = steps.throw, error
    except StopIteration as finished:
        result: _T = finished.value
        return result
    except MemoryError:
        with naming_limits:
            raise
    finally:
        outcome = step = None  # A traceback must not keep values pinned.
        if slot:
            slot.leave()
