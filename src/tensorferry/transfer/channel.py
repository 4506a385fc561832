"""A connection on the reactor: sending never waits, and the loss of the peer is noticed."""

import select
import socket
from collections.abc import Callable
from typing import Any

from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.wire import RECV_BYTES, Inbox, Message, Wire, frame

_MAX_BACKLOG = 64 << 20


class Channel:
    """Used under the reactor's lock. An error raised by `on_message` closes the channel."""

    def __init__(
        self,
        reactor: Reactor,
        wire: Wire,
        kinds: Any,
        on_message: Callable[[Any], None],
        on_close: Callable[[TensorferryError], None],
    ) -> None:
        self._reactor = reactor
        self._wire = wire
        self._handlers: tuple[Callable[[Any], None], Callable[[TensorferryError], None]] | None
        self._handlers = on_message, on_close
        self._inbox = Inbox(kinds)
        self._backlog = bytearray()
        wire.watch_liveness()
        reactor.watch(wire.socket, self._on_ready)
        if wire.tls_is_on:  # Setting up may have read ahead, which polling would not show.
            reactor.call_later(0, lambda: None if self.closed else self._on_ready(0))

    @property
    def closed(self) -> bool:
        return self._handlers is None

    def send(self, message: Message) -> None:
        """Never raises and never calls back: a failure closes the channel later."""
        if not self._handlers or len(self._backlog) > _MAX_BACKLOG:
            return
        data = frame(message)
        if self._backlog:
            self._backlog += data
            self._flush()
        elif (sent := self._write(data)) < len(data):
            self._backlog += memoryview(data)[sent:]
            self._reactor.watch_writes(self._wire.socket, True)
        else:
            return
        if len(self._backlog) > _MAX_BACKLOG:
            error = PeerLost(f"The peer at {self._wire.peer} has stopped reading its messages.")
            self._reactor.call_later(0, lambda: self.close(error))

    def close(self, error: TensorferryError) -> None:
        if self._handlers is None:
            return
        (_, on_close), self._handlers = self._handlers, None
        self._reactor.forget(self._wire.socket)
        self._wire.close()
        self._inbox.clear()
        self._backlog = bytearray()
        on_close(error)

    def _write(self, data: bytes | bytearray) -> int:
        """How much of the data is done with."""
        try:
            return self._wire.socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            # The reading side reports the loss, after the messages that came before it.
            self._wire.interrupt()
            return len(data)

    def _flush(self) -> None:
        del self._backlog[: self._write(self._backlog)]

    def _on_ready(self, events: int) -> None:
        if events & select.EPOLLOUT and len(self._backlog) <= _MAX_BACKLOG:
            self._flush()
            self._reactor.watch_writes(self._wire.socket, bool(self._backlog))
        try:
            data = self._wire.socket.recv(RECV_BYTES)
            if not data:
                raise ConnectionError("it closed the connection")
        except BlockingIOError:
            return None
        except OSError as error:
            return self.close(self._wire.lost(error))
        try:
            for message in self._inbox.add(data):
                if self._handlers:
                    self._handlers[0](message)
        except TensorferryError as error:
            self.close(error)
        except Exception as error:
            self.close(PeerLost(f"Dropped the peer at {self._wire.peer}: {error!r}."))
            raise
