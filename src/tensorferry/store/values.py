"""From a stored value's bytes to what the caller gets: views, private mappings or copies."""

import functools
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.tensors import codec
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.dtypes import DTYPES, Array, DType, numpy_dtype
from tensorferry.tensors.frameworks import converter

# Up to this size, copying a value is quicker than faulting in a private mapping of it.
_COPY_BYTES = 4 << 20

# A pin on the node's memory, or the private bytes that a remote read fetched.
Source = _native.Pin | Array


def unpack(source: Source, framework: str | None, copy: bool | None) -> Any:
    """Nothing done to the result can change the store."""
    if (
        type(source) is _native.Pin
        and framework is None
        and not copy
        and (form := _array_form(source.start))
    ):
        return np.ndarray(form[0], form[1], source, form[2])  # type: ignore[arg-type]
    if framework is not None:
        converter(framework)  # A wrong name is an error even for a value with no tensors.
    private: Array | None = None

    def make_tensor(frame: codec.Frame) -> Any:
        nonlocal private
        target = framework or frame.framework
        if target == "numpy" and not copy:
            array = frame.view(source)
            if type(source) is not _native.Pin:
                array.flags.writeable = False
        else:
            if private is None:
                private = _privately(source, copy)
            array = frame.view(private)
        return converter(target)(array, frame.dtype)

    return codec.decode(source, make_tensor)


@functools.lru_cache(maxsize=1024)
def _array_form(start: bytes) -> tuple[list[int], DType, int] | None:
    """Shape, dtype and offset, if a value that starts like this is just a numpy array."""
    frame = codec.lone_tensor(start)
    if frame is None or frame.framework != "numpy" or frame.dtype not in DTYPES:
        return None
    return frame.shape, numpy_dtype(frame.dtype), frame.offset


def _privately(source: Source, copy: bool | None) -> Array:
    if not isinstance(source, _native.Pin):
        return source
    nbytes = source.nbytes
    if copy is False or (copy is None and nbytes > _COPY_BYTES):
        mapping: Array = source.home.map_privately(source)
        return mapping
    memory = aligned_empty((nbytes,), np.dtype(np.uint8))
    _native.copy(_native.Walk.over([source]), _native.Walk.over([memory]), _native.Gate(), True)
    return memory
