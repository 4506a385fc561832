"""Ways to bring a process to its own limits. Nothing here touches a setting of the host."""

import contextlib
import ctypes
import mmap
import os
import pathlib
import resource

import pytest

_MOST_MAPPINGS = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_ssize_t] * 6
_libc.mprotect.argtypes = [ctypes.c_ssize_t] * 3
_libc.munmap.argtypes = [ctypes.c_ssize_t] * 2

# What an error must say for each: the limit, and the remedy.
NAMES = {
    "descriptors": "RLIMIT_NOFILE.*ulimit -n",
    "mappings": r"vm\.max_map_count.*sysctl",
    "address space": "RLIMIT_AS.*ulimit -v",
}
MAPPINGS = pytest.param(
    "mappings",
    marks=pytest.mark.skipif(
        _MOST_MAPPINGS > 1 << 20, reason="this host allows too many mappings to use them up"
    ),
)
LIMITS = ["descriptors", MAPPINGS, "address space"]


def out_of(limit, left=0):
    """A block in which this process has just `left` more: descriptors, mappings, or MiB."""
    use_up = {"descriptors": _descriptors, "mappings": _mappings, "address space": _address_space}
    return use_up[limit](left)


@contextlib.contextmanager
def lowered(limit, soft, pid=0):
    before = resource.prlimit(pid, limit)
    resource.prlimit(pid, limit, (soft, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, limit, before)


def without_descriptors(pid, soft=None):
    """A block in which another process can open nothing until it closes something."""
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    lowest_free = min(set(range(len(used) + 1)) - used)
    return lowered(resource.RLIMIT_NOFILE, lowest_free if soft is None else soft, pid)


def without_address_space(pid, left=0):
    pages = int(pathlib.Path(f"/proc/{pid or 'self'}/statm").read_text().split()[0])
    return lowered(resource.RLIMIT_AS, pages * mmap.PAGESIZE + (left << 20), pid)


def _address_space(left):
    return without_address_space(0, left + 1)  # The interpreter needs a little.


@contextlib.contextmanager
def _descriptors(left):
    taken = []
    with lowered(resource.RLIMIT_NOFILE, max(map(int, os.listdir("/proc/self/fd"))) + 64):
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(left):
            os.close(taken.pop())
        try:
            yield
        finally:
            for fd in taken:
                os.close(fd)


@contextlib.contextmanager
def _mappings(left):
    """Alternate pages of one stretch get another protection, so that each is a mapping."""
    page, flags = mmap.PAGESIZE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS
    heap = [bytearray(100_000) for _ in range(64)]  # Leaves the interpreter some free memory.
    del heap[::2]
    singles = [_libc.mmap(0, page, 0, flags, -1, 0) for _ in range(left)]
    nbytes = (_MOST_MAPPINGS + 2) * page
    start = _libc.mmap(0, nbytes, 0, flags, -1, 0)
    for address in range(start + page, start + nbytes, 2 * page):
        if _libc.mprotect(address, page, mmap.PROT_READ):
            break
    while (address := _libc.mmap(0, page, 0, flags, -1, 0)) != -1:
        singles.append(address)
    for _ in range(left):
        _libc.munmap(singles.pop(), page)
    try:
        yield
    finally:
        _libc.munmap(start, nbytes)
        for address in singles:
            _libc.munmap(address, page)
