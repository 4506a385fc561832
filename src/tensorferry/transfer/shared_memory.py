"""Anonymous shared memory: it needs no room in /dev/shm, and it dies with its last user."""

import contextlib
import errno
import fcntl
import mmap
import os
import weakref
from typing import NamedTuple

from tensorferry import _native
from tensorferry._native import address_of
from tensorferry.capacity import require_memory
from tensorferry.errors import Corrupt, StoreFull
from tensorferry.tensors.dtypes import Array

# Linux's values, which Python 3.10 does not name.
_F_SEAL_FUTURE_WRITE = 0x10
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25


class Segment(NamedTuple):
    """Memory that this process writes and peers may map read-only."""

    fd: int  # Open for as long as `memory`, or any view of it, lives.
    memory: Array


_segments: dict[int, tuple[range, weakref.ref[Array]]] = {}  # By descriptor.


def allocate(nbytes: int) -> Array:
    """Zeroed bytes with every page in place, so that using them can never raise SIGBUS."""
    require_memory(nbytes, "of shared memory")
    try:
        with contextlib.ExitStack() as on_failure:
            fd = os.memfd_create("tensorferry", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            on_failure.callback(os.close, fd)
            memory = _back(fd, nbytes)
            on_failure.pop_all()
    except OSError as error:
        raise StoreFull(f"Cannot allocate {nbytes:,} bytes of shared memory: {error}.") from error
    address = address_of(memory)
    _segments[fd] = range(address, address + nbytes), weakref.ref(memory)
    weakref.finalize(memory, _forget, fd).atexit = False
    return memory


def _back(fd: int, nbytes: int) -> Array:
    os.ftruncate(fd, nbytes)
    memory = _native.map(fd, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
    # Huge pages speed up scattered copies and a peer's first mapping. Linux 6.1 and later make them
    # on request, from stretches that have at least one page.
    for offset in range(0, nbytes, _native.HUGE_PAGE):
        os.pwrite(fd, b"\0", offset)
    with contextlib.suppress(OSError):
        _native.madvise(address_of(memory), nbytes, _MADV_COLLAPSE)
    os.posix_fallocate(fd, 0, nbytes)
    _populate(memory, _MADV_POPULATE_WRITE)
    # The mapping above stays writable. No later one can be, and the size is fixed.
    seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | _F_SEAL_FUTURE_WRITE
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return memory


def _forget(fd: int) -> None:
    del _segments[fd]
    os.close(fd)


def find_segment(low: int, high: int) -> Segment | None:
    """The live segment that contains the addresses [low, high), whichever way they were reached."""
    for fd, (addresses, reference) in _segments.copy().items():
        if low in addresses and high <= addresses.stop and (memory := reference()) is not None:
            return Segment(fd, memory)
    return None


def map_peer_segment(fd: int, nbytes: int) -> Array:
    """A read-only view of a peer's segment, with warm page tables."""
    sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    if not (sealed and 0 < nbytes <= os.fstat(fd).st_size):
        raise Corrupt("The peer's shared memory is smaller than it says, or could shrink.")
    view = _native.map(fd, nbytes, mmap.PROT_READ, mmap.MAP_SHARED)
    view.flags.writeable = False
    _populate(view, _MADV_POPULATE_READ)
    return view


def _populate(view: Array, advice: int) -> None:
    """Fill the view's page tables. Cold ones slow a copy tenfold."""
    try:
        _native.madvise(address_of(view), view.nbytes, advice)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Before Linux 5.14 they fill on first use.
            raise
