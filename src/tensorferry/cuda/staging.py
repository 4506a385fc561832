"""Copies between a GPU and the host, a chunk at a time, through a lane's pinned slots.

The GPU copies one chunk while the host deals with another. A chunk is valid only during its call.
"""

import collections
from collections.abc import Callable

from tensorferry._native import Walk
from tensorferry.cuda.lanes import SLOT_BYTES, SLOTS, DeviceGate, borrow
from tensorferry.cuda.streams import Event
from tensorferry.tensors.dtypes import Array

OnChunk = Callable[[Array, int], object]  # The chunk's bytes, and their position in the walk.


def download(device: int, source: Walk, read: OnChunk) -> None:
    """Call `read` with each chunk of a walk on the GPU, in order."""
    with borrow(device) as lane:
        downloads: collections.deque[tuple[Event, Array, int]] = collections.deque()

        def deliver() -> None:
            arrival, chunk, start = downloads.popleft()
            arrival.synchronize()
            read(chunk, start)

        for number, start in enumerate(range(0, source.nbytes, SLOT_BYTES)):
            chunk = lane.slot(number)[: source.nbytes - start]
            arrival = lane.stage(source.part(start, len(chunk)), chunk, to_gpu=False)
            downloads.append((arrival, chunk, start))
            if len(downloads) == SLOTS:
                deliver()
        while downloads:
            deliver()


def upload(device: int, destination: Walk, write: OnChunk, gate: DeviceGate | None = None) -> None:
    """Call `write` to fill each chunk of a walk on the GPU, in order.

    Once the gate is closed, chunks are still filled, so that a socket stays in step, but dropped.
    """
    with borrow(device, gate) as lane:
        uploads: collections.deque[Event] = collections.deque()
        for number, start in enumerate(range(0, destination.nbytes, SLOT_BYTES)):
            if len(uploads) == SLOTS:
                uploads.popleft().synchronize()
            chunk = lane.slot(number)[: destination.nbytes - start]
            write(chunk, start)
            uploads.append(lane.stage(destination.part(start, len(chunk)), chunk, to_gpu=True))
