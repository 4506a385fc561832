"""A queue that this process has open: the way to its node, and the holder of its batches."""

import contextlib
import functools
import secrets
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from tensorferry.errors import Missing, PeerLost, Unavailable
from tensorferry.lifetime import Origin, PerProcess
from tensorferry.net.reconnect import Reconnector
from tensorferry.queue import protocol
from tensorferry.queue.calls import Handle, open_queue
from tensorferry.store.client import Store
from tensorferry.store.requests import next_id
from tensorferry.store.session import Session
from tensorferry.store.steps import MAY_WAIT, Copy, Steps, Via, run

_T = TypeVar("_T")
_MAX_REFERRALS = 8
_CLOSE_SECONDS = 5

opened_queues: weakref.WeakValueDictionary[int, "OpenedQueue"] = weakref.WeakValueDictionary()
_closed = functools.partial(ValueError, "This queue is closed.")


def find(store: Store, name: str, settings: protocol.Settings) -> tuple[Handle, str | None]:
    """Open a queue. Returns it, and its node's address if that is not the store's own."""
    sessions, address = store._sessions, None
    for _ in range(_MAX_REFERRALS):
        session = (sessions.other(address) if address else sessions.own).get()
        found = run(session, open_queue(session, name, settings))
        if isinstance(found, Handle):
            return found, address
        address = found
    raise Unavailable(f"Queue {name!r} is not at {address}, where the cluster's directory has it.")


class _Location:
    """Which node has the queue. One that restarts may have another address."""

    def __init__(self, store: Store, handle: Handle, address: str | None) -> None:
        self.store, self.handle, self.address = store, handle, address
        self._may_have_moved = False

    def steps(self, call: Callable[..., Steps[_T]], *args: Any, **options: Any) -> Steps[_T]:
        """The call's steps, on that node."""
        try:
            if self._may_have_moved:
                yield Copy(self._find_again, MAY_WAIT)
            own = self.store._sessions.own
            session = nearby = own.ready() or (yield Copy(own.get, MAY_WAIT))
            if address := self.address:
                other = self.store._sessions.other(address)
                session = other.ready() or (yield Copy(other.get, MAY_WAIT))
                session.nearby = nearby
            result: _T = yield Via(session, call(session, *args, **options))
            return result
        except PeerLost:
            self._may_have_moved = self.address is not None
            raise

    def _find_again(self) -> None:
        # A directory that has restarted may know of no such queue, or of another of its name. Only
        # the queue's own node can say that it is gone.
        with contextlib.suppress(Missing):
            found, address = find(self.store, self.handle.name, protocol.Settings(None))
            if found.uid == self.handle.uid:
                self.address = address
        self._may_have_moved = False


class _Holder:
    """The node returns its batches when this connection ends, so that carries no calls."""

    def __init__(self, session: Session) -> None:
        self._origin = Origin()
        self.connection = session.connect()
        try:
            self.number: int = self.connection.ask(protocol.Join(next_id())).numbers[0]
        except BaseException:
            self.close()
            raise

    def usable(self) -> bool:
        return self._origin.is_here() and not self.connection.has_hung_up()

    def close(self) -> None:
        if self._origin.is_here():
            self.connection.close()


def _join(session: Session) -> Steps[_Holder]:
    holder: _Holder = yield Copy(functools.partial(_Holder, session), MAY_WAIT)
    return holder


def _register(reference: "weakref.ref[OpenedQueue]") -> int:
    consumer, opened = secrets.randbits(63), reference()
    assert opened
    opened_queues[consumer] = opened
    return consumer


class OpenedQueue:
    """Thread-safe. Batches refer to it, so it lasts for as long as one may still be settled."""

    def __init__(self, store: Store, handle: Handle, address: str | None) -> None:
        self.store, self.handle = store, handle
        self._location = location = _Location(store, handle, address)
        self._holder = Reconnector(lambda: run(None, location.steps(_join)), _closed)
        self._consumer = PerProcess(functools.partial(_register, weakref.ref(self)))
        weakref.finalize(self, self._holder.close)

    @property
    def consumer(self) -> int:
        """Names this object, in this process, to the node and in `opened_queues`."""
        return self._consumer.mine()

    @property
    def location(self) -> tuple[Handle, str | None]:
        """With a store, all that another process needs to open it."""
        return self.handle, self._location.address

    def steps(self, call: Callable[..., Steps[_T]], *args: Any, **options: Any) -> Steps[_T]:
        if self._holder.closed:
            raise _closed()
        return self._location.steps(call, *args, **options)

    def holder(self) -> Steps[int]:
        holder: _Holder = self._holder.ready() or (yield Copy(self._holder.get, MAY_WAIT))
        return holder.number

    def abandon(self, number: int, take: int) -> None:
        """Return a batch of the holder with this number, without waiting. Safe in a finalizer."""
        if (holder := self._holder.ready()) and holder.number == number:
            holder.connection.tell(protocol.Abandon(take, number))

    def close(self) -> None:
        """Waits for the node to take its batches back, unless the node is gone or silent."""
        if holder := self._holder.ready():
            holder.connection.hang_up(_CLOSE_SECONDS)
        self._holder.close()

    def __repr__(self) -> str:
        state = "closed " if self._holder.closed else ""
        return f"<{state}Queue {self.handle.name!r} with tasks {list(self.handle.tasks)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenedQueue, (self.store, *self.location)
