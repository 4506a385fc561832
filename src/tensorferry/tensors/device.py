"""Tensors on a CUDA GPU, as plain descriptions. Nothing here calls CUDA or touches their bytes."""

import math
import sys
import types
from collections.abc import Iterable, Iterator

import numpy as np

from tensorferry import _native
from tensorferry.tensors.dtypes import DTYPES, Array, itemsize

CUDA = 2  # DLPack's device type.

_ZERO = np.zeros(1, np.int64)
_EVERYWHERE = np.array([[0, np.iinfo(np.int64).max]])


class DeviceArray:
    """Strides are in bytes, or None for row-major. `owner` keeps the memory alive."""

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: str,
        device: int,
        owner: object,
        framework: str | None = None,
    ) -> None:
        self.address = address
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.owner = owner
        self.framework = framework  # Whose current stream its work is on.
        self.itemsize = itemsize(dtype)
        self.size = math.prod(shape)
        self.nbytes = self.size * self.itemsize
        self.strides = strides or tuple(
            self.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))
        )

    def __iter__(self) -> Iterator["DeviceArray"]:
        if not self.shape:
            raise TypeError("A tensor with no axes cannot be iterated over.")
        rest = self.shape[1:], self.strides[1:], self.dtype, self.device, self.owner, self.framework
        return (
            DeviceArray(self.address + index * self.strides[0], *rest)
            for index in range(self.shape[0])
        )

    @property
    def contiguous(self) -> bool:
        return not self.pattern()[0]

    def pattern(self) -> tuple[list[tuple[int, int]], int]:
        """The (count, stride) loops, and the bytes of each piece, in row-major order."""
        loops = [loop for loop in zip(self.shape, self.strides, strict=True) if loop[0] != 1]
        run = self.itemsize
        while loops and loops[-1][1] == run:
            run *= loops.pop()[0]
        return loops, run

    def bounds(self) -> tuple[int, int]:
        return bounds(self.address, self.shape, self.strides, self.itemsize)

    def shares_memory(self, other: "DeviceArray") -> bool:
        (low, high), (other_low, other_high) = self.bounds(), other.bounds()
        if high <= other_low or other_high <= low:
            return False
        # numpy answers this from the addresses alone, and reads nothing at them.
        return np.shares_memory(self._outline(), other._outline())

    def capsule(self) -> object:
        strides = [stride // self.itemsize for stride in self.strides]
        return _native.make_cuda_capsule(
            self, self.address, self.device, *DTYPES[self.dtype], self.shape, strides
        )

    def _outline(self) -> types.SimpleNamespace:
        interface = {"version": 3, "data": (self.address, True), "typestr": f"|V{self.itemsize}"}
        return types.SimpleNamespace(
            __array_interface__=interface | {"shape": self.shape, "strides": self.strides}
        )


def bounds(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[int, int]:
    """The addresses [low, high) that a tensor spans."""
    reach = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    low = address + sum(step for step in reach if step < 0)
    return low, address + sum(step for step in reach if step > 0) + itemsize


def start_of(array: Array | DeviceArray) -> int:
    """The address of its first element."""
    return array.address if isinstance(array, DeviceArray) else _native.address_of(array)


def walk_over(arrays: Iterable[DeviceArray]) -> _native.Walk:
    """As `Walk.over`, but of GPU addresses, which the host must not read."""
    return _native.Walk(
        _EVERYWHERE,
        [(_ZERO, np.array([a.address], np.int64), _ZERO, *a.pattern()) for a in arrays],
    )


def current_stream(array: DeviceArray) -> int:
    """The calling thread's stream in the array's framework. Others use CUDA's default stream."""
    if array.framework == "torch":
        return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)
    if array.framework == "paddle":
        paddle = sys.modules["paddle"]
        stream = paddle.device.current_stream(paddle.CUDAPlace(array.device))
        return int(stream.stream_base.cuda_stream)
    return 0
