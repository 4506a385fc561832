"""Connects again after a fork, or once the peer has been lost."""

import asyncio
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from tensorferry.errors import PeerLost
from tensorferry.lifetime import PerProcess
from tensorferry.limits import in_executor


class Replaceable(Protocol):
    def usable(self) -> bool:
        """False once the peer has been lost, and in a forked child."""

    def close(self) -> None:
        """In a forked child, it must leave the parent's connections alone."""


_R = TypeVar("_R", bound=Replaceable)


class Reconnector(Generic[_R]):
    """Keeps the latest result of `connect` for as long as it is usable. Thread-safe.

    Once it is closed, `get` raises what `closed` makes.
    """

    def __init__(self, connect: Callable[[], _R], closed: Callable[[], Exception]) -> None:
        self.current: _R | None = None  # It may have become unusable.
        self._connect: Callable[[], _R] | None = connect
        self._closed_error = closed
        self._connecting = PerProcess(threading.RLock)
        self._failure: tuple[object, ...] | None = None  # The arguments of the latest PeerLost.
        self._dials: dict[asyncio.AbstractEventLoop, asyncio.Future[_R]] = {}

    @property
    def closed(self) -> bool:
        return self._connect is None

    def ready(self) -> _R | None:
        """What `get` would give, if it needs no connecting. Never waits."""
        current = self.current
        return current if current is not None and current.usable() else None

    def get(self) -> _R:
        if (current := self.current) is not None and current.usable():
            return current
        earlier_failure = self._failure
        with self._connecting.mine():
            if (current := self.ready()) is None and (connect := self._connect):
                if self._failure is not earlier_failure:  # Or each waiting thread would time out.
                    raise PeerLost(*self._failure or ())
                self._close_current()
                try:
                    self.current = current = connect()
                except PeerLost as error:
                    self._failure = error.args
                    raise
            if self.closed or current is None:  # `close` does not wait for a dial.
                self._close_current()
                raise self._closed_error()
            return current

    async def get_async(self) -> _R:
        """`get`, on one thread for all of a loop's tasks."""
        if (current := self.ready()) is not None:
            return current
        loop = asyncio.get_running_loop()
        if (dial := self._dials.get(loop)) is None:
            dial = self._dials[loop] = in_executor(self.get)
            dial.add_done_callback(self._end_dial)
        return await asyncio.shield(dial)

    def close(self) -> None:
        """Also drops `connect`, and whatever that keeps alive."""
        self._connect = None
        self._close_current()

    def _end_dial(self, dial: asyncio.Future[_R]) -> None:
        del self._dials[dial.get_loop()]
        if not dial.cancelled():
            dial.exception()  # Or asyncio would log it, if all who waited have been cancelled.

    def _close_current(self) -> None:
        current, self.current = self.current, None
        if current is not None:
            current.close()
