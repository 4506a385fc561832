"""From a stored value's bytes to what the caller gets: views, private mappings or copies."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.store.batch_mappings import BatchMappings
from tensorferry.tensors import codec
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.dtypes import DTYPES, Array, carrier, numpy_dtype
from tensorferry.tensors.frameworks import converter, exchange_for
from tensorferry.tensors.repeats import map_repeats

# Up to this size, copying a value is quicker than faulting in a private mapping of it.
_COPY_BYTES = 4 << 20
_THREADED_BYTES = 512 << 10  # A smaller copy is one memcpy in any case.
_BYTE = carrier("uint8")

# A pin on the node's memory, or the private bytes that a remote read fetched.
Source = _native.Pin | Array
_Private = Array | _native.Slice
# Where a tensor's bytes end, what makes it from its value's memory, and whether it can be written.
_Form = tuple[int, Callable[[Any], Any], bool]


def check_framework(framework: str | None) -> str | None:
    if framework is not None:
        converter(framework)
    return framework


def unpack(
    source: Source, framework: str | None, copy: bool | None, mappings: BatchMappings | None = None
) -> Any:
    """Nothing done to the result can change the store."""
    if type(source) is _native.Pin and (lone := _lone_form(source.start, framework)):
        end, make, is_writable = lone
        if end <= source.nbytes:
            return make(privately(source, copy, mappings) if is_writable or copy else source)
    check_framework(framework)  # A wrong name is an error even for a value with no tensors.
    return codec.decode(source, tensor_maker(source, framework, copy, mappings))


def unpack_all(
    sources: list[Source | None], default: Any, framework: str | None, copy: bool | None
) -> list[Any]:
    """A batch is copied or mapped by its whole size, as one value is."""
    pins, mappings = [source for source in sources if type(source) is _native.Pin], None
    if len(pins) > 1 and _should_map(sum(sizes := [pin.nbytes for pin in pins]), copy):
        mappings = BatchMappings()
        if len(pins) == len(sources) and (
            tensors := _lone_tensors(pins, sizes, framework, copy, mappings)
        ):
            return tensors
    return [default if s is None else unpack(s, framework, copy, mappings) for s in sources]


def _lone_tensors(
    pins: list[_native.Pin],
    sizes: list[int],
    framework: str | None,
    copy: bool | None,
    mappings: BatchMappings,
) -> list[Any] | None:
    """What `unpack` gives for each, at half of its cost. None unless each is one whole tensor."""
    forms = map_repeats(lambda start: _lone_form(start, framework), [pin.start for pin in pins])
    if not all(forms):
        return None
    ends, makers, writable = zip(*forms, strict=True)
    if not all(map(operator.le, ends, sizes)):
        return None
    views = iter(mappings.views(itertools.compress(pins, writable)))
    return [
        make((next(views) or privately(pin, copy)) if is_writable else pin)
        for pin, make, is_writable in zip(pins, makers, writable, strict=True)
    ]


def tensor_maker(
    source: Source, framework: str | None, copy: bool | None, mappings: BatchMappings | None = None
) -> Callable[[codec.Frame], Any]:
    """What gives each of the value's tensors. They share any mapping or copy that it needs."""
    private: _Private | None = None

    def make_tensor(frame: codec.Frame) -> Any:
        nonlocal private
        target = framework or frame.framework
        if target == "numpy" and not copy:
            array = frame.view(source)
            if type(source) is not _native.Pin:
                array.flags.writeable = False
        else:
            if private is None:
                private = privately(source, copy, mappings)
            array = frame.view(private)
        return converter(target)(array, frame.dtype)

    return make_tensor


@functools.lru_cache(maxsize=1024)
def _lone_form(start: bytes, framework: str | None) -> _Form | None:
    """What a value that starts like this becomes, if it is just one tensor."""
    if (frame := codec.lone_tensor(start)) is None:
        return None
    target, name = frame.framework if framework is None else framework, frame.dtype
    shape, offset, end = tuple(frame.shape), frame.offset, frame.offset + frame.nbytes
    if target == "numpy":
        dtype = numpy_dtype(name)
        return end, lambda memory: np.ndarray(shape, dtype, memory, offset), False
    if target == "torch" and (exchange := exchange_for(name)):
        # It never declines: the memory is writable, and a value starts at a multiple of 64.
        make = functools.partial(_native.make_tensor, exchange, *DTYPES[name], shape, offset)
        return end, make, True
    convert = converter(target)
    return end, lambda memory: convert(frame.view(memory), name), True


def _should_map(nbytes: int, copy: bool | None) -> bool:
    return copy is False or (copy is None and nbytes > _COPY_BYTES)


def privately(source: Source, copy: bool | None, mappings: BatchMappings | None = None) -> _Private:
    """The value's bytes, where a write to them stays in this process."""
    if not isinstance(source, _native.Pin):
        return source
    if mappings and (view := mappings.views([source])[0]):
        return view
    nbytes = source.nbytes
    if _should_map(nbytes, copy):
        mapping: Array = source.owner.map_privately(source)
        return mapping
    memory = aligned_empty((nbytes,), _BYTE)
    if nbytes < _THREADED_BYTES:
        memory.data[:] = source
    else:
        walks = _native.Walk.over([source]), _native.Walk.over([memory])
        _native.copy(*walks, _native.Gate(), True)
    return memory
