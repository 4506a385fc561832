"""Copies values that have tensors on a GPU into host memory."""

from collections.abc import Iterator

from tensorferry import _native
from tensorferry.cuda import copies
from tensorferry.cuda.streams import Event
from tensorferry.tensors.codec import Encoded, Part
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array


def has_tensors(values: list[Encoded]) -> bool:
    for value in values:
        for part in value.parts:
            if type(part) is DeviceArray:
                return True
    return False


def marks(values: list[Encoded], stream: object) -> list[Event]:
    """The caller's work on the tensors so far. Call it on the caller's thread."""
    parts = (part for value in values for part in value.parts)
    return copies.marks((part for part in parts if isinstance(part, DeviceArray)), stream)


def download(values: list[Encoded], buffers: list[Array], after: list[Event]) -> None:
    """Write each value into its buffer. Any thread may call it."""
    pairs = list(_pairs(values, buffers))
    on_host = [pair for pair in pairs if not isinstance(pair[0], DeviceArray)]
    source, destination = (_native.Walk.over([p[side] for p in on_host]) for side in (0, 1))
    _native.copy(source, destination, _native.Gate())
    copies.download([(part, to) for part, to in pairs if isinstance(part, DeviceArray)], after)


def _pairs(values: list[Encoded], buffers: list[Array]) -> Iterator[tuple[Part, Array]]:
    for value, rest in zip(values, buffers, strict=True):
        for part in value.parts:
            nbytes = len(part) if isinstance(part, bytes) else part.nbytes
            yield part, rest[:nbytes]
            rest = rest[nbytes:]
