"""Whole tensors to and from a GPU, for the store and files. Each call returns once it is done."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tensorferry import _native
from tensorferry._native import Walk
from tensorferry.cuda import staging
from tensorferry.cuda.driver import load_driver
from tensorferry.cuda.memory import Buffer
from tensorferry.cuda.streams import Event, callers_stream, mark
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.bits import readable_bits
from tensorferry.tensors.device import DeviceArray, walk_over
from tensorferry.tensors.dtypes import Array, carrier, numpy_dtype
from tensorferry.tensors.frameworks import from_device

Pairs = Sequence[tuple[DeviceArray, Array]]  # Of equal sizes; each is taken in row-major order.

_GPU = re.compile(r"(?:Place\()?(?:cuda|gpu)(?::(\d+))?\)?")


def gpu_named(device: object, framework: str) -> int | None:
    """The number of the CUDA GPU that a `device=` argument names. None for any other device."""
    if type(device) is int:
        device = f"cuda:{device}"
    match = _GPU.fullmatch(str(device))
    torch = sys.modules.get("torch") if framework == "torch" else None
    if not match or (torch and torch.version.hip):  # ROCm's torch calls its GPUs "cuda" too.
        return None
    driver = load_driver()
    if match[1]:
        return driver.context(int(match[1])).device
    if torch and torch.cuda.is_available():
        return int(torch.cuda.current_device())
    return driver.current_device()


def as_tensor(array: DeviceArray, framework: str) -> Any:
    """numpy has no GPU arrays, so it gets a Buffer."""
    buffer = Buffer(array)
    return buffer if framework == "numpy" else from_device(buffer, array.dtype, framework)


def marks(arrays: Iterable[DeviceArray], stream: object) -> list[Event]:
    """Events for the work queued on the arrays' streams. Call it on the caller's thread."""
    kinds = {(array.device, array.framework): array for array in arrays}
    return [mark(array.device, callers_stream(array, stream)) for array in kinds.values()]


def download(pairs: Pairs, after: Iterable[Event]) -> None:
    _copy(pairs, after, to_gpu=False)


def upload(pairs: Pairs, after: Iterable[Event]) -> None:
    _copy(pairs, after, to_gpu=True)


def empty_like(array: DeviceArray) -> Array:
    return aligned_empty(array.shape, carrier(array.dtype))


def on_host(tensor: Any, stream: object = None) -> Array:
    """The values of a small tensor, such as a block table, wherever it is."""
    array, dtype = readable_bits(tensor)
    if isinstance(array, DeviceArray):
        pair = array, empty_like(array)
        download([pair], marks([array], stream))
        array = pair[1]
    return array.view(numpy_dtype(dtype))


def _copy(pairs: Pairs, after: Iterable[Event], to_gpu: bool) -> None:
    for event in after:
        event.synchronize()
    for device in {there.device for there, _ in pairs}:
        arrays, hosts = zip(*(pair for pair in pairs if pair[0].device == device), strict=True)
        move(device, walk_over(arrays), Walk.over(list(hosts)), to_gpu=to_gpu)


def move(device: int, there: Walk, here: Walk, *, to_gpu: bool) -> None:
    """Copy between a walk on the GPU and one in host memory."""
    if there.nbytes != here.nbytes:
        raise ValueError(f"Cannot copy between {there.nbytes:,} and {here.nbytes:,} bytes.")
    gate = _native.Gate()

    def on_chunk(chunk: Array, start: int) -> None:
        ends = here.part(start, len(chunk)), Walk.over([chunk])
        source, destination = ends if to_gpu else ends[::-1]
        _native.copy(source, destination, gate)

    (staging.upload if to_gpu else staging.download)(device, there, on_chunk)
