"""From a value to the parts of its bytes. No tensor is copied."""

import functools
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tensorferry import _native
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.bits import Bits, readable_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array
from tensorferry.tensors.frameworks import framework_of
from tensorferry.tensors.nodes import (
    BIG_INT,
    BYTES,
    COMPLEX,
    MAGIC,
    MAPPINGS,
    MAX_DEPTH,
    PREFIX,
    SCALAR,
    SEQUENCES,
    TENSOR,
    TEXT,
)

MAX_CONTAINERS = 1 << 20

_INLINE_BYTES = 4096
_PADDING = [bytes(n) for n in range(ALIGNMENT)]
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
    return PREFIX.pack(MAGIC, len(body)) + body + _PADDING[-(PREFIX.size + len(body)) % ALIGNMENT]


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
        if kind in SEQUENCES or kind in MAPPINGS:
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
        is_mapping = type(value) in MAPPINGS
        node: list[object] = [(MAPPINGS if is_mapping else SEQUENCES)[type(value)]]  # type: ignore[index]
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
