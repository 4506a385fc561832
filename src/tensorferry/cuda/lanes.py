"""A lane is a private CUDA stream, with the pinned and device buffers for one copy at a time.

The host waits for the caller's stream before it queues a copy. So a lane's stream never depends on
another, and synchronising it is quick.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator

from tensorferry import _native
from tensorferry._native import Walk, address_of
from tensorferry.cuda import kernel
from tensorferry.cuda.driver import Context, context_of
from tensorferry.cuda.memory import allocate, allocate_pinned
from tensorferry.cuda.streams import Event, Stream
from tensorferry.errors import CudaError
from tensorferry.tensors.dtypes import Array

SLOTS = 2
SLOT_BYTES = 8 << 20
_FIRST_TABLE_BYTES = 256 << 10
_FEW_SPANS = 16  # Up to this many go to the copy engine, which leaves the GPU's cores alone.


class DeviceGate(_native.Gate):
    """The gate of a destination on a GPU. Closing it also waits for the writes already queued."""

    def __init__(self) -> None:
        super().__init__()
        self.queueing = threading.RLock()
        self.streams: set[Stream] = set()

    def close(self) -> None:
        with self.queueing:
            super().close()
            streams = list(self.streams)
        for stream in streams:
            with contextlib.suppress(CudaError):  # A GPU that has failed writes nothing more.
                stream.synchronize()


class Lane:
    """One thread at a time uses it. Its copies are queued; `borrow` waits for them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.stream = Stream(context, urgent=True)
        self.gate = DeviceGate()
        self._tables = [allocate(context, _FIRST_TABLE_BYTES)]  # A free would wait for the GPU.
        self._uploading: collections.deque[Array] = collections.deque(maxlen=SLOTS + 1)
        self._slots: list[Array] = []

    def slot(self, number: int) -> Array:
        """Pinned host memory. Numbers that differ by SLOTS give the same."""
        while len(self._slots) <= number % SLOTS:
            self._slots.append(allocate_pinned(self.context, SLOT_BYTES))
        return self._slots[number % SLOTS]

    def gather(self, source: Walk, destination: Walk) -> None:
        """One launch for all the pieces, which must be on the GPU or in this lane's slots."""
        words, tiles = _native.gather_table(source, destination)
        if words.nbytes > self._tables[-1].nbytes:
            self._tables.append(allocate(self.context, 2 * words.nbytes))
        table, stream = self._tables[-1].address, self.stream.handle
        self._uploading.append(words)
        with self.gate.queueing:
            if tiles and not self.gate.closed:
                self.context.call("cuMemcpyAsync", table, address_of(words), words.nbytes, stream)
                kernel.launch(self.context, stream, table, tiles, kernel.grid_cap())

    def stage(self, there: Walk, slot: Array, *, to_gpu: bool) -> Event:
        """Copy between pieces on the GPU and a slot of the same size."""
        spans, here = there.spans(_FEW_SPANS + 1), address_of(slot)
        if len(spans) > _FEW_SPANS:
            self.gather(*(Walk.over([slot]), there)[:: 1 if to_gpu else -1])
        else:
            with self.gate.queueing:
                for address, nbytes in () if self.gate.closed else spans:
                    ends = (address, here) if to_gpu else (here, address)
                    self.context.call("cuMemcpyAsync", *ends, nbytes, self.stream.handle)
                    here += nbytes
        return Event(self.context, self.stream.handle, spin=True)


@functools.cache
def _idle(context: Context) -> list[Lane]:
    return []


@contextlib.contextmanager
def borrow(device: int, gate: DeviceGate | None = None) -> Iterator[Lane]:
    """However the block ends, the lane's work has ended too. Lanes are kept for the next copy."""
    context = context_of(device)
    try:
        lane = _idle(context).pop()
    except IndexError:
        lane = Lane(context)
    lane.gate = gate = gate or DeviceGate()
    with gate.queueing:
        gate.streams.add(lane.stream)
    try:
        yield lane
    finally:
        lane.stream.synchronize()
        with gate.queueing:
            gate.streams.remove(lane.stream)
        _idle(context).append(lane)


def prepare(device: int) -> None:
    """Load the kernel and allocate the slots, which could delay or fail the first transfer."""
    kernel.grid_cap()  # Refuses a bad setting.
    with borrow(device) as lane:
        kernel.load(lane.context)
        lane.slot(SLOTS - 1)
