"""Listening: authenticates each caller, and pairs sibling connections. `dial` is the other half."""

import contextlib
import functools
import os
import queue
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence

from tensorferry.errors import Exhausted, PeerLost, TensorferryError, Unavailable
from tensorferry.limits import exhausted, naming_limits
from tensorferry.net import address as addresses
from tensorferry.net import auth, socket_folder
from tensorferry.net.dial import (
    DIAL_SECONDS,
    SET_UP_SECONDS,
    Open,
    dial,
    local_name,
    refuse,
    setting_up,
)
from tensorferry.net.reactor import Reactor, log
from tensorferry.net.spare_descriptors import using_spares
from tensorferry.net.wire import Wire, close_on_fork

MAX_UNAUTHENTICATED = 128  # Connections that have not authenticated yet. The oldest makes room.
_WARNING_SECONDS = 10


class Listener:
    """Accepts and dials connections. `on_peer` runs on a thread of its own for each caller.

    It returns once it has taken over the wire; if it raises, the wire is closed. A Listener is made
    and closed under the reactor's lock, and dials without it.
    """

    @naming_limits
    def __init__(
        self,
        reactor: Reactor,
        token: auth.Token,
        listen: Sequence[str],
        advertise: str | None,
        on_peer: Callable[[Wire], None],
    ) -> None:
        self.incarnation = secrets.token_bytes(16)
        self._reactor = reactor
        self._token = token
        self._on_peer = on_peer
        self._setting_up_now: set[Wire] = set()
        self._unauthenticated: dict[Wire, None] = {}
        self._siblings: dict[bytes, queue.SimpleQueue[Wire | None]] = {}
        self._servers: list[socket.socket] = []
        self._paths: list[str] = []
        self._closed = False
        self._next_warning = 0.0
        if token.tls and not all(map(addresses.is_path, listen)):
            token.tls.listening()  # So that a wrong file is an error now.
        if folder := socket_folder.folder():
            socket_folder.remove_stale(folder)
        files = socket_folder.paths(folder, self.incarnation)
        try:
            for address in (*listen, local_name(self.incarnation), *files):
                self._servers.append(close_on_fork(addresses.listen(address)))
                self._paths += [address] if address.startswith("/") else []
            ports = [server for server in self._servers if server.family != socket.AF_UNIX]
            first = ports[0] if advertise and ports else self._servers[0]
            self.address = addresses.advertised(first, advertise)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                source = f", in {socket_folder.VARIABLE}" if address in files else ""
                raise Unavailable(f"Cannot listen on {address}{source}: {error}.") from error
            raise
        with contextlib.suppress(Exhausted):  # It can still dial, and each caller tries again.
            reactor.spares.refill()
        for server in self._servers:
            self._watch(server)

    def close(self) -> None:
        self._closed = True
        for path in self._paths:
            with contextlib.suppress(OSError):
                os.unlink(path)
        for server in self._servers:
            self._reactor.forget(server)
            server.close()
        for wire in self._setting_up_now:
            wire.interrupt()
        for arrival in self._siblings.values():
            arrival.put(None)

    def dial(
        self, address: str, local: bool, incarnation: bytes | None
    ) -> contextlib.AbstractContextManager[Wire]:
        return dial(address, self._token, local, incarnation, self._setting_up)

    @contextlib.contextmanager
    def _setting_up(self, wire: Wire, seconds: float) -> Iterator[None]:
        """As `setting_up`, and `close` can interrupt it."""
        with setting_up(wire, seconds):
            try:
                with self._reactor.lock:
                    if self._closed:
                        raise PeerLost("This side is closed.")
                    self._setting_up_now.add(wire)
                yield
            finally:
                with self._reactor.lock:
                    self._setting_up_now.discard(wire)
                    self._unauthenticated.pop(wire, None)

    def _watch(self, server: socket.socket) -> None:
        if not self._closed:
            self._reactor.watch(server, lambda _: self._accept(server))

    def _accept(self, server: socket.socket) -> None:
        try:
            connection, origin = using_spares(server.accept)
            wire = Wire(connection, origin[0] if isinstance(origin, tuple) else "this host")
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors, most likely: retrying at once would spin.
            self._warn(exhausted(error) or error)
            self._reactor.forget(server)
            self._reactor.call_later(0.5, lambda: self._watch(server))
            return
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.interrupt()
        try:
            self._reactor.spares.refill()
            self._reactor.spawn("accept", lambda: self._authenticate(wire))
        except Unavailable as error:
            self._warn(error)
            return refuse(wire, error)
        self._unauthenticated[wire] = None

    def _warn(self, error: Exception) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            log.warning("Cannot accept a connection: %s", error)

    def _authenticate(self, wire: Wire) -> None:
        try:
            with self._setting_up(wire, DIAL_SECONDS):
                auth.admit(wire, self._token, self.incarnation)
                key = wire.receive(Open).key
            if key:
                return self._hand_over_sibling(wire, key)
            with self._setting_up(wire, SET_UP_SECONDS):
                wire.open_sibling = functools.partial(self._await_sibling, wire)
                self._on_peer(wire)
        except (Exhausted, auth.CallerOfOtherProtocol, auth.UntrustedCertificate) as error:
            self._warn(error)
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
