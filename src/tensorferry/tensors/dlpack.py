"""Tensors to and from DLPack, in every dtype of the table."""

import functools
import sys
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.errors import Unavailable
from tensorferry.tensors.device import CUDA, DeviceArray
from tensorferry.tensors.dtypes import DTYPES, Array, carrier

NAMES = {key: name for name, key in DTYPES.items()}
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


class _Base:
    """The base object of an imported array, which keeps the framework's memory alive."""

    def __init__(self, tensor: _native.Imported, dtype: str) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, False),
            "typestr": carrier(dtype).str,
            "shape": tensor.shape,
            "strides": tensor.strides,
        }


@functools.cache
def torch_exchange() -> object | None:
    """The capsule of torch's C exchange API, unless it is too old to have one."""
    return getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)


@functools.lru_cache(maxsize=256)
def _exporter(kind: type) -> object | None:
    """For torch's own classes only: a subclass's memory need not hold its values."""
    torch = sys.modules.get("torch")
    if torch and kind.__module__.startswith("torch") and kind in (torch.Tensor, torch.nn.Parameter):
        return torch_exchange() or torch.utils.dlpack.to_dlpack
    return None


def is_plain_torch(kind: type) -> bool:
    return _exporter(kind) is not None


def import_quickly(tensor: Any) -> _native.Imported | None:
    """A torch tensor in host memory, with a dtype of the table; or else None."""
    kind: type = type(tensor)
    imported = _native.import_torch(exporter, tensor) if (exporter := _exporter(kind)) else None
    return imported if imported and imported.dtype in NAMES else None


def import_all(tensors: list[Any]) -> tuple[list[_native.Imported], list[tuple[int, ...]]] | None:
    """Torch tensors of one class in host memory, and their forms, with any dtype; or else None."""
    kind: type = type(tensors[0]) if tensors else object
    exporter = _exporter(kind)
    return _native.import_all_torch(exporter, kind, tensors) if exporter else None


def host_array(tensor: _native.Imported) -> tuple[Array, str]:
    """A view of its bits, and the name of its dtype."""
    name = NAMES[tensor.dtype]
    if not tensor.nbytes:
        return np.empty(tensor.shape, carrier(name)), name
    return np.asarray(_Base(tensor, name)), name


def import_array(tensor: Any, framework: str | None) -> tuple[Array | DeviceArray, str]:
    """A view of the bits of a DLPack tensor, and the name of its dtype."""
    try:
        kind, device = tensor.__dlpack_device__()
    except (BufferError, RuntimeError, ValueError):  # DLPack has no number for some devices.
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
    found = _native.Imported(capsule)
    if (name := NAMES.get(found.dtype)) is None:
        raise ValueError(f"Unsupported dtype {tensor.dtype}.")
    if framework == "torch" and found.nbytes:
        found.hold_storage(tensor)
    if kind in _HOST_DEVICES or not found.nbytes:
        return host_array(found)
    array = DeviceArray(found.address, found.shape, found.strides, name, device, found, framework)
    return array, name


def _cuda_capsule(tensor: Any, framework: str | None, device: int) -> object:
    """`stream=-1` skips synchronising: our copies wait for the framework's current stream."""
    if framework == "torch":
        with sys.modules["torch"].cuda.device(device):  # It exports only from its current GPU.
            return tensor.__dlpack__(stream=-1)
    return tensor.__dlpack__(stream=-1) if framework == "paddle" else tensor.__dlpack__()
