"""Views any framework's tensor as an array of its bits."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from tensorferry.errors import CudaError
from tensorferry.tensors import accelerators
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dlpack import OtherAccelerator, host_array, import_array, import_quickly
from tensorferry.tensors.dtypes import Array, carrier, dtype_name, numpy_dtype
from tensorferry.tensors.frameworks import framework_of
from tensorferry.tensors.kinds import check_storable, check_strided


class Bits(NamedTuple):
    """A tensor in a form that needs no ml_dtypes: a host `array` has the dtype's carrier."""

    array: Array | DeviceArray
    dtype: str


class HostBits(NamedTuple):
    array: Array
    dtype: str


class _Unresolved(ValueError):
    """torch has yet to apply a conjugation or a negation to the tensor."""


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


def storable_bits(tensor: Any) -> Bits:
    """`readable_bits`, for a tensor that is to come back from its bits alone."""
    if type(tensor) is not np.ndarray:
        check_storable(tensor)
    return readable_bits(tensor)


def readable_bits(tensor: Any) -> Bits:
    """The tensor's values, for reading: a view, unless only a copy can show them."""
    if isinstance(tensor, np.ndarray):
        if not tensor.dtype.isnative:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="))
    elif isinstance(tensor, np.generic):
        tensor = np.asarray(tensor)
    try:
        return view_bits(tensor)
    except _Unresolved:
        return readable_bits(_resolved(tensor))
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


def _resolved(tensor: Any) -> Any:
    """On a GPU its kernel runs on the current stream, which may not be the caller's `stream`."""
    if not tensor.is_cuda:
        return tensor.resolve_conj().resolve_neg()
    wait = importlib.import_module("torch").cuda.synchronize
    wait(tensor.device)
    resolved = tensor.resolve_conj().resolve_neg()
    wait(tensor.device)
    return resolved


def view_bits(tensor: Any) -> Bits:
    """The tensor's own memory, on the host or a CUDA GPU."""
    if isinstance(tensor, np.ndarray):
        if type(tensor) is not np.ndarray:
            check_strided(tensor)
        dtype = dtype_name(tensor.dtype)
        return Bits(np.asarray(tensor).view(carrier(dtype)), dtype)
    if imported := import_quickly(tensor):
        return Bits(*host_array(imported))
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(
            f"Expected a numpy, torch, JAX or Paddle tensor, not {type(tensor).__name__}."
        )
    check_strided(tensor)
    if hasattr(tensor, "is_neg") and (tensor.is_neg() or tensor.is_conj()):
        raise _Unresolved(
            "This tensor's memory does not hold its values yet. "
            "Call .resolve_conj().resolve_neg() on it first."
        )
    try:
        plain = tensor.detach() if getattr(tensor, "requires_grad", 0) else tensor
        return Bits(*import_array(plain, framework_of(tensor)))
    except CudaError:
        raise
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"This tensor is not plain strided memory: {error}") from error
