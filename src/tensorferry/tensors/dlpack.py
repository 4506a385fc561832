"""Tensors to and from DLPack, in every dtype of the table."""

import sys
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.errors import Unavailable
from tensorferry.tensors.device import CUDA, DeviceArray
from tensorferry.tensors.dtypes import DTYPES, Array, carrier

_NAMES = {key: name for name, key in DTYPES.items()}
_CPU = 1
_HOST_DEVICES = (_CPU, 3, 11)  # Also pinned memory of CUDA and of ROCm.
_CUDA_DEVICES = (CUDA, 13)  # Also managed memory.


class OtherAccelerator(Unavailable):
    """The tensor is neither in host memory nor on a CUDA GPU."""


class Exporter:
    """Offers an array's memory to a framework's `from_dlpack`."""

    def __init__(self, array: Array, dtype: str) -> None:
        self._array = array
        self._dtype = dtype

    def __dlpack__(self, **_: object) -> object:
        return _native.make_capsule(self._array, DTYPES[self._dtype][0])

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


class _Imported:
    """The base object of an imported array: its capsule keeps the framework's memory alive."""

    def __init__(self, capsule: object, interface: dict[str, object]) -> None:
        self.capsule = capsule
        self.__array_interface__ = interface


def import_array(tensor: Any, framework: str | None) -> tuple[Array | DeviceArray, str]:
    """A view of the bits of a DLPack tensor, and the name of its dtype."""
    try:
        kind, device = tensor.__dlpack_device__()
    except (BufferError, RuntimeError, ValueError):  # DLPack has no number for some devices.
        if getattr(tensor, "is_meta", False):
            raise
        kind = device = None
    if kind == CUDA and framework == "paddle" and sys.modules["paddle"].is_compiled_with_rocm():
        kind = None
    if kind in _HOST_DEVICES:
        capsule = tensor.__dlpack__()
    elif kind in _CUDA_DEVICES:
        capsule = _cuda_capsule(tensor, framework, device)
    else:
        raise OtherAccelerator(
            "This tensor is on an accelerator other than a CUDA GPU, so tensorferry cannot use its "
            "memory in place. Move it to the CPU first."
        )
    address, code, bits, shape, strides = _native.describe_capsule(capsule)
    if (code, bits) not in _NAMES:
        raise ValueError(f"Unsupported dtype {tensor.dtype}.")
    name = _NAMES[code, bits]
    dtype = carrier(name)
    if 0 in shape:
        return np.empty(shape, dtype), name
    steps = tuple(stride * dtype.itemsize for stride in strides) or None
    if kind in _CUDA_DEVICES:
        return DeviceArray(address, tuple(shape), steps, name, device, capsule, framework), name
    interface: dict[str, object] = {
        "version": 3,
        "data": (address, False),
        "typestr": dtype.str,
        "shape": tuple(shape),
        "strides": steps,
    }
    return np.asarray(_Imported(capsule, interface)), name


def _cuda_capsule(tensor: Any, framework: str | None, device: int) -> object:
    """With -1 nothing is ordered, since we follow that framework's own current stream."""
    if framework == "torch":
        with sys.modules["torch"].cuda.device(device):  # It exports only from its current GPU.
            return tensor.__dlpack__(stream=-1)
    return tensor.__dlpack__(stream=-1) if framework == "paddle" else tensor.__dlpack__()
