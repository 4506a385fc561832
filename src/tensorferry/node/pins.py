"""The node's view of its local clients' pin tables.

A table lasts as long as its *liveness socket*, which the client keeps open until its last view has
died, whatever becomes of its connections. Before a fork, a client sends the child's table on it.
A client that could not do so shares its table with the child, and later sends one for itself.
"""

import contextlib
import os
import socket
from collections.abc import Callable

import numpy as np

from tensorferry import _native
from tensorferry.errors import Corrupt, Exhausted
from tensorferry.limits import naming_limits
from tensorferry.net.reactor import Reactor, log
from tensorferry.net.spare_descriptors import using_spares
from tensorferry.net.wire import receive_with_fds
from tensorferry.node.arena import ForkInProgress
from tensorferry.store import protocol
from tensorferry.store.protocol import OWN_TABLE
from tensorferry.transfer.plan import Numbers
from tensorferry.transfer.shared_memory import map_peer_segment

_RETRY_SECONDS = 0.1


class PinTable:
    def __init__(self, table_fd: int, pid: int, on_end: Callable[[], None]) -> None:
        self.pid = pid
        self.on_end = on_end
        self.forks_seen = 0
        self.obstacle = ""  # Why the node cannot take in the next table that this client sent.
        self.words = map_peer_segment(table_fd, protocol.PIN_TABLE_BYTES, warm=False).view(np.int64)

    def pins(self) -> Numbers:
        """Rows of (offset, size)."""
        used = max(0, int(self.words[protocol.PINS_USED]))
        slots = self.words[protocol.PINS_START :][: 2 * used].reshape(-1, 2).copy()
        return slots[slots[:, 1] > 0]

    def reads(self) -> Numbers:
        """Values and bytes that the client has read without asking the node."""
        return self.words[protocol.PINS_READS : protocol.PINS_READ_BYTES + 1]


class PinTables:
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self.tables: set[PinTable] = set()
        self._past_reads = np.zeros(2, np.int64)

    def add(self, fds: list[int], pid: int, on_end: Callable[[], None]) -> None:
        """Takes over the descriptors of a table and of its liveness socket."""
        try:
            table_fd, liveness_fd = fds
            table = PinTable(table_fd, pid, on_end)
            liveness_socket = socket.socket(fileno=liveness_fd)
            fds = [table_fd]
        except Exhausted:
            raise
        except (OSError, ValueError) as error:
            raise Corrupt(f"Cannot use a client's pin table: {error}.") from error
        finally:
            for fd in fds:
                os.close(fd)
        self._watch(table, liveness_socket)
        self.tables.add(table)
        with contextlib.suppress(OSError):  # The client has gone already.
            liveness_socket.send(OWN_TABLE, socket.MSG_NOSIGNAL)

    def offsets(self) -> list[int]:
        offsets: list[int] = []
        for table in self.tables:
            ready = table.words[protocol.PINS_READY]
            _native.fence()
            if table.words[protocol.PINS_USED]:
                offsets += table.pins()[:, 0].tolist()
            _native.fence()
            # Looked at last: a parent counts a fork before it can drop what its child inherits.
            if not ready or table.words[protocol.PINS_FORKS] > table.forks_seen:
                raise ForkInProgress(table.obstacle)
        return offsets

    def reads(self) -> list[int]:
        totals: list[int] = sum((t.reads() for t in self.tables), self._past_reads).tolist()
        return totals

    def _watch(self, table: PinTable, liveness_socket: socket.socket) -> None:
        self._reactor.watch(liveness_socket, lambda _: self._listen(table, liveness_socket))

    def _listen(self, table: PinTable, liveness_socket: socket.socket) -> None:
        try:
            if not self._take_table(table, liveness_socket):
                self._end(table, liveness_socket)
        except BlockingIOError:
            pass
        except Exhausted as error:
            if not table.obstacle:
                log.warning("No space can be freed until a forked client is taken in. %s", error)
            table.obstacle = str(error)
            self._reactor.forget(liveness_socket)
            self._reactor.call_later(_RETRY_SECONDS, lambda: self._watch(table, liveness_socket))

    @naming_limits
    def _take_table(self, sender: PinTable, liveness_socket: socket.socket) -> bool:
        """False if the socket has closed. A table that finds no room stays in its queue."""
        try:
            kind, fds = using_spares(lambda: receive_with_fds(liveness_socket, 2, socket.MSG_PEEK))
        except ConnectionError:
            return False
        if not kind:
            return False
        try:
            self.add(fds, sender.pid, sender.on_end if kind == OWN_TABLE else _nothing)
        except Corrupt as error:
            log.error("A forked client's views are not protected. %s", error)
        else:
            if kind == OWN_TABLE:
                sender.on_end = _nothing
        liveness_socket.recv(1)
        sender.forks_seen += 1
        sender.obstacle = ""
        return True

    def _end(self, table: PinTable, liveness_socket: socket.socket) -> None:
        self._reactor.forget(liveness_socket)
        liveness_socket.close()
        self.tables.remove(table)
        self._past_reads += table.reads()
        table.on_end()


def _nothing() -> None:
    pass
