"""The C++ part for RDMA. See native/verbs/. Calls release the GIL, and raise OSError."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorferry._native import Gate, Walk

_Keys = NDArray[np.int64]  # Rows of (address, size, key), sorted by address.
_Terminal = tuple[list[int], int, int, int, int, list[int]]

class Device:
    def __init__(self, name: str, /) -> None: ...

class Registration:
    """It ends with this object, and does not keep the memory alive."""

    key: int
    def __init__(
        self, device: Device, address: int, nbytes: int, exposed: bool, on_gpu: bool, dmabuf: int, /
    ) -> None: ...

class Rail:
    terminal: _Terminal
    def __init__(self, device: Device, port: int, gid_index: int, serves: bool, /) -> None: ...
    def connect(self, peer: _Terminal, /) -> None: ...
    def close(self) -> None: ...

def read(
    routes: Sequence[tuple[Rail, _Keys, _Keys]],
    source: Walk,
    destination: Walk,
    gate: Gate,
    wakeup: int,
    /,
) -> None:
    """A route is a rail with its remote and local keys. If it fails, the rails are closed."""

def count_requests(
    remote: _Keys, local: _Keys, source: Walk, destination: Walk, /
) -> tuple[int, int]:
    """Build the work requests as `read` does, but post none. Returns how many reads and chains."""
