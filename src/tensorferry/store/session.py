"""A client's connections to one incarnation of a node, from one process."""

import asyncio
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tensorferry.errors import Aborted, PeerLost, Unavailable
from tensorferry.lifetime import Origin
from tensorferry.limits import naming_limits
from tensorferry.net.asynchronous import AsyncConnection
from tensorferry.net.auth import Token
from tensorferry.net.blocking import BlockingConnection
from tensorferry.net.connection import Connection
from tensorferry.net.dial import dial
from tensorferry.net.pool import Pool, Slot
from tensorferry.net.reconnect import Reconnector
from tensorferry.net.wire import Message
from tensorferry.store import protocol
from tensorferry.store.arena_map import ArenaMap
from tensorferry.store.streams import Streams
from tensorferry.transfer.ends import Choice
from tensorferry.transfer.transports.base import OTHER_HOST
from tensorferry.transfer.transports.rdma import Rdma

IO_TIMEOUT = 30

Blocking = BlockingConnection[Streams]
Async = AsyncConnection[Streams]
_C = TypeVar("_C", Blocking, Async)
_closed = functools.partial(PeerLost, "The store was closed, or its node has restarted.")


class Target(NamedTuple):
    address: str
    token: Token
    transport: str | None
    io_timeout: float | None = IO_TIMEOUT
    may_share: bool = True  # Whether to map the node's memory, if it is on this host.


class Session:
    """Thread-safe. Its threads share a few connections, and each loop's tasks share one."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.arena_map: ArenaMap | None = None
        self.has_more = False  # Whether the node may have keys that its index lacks.
        self.alone = True  # In a cluster, the index is to be trusted only for odd versions.
        self.nearby: Session | None = None  # The caller's own node, if this is another.
        self.origin = Origin()
        self._rdma = Rdma()
        self._choice = Choice("shm", {}, final=True)
        self._latest_streams: Callable[[], Streams | None] = lambda: None
        self._attached: protocol.Attached | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._connections: weakref.WeakSet[Connection[Streams]] = weakref.WeakSet()
        # By the node's incarnation, since the numbers in them mean something else to another.
        self._unsent_releases: dict[bytes, set[protocol.Release]] = {}
        self._pool = Pool(self.connect, _closed)
        self._loops: dict[asyncio.AbstractEventLoop, Reconnector[Async]] = {}
        try:
            slot = self.enter()
            slot.get()
            slot.leave()
        except BaseException:
            self.close()
            raise

    @property
    def choice(self) -> Choice:
        """How the latest connection reads payloads."""
        streams = self._latest_streams()
        return streams.choice if streams else self._choice

    def usable(self) -> bool:
        """A remote session always is: each of its connections stands alone, and is replaced."""
        arena_map = self.arena_map
        return self.origin.is_here() and (arena_map is None or arena_map.lookup.usable())

    def connect(self) -> Blocking:
        """A new connection, which is the caller's until either it or the session is closed."""
        return self._dial(BlockingConnection)

    def enter(self) -> Slot[Blocking]:
        """See `Pool.enter`."""
        self._before_call()
        return self._pool.enter()

    async def loop_connection(self) -> Async:
        self._before_call()
        loop = asyncio.get_running_loop()
        if (reconnector := self._loops.get(loop)) is None:
            for ended in [each for each in list(self._loops) if each.is_closed()]:
                if unused := self._loops.pop(ended, None):
                    unused.close()
            connect = functools.partial(self._dial, AsyncConnection)
            reconnector = self._loops[loop] = Reconnector(connect, _closed)
        return reconnector.ready() or await reconnector.get_async()

    def release_later(self, release: protocol.Release) -> None:
        """Send it on the next new connection: what a local call holds outlasts its own.

        One that is open already could overtake the request that the release is to undo.
        """
        if self.arena_map and self._attached:
            self._unsent_releases[self._attached.incarnation].add(release)

    def close(self) -> None:
        """Calls that are under way fail."""
        if self.origin.is_here():
            with self._lock:
                self._closed = True
                connections = list(self._connections)
            for connection in connections:
                connection.close(_closed())
        # Both refer to this session, whose mappings must not wait for the garbage collector.
        self._pool.clear()
        self._loops.clear()

    def _before_call(self) -> None:
        if not self.origin.is_here():
            raise Aborted("This call was begun by the parent process.")
        if self._closed:
            raise _closed()
        if self.arena_map:
            self.arena_map.leave_shared_table()

    @naming_limits
    def _dial(self, kind: type[_C]) -> _C:
        address, token, transport, io_timeout, may_share = self.target
        joined = self._attached if self.arena_map else None
        is_first = may_share and self._attached is None
        want_local = bool(joined) or (is_first and transport in (None, "shm"))
        incarnation = joined.incarnation if joined else None
        with (
            dial(address, token, want_local, incarnation, io_timeout=io_timeout) as wire,
            contextlib.ExitStack() as on_failure,
        ):
            local = want_local and wire.is_local
            if not local and (joined or transport == "shm"):
                raise Unavailable(f"Cannot use transport 'shm': {OTHER_HOST}.")
            wire.send(protocol.Attach(local, joined.session if joined else None, self.origin.pid))
            attached = wire.receive(protocol.Attached)
            arena_map = ArenaMap(wire, attached.capacity) if local and not joined else None
            streams = None if local else Streams(wire, transport, self._rdma)
            if streams:
                on_failure.callback(streams.close)
            hold = wire.receive(protocol.Ready).hold
            if streams:
                streams.hold, self._choice = hold, streams.choice
                self._latest_streams = weakref.ref(streams)
            releases = self._unsent_releases.setdefault(attached.incarnation, set())
            for release in list(releases):
                wire.send(release)
                releases.discard(release)
            on_unsent = functools.partial(_keep_release, releases)
            connection = kind(wire, protocol.Reply, streams, on_unsent)
            with self._lock:
                if self._closed:
                    raise _closed()
                self._connections.add(connection)
                self._attached, self.alone = attached, not attached.clustered
                self.has_more = attached.has_disk or attached.clustered
                self.arena_map = self.arena_map or arena_map
            on_failure.pop_all()
        return connection


def _keep_release(releases: set[protocol.Release], message: Message) -> None:
    if isinstance(message, protocol.Release):
        releases.add(message)
