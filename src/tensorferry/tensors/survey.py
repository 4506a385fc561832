"""Describes a model's named tensors as arrays of numbers, so that plans need no loop over them."""

import itertools
import math
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry.arguments import refusal
from tensorferry.tensors.autograd import VersionCounters, torch_incrementer
from tensorferry.tensors.bits import overlaps_itself, readable_bits, view_bits, writable_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dlpack import NAMES, OtherAccelerator, is_plain_torch, torch_exchange
from tensorferry.tensors.dtypes import dtype_name, itemsize
from tensorferry.tensors.frameworks import framework_of
from tensorferry.tensors.kinds import check_storable
from tensorferry.tensors.shard import Box
from tensorferry.tensors.sharded import Axes, Position, Shard, box_at, is_dtensor, local_shards

_Numbers = NDArray[np.int64]
OTHER_DEVICE = -1  # An accelerator that only the tensor's framework can read or write.


class Form(NamedTuple):
    """All that a copy must know of a tensor, but for its address."""

    dtype: str
    shape: Axes  # Of the whole tensor.
    box: Box  # With no axis for a tensor that has none.
    strides: Axes  # In bytes.
    device: int | None
    framework: str | None  # On a GPU, whose current stream its work is on.

    @property
    def extent(self) -> Axes:
        return tuple(map(len, self.box))

    @property
    def nbytes(self) -> int:
        return math.prod(self.extent) * itemsize(self.dtype)


# A tensor's dtype, shape, strides, device and framework.
_Memory = tuple[str, Axes, Axes, int | None, str | None]


def dense_strides(extent: Axes, size: int) -> Axes:
    return tuple(size * math.prod(extent[axis + 1 :]) for axis in range(len(extent)))


def groups_of(labels: _Numbers) -> Iterator[tuple[int, _Numbers]]:
    """Each distinct label, with the places that have it, in order."""
    order = np.argsort(labels, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else ():
        yield int(labels[places[0]]), places


class Survey:
    """An *entry* for each box that the mapping's values hold. It keeps their memory alive.

    A value is a tensor, a Shard, a DTensor, or a list of Shards.
    """

    def __init__(self, mapping: Mapping[str, Any], *, to_write: bool) -> None:
        if not isinstance(mapping, Mapping):
            raise TypeError(f"Expected a dict of names to tensors, not a {type(mapping).__name__}.")
        self._verb = "write to" if to_write else "read"
        self._to_write = to_write
        self._owners: list[Any] = []
        self._unusual: list[Any] = []  # Those that are not plain torch tensors.
        self.names, self.tensors = list(mapping), list(mapping.values())
        for kind in set(map(type, self.names)) - {str}:
            if not issubclass(kind, str):
                raise TypeError(f"A tensor's name must be a str, not a {kind.__name__}.")
            self.names = list(map(str.__str__, self.names))
        positions = self._unwrap()
        self.addresses, labels, memories = self._locate()
        self.forms, self.form_of = self._forms(labels, memories, positions)

    def is_like(self, names: list[str], forms: list[Form], form_of: _Numbers) -> bool:
        return self.forms == forms and np.array_equal(self.form_of, form_of) and self.names == names

    def on_gpus(self) -> list[DeviceArray]:
        """A stand-in for the tensors of each GPU and framework, by which to find their streams."""
        return [
            DeviceArray(0, (), None, form.dtype, form.device, None, form.framework)
            for form in self.forms
            if form.device is not None and form.device != OTHER_DEVICE
        ]

    def increment_versions(self) -> None:
        VersionCounters(self._unusual).increment()
        if self._plain:
            torch_incrementer()(self._plain)

    def _unwrap(self) -> list[Position | None] | None:
        """Replace the values by plain tensors. Returns their positions, unless all are whole."""
        values, kinds = self.tensors, set(map(type, self.tensors))
        if all(kind is np.ndarray or is_plain_torch(kind) for kind in kinds):
            return None
        if kinds == {Shard}:
            self.tensors = list(map(operator.attrgetter("tensor"), values))
            return list(map(operator.attrgetter("_position"), values))
        names, self.names, self.tensors = self.names, [], []
        positions: list[Position | None] = []
        for name, value in zip(names, values, strict=True):
            for each in (value,) if type(value) is Shard else self._parts(name, value):
                is_shard = isinstance(each, Shard)
                self.names.append(name)
                self.tensors.append(each.tensor if is_shard else each)
                positions.append(each._position if is_shard else None)
        return positions

    def _parts(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, list | tuple) and all(isinstance(each, Shard) for each in value):
            return list(value)
        if not is_dtensor(value):
            return [value]
        self._unusual.append(value)
        try:
            return local_shards(value)
        except (TypeError, ValueError) as error:
            raise self._refusal(name, error) from None

    def _locate(self) -> tuple[_Numbers, _Numbers, list[_Memory]]:
        """Each entry's address, and its place in the list of kinds of memory."""
        torch, count = sys.modules.get("torch"), len(self.tensors)
        addresses, labels = np.zeros(count, np.int64), np.full(count, -1)
        memories: list[_Memory] = []
        if torch and (exchange := torch_exchange()):
            numbers, found, self._owners = _native.survey_torch(
                exchange, torch.Tensor, torch.nn.Parameter, self.tensors
            )
            addresses, labels = np.frombuffer(numbers, np.int64).reshape(-1, 2).T.copy()
            for label, (code, bits, shape, strides, gpu) in enumerate(found):
                dtype = NAMES.get((code, bits), "uint8")
                outline = DeviceArray(0, shape, strides, dtype, 0, None)
                if (code, bits) not in NAMES or (self._to_write and overlaps_itself(outline)):
                    labels[labels == label] = -1  # The general way says what is wrong.
                memories.append((dtype, shape, strides, gpu, None if gpu is None else "torch"))
        rest = np.flatnonzero(labels < 0).tolist()
        self._plain = list(itertools.compress(self.tensors, labels >= 0)) if rest else self.tensors
        known: dict[_Memory, int] = {}
        for entry in rest:
            try:
                addresses[entry], memory = self._describe(self.tensors[entry])
            except (TypeError, ValueError) as error:
                raise self._refusal(self.names[entry], error) from None
            labels[entry] = len(memories) + known.setdefault(memory, len(known))
        return addresses, labels, [*memories, *known]

    def _describe(self, tensor: Any) -> tuple[int, _Memory]:
        self._unusual.append(tensor)
        try:
            array, dtype = writable_bits(tensor) if self._to_write else _readable(tensor)
        except OtherAccelerator:
            if framework_of(tensor) is None:
                raise
            dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
            address = tensor.data_ptr() if hasattr(tensor, "data_ptr") else id(tensor)
            strides = tuple(tensor.stride()) if hasattr(tensor, "stride") else ()
            return address, (dtype, shape, strides, OTHER_DEVICE, framework_of(tensor))
        self._owners.append(array)
        if isinstance(array, DeviceArray):
            return array.address, (dtype, array.shape, array.strides, array.device, array.framework)
        return _native.address_of(array), (dtype, array.shape, array.strides, None, None)

    def _forms(
        self, labels: _Numbers, memories: list[_Memory], positions: list[Position | None] | None
    ) -> tuple[list[Form], _Numbers]:
        """In the order in which they first appear, so that like surveys are equal."""
        pairs = labels
        if positions:
            identities = np.fromiter(map(id, positions), np.int64, len(positions))
            pairs = np.unique(identities, return_inverse=True)[1] * len(memories) + labels
        _, firsts, inverse = np.unique(pairs, return_index=True, return_inverse=True)
        forms: dict[Form, int] = {}
        numbers = np.empty(len(firsts), np.int64)
        for place in np.argsort(firsts).tolist():
            entry = firsts[place]
            dtype, extent, *rest = memories[labels[entry]]
            position = (positions and positions[entry]) or (extent, (0,) * len(extent))
            try:
                form = Form(dtype, position[0], box_at(position, extent), *rest)
            except ValueError as error:
                raise self._refusal(self.names[entry], error) from None
            numbers[place] = forms.setdefault(form, len(forms))
        return list(forms), numbers[inverse]

    def _refusal(self, name: str, error: Exception) -> Exception:
        return refusal(f"Cannot {self._verb} tensor {name!r}", error)


def _readable(tensor: Any) -> tuple[Any, str]:
    """As `storable_bits`, but one on another accelerator is left there."""
    check_storable(tensor)
    try:
        return view_bits(tensor)
    except (TypeError, ValueError):
        return readable_bits(tensor)
