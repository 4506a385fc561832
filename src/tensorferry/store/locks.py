"""Named locks that are only ever tried, and that end with their process."""

import contextlib
import time
import weakref
from typing import NamedTuple

from tensorferry.errors import PeerLost
from tensorferry.lifetime import Closing, Origin
from tensorferry.store import protocol
from tensorferry.store.requests import next_id
from tensorferry.store.session import Blocking, Session

_RETRY_SECONDS = 0.02


class Taken(NamedTuple):
    request: int
    places: list[int]  # Among the names that were asked for.


class Locks(Closing):
    """Thread-safe. It has a connection of its own, since a remote client's locks end with one.

    They also end if the node restarts, or is cut off from its cluster for longer than its lease.
    """

    def __init__(self, session: Session) -> None:
        self._connection, self._origin = session.connect(), session.origin
        self._requests: set[int] = set()
        self._end = weakref.finalize(self, _end, self._connection, self._requests, self._origin)

    def take(self, names: list[str], *, shared: bool = False, limit: int | None = None) -> Taken:
        """The first `limit` that are free. Any number may share a name that nobody has alone."""
        self._requests.add(number := next_id())
        request = protocol.Lock(number, names, shared, len(names) if limit is None else limit)
        reply = self._connection.ask(request)
        if not reply.numbers:
            self.release(Taken(number, []))
        if reply.refusal:
            raise reply.refusal.error()
        return Taken(number, reply.numbers)

    def take_one(self, name: str, *, shared: bool = False, timeout: float = 0) -> Taken | None:
        deadline = time.monotonic() + timeout
        while not (taken := self.take([name], shared=shared)).places:
            if time.monotonic() >= deadline:
                return None
            time.sleep(_RETRY_SECONDS)
        return taken

    def release(self, taken: Taken) -> None:
        self._requests.discard(taken.request)
        self._connection.tell(protocol.Release(taken.request))

    def close(self) -> None:
        """Once it returns, the node has ended them all, unless it cannot be reached."""
        try:
            if self._origin.is_here() and self._end.alive:
                for number in list(self._requests):
                    self.release(Taken(number, []))
                with contextlib.suppress(PeerLost):
                    self._connection.ask(protocol.Has(next_id(), [], True))
        finally:
            self._end()


def _end(connection: Blocking, requests: set[int], origin: Origin) -> None:
    if origin.is_here():
        for number in list(requests):
            connection.tell(protocol.Release(number))
        connection.close()
