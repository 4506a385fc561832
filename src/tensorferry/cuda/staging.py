"""Between a GPU and the host, a chunk at a time, through a lane's pinned slots.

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
    """Show the host all the bytes of a walk on the GPU, in order."""
    with borrow(device) as lane:
        coming: collections.deque[tuple[Event, Array, int]] = collections.deque()

        def deliver() -> None:
            arrival, chunk, start = coming.popleft()
            arrival.synchronize()
            read(chunk, start)

        for number, start in enumerate(range(0, source.nbytes, SLOT_BYTES)):
            chunk = lane.slot(number)[: source.nbytes - start]
            arrival = lane.stage(source.part(start, len(chunk)), chunk, to_gpu=False)
            coming.append((arrival, chunk, start))
            if len(coming) == SLOTS:
                deliver()
        while coming:
            deliver()


def upload(device: int, destination: Walk, write: OnChunk, gate: DeviceGate | None = None) -> None:
    """Have the host supply all the bytes of a walk on the GPU, in order.

    Once the gate is closed they are still asked for, so that a socket stays in step, and dropped.
    """
    with borrow(device, gate) as lane:
        leaving: collections.deque[Event] = collections.deque()
        for number, start in enumerate(range(0, destination.nbytes, SLOT_BYTES)):
            if len(leaving) == SLOTS:
                leaving.popleft().synchronize()
            chunk = lane.slot(number)[: destination.nbytes - start]
            write(chunk, start)
            leaving.append(lane.stage(destination.part(start, len(chunk)), chunk, to_gpu=True))
