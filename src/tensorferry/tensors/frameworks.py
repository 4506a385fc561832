"""Tensors in and out of numpy, torch, JAX and Paddle. A framework is imported only on demand."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorferry._native import address_of, make_capsule
from tensorferry.errors import CudaError, Unavailable
from tensorferry.tensors import accelerators
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dlpack import Exporter, OtherAccelerator, import_array
from tensorferry.tensors.dtypes import DTYPES, Array, carrier, dtype_name, numpy_dtype

ALIGNMENT = 64  # JAX copies whatever is less aligned.


class Bits(NamedTuple):
    """A tensor in a form that needs no ml_dtypes: a host `array` has the dtype's carrier."""

    array: Array | DeviceArray
    dtype: str


class HostBits(NamedTuple):
    array: Array
    dtype: str


def to_numpy(tensor: Any) -> Array:
    """A view of the tensor's memory, with its strides, that keeps the memory alive."""
    array, dtype = view_bits(tensor)
    return _on_host(array).view(numpy_dtype(dtype))


def to_bits(tensor: Any) -> HostBits:
    """`readable_bits`, for a caller that cannot take a CUDA tensor."""
    array, dtype = readable_bits(tensor)
    return HostBits(_on_host(array), dtype)


def _on_host(array: Array | DeviceArray) -> Array:
    if isinstance(array, DeviceArray):
        raise ValueError("This tensor is on a GPU, and one in host memory is needed here.")
    return array


def readable_bits(tensor: Any) -> Bits:
    """The tensor's values, for reading: a view, unless only a copy can show them."""
    if isinstance(tensor, np.ndarray):
        if not tensor.dtype.isnative:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="))
    elif isinstance(tensor, np.generic):
        tensor = np.asarray(tensor)
    elif _is_unresolved(tensor):
        tensor = _resolved(tensor)
    try:
        return view_bits(tensor)
    except OtherAccelerator:
        return view_bits(accelerators.to_host(tensor, framework_of(tensor)))


def writable_bits(tensor: Any) -> Bits:
    """A view through which each of the tensor's elements can be written."""
    if framework_of(tensor) == "jax":
        raise ValueError("it is read-only.")
    bits = view_bits(tensor)
    if is_read_only(bits.array):
        raise ValueError("it is read-only.")
    if overlaps_itself(bits.array):
        raise ValueError("its elements overlap in memory.")
    return bits


def is_read_only(array: Array | DeviceArray) -> bool:
    return isinstance(array, np.ndarray) and not array.flags.writeable


def overlaps_itself(array: Array | DeviceArray) -> bool:
    spanned = array.itemsize
    for stride, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and stride < spanned and array.size:
            return True
        spanned += stride * (count - 1)
    return False


def framework_of(value: object) -> str | None:
    """None if it is not a tensor."""
    kind: type = type(value)
    return _framework_of_type(kind)


@functools.lru_cache(maxsize=256)
def _framework_of_type(kind: type) -> str | None:
    if not hasattr(kind, "__dlpack__") or kind.__name__ == "MaskedArray":
        return None
    packages = {base.__module__.partition(".")[0].removesuffix("lib") for base in kind.__mro__}
    if "tensorferry" in packages:  # A GPU Buffer, whose values come back as numpy's.
        return "numpy"
    return next((name for name in _CONVERTERS if name in packages), None)


def _resolved(tensor: Any) -> Any:
    """On a GPU its kernel runs on the current stream, which may not be the caller's `stream`."""
    if not tensor.is_cuda:
        return tensor.resolve_conj().resolve_neg()
    wait = importlib.import_module("torch").cuda.synchronize
    wait(tensor.device)
    resolved = tensor.resolve_conj().resolve_neg()
    wait(tensor.device)
    return resolved


def _is_unresolved(tensor: Any) -> bool:
    """Whether torch has yet to apply a conjugation or a negation to it."""
    return hasattr(tensor, "is_neg") and (tensor.is_neg() or tensor.is_conj())


def view_bits(tensor: Any) -> Bits:
    """The tensor's own memory, on the host or a CUDA GPU."""
    if isinstance(tensor, np.ndarray):
        dtype = dtype_name(tensor.dtype)
        return Bits(np.asarray(tensor).view(carrier(dtype)), dtype)
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(
            f"Expected a numpy, torch, JAX or Paddle tensor, not {type(tensor).__name__}."
        )
    if _is_unresolved(tensor):
        raise ValueError(
            "This tensor's memory does not hold its values yet. "
            "Call .resolve_conj().resolve_neg() on it first."
        )
    try:
        plain = tensor.detach() if getattr(tensor, "requires_grad", 0) else tensor
        return Bits(*import_array(plain, framework_of(tensor)))
    except CudaError:
        raise
    except (BufferError, RuntimeError) as error:  # Sparse or quantised, for example.
        raise TypeError(f"This tensor is not plain strided memory: {error}") from error


def from_numpy(array: Array, framework: str) -> Any:
    dtype = dtype_name(array.dtype)
    return converter(framework)(array.view(carrier(dtype)), dtype)


@functools.cache
def converter(framework: str) -> Callable[[Array, str], Any]:
    """What turns the fields of Bits into a tensor of the framework. It imports the framework.

    The tensor is a view, which keeps the array alive, unless the framework cannot safely have one:
    torch and Paddle have no read-only flag and need aligned elements, JAX needs 64-byte alignment,
    and all three limit strides. Those cases are copied. TypeError if it lacks the dtype.
    """
    if framework not in _CONVERTERS:
        raise ValueError(f"Unknown framework {framework!r}. Use one of: {', '.join(_CONVERTERS)}.")
    try:
        return functools.partial(_CONVERTERS[framework], importlib.import_module(framework))
    except ImportError as error:
        raise Unavailable(f"framework={framework!r} needs that package: {error}.") from error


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


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An uninitialised array that every framework can view."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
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


def _lacks(framework: str, dtype: str) -> TypeError:
    return TypeError(f"{framework} has no {dtype}. Use framework='numpy' for it.")


def _to_numpy(_: Any, array: Array, dtype: str) -> Array:
    wanted = numpy_dtype(dtype)
    return array if array.dtype is wanted else array.view(wanted)


def _to_torch(torch: Any, array: Array, dtype: str) -> Any:
    if not hasattr(torch, dtype):
        raise _lacks("torch", dtype)
    # A negative stride would abort the process.
    plain = array.flags.c_contiguous or all(
        s >= 0 and not s % array.itemsize for s in array.strides
    )
    if not (plain and _is_mutable(array)):
        array = aligned_copy(array)
    return torch.from_dlpack(make_capsule(array, DTYPES[dtype][0]))


def _to_jax(jax: Any, array: Array, dtype: str) -> Any:
    if address_of(array) % ALIGNMENT or not _is_dense(array):
        array = aligned_copy(array)
    with jax.enable_x64(True):  # Otherwise 64-bit values are silently cut to 32.
        if array.size == 0:
            return jax.numpy.zeros(array.shape, dtype)
        return jax.dlpack.from_dlpack(Exporter(array, dtype))


def _to_paddle(paddle: Any, array: Array, dtype: str) -> Any:
    # Paddle names the wide unsigned types, but reads uint16 as bfloat16 and cannot use the others.
    if not hasattr(paddle, dtype) or dtype in ("uint16", "uint32", "uint64"):
        raise _lacks("Paddle", dtype)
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
