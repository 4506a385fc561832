"""The C++ part. Calls that move bytes release the GIL, and raise OSError for a failed syscall."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Numbers = NDArray[np.int64]

HUGE_PAGE: int
MAP_NORESERVE: int

class Walk:
    """One side of a plan, resolved to addresses. It does not keep that memory alive."""

    def __init__(
        self,
        regions: _Numbers,
        pieces: Sequence[tuple[_Numbers, _Numbers, _Numbers, Sequence[tuple[int, int]], int]],
        /,
    ) -> None:
        """`regions` has rows of (address, size). ValueError if a piece lies outside its own."""
    @property
    def nbytes(self) -> int: ...
    def spans(self) -> list[tuple[int, int]]:
        """Each contiguous (address, size), in order, with adjacent pieces merged."""

class Gate:
    """Every write to a destination passes through its gate."""

    def close(self) -> None:
        """After this returns, no write is running and none will start. Never waits for a peer."""
    @property
    def closed(self) -> bool: ...

def copy(source: Walk, destination: Walk, gate: Gate, portable: bool = False) -> None: ...
def read_process(pid: int, source: Walk, destination: Walk, gate: Gate, /) -> None: ...
def send(socket: int, source: Walk, /) -> None: ...
def receive(socket: int, destination: Walk, gate: Gate, /) -> None: ...
def copy_threads() -> int: ...
def has_streaming_stores() -> bool: ...
def fence() -> None: ...
def map(fd: int, nbytes: int, protection: int, flags: int, /) -> NDArray[np.uint8]:
    """The start of a file, aligned to HUGE_PAGE. It is unmapped when its last view dies."""

def madvise(address: int, nbytes: int, advice: int, /) -> None: ...
def describe_capsule(capsule: object, /) -> tuple[int, int, int, list[int], list[int]]:
    """Address, DLPack type code, bits, shape, and strides in elements (empty if row-major)."""

def make_capsule(array: NDArray[Any], code: int, /) -> object:
    """A DLPack capsule that keeps the array alive. Its strides must be whole elements."""

def address_of(array: NDArray[Any], /) -> int: ...
