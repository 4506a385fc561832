"""`out=`: stored values, copied into the caller's own tensors."""

from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.arguments import refusal
from tensorferry.cuda import copies
from tensorferry.cuda.streams import Event
from tensorferry.store.values import Source
from tensorferry.tensors import accelerators, codec, registry
from tensorferry.tensors.autograd import VersionCounters, torch_incrementer
from tensorferry.tensors.bits import writable_bits
from tensorferry.tensors.device import DeviceArray, start_of
from tensorferry.tensors.dlpack import OtherAccelerator, import_all, import_quickly
from tensorferry.tensors.dtypes import Array, dtype_name, numpy_name
from tensorferry.tensors.frameworks import converter, framework_of
from tensorferry.tensors.repeats import map_repeats
from tensorferry.transfer.boxes import plan_at_zero
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.regions import ADDRESS_SPACE, Place
from tensorferry.transfer.windows import copy_locally


class Destinations:
    """Copies values into the caller's tensors. Nothing is written until all have been matched.

    A contiguous tensor is one run of bytes, which needs no plan. Others go through the planner.
    """

    def __init__(self) -> None:
        self._sources: list[Array | _native.Slice] = []
        self._destinations: list[Array | _native.Imported] = []
        self._on_gpu: list[tuple[DeviceArray, Array]] = []
        self._strided: list[tuple[Array | DeviceArray, Array]] = []  # On the host or a GPU.
        self._on_other_devices: list[tuple[Any, Array, str]] = []  # Tensor, bits, dtype.
        self._after: list[Event] = []
        self._has_instances = False
        # Whose versions to increment. The usual kind is apart, since that saves a microsecond.
        self._plain_torch: list[Any] = []
        self._checked: list[Any] = []

    def match_all(
        self, keys: list[str], sources: list[Source | None], outs: list[Any], default: Any
    ) -> list[Any]:
        """The values once filled, with the tensors of `outs`. Pass them through `build`."""
        if len(outs) > 1 and self._add_torch_batch(sources, outs):
            return outs
        return [
            default
            if source is None
            else self._match(codec.outline(source), out, source, f"out for {key!r}")
            for key, source, out in zip(keys, sources, outs, strict=True)
        ]

    def build(self, values: list[Any], default: Any) -> list[Any]:
        """Builds their instances. Call it after `fill`, since a class may read its tensors."""
        if not self._has_instances:
            return values
        return [value if value is default else _built(value) for value in values]

    def follow(self, stream: object) -> bool:
        """Call it on the caller's thread, once all are matched. Whether any is on a CUDA GPU."""
        if not (self._on_gpu or self._strided):
            return False
        arrays = [a for a, _ in (*self._on_gpu, *self._strided) if isinstance(a, DeviceArray)]
        self._after = copies.marks(arrays, stream) if arrays else []
        return bool(arrays)

    def fill(self) -> None:
        if self._plain_torch:
            torch_incrementer()(self._plain_torch)
        if self._checked:
            VersionCounters(self._checked).increment()
        if self._on_gpu:
            copies.upload(self._on_gpu, self._after)
        if self._strided:
            _fill_strided(self._strided, self._after)
        for out, bits, dtype in self._on_other_devices:
            framework = str(framework_of(out))
            accelerators.assign(out, converter(framework)(bits, dtype), framework)
        walks = _native.Walk.over(self._sources), _native.Walk.over(self._destinations)
        _native.copy(*walks, _native.Gate())

    def _add_torch_batch(self, sources: list[Source | None], outs: list[Any]) -> bool:
        """Adds all if each plainly fits a value that is one tensor, and else adds none."""
        pins = [source for source in sources if type(source) is _native.Pin]
        if len(pins) < len(outs) or not (found := import_all(outs)):
            return False
        tensors, forms = found
        frames = list(filter(None, map_repeats(codec.lone_tensor, [pin.start for pin in pins])))
        if forms != [frame.form for frame in frames] or not all(t.contiguous for t in tensors):
            return False
        self._sources += [frame.bytes_in(pin) for frame, pin in zip(frames, pins, strict=True)]
        self._destinations += tensors
        self._plain_torch += outs
        return True

    def _match(self, stored: Any, out: Any, source: Source, path: str) -> Any:
        if type(stored) is codec.Frame:
            if (plain := _plainly_fits(stored, out)) is None:
                self._add_checked(stored, out, source, path)
                return out
            if plain is not out:
                self._plain_torch.append(out)
            self._sources.append(stored.bytes_in(source))
            self._destinations.append(plain)
            return out
        if type(stored) is codec.Instance and _has_tensor(stored):
            if not (kind := registry.class_of(out)) or kind.name != stored.name:
                raise _mismatch(stored, out, path)
            self._has_instances = True
            state = self._match(stored.state, kind.pack(out), source, path)
            return codec.Instance(stored.name, state)
        if isinstance(stored, dict) and isinstance(out, dict):
            stored = type(stored)((_built(key), item) for key, item in stored.items())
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
            raise _mismatch(stored, out, path)
        return _built(stored)

    def _add_checked(self, frame: codec.Frame, out: Any, source: Source, path: str) -> None:
        array, bits = _checked(frame, out, path), frame.view(source)
        self._checked.append(out)
        if array is None:
            self._on_other_devices.append((out, bits, frame.dtype))
        elif isinstance(array, DeviceArray) and array.contiguous:
            self._on_gpu.append((array, bits))
        elif isinstance(array, np.ndarray) and array.flags.c_contiguous:
            self._sources.append(bits)
            self._destinations.append(array)
        else:
            self._strided.append((array, bits))


def _fill_strided(pairs: list[tuple[Array | DeviceArray, Array]], after: list[Event]) -> None:
    for event in after:
        event.synchronize()
    plans: dict[int | None, Plan] = {}
    for array, bits in pairs:
        device = array.device if isinstance(array, DeviceArray) else None
        plan = plans.setdefault(device, Plan([], []))
        sides = plan_at_zero(array.shape, array.itemsize, bits.strides, array.strides)
        for whole, side, start in zip(plan, sides, (start_of(bits), start_of(array)), strict=True):
            whole.extend(pieces._replace(offsets=pieces.offsets + start) for pieces in side)
    for device, plan in plans.items():
        stored, wanted = (_native.Walk(ADDRESS_SPACE, side) for side in plan)
        copy_locally(Place(stored), Place(wanted, device))


def _built(value: Any) -> Any:
    """From an outline that has no Frame left."""
    return codec.map_frames(value, lambda frame: frame)


def _mismatch(stored: Any, out: Any, path: str) -> ValueError:
    name = stored.name.lstrip(".") if type(stored) is codec.Instance else type(stored).__name__
    return ValueError(f"{path} is a {type(out).__name__}, which does not match the stored {name}.")


def _has_tensor(value: Any) -> bool:
    if type(value) is codec.Instance:
        return _has_tensor(value.state)
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, dict) else value))
    return type(value) is codec.Frame or bool(framework_of(value) and not registry.class_of(value))


def _plainly_fits(frame: codec.Frame, out: Any) -> Array | _native.Imported | None:
    """Its memory, if it is the usual thing: contiguous, on the host and of the right form."""
    if type(out) is np.ndarray:
        fits = numpy_name(out.dtype) == frame.dtype and [*out.shape] == frame.shape
        return out if fits and out.flags.carray else None
    imported = import_quickly(out)
    return imported if imported and imported.form == frame.form and imported.contiguous else None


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
        raise refusal(f"Cannot write to {path}", error) from None
    shape = tuple(out.shape) if array is None else array.shape
    if (dtype, shape) != (frame.dtype, tuple(frame.shape)):
        raise ValueError(
            f"{path} is {dtype} of shape {shape}, but the value is {frame.dtype} of shape "
            f"{tuple(frame.shape)}."
        )
    return array
