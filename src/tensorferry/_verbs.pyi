"""The C++ part for RDMA. See native/verbs/. Calls release the GIL, and raise OSError."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorferry._native import Gate, Walk

_Keys = NDArray[np.int64]  # Rows of (address, size, key), sorted by address.
_Terminal = tuple[list[int], int, int, int, int, list[int], bool]
_Path = tuple[bool, int, int]  # Whether it has a GRH, the traffic class and the service level.

class Device:
    def __init__(self, name: str, /) -> None: ...
    def is_alive(self) -> bool:
        """False for good once it has been reset or removed."""

class Registration:
    """It ends with this object, and does not keep the memory alive."""

    key: int
    def __init__(
        self,
        device: Device,
        address: int,
        nbytes: int,
        exposed: bool,
        on_gpu: bool,
        dmabuf: int,
        relaxed: bool,
        /,
    ) -> None: ...

class Rail:
    terminal: _Terminal
    failure: str  # Why a read has closed it, or empty.
    def __init__(
        self, device: Device, port: int, gid_index: int, pkey_index: int, serves: bool, /
    ) -> None: ...
    def connect(self, peer: _Terminal, path: _Path, /) -> None: ...
    def query(self) -> tuple[_Path, int]:
        """The path and the partition key's index, as the NIC reports them."""
    def close(self) -> None: ...

def read(
    routes: Sequence[tuple[Rail, _Keys, _Keys]],
    source: Walk,
    destination: Walk,
    gate: Gate,
    wakeup: int,
    /,
) -> None:
    """A route is a rail with its remote and local keys.

    A rail that fails gets a `failure`, and the others finish its reads: ENETDOWN if none is left.
    After any OSError, the rails are closed.
    """

def count_requests(
    remote: _Keys, local: _Keys, source: Walk, destination: Walk, /
) -> tuple[int, int]:
    """Build the work requests as `read` does, but post none. Returns how many reads and chains."""
