"""A local client's share of the node's memory, and the table that publishes its pins.

The node honours a table until its liveness socket closes. Every Pin refers to its ArenaMap, so the
mappings and that socket last until the last view dies.

A forked child gets a table of its own. If there are no descriptors or mappings for that, it shares
its parent's: it keeps the socket open, and the parent leaves the pins of that moment in place.
"""

import contextlib
import mmap
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from tensorferry import _native
from tensorferry.limits import naming_limits
from tensorferry.net.wire import Wire, send_with_fds
from tensorferry.store import protocol
from tensorferry.store.protocol import CHILDS_TABLE, OWN_TABLE
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.shared_memory import Sparse, map_peer_segment, populate

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PRIVATE = mmap.MAP_PRIVATE | _native.MAP_NORESERVE
_POPULATE_FROM = 1 << 20
_RETRY_SECONDS = 0.25


class _Table:
    """A pin table and its liveness socket. `handles` are for the node, to be sent and closed."""

    def __init__(self) -> None:
        self._sparse = Sparse(protocol.PIN_TABLE_BYTES, peers_write=False)
        self.words = self._sparse.memory.view(np.int64)
        self.liveness_socket, self.node_end = socket.socketpair()
        self.handles = [self._sparse.fd, self.node_end.fileno()]
        self.liveness_socket.setblocking(False)
        self.shared = False  # With a forked child.
        weakref.finalize(self, self.liveness_socket.close).atexit = False


class ArenaMap:
    @naming_limits
    def __init__(self, wire: Wire, capacity: int) -> None:
        self._arena_fd, index_fd = wire.receive_fds(2)
        weakref.finalize(self, os.close, self._arena_fd).atexit = False
        try:
            self._index = map_peer_segment(index_fd, protocol.INDEX_BYTES, warm=False)
        finally:
            os.close(index_fd)
        # Views come from a mapping of their own, through which nothing can write.
        self._readable = map_peer_segment(self._arena_fd, capacity, warm=False)
        self.writable = _native.map(self._arena_fd, capacity, _READ_WRITE, mmap.MAP_SHARED)
        self._table = _Table()
        self._childs_table: _Table | None = None
        self._next_move = 0.0
        self._drafts: dict[int, Array] = {}
        with self._table.node_end:
            self.lookup = _native.Lookup(
                self._index, self.writable, self._readable, self._table.words
            )
            wire.send_fds(self._table.handles)
        with _forking:
            _arena_maps.add(self)

    def write(self, source: _native.Walk, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """Copy into space that is reserved for this client."""
        if source.nbytes >= _POPULATE_FROM:
            self.warm(offsets, sizes)
        _native.copy(source, _native.Walk.extents(self.writable, offsets, sizes), _native.Gate())

    def warm(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """Fill the page tables of reserved space at once, if it lies together."""
        low, high = min(offsets), max(offsets)
        if high - low < sum(sizes):
            populate(self.writable[low - low % mmap.PAGESIZE : high + sizes[-1]], write=True)

    def map_privately(self, pin: _native.Pin) -> Array:
        """A copy-on-write view of the value, which keeps it pinned."""
        return self._map(pin, _PRIVATE, 0, pin.nbytes)

    def map_part(self, pin: _native.Pin, start: int, nbytes: int) -> Array:
        """As `map_privately`, of some of the value's bytes."""
        return self._map(pin, _PRIVATE, start, nbytes)

    def map_stretch(self, offset: int, nbytes: int) -> Array:
        """A copy-on-write view of the arena that pins nothing. It stops at the arena's end."""
        nbytes = min(nbytes, len(self.writable) - offset)
        return _native.map(self._arena_fd, nbytes, _READ_WRITE, _PRIVATE, offset)

    def map_draft(self, pin: _native.Pin) -> Array:
        """A view that writes to reserved space, until `seal` is called."""
        draft = self._map(pin, mmap.MAP_SHARED, 0, pin.nbytes)
        self._drafts[pin.offset] = draft
        return draft

    def seal(self, offsets: Iterable[int]) -> None:
        """From now on, no write through these drafts reaches the store, even if this raises."""
        failure = None
        for offset in offsets:
            if (draft := self._drafts.get(offset)) is not None:
                try:
                    _native.remap_privately(draft, self._arena_fd, offset)
                except OSError as error:
                    failure = error.args
                del self._drafts[offset]
        if failure:
            with naming_limits:
                raise OSError(*failure)

    def leave_shared_table(self) -> None:
        """Move to a new table if there is room now, so that the old one ends with the children."""
        if not self._table.shared or time.monotonic() < self._next_move:
            return
        self._next_move = time.monotonic() + _RETRY_SECONDS
        with _forking, contextlib.suppress(OSError, MemoryError):
            old = self._table
            if old.shared and old.liveness_socket.recv(1, socket.MSG_PEEK) == OWN_TABLE:
                self._table = self._send_table(OWN_TABLE)
                self.lookup.switch_table(self._table.words)
                _native.fence()
                old.words[protocol.PINS_USED] = old.words[protocol.PINS_KEPT]

    @naming_limits
    def _map(self, pin: _native.Pin, flags: int, start: int, nbytes: int) -> Array:
        page, skip = divmod(pin.offset + start, mmap.PAGESIZE)
        offset = page * mmap.PAGESIZE
        return _native.map(self._arena_fd, skip + nbytes, _READ_WRITE, flags, offset, pin)[skip:]

    def _send_table(self, kind: bytes) -> _Table:
        """From here until the new table has been filled in, the node frees nothing."""
        table = _Table()
        with table.node_end:
            send_with_fds(self._table.liveness_socket, kind, table.handles)
        self._table.words[protocol.PINS_FORKS] += 1
        _native.fence()
        return table

    def _before_fork(self) -> None:
        if not self.lookup.usable():
            return
        try:
            self._childs_table = self._send_table(CHILDS_TABLE)
        except BaseException:  # noqa: BLE001 - The fork goes ahead whatever is raised here.
            self._table.shared = True
            self._table.words[protocol.PINS_KEPT] = (
                protocol.PIN_TABLE_BYTES
            )  # Other threads still pin.

    def _after_fork_in_parent(self) -> None:
        self._childs_table = None
        words = self._table.words
        if self._table.shared and words[protocol.PINS_KEPT] > words[protocol.PINS_USED]:
            words[protocol.PINS_KEPT] = words[protocol.PINS_USED]

    def _after_fork_in_child(self) -> None:
        self._table.shared = False  # Its header is for the parent to write.
        if table := self._childs_table:
            self.lookup.switch_table(table.words)
            self._table.liveness_socket.close()
            self._table, self._childs_table = table, None
        with contextlib.suppress(OSError):
            self.seal(list(self._drafts))


_arena_maps: weakref.WeakSet[ArenaMap] = weakref.WeakSet()
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    for arena_map in _arena_maps:
        arena_map._before_fork()


def _after_fork_in_parent() -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(_forking.release)
        for arena_map in _arena_maps:
            arena_map._after_fork_in_parent()


def _after_fork_in_child() -> None:
    global _forking
    _forking = threading.RLock()
    for arena_map in _arena_maps:
        arena_map._after_fork_in_child()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
