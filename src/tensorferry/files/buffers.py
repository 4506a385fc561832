"""Flat tensors over raw bytes: a buffer, or a file such as `tofile` writes."""

from typing import Any

import numpy as np

from tensorferry import arguments
from tensorferry.files.mapping import PathLike, file_size, map_private, open_regular
from tensorferry.lifetime import Closing
from tensorferry.tensors.dtypes import Array, carrier, dtype_name, itemsize
from tensorferry.tensors.frameworks import converter


def frombuffer(
    buffer: Any, dtype: object, count: int = -1, offset: int = 0, *, framework: str = "numpy"
) -> Any:
    """A view of `count` elements, or all that remain, from byte `offset`.

    It keeps the buffer alive. torch and Paddle have no read-only tensors, so they get a copy of a
    read-only buffer.
    """
    if isinstance(buffer, np.ndarray) and not buffer.dtype.hasobject:
        buffer = buffer.view(f"V{buffer.itemsize}")  # numpy exports no buffer of bfloat16.
    view = memoryview(buffer)
    if not view.c_contiguous or "O" in view.format:
        raise ValueError("The buffer must be C-contiguous, and hold plain bytes.")
    memory = np.frombuffer(view, np.uint8) if view.nbytes else np.empty(0, np.uint8)
    return _slice(memory, "the buffer", dtype, offset, count, framework)


class MmapStorage(Closing):
    """The first `nbytes` of a file, or all of it, mapped. Writes never reach the file."""

    def __init__(self, path: PathLike, nbytes: float | str | None = None) -> None:
        self.path = arguments.path("path", path)
        with open_regular(self.path) as file:
            actual = file_size(file)
            self.nbytes = actual if nbytes is None else arguments.size("nbytes", nbytes)
            if self.nbytes > actual:
                raise ValueError(f"nbytes is {self.nbytes:,}, but {self.path} has {actual:,}.")
            self._memory: Array | None = map_private(file, self.nbytes)

    def get_slice(
        self, dtype: object, offset: int = 0, count: int = -1, *, framework: str = "numpy"
    ) -> Any:
        """`count` elements, or all that remain, from byte `offset`. The view outlives `close`."""
        memory = self._memory
        if memory is None:
            raise ValueError(f"The storage of {self.path} is closed.")
        return _slice(memory, self.path, dtype, offset, count, framework)

    def close(self) -> None:
        self._memory = None

    def __repr__(self) -> str:
        state = "closed " if self._memory is None else ""
        return f"<{state}MmapStorage of {self.path!r}: {self.nbytes:,} bytes>"


def _slice(
    memory: Array, source: str, dtype: object, offset: int, count: int, framework: str
) -> Any:
    name = dtype_name(dtype)
    offset, count = arguments.integer("offset", offset, 0), arguments.integer("count", count, -1)
    if offset > len(memory):
        raise ValueError(f"offset {offset:,} is past the end of {source}: {len(memory):,} bytes.")
    left = len(memory) - offset
    nbytes = left if count == -1 else count * itemsize(name)
    if nbytes > left:
        raise ValueError(
            f"{count:,} elements of {name} need {nbytes:,} bytes, but {source} has {left:,} "
            f"after offset {offset:,}."
        )
    if nbytes % itemsize(name):
        raise ValueError(
            f"The {left:,} bytes of {source} after offset {offset:,} are not a whole number of "
            f"{name} elements. Give a count."
        )
    return converter(framework)(memory[offset : offset + nbytes].view(carrier(name)), name)
