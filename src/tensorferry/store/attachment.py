"""A local client's share of the node's memory, and the table that publishes its pins.

Every Pin refers to its Attachment, so the mappings and the lifeline last until the last view dies.
"""

import contextlib
import mmap
import os
import socket
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from tensorferry import _native
from tensorferry.store import protocol
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.reactor import log
from tensorferry.transfer.shared_memory import Sparse, map_peer_segment, populate
from tensorferry.transfer.wire import Wire

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_POPULATE_FROM = 1 << 20


class _Table:
    """A pin table and its lifeline. `handles` are the node's ends, to be sent and then closed."""

    def __init__(self) -> None:
        self._sparse = Sparse(protocol.PIN_TABLE_BYTES, peers_write=False)
        self.words = self._sparse.memory.view(np.int64)
        self.lifeline, self.far_end = socket.socketpair()
        self.handles = [self._sparse.fd, self.far_end.fileno()]
        self.lifeline.settimeout(5)
        weakref.finalize(self, self.lifeline.close).atexit = False


class Attachment:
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
        self._drafts: dict[int, Array] = {}
        with self._table.far_end:
            self.lookup = _native.Lookup(
                self._index, self.writable, self._readable, self._table.words
            )
            wire.send_fds(self._table.handles)
        with _forking:
            _attachments.add(self)

    def write(self, source: _native.Walk, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """Copy into space that is reserved for this client."""
        if source.nbytes >= _POPULATE_FROM:
            self.warm(offsets, sizes)
        _native.copy(source, _native.Walk.extents(self.writable, offsets, sizes), _native.Gate())

    def warm(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """Fill the page tables of reserved space at once, if it lies together."""
        if (span := max(offsets) - min(offsets)) < sum(sizes):
            start = min(offsets) - min(offsets) % mmap.PAGESIZE
            populate(self.writable[start : min(offsets) + span + sizes[-1]], write=True)

    def map_privately(self, pin: _native.Pin) -> Array:
        """A copy-on-write view of the value, which keeps it pinned."""
        return self._map(pin, mmap.MAP_PRIVATE | _native.MAP_NORESERVE)

    def map_draft(self, pin: _native.Pin) -> Array:
        """A view that writes to reserved space, until `seal` is called."""
        draft = self._map(pin, mmap.MAP_SHARED)
        self._drafts[pin.offset] = draft
        return draft

    def seal(self, offset: int) -> None:
        """From now on, writes through the draft's views stay in this process."""
        if offset in self._drafts:
            _native.remap_privately(self._drafts[offset], self._arena_fd, offset)
            del self._drafts[offset]

    def _map(self, pin: _native.Pin, flags: int) -> Array:
        skip = pin.offset % mmap.PAGESIZE
        nbytes = skip + pin.nbytes
        return _native.map(self._arena_fd, nbytes, _READ_WRITE, flags, pin.offset - skip, pin)[
            skip:
        ]

    def _before_fork(self) -> None:
        """From here until the child has filled in its table, the node frees nothing."""
        if not self.lookup.usable():
            return
        forks = self._table.words[protocol.PINS_FORKS :][:1]
        forks += 1
        _native.fence()
        try:
            self._childs_table = table = _Table()
            with table.far_end:
                socket.send_fds(self._table.lifeline, [b"\0"], table.handles)
        except (OSError, MemoryError, KeyboardInterrupt) as error:
            forks -= 1
            log.warning("A forked child's tensors from the store are not protected: %s", error)

    def _after_fork_in_child(self) -> None:
        for offset in list(self._drafts):
            self.seal(offset)
        if table := self._childs_table:
            self.lookup.rehome(table.words)
        self._table.lifeline.close()
        self._table, self._childs_table = table or self._table, None


_attachments: weakref.WeakSet[Attachment] = weakref.WeakSet()
_forking = threading.RLock()


def _before_fork() -> None:
    _forking.acquire()
    for attachment in _attachments:
        attachment._before_fork()


def _after_fork_in_parent() -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(_forking.release)
        for attachment in _attachments:
            attachment._childs_table = None


def _after_fork_in_child() -> None:
    global _forking
    _forking = threading.RLock()
    for attachment in _attachments:
        attachment._after_fork_in_child()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
