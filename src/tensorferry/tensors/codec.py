"""Values as bytes: a typed header, then raw frames aligned to 64. docs/formats.md is the spec."""

import functools
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tensorferry import _native
from tensorferry.errors import Corrupt
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import DTYPES, Array, carrier, itemsize, numpy_dtype
from tensorferry.tensors.frameworks import ALIGNMENT, Bits, framework_of, readable_bits

MAX_DEPTH = 100
MAX_CONTAINERS = 1 << 20

LIST, TUPLE, DICT, ORDERED_DICT, TENSOR, BYTES, TEXT, BIG_INT, COMPLEX, SCALAR = range(10)
_MAGIC = b"TFVALUE\1"  # The last byte is the version.
_PREFIX = struct.Struct("<8sQ")
_TENSOR_NODE = bytes([0x95, TENSOR])  # How msgpack starts one.
_INLINE_BYTES = 4096
_PADDING = [bytes(n) for n in range(ALIGNMENT)]
_SEQUENCES = {list: LIST, tuple: TUPLE}
_MAPPINGS = {dict: DICT, OrderedDict: ORDERED_DICT}
_CONTAINERS: dict[int, type] = {LIST: list, TUPLE: tuple, DICT: dict, ORDERED_DICT: OrderedDict}
_FIELDS = {
    BYTES: (int, int),
    TEXT: (bytes,),
    BIG_INT: (bytes,),
    COMPLEX: (float, float),
    SCALAR: (str, bytes),
}
_FRAMEWORKS = "numpy", "torch", "jax", "paddle"
_MAX_AXES = 64
_unpack = msgspec.msgpack.Decoder().decode


Part = Array | DeviceArray | bytes


class Blank(NamedTuple):
    """A tensor whose bytes the caller will fill in. It can only be a whole value."""

    shape: tuple[int, ...]
    dtype: str
    framework: str


class Encoded(NamedTuple):
    """The value is its parts end to end. Tensors are the caller's own memory, with any strides."""

    parts: list[Part]
    nbytes: int


def encode(value: Any) -> Encoded:
    if type(value) is np.ndarray and value.dtype.isnative:  # The usual value, whose header repeats.
        header, padding, nbytes = _array_form(value.shape, value.dtype)
        return Encoded([header, value, padding], nbytes)
    return _encode(value)


def _encode(value: Any) -> Encoded:
    encoder = _Encoder()
    try:
        header = _header(encoder.node(value, 0))
    except _Refused as refused:
        path = "".join(f"[{step!r}]" for step in reversed(refused.path[-8:]))
        raise refused.kind(f"Cannot store value{path}: {refused}") from None
    return Encoded([header, *encoder.parts], len(header) + encoder.nbytes)


def blank_header(blank: Blank) -> bytes:
    return _header([TENSOR, 0, blank.dtype, blank.shape, blank.framework])


@functools.lru_cache(maxsize=1024)
def _array_form(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Part, Part, int]:
    (header, _, padding), nbytes = _encode(np.broadcast_to(np.empty((), dtype), shape))
    return header, padding, nbytes


def _header(tree: object) -> bytes:
    body = msgspec.msgpack.encode(tree)
    return (
        _PREFIX.pack(_MAGIC, len(body)) + body + _PADDING[-(_PREFIX.size + len(body)) % ALIGNMENT]
    )


class _Refused(Exception):
    def __init__(self, kind: type[Exception], reason: object) -> None:
        super().__init__(reason)
        self.kind = kind
        self.path: list[object] = []  # Innermost first.


class _Encoder:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.nbytes = 0
        self._containers = 0

    def node(self, value: Any, depth: int) -> object:
        kind = type(value)  # Exactly: a subclass would come back as something else.
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            if -(1 << 63) <= value < 1 << 64:
                return value
            return [BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
        if kind is str:
            if len(value) < _INLINE_BYTES and value.isascii():
                return value
            return [TEXT, self.node(value.encode(errors="surrogatepass"), depth)]
        if kind is bytes:
            short = len(value) < _INLINE_BYTES
            return value if short else [BYTES, self._frame(value, len(value)), len(value)]
        if kind is complex:
            return [COMPLEX, value.real, value.imag]
        if kind in _SEQUENCES or kind in _MAPPINGS:
            return self._container(value, depth + 1)
        if isinstance(value, np.generic):
            array, dtype = self._bits(value)
            return [SCALAR, dtype, _native.join([array])]
        if framework := framework_of(value):
            array, dtype = self._bits(value)
            return [TENSOR, self._frame(array, array.nbytes), dtype, array.shape, framework]
        raise _Refused(
            TypeError,
            f"it is a {kind.__name__}. A value is a tensor, str, bytes, number, bool or None, or a "
            "plain list, tuple or dict of those.",
        )

    def _container(self, value: Any, depth: int) -> list[object]:
        self._containers += 1
        if depth > MAX_DEPTH:
            raise _Refused(ValueError, f"it nests more than {MAX_DEPTH} deep, or contains itself.")
        if self._containers > MAX_CONTAINERS:
            raise _Refused(ValueError, f"it has over {MAX_CONTAINERS:,} lists, tuples and dicts.")
        is_mapping = type(value) in _MAPPINGS
        node: list[object] = [(_MAPPINGS if is_mapping else _SEQUENCES)[type(value)]]  # type: ignore[index]
        for step, item in value.items() if is_mapping else enumerate(value):
            try:
                if is_mapping:
                    if framework_of(step):
                        raise _Refused(TypeError, "a tensor cannot be a key.")
                    node.append(self.node(step, depth))
                node.append(self.node(item, depth))
            except _Refused as refused:
                refused.path.append(step)
                raise
        return node

    def _frame(self, data: Part, nbytes: int) -> int:
        offset, padding = self.nbytes, _PADDING[-nbytes % ALIGNMENT]
        self.parts += data, padding
        self.nbytes += nbytes + len(padding)
        return offset

    @staticmethod
    def _bits(tensor: Any) -> Bits:
        try:
            return readable_bits(tensor)
        except (TypeError, ValueError) as error:
            raise _Refused(TypeError, error) from None


class Frame(msgspec.Struct, gc=False):
    """A tensor within an encoded value."""

    offset: int
    dtype: str
    shape: list[int]
    framework: str

    def view(self, memory: Any) -> Array:
        """Its bits, in the value's memory or a copy of that."""
        try:
            return np.ndarray(self.shape, carrier(self.dtype), memory, self.offset)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise _malformed(error) from None


def decode(memory: Any, make_tensor: Callable[[Frame], Any]) -> Any:
    """The value in a buffer. Tensors are whatever `make_tensor` returns."""
    view = memoryview(memory)
    if lone := lone_tensor(view[:ALIGNMENT].tobytes()):
        return make_tensor(lone)
    return _map_frames(_parse(view), make_tensor)


@functools.lru_cache(maxsize=1024)
def lone_tensor(start: bytes) -> Frame | None:
    """The usual value is one tensor, whose whole header is in its first 64 bytes and repeats."""
    if start[_PREFIX.size : _PREFIX.size + 2] != _TENSOR_NODE:
        return None
    fits = _PREFIX.size + _PREFIX.unpack_from(start)[1] <= len(start)
    return _parse(memoryview(start)) if fits else None


def _parse(view: memoryview) -> Any:
    """The value, with a Frame for each tensor."""
    try:
        magic, length = _PREFIX.unpack_from(view)
        if magic != _MAGIC:
            raise ValueError("it is not in format 1")
        end = _PREFIX.size + length
        return _Decoder(view, end + -end % ALIGNMENT).value(_unpack(view[_PREFIX.size : end]), 0)
    except (struct.error, LookupError, TypeError, ValueError, RecursionError) as error:
        raise _malformed(error) from None


def _map_frames(value: Any, change: Callable[[Frame], Any]) -> Any:
    kind = type(value)
    if kind is Frame:
        return change(value)
    if kind in _SEQUENCES:
        return kind([_map_frames(item, change) for item in value])
    if kind in _MAPPINGS:
        return kind((key, _map_frames(item, change)) for key, item in value.items())
    return value


def _malformed(error: Exception) -> Corrupt:
    return Corrupt(f"A stored value is malformed: {error}.")


class _Decoder:
    """Trusts nothing: each node must have just the fields that the encoder gives its kind."""

    def __init__(self, view: memoryview, data: int) -> None:
        self._view, self._data = view, data
        self._room = len(view) - data  # Or a few nodes could copy the same bytes without end.

    def value(self, node: Any, depth: int) -> Any:
        if type(node) is not list:
            if isinstance(node, int | float | str | bytes | None):
                return node
            raise ValueError(f"it has a {type(node).__name__} in its header")
        tag, *fields = node
        if tag == TENSOR:
            return self._frame(*fields)
        if depth >= MAX_DEPTH + 2 * (tag not in _CONTAINERS):
            raise ValueError("it nests too deeply")
        items = [self.value(field, depth + 1) for field in fields]
        if tag in (LIST, TUPLE):
            return items if tag == LIST else tuple(items)
        if tag in (DICT, ORDERED_DICT):
            return _CONTAINERS[tag](zip(items[::2], items[1::2], strict=True))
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
        return Frame(self._data + offset, dtype, shape, framework)

    def _bytes(self, offset: int, nbytes: int) -> bytes:
        start, self._room = self._data + offset, self._room - nbytes
        if min(offset, nbytes, self._room) < 0 or start + nbytes > len(self._view):
            raise ValueError("bytes lie outside it, or overlap")
        return self._view[start : start + nbytes].tobytes()
