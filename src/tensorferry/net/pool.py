"""Spreads threads' calls over a few connections to one peer."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from tensorferry.net.reconnect import Reconnector, Replaceable

# More than one, since a connection moves one payload at a time, and a reply that another thread
# reads for its caller needs the GIL twice.
MAX_SHARED = 8

_R = TypeVar("_R", bound=Replaceable)


class Slot(Reconnector[_R]):
    """A connection, and the threads whose calls are using it."""

    def __init__(self, connect: Callable[[], _R], closed: Callable[[], Exception]) -> None:
        super().__init__(connect, closed)
        self.callers: list[int] = []

    def leave(self) -> None:
        self.callers.remove(threading.get_ident())


class Pool(Generic[_R]):
    """Thread-safe: a race only makes two calls share a connection.

    The main thread shares with no other, because signal handlers run on it: one may raise at any
    point of a call, or wait for another thread. Nor does a call share with one that it interrupted.
    """

    def __init__(self, connect: Callable[[], _R], closed: Callable[[], Exception]) -> None:
        self._connect: Callable[[], _R] | None = connect
        self._closed_error = closed
        self._main_thread = threading.main_thread().ident
        self._main_slots: list[Slot[_R]] = []
        self._shared_slots: list[Slot[_R]] = []

    def enter(self) -> Slot[_R]:
        """The slot for one call, which must `leave` it on the same thread. It never waits."""
        caller = threading.get_ident()
        slots = self._main_slots if caller == self._main_thread else self._shared_slots
        for slot in slots:
            if not slot.callers:
                break
        else:
            slot = self._share_or_add(slots, caller)
        slot.callers.append(caller)
        return slot

    def clear(self) -> None:
        """Drop the connections and `connect`. Their owner closes them."""
        self._connect = None
        self._main_slots.clear()
        self._shared_slots.clear()

    def _share_or_add(self, slots: list[Slot[_R]], caller: int) -> Slot[_R]:
        others = [slot for slot in slots if caller not in slot.callers]
        if others and len(slots) >= MAX_SHARED:
            return min(others, key=lambda slot: len(slot.callers))
        if (connect := self._connect) is None:
            raise self._closed_error()
        slots.append(slot := Slot(connect, self._closed_error))
        return slot
