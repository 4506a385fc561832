"""Classes of other libraries that are stored without being registered. docs/formats.md is the spec.

Each state is a tuple that starts with the contents. A library is imported only to read its class.
"""

import functools
import math
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from tensorferry.tensors.bits import to_numpy
from tensorferry.tensors.dtypes import Array
from tensorferry.tensors.format import StoredClass
from tensorferry.tensors.frameworks import framework_of, from_numpy, imported
from tensorferry.tensors.kinds import is_nested

OTHER_KINDS = "OSUTMm"  # numpy's kinds of dtype that are not numbers: objects, text and times.
_FIXED_WIDTH = re.compile(r"[<>|]([SU]\d{1,10}|[Mm]8(\[\w{1,16}\])?)")
_PLAIN = bool, int, float, str, bytes


def class_of(value: Any) -> StoredClass | None:
    kind: type = type(value)
    if kind is np.ndarray:
        return _ARRAY if value.dtype.kind in OTHER_KINDS else None
    return _class_of_type(kind)


@functools.lru_cache(maxsize=256)
def _class_of_type(kind: type) -> StoredClass | None:
    package = kind.__module__.partition(".")[0]
    if package == "PIL" and issubclass(kind, sys.modules["PIL.Image"].Image):
        return _IMAGE  # Each file format has a subclass, which only knows how to load it.
    return _BY_TYPE.get((package, kind.__name__))


def _pack_array(array: Array) -> tuple[Any, ...]:
    if array.dtype.kind == "O":
        return array.reshape(-1).tolist(), "O", array.shape
    if array.dtype.kind != "T":
        return array.tobytes(), array.dtype.str, array.shape
    options = {"na_object": array.dtype.na_object} if hasattr(array.dtype, "na_object") else {}
    return array.reshape(-1).tolist(), "T", array.shape, options


def _unpack_array(state: Any) -> Array:
    items, name, shape, *options = state
    if name == "O":
        return np.fromiter(items, object, len(items)).reshape(shape)
    if name == "T":
        return np.array(items, np.dtypes.StringDType(**options[0])).reshape(shape)
    if not _FIXED_WIDTH.fullmatch(name):
        raise ValueError(f"unknown dtype {name!r}")
    if (dtype := np.dtype(name)).itemsize * math.prod(shape) != len(items):
        raise ValueError("its size does not match its shape")
    if dtype.kind == "U" and np.frombuffer(items, f"{name[0]}u4").max(initial=0) > sys.maxunicode:
        raise ValueError("it holds no text")
    return np.ndarray(shape, dtype, items).copy()


class _Nested(NamedTuple):
    """One of torch's nested tensors, which only a TensorDict may hold."""

    tensor: Any


def _pack_nested(nested: _Nested) -> tuple[Any, ...]:
    tensor = nested.tensor
    if tensor.layout is sys.modules["torch"].strided:
        return (list(tensor.unbind()),)
    return ([tensor.values(), tensor.offsets(), tensor.lengths()], tensor._ragged_idx)


def _unpack_nested(state: Any) -> Any:
    nested, tensors = imported("torch", "A nested tensor").nested, list(map(_in_torch, state[0]))
    if len(state) == 1:
        return nested.as_nested_tensor(tensors)
    return nested.nested_tensor_from_jagged(*tensors, jagged_dim=state[1])


def _in_torch(value: Any) -> Any:
    """Whatever `framework` the reader has asked for."""
    is_other = framework_of(value) not in (None, "torch")
    return from_numpy(to_numpy(value), "torch") if is_other else value


def _pack_tensordict(value: Any) -> tuple[Any, ...]:
    entries = {key: _Nested(each) if is_nested(each) else each for key, each in value.items()}
    names = value.names if any(value.names) else None
    return entries, tuple(value.batch_size), names, value.device is not None


def _unpack_tensordict(state: Any) -> Any:
    entries, batch_size, names, has_device = state
    entries = {key: _in_torch(each) for key, each in entries.items()}
    device = "cpu" if has_device else None
    return _tensordict().TensorDict(entries, batch_size, device=device, names=names)


def _tensordict() -> Any:
    return imported("tensordict", "A stored TensorDict")


def _stack(name: str) -> StoredClass:
    return StoredClass(
        f".{name}",
        lambda value: (list(value.tensordicts), value.stack_dim),
        lambda state: getattr(_tensordict(), name)(*state[0], stack_dim=state[1]),
    )


def _non_tensor(name: str) -> StoredClass:
    return StoredClass(
        f".{name}",
        lambda value: (value.data, tuple(value.batch_size)),
        lambda state: getattr(_tensordict(), name)(data=state[0], batch_size=state[1]),
    )


def _model_inputs(name: str) -> StoredClass:
    """What transformers' processors and tokenizers return."""
    return StoredClass(
        f".{name}",
        lambda value: (dict(value.data),),
        lambda state: getattr(imported("transformers", f"A stored {name}"), name)(state[0]),
    )


def _pack_image(image: Any) -> tuple[Any, ...]:
    pixels = image.tobytes()  # First, since it loads a file's palette too.
    palette = image.palette and (image.palette.mode, bytes(image.getpalette(image.palette.mode)))
    info = {key: value for key, value in image.info.items() if _is_plain((key, value))}
    return pixels, image.mode, image.size, palette, info


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def _unpack_image(state: Any) -> Any:
    pixels, mode, size, palette, info = state
    if math.prod(size) > 8 * len(pixels):  # Pillow allocates before it checks.
        raise ValueError("it has too few pixels for its size")
    image = imported("PIL.Image", "A stored image").frombytes(mode, size, pixels)
    if palette:
        image.putpalette(palette[1], palette[0])
    image.info.update(info)
    return image


_ARRAY = StoredClass(".ndarray", _pack_array, _unpack_array)
_IMAGE = StoredClass(".Image", _pack_image, _unpack_image)
_TIME = StoredClass(".time", lambda time: (np.asarray(time),), lambda state: state[0][()])
_BY_TYPE = {
    ("numpy", "str_"): StoredClass(".str_", lambda s: (str.__str__(s),), lambda s: np.str_(s[0])),
    ("numpy", "bytes_"): StoredClass(
        ".bytes_", lambda s: (bytes.__getitem__(s, slice(None)),), lambda s: np.bytes_(s[0] + b"")
    ),
    ("numpy", "datetime64"): _TIME,
    ("numpy", "timedelta64"): _TIME,
    ("tensorferry", "_Nested"): StoredClass(".nested", _pack_nested, _unpack_nested),
    ("torch", "Size"): StoredClass(
        ".Size", lambda size: (tuple(size),), lambda s: imported("torch", "A Size").Size(s[0])
    ),
    ("tensordict", "TensorDict"): StoredClass(".TensorDict", _pack_tensordict, _unpack_tensordict),
    **{("tensordict", n): _stack(n) for n in ("LazyStackedTensorDict", "NonTensorStack")},
    **{("tensordict", n): _non_tensor(n) for n in ("NonTensorData", "MetaData")},
    **{("transformers", n): _model_inputs(n) for n in ("BatchFeature", "BatchEncoding")},
}
BY_NAME = {each.name: each for each in (_ARRAY, _IMAGE, *_BY_TYPE.values())}
