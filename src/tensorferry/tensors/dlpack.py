"""Host memory to and from DLPack, in every dtype of the table."""

from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.errors import Unavailable
from tensorferry.tensors.dtypes import DTYPES, Array, carrier

_NAMES = {key: name for name, key in DTYPES.items()}
_CPU = 1
_HOST_DEVICES = (_CPU, 3, 11)  # Also pinned memory of CUDA and of ROCm.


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


def import_array(tensor: Any) -> tuple[Array, str]:
    """A numpy view of the bits of a DLPack tensor in host memory, and the name of its dtype."""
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
    name = _NAMES[code, bits]
    dtype = carrier(name)
    if 0 in shape:
        return np.empty(shape, dtype), name
    interface: dict[str, object] = {
        "version": 3,
        "data": (address, False),
        "typestr": dtype.str,
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides) or None,
    }
    return np.asarray(_Imported(capsule, interface)), name
