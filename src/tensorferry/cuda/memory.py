"""GPU memory and pinned host memory, each owned by an object."""

import ctypes
from typing import Any

import numpy as np

from tensorferry._native import address_of
from tensorferry.cuda.driver import Context
from tensorferry.lifetime import Closing
from tensorferry.tensors.device import CUDA, DeviceArray
from tensorferry.tensors.dtypes import Array

ALIGNMENT = 256  # As CUDA aligns an allocation.


class Allocation:
    """GPU memory that lasts as long as this object. `release` is the call that ends it, if any."""

    def __init__(self, context: Context, address: int, nbytes: int, release: str | None) -> None:
        self.context = context
        self.address = address
        self.nbytes = nbytes
        if release:
            context.release_with(self, release, address)

    def view(
        self,
        shape: tuple[int, ...],
        dtype: str,
        offset: int = 0,
        strides: tuple[int, ...] | None = None,
    ) -> DeviceArray:
        array = DeviceArray(self.address + offset, shape, strides, dtype, self.context.device, self)
        low, high = array.bounds()
        if array.size and not self.address <= low <= high <= self.address + self.nbytes:
            raise ValueError("The tensor reaches outside its allocation.")
        return array


def allocate(context: Context, nbytes: int) -> Allocation:
    """Uninitialised. Such memory always has an IPC handle, whatever allocator a framework uses."""
    address = int(context.call("cuMemAlloc", max(nbytes, 1)))
    return Allocation(context, address, nbytes, "cuMemFree")


def allocate_pinned(context: Context, nbytes: int) -> Array:
    """Host bytes that kernels reach at the same address. They last as long as the context."""
    flags = context.api.CU_MEMHOSTALLOC_PORTABLE | context.api.CU_MEMHOSTALLOC_DEVICEMAP
    address = int(context.call("cuMemHostAlloc", nbytes, flags))
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class Buffer(Closing):
    """GPU memory, which any framework's `from_dlpack` views without a copy.

    The memory ends when this is closed or dropped, and every view and endpoint has let go of it.
    """

    def __init__(self, array: DeviceArray) -> None:
        self._array: DeviceArray | None = array
        self.device = array.device
        self.shape = array.shape
        self.dtype = array.dtype
        self.nbytes = array.nbytes

    @property
    def address(self) -> int:
        return self._open().address

    def __dlpack__(self, *, copy: bool | None = None, dl_device: Any = None, **_: object) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A Buffer can only be viewed, on its own GPU. Copy it with memcpy.")
        return self._open().capsule()

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device

    def __repr__(self) -> str:
        state = "" if self._array else "closed "
        return f"<{state}Buffer of {self.dtype} {self.shape} on GPU {self.device}>"

    def close(self) -> None:
        self._array = None

    def _open(self) -> DeviceArray:
        array = self._array
        if array is None:
            raise ValueError("This Buffer is closed.")
        if isinstance(array.owner, Allocation):
            array.owner.context.check()
        return array


class Pinned(Closing):
    """Keeps host memory alive and page-locked, until this is closed or dropped."""

    def __init__(self, context: Context, array: Array) -> None:
        address, flags = address_of(array), context.api.CU_MEMHOSTREGISTER_PORTABLE
        context.call("cuMemHostRegister", address, array.nbytes, flags)
        self._array: Array | None = array
        self._unpin = context.release_with(self, "cuMemHostUnregister", address)

    def close(self) -> None:
        self._unpin()
        self._array = None

    def __repr__(self) -> str:
        return (
            "<closed Pinned>" if self._array is None else f"<Pinned {self._array.nbytes:,} bytes>"
        )
