"""Lets a transport that moves only host memory serve a GPU at either end.

The transport is shown *windows*: walks in host memory which, end to end, stand for the whole. A
place in host memory is its own single window. One on a GPU passes through pinned slots, and each
window is valid only during its call.
"""

from collections.abc import Callable

from tensorferry import _native
from tensorferry._native import Gate, Walk
from tensorferry.cuda import copies, staging
from tensorferry.cuda.lanes import DeviceGate
from tensorferry.transfer.regions import Place

OnWindow = Callable[[Walk, int], object]  # The window, and its position in the whole.


def gate_for(device: int | None) -> Gate:
    return Gate() if device is None else DeviceGate()


def drain(source: Place, read: OnWindow) -> None:
    """Have `read` take the bytes of each window in turn."""
    if source.device is None:
        read(source.walk, 0)
    else:
        staging.download(source.device, source.walk, lambda c, at: read(Walk.over([c]), at))


def fill(destination: Place, gate: Gate, write: OnWindow) -> None:
    """Have `write` supply the bytes of each window in turn. The gate must be from `gate_for`."""
    walk, device = destination
    if device is None:
        write(walk, 0)
    else:
        assert isinstance(gate, DeviceGate)
        staging.upload(device, walk, lambda c, at: write(Walk.over([c]), at), gate)


def fill_from(
    source: Walk, destination: Place, gate: Gate, copy: Callable[[Walk, Walk, Gate], object]
) -> None:
    """`fill`, for a transport that can copy from any part of the source."""
    if destination.device is None:
        copy(source, destination.walk, gate)
    else:
        fill(
            destination, gate, lambda window, at: copy(source.part(at, window.nbytes), window, gate)
        )


def copy_locally(source: Place, destination: Place) -> None:
    """Copy within this process. At most one of the two is on a GPU."""
    if source.device is not None:
        copies.move(source.device, source.walk, destination.walk, to_gpu=False)
    elif destination.device is not None:
        copies.move(destination.device, destination.walk, source.walk, to_gpu=True)
    else:
        _native.copy(source.walk, destination.walk, Gate())
