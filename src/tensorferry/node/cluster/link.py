"""Drives a Connection to another node on the reactor, so that no thread waits for a reply."""

import select
from collections.abc import Callable

from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.net.connection import Connection, Payloads, Request
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Message, Wire
from tensorferry.store.protocol import Reply


class Link(Connection[Payloads]):
    """Used under the reactor's lock. `on_close` is called once, before the requests fail."""

    def __init__(
        self, reactor: Reactor, wire: Wire, on_close: Callable[[TensorferryError], None]
    ) -> None:
        super().__init__(wire, Reply, None, lambda _: None)
        self._reactor, self._on_close = reactor, on_close
        self._is_timing = False
        reactor.watch(wire.socket, self._on_ready)

    def ask(self, request: Request, then: Callable[[Reply | TensorferryError], None]) -> None:
        self.tell(request)
        self._expect(request, then)
        if not self._is_timing:
            self._is_timing = True
            self._reactor.call_later(0, self._time_silence)

    def tell(self, message: Message) -> None:
        if not (self.error or self._stream.send(message)):
            self._reactor.watch_writes(self.wire.socket, True)

    def close(self, error: TensorferryError | None = None) -> None:
        if self.error is None:
            super().close(error)
            self._reactor.forget(self.wire.socket)
            self.wire.close()
            failure = self.error or PeerLost()
            self._on_close(failure)
            self._fail_waiting(failure)

    def _on_ready(self, events: int) -> None:
        if events & select.EPOLLOUT and self._stream.flush():
            self._reactor.watch_writes(self.wire.socket, False)
        self._receive()

    def _time_silence(self) -> None:
        self._is_timing = bool(self._waiting)
        if self._is_timing:
            self._reactor.call_later(self._check_silence(), self._time_silence)
