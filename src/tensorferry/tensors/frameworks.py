"""Makes numpy, torch, JAX or Paddle tensors of arrays, importing a framework only on demand."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry._native import address_of, make_capsule, make_tensor
from tensorferry.errors import Unavailable
from tensorferry.tensors.aligned import ALIGNMENT, aligned_copy
from tensorferry.tensors.dlpack import Exporter, torch_exchange
from tensorferry.tensors.dtypes import (
    DTYPES,
    FLOAT4,
    Array,
    carrier,
    dtype_name,
    lacks,
    numpy_dtype,
)


def framework_of(value: object) -> str | None:
    """None if it is not a tensor."""
    kind: type = type(value)
    return _framework_of_type(kind)


@functools.lru_cache(maxsize=256)
def _framework_of_type(kind: type) -> str | None:
    if not hasattr(kind, "__dlpack__") or "MaskedArray" in (b.__name__ for b in kind.__mro__):
        return None
    packages = {base.__module__.partition(".")[0].removesuffix("lib") for base in kind.__mro__}
    if "tensorferry" in packages:  # A GPU Buffer, whose values come back as numpy's.
        return "numpy"
    return next((name for name in _CONVERTERS if name in packages), None)


def from_numpy(array: Array, framework: str) -> Any:
    dtype = dtype_name(array.dtype)
    return converter(framework)(array.view(carrier(dtype)), dtype)


@functools.cache
def converter(framework: str) -> Callable[[Array, str], Any]:
    """A function from the fields of Bits to a tensor of the framework, which this imports.

    The tensor is a view, which keeps the array alive, unless the framework cannot safely have one:
    torch and Paddle have no read-only flag and need aligned elements, JAX needs 64-byte alignment,
    and all three limit strides. Those cases are copied. TypeError if it lacks the dtype.
    """
    if framework not in _CONVERTERS:
        raise ValueError(f"Unknown framework {framework!r}. Use one of: {', '.join(_CONVERTERS)}.")
    module = imported(framework, f"framework={framework!r}")
    return functools.partial(_CONVERTERS[framework], module)


def imported(module: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"{needed_by} needs that package: {error}.") from error


@functools.cache
def exchange_for(dtype: str) -> object | None:
    """torch's C exchange API, if it has one. TypeError if it lacks the dtype."""
    converter("torch")(np.empty(0, carrier(dtype)), dtype)
    return torch_exchange()


def from_device(buffer: object, dtype: str, framework: str) -> Any:
    """A view, in torch, JAX or Paddle, of GPU memory that speaks DLPack."""
    converter(framework)(np.empty(0, carrier(dtype)), dtype)  # TypeError if it lacks the dtype.
    module = importlib.import_module(framework)
    try:
        if framework != "jax":
            return module.from_dlpack(buffer)
        with module.enable_x64(True):
            return module.dlpack.from_dlpack(buffer)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise Unavailable(
            f"{framework} cannot view GPU memory ({error}). Install its CUDA build."
        ) from error


def _axis_order(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def _is_dense(array: Array) -> bool:
    """Whether it is contiguous in some order of its axes."""
    return array.flags.c_contiguous or array.transpose(_axis_order(array)).flags.c_contiguous


def _is_mutable(array: Array) -> bool:
    return array.flags.writeable and address_of(array) % array.itemsize == 0


def _to_numpy(_: Any, array: Array, dtype: str) -> Array:
    wanted = numpy_dtype(dtype)
    return array if array.dtype is wanted else array.view(wanted)


def _to_torch(torch: Any, array: Array, dtype: str) -> Any:
    if not hasattr(torch, dtype):
        raise lacks("torch", dtype)
    (code, bits), exchange = DTYPES[dtype], torch_exchange()
    if (
        exchange
        and (tensor := make_tensor(exchange, code, bits, array.shape, 0, array)) is not None
    ):
        return tensor
    # A negative stride would abort the process.
    plain = array.flags.c_contiguous or all(
        s >= 0 and not s % array.itemsize for s in array.strides
    )
    if not (plain and _is_mutable(array)):
        array = aligned_copy(array)
    return torch.from_dlpack(make_capsule(array, code))


def _to_jax(jax: Any, array: Array, dtype: str) -> Any:
    if dtype == FLOAT4:
        raise lacks("JAX", dtype)
    if address_of(array) % ALIGNMENT or not _is_dense(array):
        array = aligned_copy(array)
    with jax.enable_x64(True):  # Otherwise 64-bit values are silently cut to 32.
        if array.size == 0:
            return jax.numpy.zeros(array.shape, dtype)
        return jax.dlpack.from_dlpack(Exporter(array, dtype))


def _to_paddle(paddle: Any, array: Array, dtype: str) -> Any:
    # Paddle names the wide unsigned types, but reads uint16 as bfloat16 and cannot use the others.
    if not hasattr(paddle, dtype) or dtype in ("uint16", "uint32", "uint64"):
        raise lacks("Paddle", dtype)
    if not _is_mutable(array) or not _is_dense(array):
        array = aligned_copy(array)
    # Not by DLPack: Paddle keeps one deleter per address, so two imports of one address leak one
    # owner and release the other early. This constructor holds a plain reference.
    order = _axis_order(array)
    tensor = paddle.Tensor(value=array.transpose(order), place=paddle.CPUPlace(), zero_copy=True)
    if dtype.startswith("float8"):
        tensor = tensor.view(getattr(paddle, dtype))
    if order == sorted(order):
        return tensor
    return paddle.as_strided(tensor, array.shape, [s // array.itemsize for s in array.strides])


_CONVERTERS: dict[str, Callable[[Any, Array, str], Any]] = {
    "numpy": _to_numpy,
    "torch": _to_torch,
    "jax": _to_jax,
    "paddle": _to_paddle,
}
