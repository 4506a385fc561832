"""Streams and events, ours and the caller's."""

from typing import Any

from tensorferry.cuda.driver import Context, context_of
from tensorferry.errors import CudaError
from tensorferry.lifetime import Closing
from tensorferry.tensors.device import DeviceArray, current_stream


class Event:
    """The work that a stream had queued at one moment. Made by `Runtime.record`."""

    def __init__(self, context: Context, stream: int, *, spin: bool = False) -> None:
        flags = context.api.CUevent_flags
        waiting = flags.CU_EVENT_DEFAULT if spin else flags.CU_EVENT_BLOCKING_SYNC
        self.stream = stream  # Its address.
        self._context = context
        self._handle = context.call("cuEventCreate", flags.CU_EVENT_DISABLE_TIMING | waiting)
        context.release_with(self, "cuEventDestroy", self._handle)
        context.call("cuEventRecord", self._handle, stream)

    def done(self) -> bool:
        not_ready = self._context.api.CUresult.CUDA_ERROR_NOT_READY
        return bool(self._context.call("cuEventQuery", self._handle, unless=not_ready))

    def synchronize(self) -> None:
        self._context.call("cuEventSynchronize", self._handle)

    def __repr__(self) -> str:
        return f"<Event of stream {self.stream:#x} on GPU {self._context.device}>"


class Stream(Closing):
    """A stream that does not wait for the default one. Made by `Runtime.stream`."""

    def __init__(self, context: Context, *, urgent: bool = False) -> None:
        priority = context.call("cuCtxGetStreamPriorityRange")[1] if urgent else 0
        flags = context.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._context = context
        self._handle: int | None = int(context.call("cuStreamCreateWithPriority", flags, priority))
        self._destroy = context.release_with(self, "cuStreamDestroy", self._handle)

    @property
    def handle(self) -> int:
        if self._handle is None:
            raise ValueError("This stream is closed.")
        self._context.check()
        return self._handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def wait(self, event: Event) -> None:
        """Make later work on this stream wait for the event. The host does not wait."""
        if not isinstance(event, Event):
            raise TypeError(f"Expected an Event, not {type(event).__name__}.")
        event._context.check()
        self._context.call("cuStreamWaitEvent", self.handle, event._handle, 0)

    def synchronize(self) -> None:
        self._context.call("cuStreamSynchronize", self.handle)

    def close(self) -> None:
        """Work that is already queued still runs."""
        self._handle = None
        self._destroy()

    def __repr__(self) -> str:
        name = "closed Stream" if self._handle is None else f"Stream {self._handle:#x}"
        return f"<{name} on GPU {self._context.device}>"


def handle_of(stream: Any) -> int:
    """The address of a stream of ours, torch, Paddle, CuPy or cuda.core; or the address itself."""
    given = stream
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        stream = (protocol() if callable(protocol) else protocol)[1]
    for attribute in ("stream_base", "cuda_stream", "ptr"):
        stream = getattr(stream, attribute, stream)
    if not isinstance(stream, int) or isinstance(stream, bool) or not 0 <= stream < 1 << 64:
        raise TypeError(f"stream must be a CUDA stream or its address, not {given!r}.")
    return stream


def is_capturing(context: Context, stream: int) -> bool:
    api = context.api
    # The default stream gives this while a stream that it would wait for is being captured.
    implicit = api.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    status = context.call("cuStreamIsCapturing", stream, unless=implicit)
    return status is False or status != api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def callers_stream(array: DeviceArray, stream: object) -> int:
    """The one given, or else the framework's current one, which depends on the calling thread."""
    return current_stream(array) if stream is None else handle_of(stream)


def mark(device: int, stream: int) -> Event:
    """An event for the work that the caller has queued so far. Our copies wait for it."""
    context = context_of(device)
    refuse_capture(context, stream)
    return Event(context, stream)


def refuse_capture(context: Context, stream: int) -> None:
    if is_capturing(context, stream):
        raise CudaError(
            "The stream is being captured into a CUDA graph, so its work has not run and cannot be "
            "waited for. Make this call outside the capture."
        )
