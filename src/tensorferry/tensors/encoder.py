"""Encodes a value as a list of buffers. No tensor is copied."""

import functools
import math
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tensorferry import _native
from tensorferry.tensors import registry
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.bits import Bits, storable_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dlpack import NAMES, import_all, import_quickly
from tensorferry.tensors.dtypes import Array, itemsize
from tensorferry.tensors.format import (
    BIG_INT,
    BYTES,
    COMPLEX,
    INSTANCE,
    MAGIC,
    MAGIC_WITH_INSTANCES,
    MAPPINGS,
    MAX_DEPTH,
    PREFIX,
    SCALAR,
    SEQUENCES,
    TENSOR,
    TEXT,
    StoredClass,
)
from tensorferry.tensors.frameworks import framework_of
from tensorferry.tensors.known_classes import BY_NAME, OTHER_KINDS
from tensorferry.tensors.repeats import map_repeats

MAX_CONTAINERS = 1 << 20

_INLINE_BYTES = 4096
_PADDING = [bytes(n) for n in range(ALIGNMENT)]
Part = Array | DeviceArray | _native.Imported | bytes


class Blank(NamedTuple):
    """A tensor whose bytes the caller will fill in. It can only be a whole value."""

    shape: tuple[int, ...]
    dtype: str
    framework: str


class Pieced(NamedTuple):
    """Within a value, a flat tensor whose bytes are these parts end to end."""

    parts: list[Part]
    nbytes: int
    dtype: str
    framework: str


class Encoded(msgspec.Struct, gc=False):
    """The value is its parts end to end. Tensors are the caller's own memory, with any strides."""

    parts: list[Part]
    nbytes: int


def encode(value: Any) -> Encoded:
    """A single numpy or torch tensor takes a fast path, with a cached header."""
    if type(value) is np.ndarray and (form := _numpy_form(value.shape, value.dtype)):
        header, padding, nbytes = form
    elif (imported := import_quickly(value)) and (form := _torch_form(imported.form)):
        value, (header, padding, nbytes) = imported, form
    else:
        return _encode(value)
    return Encoded([header, value, padding], nbytes)


def encode_all(values: list[Any]) -> list[Encoded]:
    """A batch of torch tensors is imported in one call."""
    if found := import_all(values):
        tensors, forms = found
        pairs = zip(tensors, map_repeats(_torch_form, forms), strict=True)
        encoded = [Encoded([form[0], tensor, form[1]], form[2]) for tensor, form in pairs if form]
        if len(encoded) == len(values):
            return encoded
    return list(map(encode, values))


def _encode(value: Any) -> Encoded:
    encoder = _Encoder()
    try:
        header = header_of(encoder.node(value, 0), encoder.has_instances)
    except _Refused as refused:
        path = "".join(f"[{step!r}]" for step in reversed(refused.path[-8:]))
        raise refused.kind(f"Cannot store value{path}: {refused}") from None
    return Encoded([header, *encoder.parts], len(header) + encoder.nbytes)


def blank_header(blank: Blank) -> bytes:
    return header_of([TENSOR, 0, blank.dtype, blank.shape, blank.framework])


@functools.lru_cache(maxsize=1024)
def _numpy_form(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Part, Part, int] | None:
    if not dtype.isnative or dtype.kind in OTHER_KINDS:
        return None
    encoded = _encode(np.broadcast_to(np.empty((), dtype), shape))
    header, _, padding = encoded.parts
    return header, padding, encoded.nbytes


@functools.lru_cache(maxsize=1024)
def _torch_form(form: tuple[int, ...]) -> tuple[Part, Part, int] | None:
    if (dtype := NAMES.get((form[0], form[1]))) is None:
        return None
    header = blank_header(Blank(form[2:], dtype, "torch"))
    nbytes = math.prod(form[2:]) * itemsize(dtype)
    padding = _PADDING[-nbytes % ALIGNMENT]
    return header, padding, len(header) + nbytes + len(padding)


def header_of(tree: object, has_instances: bool = False) -> bytes:
    body, magic = msgspec.msgpack.encode(tree), MAGIC_WITH_INSTANCES if has_instances else MAGIC
    return PREFIX.pack(magic, len(body)) + body + _PADDING[-(PREFIX.size + len(body)) % ALIGNMENT]


class _Refused(Exception):
    def __init__(self, kind: type[Exception], reason: object) -> None:
        super().__init__(reason)
        self.kind = kind
        self.path: list[object] = []  # Innermost first.


class _Encoder:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.nbytes = 0
        self.has_instances = False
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
            return value if short else [BYTES, self._frame([value], len(value)), len(value)]
        if kind is complex:
            return [COMPLEX, value.real, value.imag]
        if kind in SEQUENCES or kind in MAPPINGS:
            return self._container(value, depth + 1)
        if stored := registry.class_of(value):
            return self._instance(value, stored, depth + 1)
        if isinstance(value, np.generic):
            array, dtype = self._bits(value)
            return [SCALAR, dtype, _native.join([array])]
        if kind is Pieced:
            parts, nbytes, dtype, framework = value
            shape = [nbytes // itemsize(dtype)]
            return [TENSOR, self._frame(parts, nbytes), dtype, shape, framework]
        if imported := import_quickly(value):
            offset = self._frame([imported], imported.nbytes)
            return [TENSOR, offset, NAMES[imported.dtype], imported.shape, "torch"]
        if framework := framework_of(value):
            array, dtype = self._bits(value)
            return [TENSOR, self._frame([array], array.nbytes), dtype, array.shape, framework]
        if isinstance(value, np.ndarray):  # A masked array gets an error of its own.
            self._bits(value)
        raise _Refused(
            TypeError,
            f"it is a {kind.__name__}. Convert it to tensors, text, numbers, lists and dicts, or "
            f"call tensorferry.{registry.remedy(kind)} in its writers and readers.",
        )

    def _instance(self, value: Any, stored: StoredClass, depth: int) -> list[object]:
        self._enter(depth)
        self.has_instances = True
        try:
            state = stored.pack(value)
        except (TypeError, ValueError) as error:
            raise _Refused(
                TypeError, f"packing its {type(value).__name__} failed: {error}"
            ) from None
        try:
            return [INSTANCE, stored.name, self.node(state, depth)]
        except _Refused as refused:
            if stored.name in BY_NAME:  # The step to its contents would mean nothing to the user.
                del refused.path[-1:]
            raise

    def _enter(self, depth: int) -> None:
        self._containers += 1
        if depth > MAX_DEPTH:
            raise _Refused(ValueError, f"it nests more than {MAX_DEPTH} deep, or contains itself.")
        if self._containers > MAX_CONTAINERS:
            raise _Refused(ValueError, f"it has over {MAX_CONTAINERS:,} lists, tuples and dicts.")

    def _container(self, value: Any, depth: int) -> list[object]:
        self._enter(depth)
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

    def _frame(self, parts: list[Part], nbytes: int) -> int:
        offset, padding = self.nbytes, _PADDING[-nbytes % ALIGNMENT]
        self.parts += parts
        self.parts.append(padding)
        self.nbytes += nbytes + len(padding)
        return offset

    @staticmethod
    def _bits(tensor: Any) -> Bits:
        try:
            return storable_bits(tensor)
        except (TypeError, ValueError) as error:
            raise _Refused(TypeError, error) from None
