"""Writing values that have tensors on a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tensorferry import _native
from tensorferry.cuda import copies
from tensorferry.store.attachment import Attachment
from tensorferry.tensors.codec import Encoded, Part
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array


class GpuValues:
    """Made on the caller's thread, whose streams it follows. Any thread may then use it."""

    def __init__(self, encoded: list[Encoded], stream: object) -> None:
        self._encoded = encoded
        parts = (part for value in encoded for part in value.parts)
        self._after = copies.marks((p for p in parts if isinstance(p, DeviceArray)), stream)

    def on_host(self) -> list[Encoded]:
        """The same values in private host memory, for a request or a socket to carry."""
        memory = [np.empty(value.nbytes, np.uint8) for value in self._encoded]
        self._fill(memory)
        return [Encoded([each], len(each)) for each in memory]

    def write(self, attachment: Attachment, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """Straight into space that is reserved for this client."""
        attachment.warm(offsets, sizes)
        self._fill([attachment.writable[at : at + n] for at, n in zip(offsets, sizes, strict=True)])

    def _fill(self, memory: list[Array]) -> None:
        pairs = list(self._pair(memory))
        on_host = [pair for pair in pairs if not isinstance(pair[0], DeviceArray)]
        source, destination = (_native.Walk.over([p[side] for p in on_host]) for side in (0, 1))
        _native.copy(source, destination, _native.Gate())
        copies.download([(p, to) for p, to in pairs if isinstance(p, DeviceArray)], self._after)

    def _pair(self, memory: list[Array]) -> Iterator[tuple[Part, Array]]:
        for value, room in zip(self._encoded, memory, strict=True):
            for part in value.parts:
                nbytes = len(part) if isinstance(part, bytes) else part.nbytes
                yield part, room[:nbytes]
                room = room[nbytes:]


def has_gpu_tensors(encoded: list[Encoded]) -> bool:
    for value in encoded:
        for part in value.parts:
            if type(part) is DeviceArray:
                return True
    return False
