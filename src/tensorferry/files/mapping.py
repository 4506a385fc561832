"""Opening and mapping a file."""

import contextlib
import mmap
import os
import stat
from typing import BinaryIO

import numpy as np

from tensorferry import _native
from tensorferry.limits import naming_limits
from tensorferry.tensors.dtypes import Array

PathLike = str | os.PathLike[str]


@naming_limits
def open_regular(path: str) -> BinaryIO:
    """Opening a pipe would wait for a writer, and neither it nor a device can be mapped."""
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # `open` has its own error for a folder.
        raise ValueError(f"{path} is not a regular file.")
    return open(path, "rb")


def file_size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


@naming_limits
def map_private(file: BinaryIO, nbytes: int) -> Array:
    """The file's first bytes. Writes stay in this process, and the file may then be closed."""
    if not nbytes:
        return np.empty(0, np.uint8)
    flags = mmap.MAP_PRIVATE | _native.MAP_NORESERVE  # Lets the file be larger than memory.
    try:
        return _native.map(file.fileno(), nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags)
    except OSError as error:
        raise OSError(error.errno, f"Cannot map the file: {error.strerror}", file.name) from None


def map_for_streaming(file: BinaryIO, nbytes: int) -> Array:
    """As `map_private`, for bytes that will be read in long runs. This reads none of them."""
    memory = map_private(file, nbytes)
    with contextlib.suppress(OSError):  # They are only hints.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)  # Doubles the read-ahead.
        # A fault then reads its huge page and starts on the next, whatever the device's setting.
        _native.madvise(_native.address_of(memory), nbytes, mmap.MADV_HUGEPAGE)
    return memory
