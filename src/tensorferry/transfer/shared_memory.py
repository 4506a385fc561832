"""Anonymous shared memory: it needs no room in /dev/shm, and it dies with its last user."""

import errno
import fcntl
import mmap
import os
import weakref

import numpy as np

from tensorferry import _native
from tensorferry.errors import Corrupt, StoreFull
from tensorferry.tensors.dlpack import address_of
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.capacity import available_memory

# Linux's values, which Python 3.10 does not name.
_F_SEAL_FUTURE_WRITE = 0x10
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23


class Segment(mmap.mmap):
    """Memory that this process writes and peers may map read-only. Its views keep it alive."""

    fd: int
    address: int


_segments: dict[int, weakref.ref[Segment]] = {}


def allocate(nbytes: int) -> Segment:
    """Zeroed memory with every page in place, so that using it can never raise SIGBUS."""
    room, limit = available_memory()
    if nbytes > room:
        raise StoreFull(
            f"Cannot allocate {nbytes:,} bytes of shared memory: {limit} leaves {room:,}."
        )
    fd = os.memfd_create("tensorferry", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.posix_fallocate(fd, 0, nbytes)
        segment = Segment(fd, nbytes)
        # The mapping above stays writable. No later one can be, and the size is fixed.
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | _F_SEAL_FUTURE_WRITE
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    except OSError as error:
        os.close(fd)
        raise StoreFull(f"Cannot allocate {nbytes:,} bytes of shared memory: {error}.") from error
    segment.fd = fd
    segment.address = _populate(np.frombuffer(segment, np.uint8), _MADV_POPULATE_WRITE)
    _segments[fd] = weakref.ref(segment)
    weakref.finalize(segment, _forget, fd).atexit = False
    return segment


def _forget(fd: int) -> None:
    del _segments[fd]
    os.close(fd)


def find_segment(low: int, high: int) -> Segment | None:
    """The live segment that contains the addresses [low, high), whichever way they were reached."""
    for reference in _segments.copy().values():
        segment = reference()
        if segment is not None and segment.address <= low <= high <= segment.address + len(segment):
            return segment
    return None


def map_peer_segment(fd: int, nbytes: int) -> Array:
    """A read-only view of a peer's segment, with warm page tables."""
    if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
        raise Corrupt("The peer's shared memory could shrink while it is being read.")
    view = np.frombuffer(mmap.mmap(fd, nbytes, prot=mmap.PROT_READ), np.uint8)
    _populate(view, _MADV_POPULATE_READ)
    return view


def _populate(view: Array, advice: int) -> int:
    """Fill the view's page tables, and return its address. Cold ones slow a copy tenfold."""
    address = address_of(view)
    try:
        _native.madvise(address, view.nbytes, advice)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Before Linux 5.14 they fill on first use.
            raise
    return address
