"""A client's connections to one incarnation of a node, from one process."""

import asyncio
import contextlib
import os
import threading
from typing import NamedTuple

from tensorferry.errors import Aborted, PeerLost, Unavailable
from tensorferry.store import protocol
from tensorferry.store.attachment import Attachment
from tensorferry.store.line import AsyncLine, Line
from tensorferry.store.streams import Streams
from tensorferry.transfer.auth import Token
from tensorferry.transfer.dial import dial
from tensorferry.transfer.session import Choice
from tensorferry.transfer.transports.base import OTHER_HOST
from tensorferry.transfer.transports.rdma import Rdma

_MAX_IDLE = 16


class Target(NamedTuple):
    address: str
    token: Token
    transport: str | None
    may_share: bool = True  # Whether to map the node's memory, if it is on this host.


class Session:
    """Thread-safe. Each blocking call has a line to itself, so one that waits holds up no other."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.attachment: Attachment | None = None
        self.has_more = False  # Whether the node may have keys that its index lacks.
        self.alone = True  # In a cluster, the index is to be trusted only for odd versions.
        self.nearby: Session | None = None  # The caller's own node, if this is another.
        self.choice = Choice("shm", {}, final=True)  # How the latest line reads payloads.
        self._rdma = Rdma()
        self.pid = os.getpid()
        self._attached: protocol.Attached | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._lines: set[Line] = set()
        self._idle: list[Line] = []
        self._loops: dict[asyncio.AbstractEventLoop, asyncio.Future[AsyncLine]] = {}
        self.give_back(self._dial())

    def usable(self) -> bool:
        """A remote session always is: each of its lines stands alone, and is replaced if lost."""
        attachment = self.attachment
        return self.pid == os.getpid() and (attachment is None or attachment.lookup.usable())

    def borrow(self) -> Line:
        if self.pid != os.getpid():
            raise Aborted("This call was begun by the parent process.")
        while True:
            try:
                line = self._idle.pop()
            except IndexError:
                return self._dial()
            if not (line.streams and line.is_stale()):
                return line
            self.drop(line)

    def give_back(self, line: Line) -> None:
        with self._lock:
            if not (line.broken or self._closed or len(self._idle) >= _MAX_IDLE):
                return self._idle.append(line)
        self.drop(line)

    async def async_line(self) -> AsyncLine:
        loop = asyncio.get_running_loop()
        opening = self._loops.get(loop)
        if opening is None or (opening.done() and not _is_open(opening)):
            self._drop_unused_async_lines()
            opening = self._loops[loop] = loop.create_task(self._open_async())
        return opening.result() if opening.done() else await asyncio.shield(opening)

    def close(self) -> None:
        """Calls that are under way fail, and close their own lines."""
        if self.pid != os.getpid():
            return
        with self._lock:
            self._closed = True
            lines = list(self._lines)
        for line in lines:
            line.interrupt()
        with contextlib.suppress(IndexError):
            while True:
                self.drop(self._idle.pop())
        self._drop_unused_async_lines()

    async def _open_async(self) -> AsyncLine:
        loop = asyncio.get_running_loop()
        return AsyncLine(await loop.run_in_executor(None, self._dial))

    def _drop_unused_async_lines(self) -> None:
        for loop, opening in list(self._loops.items()):
            finished = loop.is_closed() or (opening.done() and not _is_open(opening))
            if finished and self._loops.pop(loop, None) is not None and _succeeded(opening):
                self.drop(opening.result().line)

    def drop(self, line: Line) -> None:
        with self._lock:
            self._lines.discard(line)
        line.close()

    def _dial(self) -> Line:
        address, token, transport, may_share = self.target
        joined = self._attached if self.attachment else None
        is_first = may_share and self._attached is None
        want_local = bool(joined) or (is_first and transport in (None, "shm"))
        with (
            dial(address, token, want_local, joined.incarnation if joined else None) as wire,
            contextlib.ExitStack() as on_failure,
        ):
            local = want_local and wire.is_local
            if not local and (joined or transport == "shm"):
                raise Unavailable(f"Cannot use transport 'shm': {OTHER_HOST}.")
            wire.send(protocol.Attach(local, joined.session if joined else None, self.pid))
            attached = wire.receive(protocol.Attached)
            attachment = Attachment(wire, attached.capacity) if local and not joined else None
            streams = None if local else Streams(wire, transport, self._rdma)
            if streams:
                on_failure.callback(streams.close)
            hold = wire.receive(protocol.Ready).hold
            if streams:
                streams.hold, self.choice = hold, streams.choice
            wire.watch_liveness()
            line = Line(wire, streams)
            with self._lock:
                if self._closed:
                    raise PeerLost("The store was closed.")
                self._lines.add(line)
                self._attached, self.alone = attached, not attached.clustered
                self.has_more = attached.has_disk or attached.clustered
                self.attachment = self.attachment or attachment
            on_failure.pop_all()
        return line


def _succeeded(opening: asyncio.Future[AsyncLine]) -> bool:
    return opening.done() and not opening.cancelled() and not opening.exception()


def _is_open(opening: asyncio.Future[AsyncLine]) -> bool:
    return _succeeded(opening) and not opening.result().error
