"""A Queue's way to its node, and the connection that holds its batches."""

import asyncio
import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tensorferry.queue import protocol
from tensorferry.queue.calls import Handle
from tensorferry.store.calls import next_id
from tensorferry.store.client import Store
from tensorferry.store.line import Line
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps, run, run_async

_T = TypeVar("_T")


class _Hold(NamedTuple):
    """A line that carries no calls, so that nothing but the end of its owner closes it."""

    session: Session
    line: Line
    holder: int


class _Local:
    """What a forked child must not share with its parent."""

    def __init__(self) -> None:
        self.consumer = secrets.randbits(63)
        self.lock = threading.RLock()
        self.hold: _Hold | None = None

    def let_go(self) -> None:
        with self.lock:
            hold, self.hold = self.hold, None
        if hold:
            hold.line.interrupt()
            hold.session.drop(hold.line)


def _let_go(by_pid: dict[int, _Local]) -> None:
    if local := by_pid.get(os.getpid()):
        local.let_go()


links: weakref.WeakValueDictionary[int, "Link"] = weakref.WeakValueDictionary()  # By consumer.


class Link:
    """Thread-safe. Batches refer to it, so it lasts for as long as one may still be settled."""

    def __init__(self, store: Store, handle: Handle) -> None:
        self.store, self.handle = store, handle
        self._by_pid: dict[int, _Local] = {}
        self._closed = False
        weakref.finalize(self, _let_go, self._by_pid)

    @property
    def consumer(self) -> int:
        return self._local().consumer

    def run(self, call: Callable[..., Steps[_T]], *args: Any, **options: Any) -> _T:
        self._check_open()
        session = self.store._connection.session()
        return run(session, call(session, *args, **options))

    async def run_async(self, call: Callable[..., Steps[_T]], *args: Any, **options: Any) -> _T:
        self._check_open()
        session = await self.store.aio._session()
        return await run_async(session, call(session, *args, **options))

    def holder(self) -> int:
        local = self._local()
        with local.lock:
            self._check_open()
            if not (local.hold and not local.hold.line.is_stale()):
                local.let_go()
                local.hold = self._join()
            return local.hold.holder

    async def holder_async(self) -> int:
        hold = self._local().hold
        if hold and not hold.line.is_stale():
            return hold.holder
        return await asyncio.to_thread(self.holder)

    def abandon(self, holder: int, number: int) -> None:
        """Return a batch, without waiting. Safe in a finalizer."""
        hold = self._local().hold
        if hold and hold.holder == holder:
            hold.line.tell(protocol.Abandon(number, holder))

    def close(self) -> None:
        """Waits for the node to take its batches back, unless the node is gone or silent."""
        self._closed, local = True, self._local()
        with local.lock:
            if local.hold:
                with contextlib.suppress(OSError):
                    local.hold.line.hang_up(patience=5)
            local.let_go()

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.store, self.handle)

    def _local(self) -> _Local:
        if (local := self._by_pid.get(os.getpid())) is None:
            local = self._by_pid.setdefault(os.getpid(), _Local())
            links[local.consumer] = self
        return local

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This queue is closed.")

    def _join(self) -> _Hold:
        session = self.store._connection.session()
        line = session.borrow()
        try:
            return _Hold(session, line, line.ask(protocol.Join(next_id())).numbers[0])
        except BaseException:
            session.drop(line)
            raise
