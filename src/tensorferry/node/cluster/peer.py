"""This node's connection to another, on which many pulls are under way at once."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable

from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.net.auth import Token
from tensorferry.net.dial import dial
from tensorferry.net.reactor import Reactor, log
from tensorferry.net.wire import Wire
from tensorferry.node.cluster.exchange import Exchange
from tensorferry.node.cluster.link import Link
from tensorferry.node.cluster.stripes import Stripes
from tensorferry.store import protocol
from tensorferry.store.session import IO_TIMEOUT
from tensorferry.store.streams import Downloads
from tensorferry.transfer.transports.rdma import Rdma

_MAX_PULLS = 1024  # Under way. Each can hold a loan, of which a node allows only so many.


class Peer:
    """Used under the reactor's lock. It has its own threads, so a silent node holds up no other.

    `on_close` is called before the pulls fail. It never connects again.
    """

    def __init__(self, reactor: Reactor, address: str, on_close: Callable[[], object]) -> None:
        self.link: Link | None = None  # Until it has connected.
        self._reactor, self._address = reactor, address
        self._on_close = on_close
        self._stripes: Stripes | None = None
        self._queued: collections.deque[Exchange] = collections.deque()
        self._running = 0
        self._closed = False

    def connect(self, token: Token, streams: int) -> None:
        try:
            self._reactor.spawn("dial", lambda: self._connect(token, streams))
        except TensorferryError as error:
            self.close(error)

    def start(self, pull: Exchange) -> None:
        self._queued.append(pull)
        self._start_queued()

    def close(self, error: TensorferryError) -> None:
        if self._closed:
            return
        self._closed = True
        self._on_close()
        queued, self._queued = self._queued, collections.deque()
        if self.link and self._stripes:
            self._stripes.close(error)
            self.link.close(error)
        for pull in queued:
            pull.steps.close()
            pull.end(error)

    def _connect(self, token: Token, count: int) -> None:
        try:
            with contextlib.ExitStack() as on_failure:
                wire, streams = _dial(self._address, token, count, on_failure)
                with self._reactor.lock:
                    if not self._closed:
                        self._stripes = Stripes(self._reactor.lock, streams)
                        self.link = Link(self._reactor, wire, self.close)
                        on_failure.pop_all()
                        self._start_queued()
        except Exception as error:  # noqa: BLE001 - Calls are waiting for this thread.
            with self._reactor.lock:
                self.close(self._failure(error))

    def _start_queued(self) -> None:
        while self.link and self._queued and self._running < _MAX_PULLS:
            self._running += 1
            self._resume(self._queued.popleft(), None)

    def _resume(self, pull: Exchange, outcome: protocol.Reply | TensorferryError | None) -> None:
        assert self.link
        assert self._stripes
        if isinstance(outcome, TensorferryError):
            if isinstance(outcome, PeerLost):
                self.close(outcome)
            return self._end(pull, outcome)
        if outcome and outcome.refusal:
            return self._end(pull, outcome.refusal.error())
        try:
            step = pull.steps.send(outcome)
        except StopIteration:
            step = None
        except Exception as error:  # noqa: BLE001 - Calls are waiting for the pull.
            return self._end(pull, self._failure(error))
        if step is None:
            return self._end(pull, None)
        if isinstance(step, list):
            return self._stripes.copy(pull.memory, step, functools.partial(self._resume, pull))
        return self.link.ask(step, functools.partial(self._resume, pull))

    def _end(self, pull: Exchange, error: TensorferryError | None) -> None:
        pull.steps.close()
        self._running -= 1
        pull.end(error)
        if self.link and pull.loan is not None:
            self.link.tell(protocol.Release(pull.loan))
        self._start_queued()

    def _failure(self, error: Exception) -> TensorferryError:
        if isinstance(error, TensorferryError):
            return error
        log.error("A pull hit an unexpected error.", exc_info=error)
        return PeerLost(f"Cannot read from {self._address}: {error!r}.")


def _dial(
    address: str, token: Token, count: int, on_failure: contextlib.ExitStack
) -> tuple[Wire, list[Downloads]]:
    rdma, streams = Rdma(), []
    with dial(address, token, False, None, io_timeout=IO_TIMEOUT) as wire:
        on_failure.callback(wire.close)
        wire.send(protocol.Attach(False, None, os.getpid(), count))
        wire.receive(protocol.Attached)
        for _ in range(count):
            streams.append(stream := Downloads(wire, None, rdma))
            on_failure.callback(stream.close)
        for stream in streams:
            stream.hold = wire.receive(protocol.Ready).hold
    return wire, streams
