"""The shell of the native dispatcher: its thread and descriptors, and Python's turn at its events.

native/handoff/dispatcher.h says what runs without Python. Senders that need Python to move their
bytes (TLS, RDMA or a GPU) are not added to it, and their messages stay on the reactor.
"""

import collections
import contextlib
import math
import os
import select
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorferry import _native
from tensorferry.errors import PeerLost
from tensorferry.handoff.messages import Announce
from tensorferry.limits import naming_limits
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import close_on_fork
from tensorferry.tensors.shard import Shard
from tensorferry.transfer.regions import Regions

if TYPE_CHECKING:
    from tensorferry.handoff.receive.producer import Producer

_MESSAGE, _SELECTION, _COPIED, _CLOSED = range(4)
_SPIN_SECONDS = 250e-6
_MOST_ROUNDS = 8  # Of one `catch_up`, so that a busy sender cannot keep the lock.


class Dispatcher:
    """Used under the reactor's lock, but for `advance`. It starts with its first sender."""

    def __init__(
        self,
        reactor: Reactor,
        shards: list[Shard],
        tables: int,
        regions: Regions,
        on_selection: Callable[["Producer", Announce], object],
        on_copied: Callable[..., None],
    ) -> None:
        self.native = _native.Dispatcher(regions.table, _layers(shards))
        self.tables = tables
        self.senders: dict[int, Producer] = {}
        self._reactor = reactor
        self._on_selection, self._on_copied = on_selection, on_copied
        self._events: collections.deque[tuple[int, int, Any]] = collections.deque()
        self._signal: socket.socket | None = None

    def add(self, peer: "Producer", *route: Any) -> None:
        if self._signal is None:
            self._start()
        self.native.add(peer.number, *route)
        self.senders[peer.number] = peer

    def catch_up(self) -> None:
        """Handle the events so far. Never on a caller's thread, where a signal could lose one."""
        events = self._events
        try:
            for _ in range(_MOST_ROUNDS):
                while events:
                    self._handle(*events.popleft())
                events += self.native.events()
                if not events:
                    return
        finally:
            if events:
                self.native.remind()

    def resume(self) -> None:
        """Let new receives be matched natively, unless messages have come before them."""
        if not self._events:
            self.native.resume()

    def advance(
        self, expectation: _native.Expectation, layer: int | None, limit: float | None
    ) -> None:
        """Wait until the layer or the whole is in place, only Python can tell, or the time is up.

        If the whole is, it is completed on this thread: a busy caller would keep the reactor from
        that. Call it without the lock.
        """
        native = self.native
        deadline = time.monotonic() + (left := math.inf if limit is None else limit)
        try:
            ready = native.spin(expectation, layer, min(left, _SPIN_SECONDS))
            while not ready and (left := deadline - time.monotonic()) > 0:
                ready = native.sleep(expectation, layer, left)
            if ready:
                with self._reactor.lock:
                    if copies := native.copies_of(expectation):
                        for event in copies:
                            self._handle(*event)
                        native.discard(expectation)
        except BaseException:  # The events are still there, and may be handled a second time.
            native.remind()
            raise

    def close(self) -> None:
        """Its senders have been removed."""
        if self._signal:
            self._reactor.forget(self._signal)
            self._signal.shutdown(socket.SHUT_WR)
            self._signal = None

    @naming_limits
    def _start(self) -> None:
        with contextlib.ExitStack() as stack:
            senders, sleep = (stack.enter_context(select.epoll()).fileno() for _ in range(2))
            outer, inner = map(stack.enter_context, map(close_on_fork, socket.socketpair()))
            stack.callback(self.native.close)
            self.native.open(senders, sleep, outer.fileno(), inner.fileno())
            self._reactor.watch(outer, lambda _: self.catch_up())
            stack.callback(self._reactor.forget, outer)
            descriptors = contextlib.ExitStack()
            self._reactor.spawn("dispatch", lambda: self._run(descriptors))
            descriptors.push(stack.pop_all())
        self._signal = outer

    def _run(self, descriptors: contextlib.ExitStack) -> None:
        failure = None
        try:
            self.native.run()
        except (OSError, MemoryError) as cause:
            failure = repr(cause)
        with self._reactor.lock, descriptors:
            for peer in list(self.senders.values()):
                peer.channel.close(PeerLost(f"Cannot read from {peer.address}: {failure}."))
            self.close()

    def _handle(self, kind: int, number: int, detail: Any) -> None:
        peer = self.senders.get(number)
        if peer is None:
            return
        if kind == _COPIED:
            self._on_copied(peer, *detail)
        elif kind == _MESSAGE:
            peer.channel.deliver(detail)
        elif kind == _SELECTION:
            peer.channel.deliver(detail, lambda announce: self._on_selection(peer, announce))
        else:
            peer.channel.lose(OSError(detail, os.strerror(detail)))


def _layers(shards: list[Shard]) -> list[tuple[int, int, int]]:
    """Each one's block table, bytes for a position, and the positions that move together."""
    layers = [(0, 0, 1)] * (1 + max((shard.layer for shard in shards), default=-1))
    for shard in shards:
        nbytes = layers[shard.layer][1] + shard.itemsize * math.prod(map(len, shard.box[1:]))
        unit = shard.paging.size if shard.paging and shard.paging.whole else 1
        layers[shard.layer] = shard.table, nbytes, unit
    return layers
