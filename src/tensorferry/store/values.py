"""From a stored value's bytes to what the caller gets: views, private mappings or copies."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.tensors import codec
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.dtypes import Array, DType, carrier, itemsize, numpy_dtype
from tensorferry.tensors.frameworks import converter

# Up to this size, copying a value is quicker than faulting in a private mapping of it.
_COPY_BYTES = 4 << 20
_THREADED_BYTES = 512 << 10  # A smaller copy is one memcpy in any case.
_BYTE = carrier("uint8")

# A pin on the node's memory, or the private bytes that a remote read fetched.
Source = _native.Pin | Array
# Shape, dtype, where its bytes start and end, and what converts it unless it is for numpy.
_Form = tuple[list[int], DType, int, int, Callable[[Array], Any] | None]


def check_framework(framework: str | None) -> str | None:
    if framework is not None:
        converter(framework)
    return framework


def unpack(source: Source, framework: str | None, copy: bool | None) -> Any:
    """Nothing done to the result can change the store."""
    if type(source) is _native.Pin and (lone := _lone_form(source.start, framework)):
        shape, dtype, offset, end, convert = lone
        if end <= source.nbytes:
            memory: Any = privately(source, copy) if convert or copy else source
            array = np.ndarray(shape, dtype, memory, offset)
            return convert(array) if convert else array
    check_framework(framework)  # A wrong name is an error even for a value with no tensors.
    return codec.decode(source, tensor_maker(source, framework, copy))


def tensor_maker(
    source: Source, framework: str | None, copy: bool | None
) -> Callable[[codec.Frame], Any]:
    """What gives each of the value's tensors. They share any mapping or copy that it needs."""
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
                private = privately(source, copy)
            array = frame.view(private)
        return converter(target)(array, frame.dtype)

    return make_tensor


@functools.lru_cache(maxsize=1024)
def _lone_form(start: bytes, framework: str | None) -> _Form | None:
    """What a value that starts like this becomes, if it is just one tensor."""
    if (frame := codec.lone_tensor(start)) is None:
        return None
    target, name = frame.framework if framework is None else framework, frame.dtype
    end = frame.offset + math.prod(frame.shape) * itemsize(name)
    if target == "numpy":
        return frame.shape, numpy_dtype(name), frame.offset, end, None
    convert = converter(target)
    return frame.shape, carrier(name), frame.offset, end, lambda array: convert(array, name)


def privately(source: Source, copy: bool | None) -> Array:
    """The value's bytes, where a write to them stays in this process."""
    if not isinstance(source, _native.Pin):
        return source
    nbytes = source.nbytes
    if copy is False or (copy is None and nbytes > _COPY_BYTES):
        mapping: Array = source.owner.map_privately(source)
        return mapping
    memory = aligned_empty((nbytes,), _BYTE)
    if nbytes < _THREADED_BYTES:
        memory.data[:] = source
    else:
        walks = _native.Walk.over([source]), _native.Walk.over([memory])
        _native.copy(*walks, _native.Gate(), True)
    return memory
