"""A client's connection: many requests at once, their replies, and a limit on the peer's silence.

It never waits. `blocking` and `asynchronous` each add a way to do so.
"""

import contextlib
import select
import time
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from tensorferry.errors import PeerLost, TensorferryError, Timeout
from tensorferry.net.stream import MessageStream, Ping, Pong
from tensorferry.net.wire import Message, Wire

MAX_SLEEP = 86_400  # A system call takes no time limit of any size.


class Request(Message, frozen=True):
    """Its reply has the same `id`."""

    id: int


class Payloads(Protocol):
    def close(self) -> None:
        """Any thread may call it, at any time."""


P = TypeVar("P", bound=Payloads)
# Gets each message that the peer may not have read, because the connection closed first.
OnUnsent = Callable[[Message], object]


class Connection(Generic[P]):
    """`payloads` are further sockets to the same peer, which end with this one.

    A peer that is silent for `wire.io_timeout` fails the requests under way. The connection stays,
    so that what its owner sends to undo them arrives after them, should the peer run again.
    """

    def __init__(self, wire: Wire, replies: Any, payloads: P | None, on_unsent: OnUnsent) -> None:
        self.wire = wire
        self.payloads = payloads
        self.error: TensorferryError | None = None  # Set once it has closed.
        self.interrupted = False  # Whether a caller's exception closed it, and not the peer.
        self._on_unsent = on_unsent
        self._stream = MessageStream(wire, replies | Pong)
        self._recent: list[Message] = []  # Those sent since the peer was last heard.
        self._waiting: dict[int, Callable[[Any], object]] = {}  # Each takes a reply or an error.
        self._next_check: float | None = None  # None if the peer was heard since the last one.
        self._pinged = False

    def usable(self) -> bool:
        """A local peer's end is noticed sooner by other means, so only a remote one is polled."""
        return self.error is None and (self.payloads is None or not self.has_hung_up())

    def has_hung_up(self, wait: float = 0) -> bool:
        try:
            return bool(self._poll(select.POLLRDHUP, wait))
        except ValueError:  # The socket is closed.
            return True

    def tell(self, message: Message) -> None:
        """Send a message that has no reply. If the peer is lost, nothing happens."""
        raise NotImplementedError

    def close(self, error: TensorferryError | None = None) -> None:
        """Fail the requests under way. Any thread may call it, and so may a signal handler."""
        error = error or PeerLost(f"Closed the connection to {self.wire.peer}.")
        self.error = self.error or _copy(error)
        self.wire.interrupt()
        if self.payloads:
            self.payloads.close()
        self._report_unsent()

    def _report_unsent(self) -> None:
        with contextlib.suppress(IndexError):  # Other threads may be taking them out too.
            while True:
                self._on_unsent(self._recent.pop())

    def _expect(self, request: Request, deliver: Callable[[Any], object]) -> None:
        if not self._waiting:
            self._next_check = None
        self._waiting[request.id] = deliver
        if self.error:  # Looked at afterwards, so that it cannot miss a `close`.
            self._fail_waiting(self.error)

    def _receive(self) -> None:
        try:
            if (replies := self._stream.receive()) is not None:
                self._deliver(replies)
        except TensorferryError as error:
            self.close(error)
            self._fail_waiting(self.error or error)

    def _deliver(self, replies: list[Any]) -> None:
        self._next_check = None
        if not (self._stream.backlog or self._stream.send_failed or self.error):
            self._recent.clear()
        for reply in replies:
            if type(reply) is not Pong and (deliver := self._waiting.pop(reply.id, None)):
                deliver(reply)

    def _check_silence(self) -> float:
        """For the reader to call while requests wait. Returns the seconds until the next call.

        The time counts from a ping, so a pause of this process is not taken for the peer's.
        """
        if (limit := self.wire.io_timeout) is None:
            return MAX_SLEEP
        now = time.monotonic()
        if (due := self._next_check) is None:  # Read once, since a sender may reset it.
            due = self._next_check = now + limit / 3
            self._pinged = False
        if now < due:
            return min(due - now, MAX_SLEEP)
        self._receive()
        if self._next_check is not None and not self.error:
            if self._pinged:
                self._on_silence()
            else:
                self._next_check, self._pinged = now + limit * 2 / 3, True
                self.tell(Ping())
        return 0

    def _on_silence(self) -> None:
        error = PeerLost(
            f"The peer at {self.wire.peer} has been silent for {self.wire.io_timeout:g} s "
            "(io_timeout). It is stopped, or its host is overloaded."
        )
        if self._stream.backlog:  # Or a request that has failed would go out with a later one.
            self.close(error)
        self._fail_waiting(error)

    def _fail_waiting(self, error: TensorferryError) -> None:
        with contextlib.suppress(KeyError):  # Other threads may be taking them out too.
            while True:
                self._waiting.popitem()[1](_copy(error))

    def _too_late(self) -> Timeout:
        return Timeout(f"The peer at {self.wire.peer} is not answering.")

    def _poll(self, events: int, seconds: float | None) -> list[tuple[int, int]]:
        watcher = select.poll()
        watcher.register(self.wire.socket, events)
        return watcher.poll(None if seconds is None else min(seconds, MAX_SLEEP) * 1000)


def _copy(error: TensorferryError) -> TensorferryError:
    """To keep or to share. A traceback, or a cause's, would keep a caller's values alive."""
    return type(error)(*error.args)
