"""GPU memory across processes. CUDA's handle names a whole allocation; ours, a tensor in it."""

import ctypes
import secrets
import threading
import weakref
from typing import Annotated

import msgspec

from tensorferry.cuda.driver import Context, context_of, load_driver
from tensorferry.cuda.memory import Allocation
from tensorferry.errors import Corrupt, CudaError, Unavailable
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import DTYPES

_HANDLE_BYTES = 64
_THIS_PROCESS = secrets.token_bytes(16)
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Export(msgspec.Struct, array_like=True, tag="tensorferry-ipc-1"):
    handle: Annotated[bytes, msgspec.Meta(min_length=_HANDLE_BYTES, max_length=_HANDLE_BYTES)]
    process: bytes
    gpu: bytes
    number: _Count  # CUDA gives no two allocations of a process the same.
    base: _Count  # The allocation's address in its own process.
    offset: _Count
    dtype: str
    shape: tuple[_Count, ...]
    strides: tuple[int, ...]


_opened: weakref.WeakValueDictionary[tuple[Context, bytes, int], Allocation]
_opened = weakref.WeakValueDictionary()
_opening = threading.RLock()


def _process() -> bytes:
    # With the pid, since children that were forked before CUDA started share the random part.
    return _THIS_PROCESS + load_driver().origin.pid.to_bytes(4, "little")


def _number_at(context: Context, address: int) -> int:
    attribute = context.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
    return int(context.call("cuPointerGetAttribute", attribute, address))


def export(array: DeviceArray) -> bytes:
    context = context_of(array.device)
    low, high = array.bounds()
    try:
        base, nbytes = map(int, context.call("cuMemGetAddressRange", low))
        if high > base + nbytes:
            raise CudaError("It spans several mappings.")
        handle = context.call("cuIpcGetMemHandle", base)
    except CudaError as error:
        raise Unavailable(
            f"This GPU memory has no IPC handle ({str(error).rstrip('.')}). Expandable segments "
            "and cudaMallocAsync give none: turn them off, or let tensorferry allocate it."
        ) from error
    data = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)
    allocation = _process(), context.driver.uuid(array.device), _number_at(context, base), base
    tensor = array.address - base, array.dtype, array.shape, array.strides
    return msgspec.msgpack.encode(_Export(data, *allocation, *tensor))


def open_export(data: bytes, device: int | None) -> DeviceArray:
    """For use on `device`. With None, on the memory's own GPU if this process sees it."""
    try:
        found = msgspec.msgpack.decode(data, type=_Export)
        if found.dtype not in DTYPES or len(found.shape) != len(found.strides):
            raise ValueError("it describes no tensor")
    except (msgspec.DecodeError, ValueError) as error:
        raise Corrupt(f"This is not a handle from ipc_export: {error}.") from error
    driver = load_driver()
    if device is None:
        matches = (n for n in range(driver.devices) if driver.uuid(n) == found.gpu)
        device = next(matches, driver.current_device())
    context = driver.context(device)
    memory = _own(context, found) if found.process == _process() else _map(context, found)
    return memory.view(found.shape, found.dtype, found.offset, found.strides)


def _own(context: Context, found: _Export) -> Allocation:
    """CUDA refuses to open a handle in the process that made it, where none is needed."""
    if context.driver.uuid(context.device) != found.gpu:
        raise Unavailable("CUDA cannot open a process's own memory on another of its GPUs.")
    base, nbytes = map(int, context.call("cuMemGetAddressRange", found.base))
    if _number_at(context, base) != found.number:
        raise CudaError("The memory that this handle names has been freed.")
    return Allocation(context, base, nbytes, None)


def _map(context: Context, found: _Export) -> Allocation:
    """All tensors of one allocation share one mapping, which closes with the last of them."""
    key = context, found.process, found.number
    with _opening:
        memory = _opened.get(key)
        if memory is None:
            handle = context.api.CUipcMemHandle()
            ctypes.memmove(handle.getPtr(), found.handle, _HANDLE_BYTES)
            flags = context.api.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            address = int(context.call("cuIpcOpenMemHandle", handle, flags))
            memory = Allocation(context, address, 0, "cuIpcCloseMemHandle")
            base, nbytes = map(int, context.call("cuMemGetAddressRange", address))
            memory.nbytes = base + nbytes - address
            _opened[key] = memory
        return memory
