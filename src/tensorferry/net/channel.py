"""A connection on the reactor: sending never waits, and the loss of the peer is noticed."""

import contextlib
import select
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.net.reactor import Reactor
from tensorferry.net.stream import MessageStream, Ping, Pong
from tensorferry.net.wire import Message, Wire

_MAX_BACKLOG = 64 << 20
_CONGESTED_BACKLOG = 1 << 20


class _Handlers(NamedTuple):
    on_message: Callable[[Any], None]
    on_close: Callable[[TensorferryError], None]
    on_drain: Callable[[], None]


class Channel:
    """Used under the reactor's lock. An error raised by `on_message` closes the channel.

    `on_drain` is called when it may no longer be congested. Unless it `reads`, its owner reads
    the socket, and calls `deliver` and `lose`. The socket is open until `on_close` returns.
    """

    def __init__(
        self,
        reactor: Reactor,
        wire: Wire,
        kinds: Any,
        on_message: Callable[[Any], None],
        on_close: Callable[[TensorferryError], None],
        *,
        on_drain: Callable[[], None] = lambda: None,
        reads: bool = True,
    ) -> None:
        self._reactor = reactor
        self._wire = wire
        self._handlers: _Handlers | None = _Handlers(on_message, on_close, on_drain)
        self.stream = MessageStream(wire, kinds | Ping)
        self._reads = reads
        if not reads:
            return
        reactor.watch(wire.socket, self._on_ready)
        if wire.tls_is_on:  # Setting up may have read ahead, which polling would not show.
            reactor.call_later(0, lambda: None if self.closed else self._on_ready(0))

    @property
    def closed(self) -> bool:
        return self._handlers is None

    @property
    def is_congested(self) -> bool:
        return len(self.stream.backlog) > _CONGESTED_BACKLOG

    def send(self, message: Message) -> None:
        """Never raises and never calls back: a failure closes the channel later."""
        backlog = len(self.stream.backlog)
        if not self._handlers or backlog > _MAX_BACKLOG or self.stream.send(message):
            return
        if not backlog and self._reads:
            self._reactor.watch_writes(self._wire.socket, True)
        elif not backlog:
            self._reactor.forget(self._wire.socket)  # A send may have emptied the last backlog.
            self._reactor.watch(self._wire.socket, self._on_writable, select.EPOLLOUT)
        if len(self.stream.backlog) > _MAX_BACKLOG:
            error = PeerLost(f"The peer at {self._wire.peer} has stopped reading its messages.")
            self._reactor.call_later(0, lambda: self.close(error))

    def close(self, error: TensorferryError) -> None:
        if self._handlers is None:
            return
        handlers, self._handlers = self._handlers, None
        self._reactor.forget(self._wire.socket)
        self.stream.inbox.clear()
        self.stream.backlog.clear()
        with contextlib.closing(self._wire):
            handlers.on_close(error)

    def deliver(self, frame: bytes, handle: Callable[[Any], object] | None = None) -> None:
        """Pass a frame's message to `handle`, or else to `on_message`."""
        self._dispatch(lambda: self.stream.inbox.add(frame), handle)

    def lose(self, cause: OSError) -> None:
        self.close(self._wire.lost(cause))

    def _on_writable(self, events: int) -> None:
        if self.stream.flush():
            self._reactor.forget(self._wire.socket)

    def _on_ready(self, events: int) -> None:
        backlog = len(self.stream.backlog)
        if events & select.EPOLLOUT and backlog <= _MAX_BACKLOG and self._handlers:
            is_sent = not backlog or self.stream.flush()
            self._reactor.watch_writes(self._wire.socket, not is_sent)
            self._handlers.on_drain()
        self._dispatch(self.stream.receive, None)

    def _dispatch(
        self, receive: Callable[[], list[Any] | None], handle: Callable[[Any], object] | None
    ) -> None:
        try:
            for message in receive() or ():
                if type(message) is Ping:
                    self.send(Pong())
                elif self._handlers:
                    (handle or self._handlers.on_message)(message)
        except TensorferryError as error:
            self.close(error.with_traceback(None))
        except Exception as error:
            self.close(PeerLost(f"Dropped the peer at {self._wire.peer}: {error!r}."))
            raise
