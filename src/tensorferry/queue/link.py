"""A Queue's way to its node, and the connection that holds its batches."""

import asyncio
import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tensorferry.errors import Missing, PeerLost, Unavailable
from tensorferry.queue import protocol
from tensorferry.queue.calls import Handle, open_queue
from tensorferry.store.calls import next_id
from tensorferry.store.client import Store
from tensorferry.store.line import Line
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps, run, run_async

_T = TypeVar("_T")
_MAX_REFERRALS = 8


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


def find(store: Store, name: str, settings: protocol.Settings) -> tuple[Handle, str | None]:
    """Open a queue. Returns it, and its node's address if that is not the store's own."""
    connection, home = store._connection, None
    for _ in range(_MAX_REFERRALS):
        session = (connection.other(home) if home else connection).session()
        found = run(session, open_queue(session, name, settings))
        if isinstance(found, Handle):
            return found, home
        home = found
    raise Unavailable(f"Queue {name!r} is not at {home}, where the cluster's directory has it.")


links: weakref.WeakValueDictionary[int, "Link"] = weakref.WeakValueDictionary()  # By consumer.


class Link:
    """Thread-safe. Batches refer to it, so it lasts for as long as one may still be settled."""

    def __init__(self, store: Store, handle: Handle, home: str | None) -> None:
        self.store, self.handle = store, handle
        self._home = home
        self._may_have_moved = False  # A node that restarts may have another address.
        self._by_pid: dict[int, _Local] = {}
        self._closed = False
        weakref.finalize(self, _let_go, self._by_pid)

    @property
    def consumer(self) -> int:
        return self._local().consumer

    @property
    def way(self) -> tuple[Handle, str | None]:
        """With a store, all that another process needs to make its own."""
        return self.handle, self._home

    def run(self, call: Callable[..., Steps[_T]], *args: Any, **options: Any) -> _T:
        self._check_open()
        try:
            session = self._session()
            return run(session, call(session, *args, **options))
        except PeerLost:
            self._may_have_moved = self._home is not None
            raise

    async def run_async(self, call: Callable[..., Steps[_T]], *args: Any, **options: Any) -> _T:
        self._check_open()
        try:
            session = await self._session_async()
            return await run_async(session, call(session, *args, **options))
        except PeerLost:
            self._may_have_moved = self._home is not None
            raise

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
        return Link, (self.store, *self.way)

    def _session(self) -> Session:
        if self._may_have_moved:
            # A directory that has restarted may know of no such queue, or of a namesake. Only the
            # queue's own node can say that it is gone.
            with contextlib.suppress(Missing):
                found, home = find(self.store, self.handle.name, protocol.Settings(None))
                if found.uid == self.handle.uid:
                    self._home = home
            self._may_have_moved = False
        nearby, home = self.store._connection.session(), self._home
        if home is None:
            return nearby
        session = self.store._connection.other(home).session()
        session.nearby = nearby
        return session

    async def _session_async(self) -> Session:
        if self._may_have_moved:
            return await asyncio.to_thread(self._session)
        nearby, home = await self.store._connection.session_async(), self._home
        if home is None:
            return nearby
        session = await self.store._connection.other(home).session_async()
        session.nearby = nearby
        return session

    def _local(self) -> _Local:
        if (local := self._by_pid.get(os.getpid())) is None:
            local = self._by_pid.setdefault(os.getpid(), _Local())
            links[local.consumer] = self
        return local

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This queue is closed.")

    def _join(self) -> _Hold:
        try:
            session = self._session()
            line = session.borrow()
        except PeerLost:
            self._may_have_moved = self._home is not None
            raise
        try:
            return _Hold(session, line, line.ask(protocol.Join(next_id())).numbers[0])
        except BaseException:
            session.drop(line)
            raise
