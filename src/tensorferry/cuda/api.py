"""`runtime()`: the public, checked calls."""

import functools
from typing import Any

import numpy as np

from tensorferry.arguments import integer, refusal, size
from tensorferry.cuda import ipc
from tensorferry.cuda.driver import Context, context_of, load_driver
from tensorferry.cuda.memory import Buffer, Pinned, allocate
from tensorferry.cuda.streams import (
    Event,
    Stream,
    callers_stream,
    handle_of,
    is_capturing,
    mark,
    refuse_capture,
)
from tensorferry.tensors.autograd import VersionCounters
from tensorferry.tensors.bits import view_bits, writable_bits
from tensorferry.tensors.device import DeviceArray, start_of
from tensorferry.tensors.dtypes import Array


class Runtime:
    """Thread-safe. Calls that name no memory concern the calling thread's current GPU.

    A failed call raises CudaError, with the call's name, CUDA's code and its text.
    """

    def __repr__(self) -> str:
        return f"<CUDA Runtime with {self.device_count()} GPUs>"

    def device_count(self) -> int:
        return load_driver().devices

    def set_device(self, device: int) -> None:
        """Make a GPU the calling thread's current one, for frameworks too."""
        context = context_of(integer("device", device, 0, self.device_count() - 1))
        context.driver.call("cuCtxSetCurrent", context.handle)

    def synchronize(self) -> None:
        """Wait for all of this process's work on the GPU."""
        _current().call("cuCtxSynchronize")

    def reset(self) -> None:
        """End all of this process's memory, streams and events on the GPU, a framework's too."""
        driver = load_driver()
        device = driver.current_device()
        driver.reset(device)
        self.set_device(device)

    def malloc(self, nbytes: float | str) -> Buffer:
        """Uninitialised bytes."""
        nbytes = integer("nbytes", size("nbytes", nbytes), 1, 1 << 62)
        return Buffer(allocate(_current(), nbytes).view((nbytes,), "uint8"))

    def memset(self, memory: Any, value: int, *, stream: object = None) -> None:
        """Set each byte of contiguous GPU memory. `stream` is as for `memcpy`."""
        value = integer("value", value, 0, 255)
        array = _contiguous("memory", memory, written=True)
        if isinstance(array, DeviceArray):
            VersionCounters([memory]).increment()
            _queue(array, stream, "cuMemsetD8Async", array.address, value, array.nbytes)
        elif array.size:
            raise ValueError("memory is on the host, and memset is for a GPU's.")

    def memcpy(self, dst: Any, src: Any, *, stream: object = None) -> None:
        """Copy between contiguous tensors or buffers of one size, at least one of them on a GPU.

        With `stream` it is only queued, and both must be kept until it has run. Without, it
        follows the framework's current stream, and is done when this returns.
        """
        to, source = _contiguous("dst", dst, written=True), _contiguous("src", src, written=False)
        if to.nbytes != source.nbytes:
            raise ValueError(f"dst has {to.nbytes:,} bytes, but src has {source.nbytes:,}.")
        on_gpu = [array for array in (to, source) if isinstance(array, DeviceArray)]
        if not on_gpu:
            if to.nbytes:
                raise ValueError("dst and src are both on the host.")
            return
        if stream is None and len(on_gpu) == 2:  # Each may have a current stream of its own.
            mark(on_gpu[1].device, callers_stream(on_gpu[1], None)).synchronize()
        VersionCounters([dst]).increment()
        _queue(on_gpu[0], stream, "cuMemcpyAsync", start_of(to), start_of(source), to.nbytes)

    def ipc_export(self, memory: Any) -> bytes:
        """A handle to a Buffer or GPU tensor. Keep the memory until every importer has closed it.

        Unavailable if its allocator gives no handles.
        """
        array = view_bits(memory).array
        if not isinstance(array, DeviceArray):
            raise ValueError("Only memory on a GPU, and not empty, can be exported.")
        return ipc.export(array)

    def ipc_open(self, handle: bytes) -> Buffer:
        """The exported memory itself, with its shape, strides and dtype."""
        if not isinstance(handle, bytes | bytearray | memoryview):
            raise TypeError(f"handle must be bytes from ipc_export, not {type(handle).__name__}.")
        return Buffer(ipc.open_export(bytes(handle), None))

    def pin(self, memory: Any) -> Pinned:
        """Page-lock contiguous host memory, so that copies with a GPU need no staging."""
        array = _contiguous("memory", memory, written=True)
        if isinstance(array, DeviceArray) or not array.size:
            raise ValueError("Only memory on the host, and not empty, can be pinned.")
        return Pinned(_current(), array)

    def stream(self) -> Stream:
        return Stream(_current())

    def record(self, stream: object = None) -> Event:
        """An event for the work queued so far on a stream, or on the default one."""
        return mark(_context_for(stream).device, 0 if stream is None else handle_of(stream))

    def is_capturing(self, stream: object = None) -> bool:
        """Whether a stream, or the default one, is being captured into a graph."""
        return is_capturing(_context_for(stream), 0 if stream is None else handle_of(stream))


@functools.cache
def runtime() -> Runtime:
    """Starts CUDA, once. Unavailable, with the remedy, if there is no driver or no GPU."""
    load_driver()
    return Runtime()


def _current() -> Context:
    return context_of(load_driver().current_device())


def _context_for(stream: object) -> Context:
    return stream._context if isinstance(stream, Stream) else _current()


def _contiguous(name: str, memory: Any, *, written: bool) -> Array | DeviceArray:
    try:
        if not hasattr(memory, "__dlpack__"):
            memory = np.asarray(memoryview(memory))
        array = (writable_bits if written else view_bits)(memory).array
    except (TypeError, ValueError) as error:
        raise refusal(f"Cannot use {name}", error) from None
    if not (array.contiguous if isinstance(array, DeviceArray) else array.flags.c_contiguous):
        raise ValueError(f"{name} is not contiguous.")
    return array


def _queue(array: DeviceArray, stream: object, name: str, *args: int) -> None:
    context, handle = context_of(array.device), callers_stream(array, stream)
    if stream is None:
        refuse_capture(context, handle)
    context.call(name, *args, handle)
    if stream is None:
        context.call("cuStreamSynchronize", handle)
