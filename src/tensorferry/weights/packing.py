"""Sorts one rank's tensors into groups, and copies them into packs. No I/O."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorferry._native import address_of
from tensorferry.cuda import copies
from tensorferry.tensors import accelerators
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.dtypes import FLOAT4, Array, carrier, dtype_name, itemsize, numpy_dtype
from tensorferry.tensors.frameworks import converter, framework_of
from tensorferry.tensors.shard import Box
from tensorferry.tensors.sharded import Axes
from tensorferry.tensors.survey import OTHER_DEVICE, Survey, dense_strides, groups_of
from tensorferry.transfer.boxes import BoxCopy, Located, copy_boxes
from tensorferry.transfer.plan import Numbers
from tensorferry.weights.layout import PACK_BYTES, Group, Layout, encode_roster

_NO_DIGITS = dict.fromkeys(map(ord, "0123456789"))


class Pack(NamedTuple):
    group: int
    number: int


def cast_to(dtype: object) -> str | None:
    name = None if dtype is None else dtype_name(dtype)
    if name and not _is_floating(name):
        raise ValueError(f"dtype must be a floating type to cast to, not {name}.")
    return name


def _is_floating(dtype: str) -> bool:
    return "float" in dtype and dtype != FLOAT4


def _numbered(items: Iterable[Hashable]) -> Numbers:
    """Equal items get the same number, in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64)


class Packer:
    """Tensors are alike if they have the same box, and their names differ only in digits."""

    def __init__(self, tensors: Mapping[str, Any], dtype: str | None, stream: object) -> None:
        self._survey = survey = Survey(tensors, to_write=False)
        self._queued = copies.marks(survey.on_gpus(), stream)
        self._entries: list[Numbers] = []  # By group and slot.
        self.layout = Layout([], [])
        self._rosters: dict[bytes, int] = {}
        stored = [
            (dtype if dtype and _is_floating(form.dtype) else form.dtype, form.shape, form.box)
            for form in survey.forms
        ]
        first = self._first_of_tied()
        roles = _numbered([name.translate(_NO_DIGITS) for name in survey.names])[first]
        for _, entries in groups_of(roles * len(stored) + _numbered(stored)[survey.form_of]):
            kind, shape, box = stored[int(survey.form_of[entries[0]])]
            self._add_group(kind, shape, box, entries, first)

    def packs(self, groups: list[int]) -> list[Pack]:
        return [Pack(g, n) for g in groups for n in range(self.layout.groups[g].packs)]

    def size(self, pack: Pack) -> int:
        return self.layout.groups[pack.group].frame(pack.number).size

    def fill(self, packs: list[Pack], buffers: list[Array]) -> None:
        """Write each pack's value into its buffer."""
        for event in self._queued:
            event.synchronize()
        survey, plain = self._survey, []
        for (number, place), buffer in zip(packs, buffers, strict=True):
            group = self.layout.groups[number]
            header, size = group.frame(place).header, itemsize(group.dtype)
            buffer[-ALIGNMENT:] = 0  # The padding.
            buffer.data[: len(header)] = header
            entries = self._entries[number][place * group.per_pack :][: group.per_pack]
            for label, slots in groups_of(survey.form_of[entries]):
                form, starts = survey.forms[label], len(header) + slots * group.slot_bytes
                if form.dtype != group.dtype or form.device == OTHER_DEVICE:
                    for entry, start in zip(entries[slots].tolist(), starts.tolist(), strict=True):
                        into = np.ndarray(group.extent, carrier(group.dtype), buffer, start)
                        _convert(survey.tensors[entry], into, group.dtype, form.device)
                else:
                    source = Located(survey.addresses[entries[slots]], 0, form.strides, form.device)
                    stored = Located(starts, address_of(buffer), dense_strides(group.extent, size))
                    plain.append(BoxCopy(group.extent, size, source, stored))
        copy_boxes(plain)

    def _add_group(
        self, dtype: str, shape: Axes, box: Box, entries: Numbers, first: Numbers
    ) -> None:
        names = self._survey.names
        ordered = sorted(entries.tolist(), key=names.__getitem__)
        slots = _numbered(first[ordered].tolist())
        roster = encode_roster([names[entry] for entry in ordered], slots.tolist())
        if (number := self._rosters.setdefault(roster, len(self._rosters))) == len(
            self.layout.rosters
        ):
            self.layout.rosters.append(roster)
        self._entries.append(np.empty(slots.max() + 1, np.int64))
        self._entries[-1][slots] = first[ordered]
        offset, extent = tuple(axis.start for axis in box), tuple(map(len, box))
        per_pack = max(1, PACK_BYTES // max(1, math.prod(extent) * itemsize(dtype)))
        count = len(self._entries[-1])
        self.layout.groups.append(Group(number, dtype, shape, offset, extent, count, per_pack))

    def _first_of_tied(self) -> Numbers:
        """For each entry, the one that is the same memory and has the first name."""
        survey = self._survey
        first = np.arange(len(survey.names))
        has_bytes = np.array([form.nbytes > 0 for form in survey.forms], bool)[survey.form_of]
        _, inverse, counts = np.unique(survey.addresses, return_inverse=True, return_counts=True)
        seen: dict[tuple[int, int], int] = {}
        repeated = np.flatnonzero((counts[inverse] > 1) & has_bytes).tolist()
        for entry in sorted(repeated, key=survey.names.__getitem__):
            first[entry] = seen.setdefault((survey.addresses[entry], survey.form_of[entry]), entry)
        return first


def _convert(tensor: Any, into: Array, dtype: str, device: int | None) -> None:
    """torch casts straight into the pack. Others pass through the host, one tensor at a time."""
    if (framework := framework_of(tensor)) == "torch":
        accelerators.assign(converter("torch")(into, dtype), tensor.detach(), "torch")
    else:
        on_host = accelerators.to_host(tensor, framework) if device == OTHER_DEVICE else tensor
        np.copyto(into.view(numpy_dtype(dtype)), copies.on_host(on_host), casting="unsafe")
