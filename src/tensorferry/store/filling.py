"""`out=`: stored values, copied into the caller's own tensors."""

from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.cuda import copies
from tensorferry.cuda.streams import Event
from tensorferry.store.values import Source
from tensorferry.tensors import accelerators, codec
from tensorferry.tensors.bits import writable_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dlpack import NAMES, OtherAccelerator, import_quickly
from tensorferry.tensors.dtypes import Array, dtype_name, numpy_name
from tensorferry.tensors.frameworks import converter, framework_of


class Filling:
    """Copies values into the caller's tensors. Nothing is written until all have been matched."""

    def __init__(self) -> None:
        self._sources: list[Array] = []
        self._destinations: list[Array | _native.Imported] = []
        self._on_gpu: list[tuple[DeviceArray, Array]] = []
        self._elsewhere: list[tuple[Any, Array, str]] = []  # Tensor, bits, dtype.
        self._after: list[Event] = []

    def match(self, source: Source, out: Any, name: str) -> Any:
        """The value as it will be once filled: with the tensors of `out` in place of its own."""
        return self._match(codec.outline(source), out, source, name)

    def follow(self, stream: object) -> bool:
        """Call it on the caller's thread, once all are matched. Whether any is on a CUDA GPU."""
        if self._on_gpu:
            self._after = copies.marks((array for array, _ in self._on_gpu), stream)
        return bool(self._on_gpu)

    def fill(self) -> None:
        if self._on_gpu:
            copies.upload(self._on_gpu, self._after)
        for out, bits, dtype in self._elsewhere:
            framework = str(framework_of(out))
            accelerators.assign(out, converter(framework)(bits, dtype), framework)
        walks = _native.Walk.over(self._sources), _native.Walk.over(self._destinations)
        _native.copy(*walks, _native.Gate())

    def _match(self, stored: Any, out: Any, source: Source, path: str) -> Any:
        if type(stored) is codec.Frame:
            destination: Array | DeviceArray | _native.Imported | None
            if (destination := _plainly_fits(stored, out)) is None:
                destination = _checked(stored, out, path)
            bits = stored.view(source)
            if destination is None:
                self._elsewhere.append((out, bits, stored.dtype))
            elif isinstance(destination, DeviceArray):
                self._on_gpu.append((destination, bits))
            else:
                self._destinations.append(destination)
                self._sources.append(bits)
            return out
        if isinstance(stored, dict) and isinstance(out, dict):
            for key in stored.keys() ^ out.keys():
                side = "lacks" if key in stored else "has the extra"
                raise ValueError(f"{path} {side} key {key!r}.")
            return type(stored)(
                (key, self._match(item, out[key], source, f"{path}[{key!r}]"))
                for key, item in stored.items()
            )
        if (
            isinstance(stored, list | tuple)
            and isinstance(out, list | tuple)
            and _has_tensor(stored)
        ):
            if len(stored) != len(out):
                raise ValueError(f"{path} has {len(out)} items, but the value has {len(stored)}.")
            return type(stored)(
                self._match(item, out[i], source, f"{path}[{i}]") for i, item in enumerate(stored)
            )
        if _has_tensor(stored) or _has_tensor(out):
            raise ValueError(
                f"{path} is a {type(out).__name__}, which does not match the stored "
                f"{type(stored).__name__}."
            )
        return stored


def _has_tensor(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, dict) else value))
    return type(value) is codec.Frame or framework_of(value) is not None


def _plainly_fits(frame: codec.Frame, out: Any) -> Array | _native.Imported | None:
    """Its memory, if it is the usual thing: contiguous, on the host and of the right form."""
    memory: Array | _native.Imported
    if type(out) is np.ndarray and out.flags.carray:
        memory, dtype = out, numpy_name(out.dtype)
    elif (imported := import_quickly(out)) and imported.contiguous:
        memory, dtype = imported, NAMES[imported.dtype]
    else:
        return None
    return memory if dtype == frame.dtype and [*memory.shape] == frame.shape else None


def _checked(frame: codec.Frame, out: Any, path: str) -> Array | DeviceArray | None:
    """None for a tensor on an accelerator that only its framework can write."""
    array: Array | DeviceArray | None
    try:
        array, dtype = writable_bits(out)
    except OtherAccelerator:
        if framework_of(out) is None:
            raise
        array, dtype = None, dtype_name(out.dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Cannot write to {path}: {error}") from None
    shape = tuple(out.shape) if array is None else array.shape
    if (dtype, shape) != (frame.dtype, tuple(frame.shape)):
        raise ValueError(
            f"{path} is {dtype} of shape {shape}, but the value is {frame.dtype} of shape "
            f"{tuple(frame.shape)}."
        )
    return array
