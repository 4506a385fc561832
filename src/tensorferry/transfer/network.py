"""Listening and dialling. Both end in an authenticated Wire, a Unix socket where one is possible.

Beside its address, a listener has an abstract Unix socket named after its incarnation. Reaching
that proves that two processes share a host, and it carries descriptors. It leaves no file behind.
"""

import contextlib
import functools
import os
import queue
import secrets
import socket
import time
from collections.abc import Callable, Iterator

from tensorferry.errors import PeerLost, TensorferryError, Unavailable
from tensorferry.transfer import address as addresses
from tensorferry.transfer import auth
from tensorferry.transfer.reactor import Reactor, log
from tensorferry.transfer.wire import Message, Wire, close_on_fork

DIAL_SECONDS = 9.5
SET_UP_SECONDS = 120  # For what follows authentication, such as mapping a very large cache.
MAX_STRANGERS = 128  # Connections that have not authenticated yet. The oldest makes room.


class Open(Message, frozen=True):
    """With a key, this connection is the sibling of an earlier one."""

    key: bytes


def _local_name(incarnation: bytes) -> str:
    return f"\0tensorferry-{incarnation.hex()}"


def _reach(address: str, peer: str) -> Wire:
    try:
        return Wire(addresses.connect(address, DIAL_SECONDS), peer)
    except (OSError, UnicodeError) as error:
        raise PeerLost(f"Cannot reach {peer}: {error}.") from error


def probe(address: str, token: auth.Token) -> bool:
    """Authenticate and hang up. Returns whether the listener is on this host."""
    with contextlib.closing(_reach(address, address)) as wire:
        wire.deadline = time.monotonic() + DIAL_SECONDS
        incarnation = auth.present(wire, token)
    with contextlib.suppress(PeerLost):
        _reach(_local_name(incarnation), address).close()
        return True
    return wire.is_local


class Network:
    """A process's place among its peers. `on_peer` runs on a thread of its own for each caller.

    It returns once it has taken over the wire; if it raises, the wire is closed. A Network is made
    and closed under the reactor's lock, and dials without it.
    """

    def __init__(
        self,
        reactor: Reactor,
        token: auth.Token,
        listen: str,
        advertise: str | None,
        on_peer: Callable[[Wire], None],
    ) -> None:
        self.incarnation = secrets.token_bytes(16)
        self._reactor = reactor
        self._token = token
        self._on_peer = on_peer
        self._unfinished: set[Wire] = set()
        self._strangers: dict[Wire, None] = {}
        self._siblings: dict[bytes, queue.SimpleQueue[Wire | None]] = {}
        self._servers: list[socket.socket] = []
        self._path: str | None = None
        try:
            self._servers.append(close_on_fork(addresses.listen(listen)))
            self._path = listen if addresses.is_path(listen) else None
            self._servers.append(close_on_fork(addresses.listen(_local_name(self.incarnation))))
            self.address = addresses.advertised(self._servers[0], advertise)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise Unavailable(f"Cannot listen on {listen}: {error}.") from error
            raise
        for server in self._servers:
            self._watch(server)

    def close(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        for server in self._servers:
            self._reactor.forget(server)
            server.close()
        for wire in self._unfinished:
            wire.interrupt()
        for arrival in self._siblings.values():
            arrival.put(None)

    @contextlib.contextmanager
    def dial(self, address: str, local: bool, incarnation: bytes | None) -> Iterator[Wire]:
        """Blocks. The wire is closed if the `with` block raises, and is the caller's otherwise."""
        wire, found = self._connect(address, address, incarnation)
        if local and not wire.is_local:
            with contextlib.suppress(TensorferryError):  # The peer is on another host.
                remote, (wire, _) = wire, self._connect(_local_name(found), address, found)
                remote.close()
        with self._setting_up(wire, SET_UP_SECONDS):
            wire.open_sibling = functools.partial(self._dial_sibling, wire, found)
            wire.send(Open(b""))
            yield wire

    def _connect(self, address: str, peer: str, incarnation: bytes | None) -> tuple[Wire, bytes]:
        started = time.monotonic()
        wire = _reach(address, peer)
        with self._setting_up(wire, started + DIAL_SECONDS - time.monotonic()):
            found = auth.present(wire, self._token)
            if incarnation not in (None, found):
                raise PeerLost(f"The peer at {peer} has restarted, and what it held is gone.")
        return wire, found

    def _dial_sibling(self, first: Wire, incarnation: bytes) -> Wire:
        request = first.receive(Open)
        wire, _ = self._connect(first.peer, first.peer, incarnation)
        with self._setting_up(wire, DIAL_SECONDS):
            wire.send(request)
        return wire

    @contextlib.contextmanager
    def _setting_up(self, wire: Wire, seconds: float) -> Iterator[None]:
        """Bound the block in time, let `close` interrupt it, and close the wire if it fails."""
        wire.deadline = time.monotonic() + seconds
        try:
            with self._reactor.lock:
                if self._reactor.stopped:
                    raise PeerLost("This endpoint is closed.")
                self._unfinished.add(wire)
            yield
        except BaseException:
            wire.close()
            raise
        finally:
            wire.deadline = wire.open_sibling = None
            with self._reactor.lock:
                self._unfinished.discard(wire)
                self._strangers.pop(wire, None)

    def _watch(self, server: socket.socket) -> None:
        self._reactor.watch(server, lambda _: self._accept(server))

    def _accept(self, server: socket.socket) -> None:
        try:
            connection, origin = server.accept()
            wire = Wire(connection, origin[0] if isinstance(origin, tuple) else "this host")
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors, most likely: retrying at once would spin.
            log.warning("Cannot accept a connection: %s", error)
            self._reactor.forget(server)
            self._reactor.call_later(0.5, lambda: self._watch(server))
            return
        if len(self._strangers) >= MAX_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.interrupt()
        try:
            self._reactor.spawn("accept", lambda: self._greet(wire))
        except Unavailable as error:
            log.warning("Cannot accept a connection: %s", error)
            return wire.close()
        self._strangers[wire] = None

    def _greet(self, wire: Wire) -> None:
        try:
            with self._setting_up(wire, DIAL_SECONDS):
                auth.admit(wire, self._token, self.incarnation)
                key = wire.receive(Open).key
            if key:
                return self._hand_over_sibling(wire, key)
            with self._setting_up(wire, SET_UP_SECONDS):
                wire.open_sibling = functools.partial(self._await_sibling, wire)
                self._on_peer(wire)
        except TensorferryError as error:
            log.debug("Dropped a connection from %s: %s", wire.peer, error)

    def _hand_over_sibling(self, wire: Wire, key: bytes) -> None:
        with self._reactor.lock:
            if arrival := self._siblings.pop(key, None):
                arrival.put(wire)
            else:
                wire.close()

    def _await_sibling(self, first: Wire) -> Wire:
        key = secrets.token_bytes(16)
        arrival: queue.SimpleQueue[Wire | None] = queue.SimpleQueue()
        with self._reactor.lock:
            self._siblings[key] = arrival
        wire = None
        try:
            first.send(Open(key))
            with contextlib.suppress(queue.Empty):
                wire = arrival.get(timeout=DIAL_SECONDS)
        finally:
            with self._reactor.lock:
                self._siblings.pop(key, None)
        if wire is None:
            raise PeerLost(f"The peer at {first.peer} did not open its data connection.")
        wire.peer = first.peer
        return wire
