"""Decodes a value. Bytes that break the format raise Corrupt."""

import functools
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tensorferry._native import Pin, Slice
from tensorferry.errors import Corrupt
from tensorferry.tensors import registry
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.dtypes import DTYPES, Array, carrier, itemsize, numpy_dtype
from tensorferry.tensors.format import (
    BIG_INT,
    BYTES,
    COMPLEX,
    DICT,
    INSTANCE,
    LIST,
    MAGIC,
    MAGIC_WITH_INSTANCES,
    MAPPINGS,
    MAX_DEPTH,
    ORDERED_DICT,
    PREFIX,
    SCALAR,
    SEQUENCES,
    TENSOR,
    TEXT,
    TUPLE,
)

_TENSOR_NODE = bytes([0x95, TENSOR])  # Its first bytes in msgpack.
_CONTAINERS: dict[int, type] = {LIST: list, TUPLE: tuple, DICT: dict, ORDERED_DICT: OrderedDict}
_FIELDS = {
    BYTES: (int, int),
    TEXT: (bytes,),
    BIG_INT: (bytes,),
    COMPLEX: (float, float),
    SCALAR: (str, bytes),
}
_PLAIN = {int, bool, float, str, bytes, type(None)}
_FRAMEWORKS = "numpy", "torch", "jax", "paddle"
_MAX_AXES = 64
_unpack = msgspec.msgpack.Decoder().decode


class Frame(msgspec.Struct, gc=False):
    """A tensor within an encoded value."""

    offset: int
    dtype: str
    shape: list[int]
    framework: str
    nbytes: int
    form: tuple[int, ...]  # As an imported tensor's.

    def bytes_in(self, memory: Any) -> Slice:
        try:
            return Slice(memory, self.offset, self.nbytes)
        except ValueError as error:
            raise _malformed(error) from None

    def view(self, memory: Any) -> Array:
        """Its bits, in the value's memory or a copy of that."""
        try:
            return np.ndarray(self.shape, carrier(self.dtype), memory, self.offset)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise _malformed(error) from None


class Instance(msgspec.Struct, eq=False):
    """An instance of a class within an encoded value, which has yet to be built."""

    name: str
    state: Any


def decode(memory: Any, make_tensor: Callable[[Frame], Any]) -> Any:
    """The value in a buffer. Tensors are whatever `make_tensor` returns."""
    return map_frames(outline(memory), make_tensor)


def outline(memory: Any) -> Any:
    """The value in a buffer, with a Frame for each tensor and an Instance for each instance."""
    if type(memory) is Pin:
        return lone_tensor(memory.start) or _parse(memoryview(memory))
    view = memoryview(memory)
    is_lone = view[PREFIX.size : PREFIX.size + 2] == _TENSOR_NODE
    return (is_lone and lone_tensor(view[:ALIGNMENT].tobytes())) or _parse(view)


@functools.lru_cache(maxsize=1024)
def lone_tensor(start: bytes) -> Frame | None:
    """Fast path for a value that is one tensor with a 64-byte header. Such headers repeat."""
    if start[PREFIX.size : PREFIX.size + 2] != _TENSOR_NODE:
        return None
    fits = PREFIX.size + PREFIX.unpack_from(start)[1] <= len(start)
    return _parse(memoryview(start)) if fits else None


def _parse(view: memoryview) -> Any:
    try:
        magic, length = PREFIX.unpack_from(view)
        if magic[:-1] == MAGIC[:-1] and magic > MAGIC_WITH_INSTANCES:
            raise Corrupt(f"A stored value is in format {magic[-1]}. Upgrade tensorferry.")
        if magic not in (MAGIC, MAGIC_WITH_INSTANCES):
            raise ValueError("it does not start as a value does")
        end = PREFIX.size + length
        decoder = _Decoder(view, end + -end % ALIGNMENT)
        value = decoder.value(_unpack(view[PREFIX.size : end]), 0)
        if decoder.has_instances != (magic == MAGIC_WITH_INSTANCES):
            raise ValueError("its version does not match what it holds")
        return value
    except Corrupt:
        raise
    except (struct.error, LookupError, TypeError, ValueError, RecursionError) as error:
        raise _malformed(error) from None


def map_frames(
    value: Any, change: Callable[[Frame], Any], build: Callable[[str, Any], Any] = registry.build
) -> Any:
    """An outline, with each Frame changed, and each Instance built from its name and its state."""
    kind = type(value)
    if kind is Frame:
        return change(value)
    if kind in SEQUENCES:
        return kind([map_frames(item, change, build) for item in value])
    if kind in MAPPINGS:
        return kind(
            (
                key if type(key) is str else map_frames(key, change, build),
                map_frames(v, change, build),
            )
            for key, v in value.items()
        )
    if kind is Instance:
        return build(value.name, map_frames(value.state, change, build))
    return value


def _malformed(error: Exception) -> Corrupt:
    return Corrupt(f"A stored value is malformed: {error}.")


class _Decoder:
    """Trusts nothing: each node must have just the fields that the encoder gives its kind."""

    def __init__(self, view: memoryview, data: int) -> None:
        self.has_instances = False
        self._view, self._data = view, data
        self._room = len(view) - data  # Bounds the bytes that a crafted header can have copied.

    def value(self, node: Any, depth: int) -> Any:
        if type(node) is not list:
            if type(node) in _PLAIN:
                return node
            raise ValueError(f"it has a {type(node).__name__} in its header")
        tag, *fields = node
        if tag == TENSOR:
            return self._frame(*fields)
        if depth >= MAX_DEPTH + 2 * (tag not in _CONTAINERS and tag != INSTANCE):
            raise ValueError("it nests too deeply")
        items = [self.value(field, depth + 1) for field in fields]
        if tag in (LIST, TUPLE):
            return items if tag == LIST else tuple(items)
        if tag in (DICT, ORDERED_DICT):
            return _CONTAINERS[tag](zip(items[::2], items[1::2], strict=True))
        if tag == INSTANCE and len(items) == 2 and type(items[0]) is str:
            self.has_instances = True
            return Instance(*items)
        if tuple(map(type, items)) != _FIELDS.get(tag):
            raise ValueError(f"it has a node with an unknown tag or wrong fields (tag {tag!r})")
        if tag == BYTES:
            return self._bytes(*items)
        if tag == TEXT:
            return items[0].decode(errors="surrogatepass")
        if tag == BIG_INT:
            return int.from_bytes(items[0], "little", signed=True)
        if tag == COMPLEX:
            return complex(*items)
        if items[0] not in DTYPES or len(items[1]) != itemsize(items[0]):
            raise ValueError("a scalar has an unknown dtype, or the wrong size")
        return np.frombuffer(items[1], numpy_dtype(items[0]))[0]

    def _frame(self, offset: Any, dtype: Any, shape: Any, framework: Any) -> Frame:
        if dtype not in DTYPES or framework not in _FRAMEWORKS:
            raise ValueError("a tensor has an unknown dtype or framework")
        if type(shape) is not list or len(shape) > _MAX_AXES:
            raise ValueError("a tensor has no shape, or too many axes")
        extent = itemsize(dtype)
        for number in (offset, *shape):
            if type(number) is not int or number < 0:
                raise ValueError("a tensor's offset or shape is not a count")
        for length in shape:
            extent *= length or 1
        # numpy checks that a view fits its buffer, but with a sum that can overflow.
        if offset % ALIGNMENT or (offset + extent) >> 62:
            raise ValueError("a tensor is misplaced, or its size overflows")
        nbytes, form = extent if all(shape) else 0, (*DTYPES[dtype], *shape)
        return Frame(self._data + offset, dtype, shape, framework, nbytes, form)

    def _bytes(self, offset: int, nbytes: int) -> bytes:
        start, self._room = self._data + offset, self._room - nbytes
        if min(offset, nbytes, self._room) < 0 or start + nbytes > len(self._view):
            raise ValueError("bytes lie outside it, or overlap")
        return self._view[start : start + nbytes].tobytes()
