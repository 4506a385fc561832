"""Host memory to and from DLPack, in every dtype of the table."""

from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.errors import Unavailable
from tensorferry.tensors.dtypes import DTYPES, Array, dtype_name, numpy_dtype

_NAMES = {key: name for name, key in DTYPES.items()}
_CPU = 1
_HOST_DEVICES = (_CPU, 3, 11)  # Also pinned memory of CUDA and of ROCm.


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Exporter:
    """Offers an array's memory to a framework's `from_dlpack`. Strides must be whole elements."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack__(self, **_: object) -> object:
        array = self._array
        strides = [stride // array.itemsize for stride in array.strides]
        code, bits = DTYPES[dtype_name(array.dtype)]
        return _native.make_capsule(address_of(array), code, bits, array.shape, strides, array)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


class _Imported:
    """The base object of an imported array: its capsule keeps the framework's memory alive."""

    def __init__(self, capsule: object, interface: dict[str, object]) -> None:
        self.capsule = capsule
        self.__array_interface__ = interface


def import_array(tensor: Any) -> Array:
    """A numpy view of a DLPack tensor in host memory."""
    device, _ = tensor.__dlpack_device__()
    if device not in _HOST_DEVICES:
        raise Unavailable(
            f"This tensor is on an accelerator (DLPack device type {int(device)}), and tensorferry "
            "handles host memory only. Move it to the CPU first."
        )
    capsule = tensor.__dlpack__()
    address, code, bits, shape, strides = _native.describe_capsule(capsule)
    if (code, bits) not in _NAMES:
        raise ValueError(f"Unsupported dtype {tensor.dtype}.")
    dtype = numpy_dtype(_NAMES[code, bits])
    if 0 in shape:
        return np.empty(shape, dtype)
    interface: dict[str, object] = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides) or None,
    }
    return np.asarray(_Imported(capsule, interface)).view(dtype)
