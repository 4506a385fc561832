"""Columns as store values. docs/formats.md is the spec.

Encoding and converting a small tensor costs more than copying it, so a column is cut into *packs*
of many rows, and tensors of one dtype are joined into one.
"""

import bisect
import itertools
import operator
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _native
from tensorferry.arguments import refusal
from tensorferry.queue.protocol import Column
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.codec import Encoded, Pieced, encode
from tensorferry.tensors.dlpack import NAMES, import_all, is_plain_torch
from tensorferry.tensors.dtypes import DTYPES, numpy_name
from tensorferry.tensors.frameworks import framework_of
from tensorferry.tensors.kinds import check_storable
from tensorferry.tensors.repeats import all_equal

# A remote reader fetches a whole pack, and a view of one row keeps all of it.
PACK_ROWS = 128
PACK_BYTES = 1 << 20
_ZEROS = [bytes(count) for count in range(ALIGNMENT)]
_MAX_LENGTH = 1 << 40
_dtype_of, _dtype_in_form = operator.attrgetter("dtype"), operator.itemgetter(0, 1)


def pack(field: str, column: Any) -> tuple[Column, list[Encoded]]:
    """`column` is one that `as_columns` gave."""
    counts, lengths, packs = [], [], []
    try:
        for start in range(0, len(column), PACK_ROWS):
            rows = column[start : start + PACK_ROWS]
            some_lengths, some_packs = _stacked(rows) if framework_of(rows) else _listed(list(rows))
            for count, encoded in some_packs:
                counts.append(count)
                packs.append(encoded)
            lengths += some_lengths
    except (TypeError, ValueError) as error:
        raise _explained(field, column, len(lengths), error) from None
    return Column(field, counts, [encoded.nbytes for encoded in packs], lengths), packs


def _explained(field: str, column: Any, start: int, error: Exception) -> Exception:
    where = f"Column {field!r}"
    for number in range(start, min(len(column), start + PACK_ROWS)):
        try:
            encode(column[number])
        except (TypeError, ValueError) as own:
            where, error = f"{where}, entry {number}", own
            break
    return refusal(where, error)


_Packed = tuple[list[int], Iterator[tuple[int, Encoded]]]  # Lengths; each pack's count and value.


def _stacked(rows: Any) -> _Packed:
    if type(rows) is np.ndarray and rows.ndim == 1:  # Its entries are scalars, not views.
        lengths = list(map(_length, rows.tolist())) if rows.dtype.kind in "iu" else [1] * len(rows)
        return lengths, iter([(len(rows), encode(rows))])
    return _listed(list(rows))


def _listed(rows: list[Any]) -> _Packed:
    if (uniform := _uniform(rows)) is None:
        packs = list(_as_lists(rows))  # First, since what it refuses may have no length.
        return list(map(_length, rows)), iter(packs)
    sizes, lengths, axes = _native.measure_rows(uniform.buffers)
    if -1 in lengths:
        lengths = list(map(_length, rows))
    if sum(sizes) > PACK_BYTES * len(rows) // 2:
        return lengths, _as_lists(rows)
    return lengths, _joined(rows, uniform, sizes, axes)


def _length(value: Any) -> int:
    """For balancing. An integer stands for itself."""
    if isinstance(value, str | bytes | list | tuple):
        return len(value)
    if type(value) is not int and (framework_of(value) or isinstance(value, np.generic)):
        if len(value.shape):
            return int(value.shape[0])
        value = int(value) if "int" in str(value.dtype) else 1
    return min(max(value, 0), _MAX_LENGTH) if type(value) is int else 1


class _Uniform(NamedTuple):
    """Tensors that can be joined, as buffers. With no `dtype`, those have only the shapes."""

    buffers: list[Any]
    framework: str
    dtype: str | None


def _uniform(rows: list[Any]) -> _Uniform | None:
    kind: type = type(rows[0])
    if len(rows) < 2 or not (is_plain_torch(kind) or kind is np.ndarray):
        return None
    if found := import_all(rows):
        dtypes = set(map(_dtype_in_form, found[1]))
        name = NAMES.get(dtypes.pop())
        return _Uniform(found[0], "torch", name) if name and not dtypes else None
    if not all_equal(list(map(type, rows))) or not all_equal(list(map(_dtype_of, rows))):
        return None
    if kind is np.ndarray:
        dtype = numpy_name(rows[0].dtype)
        return _Uniform(rows, "numpy", dtype) if dtype in DTYPES else None
    if not all_equal([row.device for row in rows]):
        return None
    for row in rows:
        check_storable(row)
    item = np.empty((), f"V{rows[0].itemsize}")
    outlines = [np.ndarray(row.shape, item.dtype, item, 0, [0] * row.ndim) for row in rows]
    return _Uniform(outlines, "torch", None)


def _as_lists(rows: list[Any]) -> Iterator[tuple[int, Encoded]]:
    encoded = encode(rows)
    if encoded.nbytes <= PACK_BYTES or len(rows) == 1:
        yield len(rows), encoded
        return
    step = max(1, len(rows) * PACK_BYTES // encoded.nbytes)
    del encoded
    for start in range(0, len(rows), step):
        yield from _as_lists(rows[start : start + step])


def _joined(
    rows: list[Any], uniform: _Uniform, sizes: list[int], axes: bytes
) -> Iterator[tuple[int, Encoded]]:
    for cut in _cuts(sizes):
        buffers = uniform.buffers[cut]
        if len(buffers) < len(rows):
            _, _, axes = _native.measure_rows(buffers)
        gaps = [_ZEROS[-size % ALIGNMENT] for size in sizes[cut]]
        if uniform.dtype:
            nbytes = sum(sizes[cut]) + sum(map(len, gaps))
            flat = Pieced(interleave(buffers, gaps), nbytes, uniform.dtype, uniform.framework)
        else:
            flat = _joined_by_torch(rows[cut], gaps)
        yield len(buffers), encode((flat, axes))


def _joined_by_torch(rows: list[Any], gaps: list[bytes]) -> Any:
    """For tensors on an accelerator, or whose memory does not hold their values yet."""
    zeros = {gap: rows[0].new_zeros(len(gap) // rows[0].itemsize) for gap in set(gaps)}
    flat = [row.detach().reshape(-1) for row in rows]
    return sys.modules["torch"].cat(interleave(flat, [zeros[gap] for gap in gaps]))


def read_shapes(axes: bytes) -> list[tuple[int, ...]]:
    """Of a joined pack's entries. `axes` has each one's number of axes, and then their lengths."""
    numbers = iter(struct.unpack(f"<{len(axes) // 8}q", axes))
    return [tuple(itertools.islice(numbers, ndim)) for ndim in numbers]


def interleave(first: list[Any], second: list[Any]) -> list[Any]:
    both = first * 2
    both[::2], both[1::2] = first, second
    return both


def _cuts(sizes: list[int]) -> Iterator[slice]:
    """A small remainder goes with the pack before it, since a pack has a cost of its own."""
    totals, start = [0, *itertools.accumulate(sizes)], 0
    while totals[-1] - totals[start] > PACK_BYTES * 3 // 2 and start < len(sizes) - 1:
        end = max(start + 1, bisect.bisect(totals, totals[start] + PACK_BYTES) - 1)
        yield slice(start, end)
        start = end
    yield slice(start, None)
