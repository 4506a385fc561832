"""Anonymous shared memory: it needs no room in /dev/shm, and it dies with its last user."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from tensorferry import _native
from tensorferry._native import address_of
from tensorferry.capacity import require_memory
from tensorferry.errors import Corrupt, StoreFull
from tensorferry.limits import exhausted, naming_limits
from tensorferry.net.spare_descriptors import using_spares
from tensorferry.tensors.dtypes import Array

# Linux's values, which Python 3.10 or conda's builds of Python do not name.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_FUTURE_WRITE = 0x2, 0x4, 0x10
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25


class Segment(NamedTuple):
    """Memory that this process writes and peers may map read-only."""

    fd: int  # Open for as long as `memory`, or any view of it, lives.
    memory: Array


_segments: dict[int, tuple[range, weakref.ref[Array]]] = {}  # By descriptor.
_libc = ctypes.CDLL(None, use_errno=True)


def _create_memfd() -> int:
    """conda's builds of Python have no `os.memfd_create`."""
    fd: int = _libc.memfd_create(b"tensorferry", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class Sparse:
    """Shared memory of a fixed size. Only the parts that `back` has been given take any memory."""

    def __init__(self, nbytes: int, *, peers_write: bool) -> None:
        # The mapping made here stays writable. Without `peers_write`, no later one can be.
        seals = _F_SEAL_SHRINK | _F_SEAL_GROW | (0 if peers_write else _F_SEAL_FUTURE_WRITE)
        with _allocating(nbytes), contextlib.ExitStack() as on_failure:
            self.fd = fd = _create_memfd()
            on_failure.callback(os.close, fd)
            os.ftruncate(fd, nbytes)
            self.memory = _native.map(fd, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
            fcntl.fcntl(fd, _F_ADD_SEALS, seals)
            on_failure.pop_all()
        address = address_of(self.memory)
        _segments[fd] = range(address, address + nbytes), weakref.ref(self.memory)
        weakref.finalize(self.memory, _forget, fd).atexit = False

    def back(self, offset: int, nbytes: int) -> None:
        """Allocate and map these pages now, so that using them can never raise SIGBUS."""
        using_spares(lambda: require_memory(nbytes, "of shared memory"))  # It reads /proc.
        part = self.memory[offset - offset % mmap.PAGESIZE : offset + nbytes]
        with _allocating(nbytes):
            # Huge pages speed up scattered copies and a peer's first mapping. Linux 6.1 and later
            # make them on request, from stretches that have at least one page.
            with contextlib.suppress(OSError):
                for start in range(0, len(part), _native.HUGE_PAGE):
                    _native.madvise(address_of(part) + start, 1, _MADV_POPULATE_WRITE)
                _native.madvise(address_of(part), len(part), _MADV_COLLAPSE)
            os.posix_fallocate(self.fd, offset, nbytes)
            populate(part, write=True)


def allocate(nbytes: int) -> Array:
    """Zeroed bytes, with every page allocated, which peers can map only to read."""
    require_memory(nbytes, "of shared memory")
    sparse = Sparse(nbytes, peers_write=False)
    sparse.back(0, nbytes)
    return sparse.memory


@contextlib.contextmanager
def _allocating(nbytes: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        text = f"Cannot allocate {nbytes:,} bytes of shared memory: {error}."
        raise exhausted(error) or StoreFull(text) from error


def _forget(fd: int) -> None:
    del _segments[fd]
    os.close(fd)


def find_segment(low: int, high: int) -> Segment | None:
    """The live segment that contains the addresses [low, high), whichever way they were reached."""
    for fd, (addresses, reference) in _segments.copy().items():
        if low in addresses and high <= addresses.stop and (memory := reference()) is not None:
            return Segment(fd, memory)
    return None


def check_peer_segment(fd: int, nbytes: int) -> None:
    sealed = fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK
    if not (sealed and 0 < nbytes <= os.fstat(fd).st_size):
        raise Corrupt("The peer's shared memory is smaller than it says, or could shrink.")


@naming_limits
def map_peer_segment(fd: int, nbytes: int, *, warm: bool = True) -> Array:
    """A read-only view of a peer's segment."""
    check_peer_segment(fd, nbytes)
    view = _native.map(fd, nbytes, mmap.PROT_READ, mmap.MAP_SHARED)
    view.flags.writeable = False
    if warm:
        populate(view, write=False)
    return view


def populate(view: Array, *, write: bool) -> None:
    """Fill the view's page tables. Cold ones slow a copy tenfold."""
    try:
        _native.madvise(
            address_of(view), view.nbytes, _MADV_POPULATE_WRITE if write else _MADV_POPULATE_READ
        )
    except OSError as error:
        if error.errno != errno.EINVAL:  # Before Linux 5.14 they fill on first use.
            raise
