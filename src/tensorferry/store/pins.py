"""The node's view of its local clients' pin tables.

A table lasts as long as its lifeline, a socket that the client keeps open until its last view has
died, whatever becomes of its connections. Before a fork, a client sends the child's table down it.
"""

import contextlib
import os
import socket
from collections.abc import Callable

import numpy as np

from tensorferry import _native
from tensorferry.errors import Corrupt
from tensorferry.store import protocol
from tensorferry.store.arena import Unsettled
from tensorferry.transfer.plan import Numbers
from tensorferry.transfer.reactor import Reactor, log
from tensorferry.transfer.shared_memory import map_peer_segment


class PinTable:
    def __init__(self, table_fd: int, pid: int, on_end: Callable[[], None]) -> None:
        self.pid = pid
        self.on_end = on_end
        self.forks_seen = 0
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

    def add(self, fds: list[int], pid: int, on_end: Callable[[], None] = lambda: None) -> None:
        """Takes over the descriptors of a table and of its lifeline."""
        try:
            table_fd, lifeline_fd = fds
            table = PinTable(table_fd, pid, on_end)
            lifeline = socket.fromfd(lifeline_fd, socket.AF_UNIX, socket.SOCK_STREAM)
        except (OSError, ValueError) as error:
            raise Corrupt(f"Cannot use a client's pin table: {error}.") from error
        finally:
            for fd in fds:
                os.close(fd)
        self.tables.add(table)
        self._reactor.watch(lifeline, lambda _: self._listen(table, lifeline))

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
                raise Unsettled
        return offsets

    def reads(self) -> list[int]:
        totals: list[int] = sum((t.reads() for t in self.tables), self._past_reads).tolist()
        return totals

    def _listen(self, table: PinTable, lifeline: socket.socket) -> None:
        data = b""
        try:
            with contextlib.suppress(ConnectionError):
                data, fds, _, _ = socket.recv_fds(lifeline, 1, 2)
        except BlockingIOError:
            return
        if data:
            table.forks_seen += 1
            try:
                self.add(fds, table.pid)
            except Corrupt as error:
                log.error("A forked client's views are not protected. %s", error)
            return
        self._reactor.forget(lifeline)
        lifeline.close()
        self.tables.remove(table)
        self._past_reads += table.reads()
        table.on_end()
