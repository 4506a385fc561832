"""The two waits of an asyncio call that a cancellation must not cut short."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from typing import TypeVar

from tensorferry.limits import in_executor
from tensorferry.store.protocol import Delete, Reply
from tensorferry.store.session import Async

_T = TypeVar("_T")


async def on_thread(work: Callable[..., _T], *args: object) -> _T:
    """A cancellation waits for the work, since the memory that it writes is released next."""
    future = in_executor(work, *args)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    try:
        if cancelled:
            future.exception()
            raise cancelled
        return future.result()
    finally:
        del cancelled, future  # A cycle would keep what the work refers to.


async def delete_for_pop(connection: Async, request: Delete, timeout: float) -> Reply:
    """After this Delete, the caller may have the only copy of the value.

    A cancellation waits up to `timeout` for the answer. If the value was won, the answer is
    returned, and the task is cancelled when it next waits.
    """
    await asyncio.sleep(0)  # A cancellation that an earlier pop has put off lands here.
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task
    before = task.cancelling() if sys.version_info >= (3, 11) else 0
    reply: asyncio.Future[Reply] = connection.start(request)
    try:
        await asyncio.wait([reply])
        return reply.result()
    except asyncio.CancelledError:
        deadline = loop.time() + timeout
        while not reply.done() and (left := deadline - loop.time()) > 0:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([reply], timeout=left)
        if not reply.done() or reply.exception() or reply.result().numbers != [1]:
            raise
        loop.call_soon(_cancel_again, task, before)
        return reply.result()
    finally:
        connection.forget(request)
        del reply  # With an error, a cycle would keep the value pinned.


def _cancel_again(task: asyncio.Task[object], before: int) -> None:
    if sys.version_info >= (3, 11):
        if task.cancelling() <= before:  # It was that of an `asyncio.timeout` block, now ended.
            return
        task.uncancel()  # Such blocks count on each request being counted once.
    task.cancel()
