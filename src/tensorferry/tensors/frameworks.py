"""Tensors in and out of numpy, torch, JAX and Paddle. A framework is imported only on demand."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tensorferry.errors import Unavailable
from tensorferry.tensors.dlpack import Exporter, address_of, import_array
from tensorferry.tensors.dtypes import Array, dtype_name

ALIGNMENT = 64  # JAX copies whatever is less aligned.


def to_numpy(tensor: Any) -> Array:
    """A view of the tensor's memory, with its strides, that keeps the memory alive."""
    if isinstance(tensor, np.ndarray):
        dtype_name(tensor.dtype)
        return np.asarray(tensor)
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(
            f"Expected a numpy, torch, JAX or Paddle tensor, not {type(tensor).__name__}."
        )
    if hasattr(tensor, "is_neg") and (tensor.is_neg() or tensor.is_conj()):
        raise ValueError(
            "This tensor's memory does not hold its values yet. "
            "Call .resolve_conj().resolve_neg() on it first."
        )
    return import_array(tensor.detach() if hasattr(tensor, "detach") else tensor)


def from_numpy(array: Array, framework: str) -> Any:
    """The array as a tensor of the framework, with the same dtype and bits.

    It is a view, which keeps the array alive, unless the framework cannot safely have one:
    torch and Paddle have no read-only flag and need aligned elements, JAX needs 64-byte alignment,
    and all three limit strides. Those cases are copied. TypeError if it lacks the dtype.
    """
    module = load_framework(framework)
    return _CONVERTERS[framework](module, array)


def load_framework(framework: str) -> ModuleType:
    if framework not in _CONVERTERS:
        raise ValueError(f"Unknown framework {framework!r}. Use one of: {', '.join(_CONVERTERS)}.")
    try:
        return importlib.import_module(framework)
    except ImportError as error:
        raise Unavailable(f"framework={framework!r} needs that package: {error}.") from error


def require_host(device: object) -> None:
    if device is not None and str(device) not in ("cpu", "cpu:0", "Place(cpu)"):
        raise Unavailable(f"device={device!r}: tensorferry handles host memory only.")


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised array that every framework can view."""
    nbytes = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def _copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _axis_order(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -array.strides[axis])


def _is_dense(array: Array) -> bool:
    """Whether it is contiguous in some order of its axes."""
    return array.flags.c_contiguous or array.transpose(_axis_order(array)).flags.c_contiguous


def _is_mutable(array: Array) -> bool:
    return array.flags.writeable and address_of(array) % array.itemsize == 0


def _lacks(framework: str, array: Array) -> TypeError:
    return TypeError(f"{framework} has no {dtype_name(array.dtype)}. Use framework='numpy' for it.")


def _to_torch(torch: Any, array: Array) -> Any:
    if not hasattr(torch, dtype_name(array.dtype)):
        raise _lacks("torch", array)
    # A negative stride would abort the process.
    if not _is_mutable(array) or any(s < 0 or s % array.itemsize for s in array.strides):
        array = _copy(array)
    return torch.from_dlpack(Exporter(array).__dlpack__())


def _to_jax(jax: Any, array: Array) -> Any:
    if address_of(array) % ALIGNMENT or not _is_dense(array):
        array = _copy(array)
    with jax.enable_x64(True):  # Otherwise 64-bit values are silently cut to 32.
        if array.size == 0:
            return jax.numpy.zeros(array.shape, array.dtype)
        return jax.dlpack.from_dlpack(Exporter(array))


def _to_paddle(paddle: Any, array: Array) -> Any:
    name = dtype_name(array.dtype)
    # Paddle names the wide unsigned types, but reads uint16 as bfloat16 and cannot use the others.
    if not hasattr(paddle, name) or name in ("uint16", "uint32", "uint64"):
        raise _lacks("Paddle", array)
    if not _is_mutable(array) or not _is_dense(array):
        array = _copy(array)
    # Not by DLPack: Paddle keeps one deleter per address, so two imports of one address leak one
    # owner and release the other early. This constructor holds a plain reference.
    order = _axis_order(array)
    carrier = "uint16" if name == "bfloat16" else "uint8" if name.startswith("float8") else name
    tensor = paddle.Tensor(
        value=array.transpose(order).view(carrier), place=paddle.CPUPlace(), zero_copy=True
    )
    if name.startswith("float8"):
        tensor = tensor.view(getattr(paddle, name))
    if order == sorted(order):
        return tensor
    return paddle.as_strided(tensor, array.shape, [s // array.itemsize for s in array.strides])


_CONVERTERS: dict[str, Callable[[Any, Array], Any]] = {
    "numpy": lambda _, array: array,
    "torch": _to_torch,
    "jax": _to_jax,
    "paddle": _to_paddle,
}
