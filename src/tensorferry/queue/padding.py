"""A ragged column as one tensor."""

import sys
from typing import Any

import numpy as np

from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.bits import to_numpy
from tensorferry.tensors.frameworks import framework_of, from_numpy


def pad(field: str, rows: list[Any], value: float, left: bool, axis: int) -> tuple[Any, Any]:
    forms = {_form(row, axis) for row in rows}
    if len(forms) != 1 or not (form := forms.pop()):
        which = "their first axis" if axis == 0 else f"axis {axis}"
        raise ValueError(
            f"To be padded, field {field!r} needs one or more tensors that differ only in the "
            f"length of {which}. `axis` chooses the one that is ragged."
        )
    framework, _, before, after = form
    lengths = [int(row.shape[axis]) for row in rows]
    shape = len(rows), *before, (longest := max(lengths)), *after
    if framework == "torch":
        padded = rows[0].new_full(shape, value)
    else:
        rows = list(map(to_numpy, rows))
        padded = aligned_empty(shape, rows[0].dtype)
        padded[...] = value
    whole = [slice(None)] * len(before)
    for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        start = longest - length if left else 0
        padded[(number, *whole, slice(start, start + length))] = row
    if framework == "torch":
        return padded, sys.modules["torch"].tensor(lengths, device=padded.device)
    return from_numpy(padded, framework), from_numpy(np.array(lengths, np.int64), framework)


def _form(row: Any, axis: int) -> tuple[str, Any, tuple[int, ...], tuple[int, ...]] | None:
    """Its framework, its dtype, and its axes before and after that one."""
    if not (framework := framework_of(row)) or not -len(row.shape) <= axis < len(row.shape):
        return None
    shape, at = tuple(row.shape), axis % len(row.shape)
    return framework, row.dtype, shape[:at], shape[at + 1 :]
