"""Columns as store values and back. docs/formats.md is the spec.

Encoding and converting a small tensor costs more than copying it, so a column is cut into *packs*
of many rows, and alike tensors are joined into one.
"""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorferry.queue.protocol import Column
from tensorferry.store.values import Source, unpack
from tensorferry.tensors.codec import Encoded, encode
from tensorferry.tensors.frameworks import ALIGNMENT, framework_of, from_numpy

# One row keeps its whole pack alive, and a remote reader fetches all of it.
PACK_ROWS = 128
PACK_BYTES = 1 << 20
_JOIN_BYTES = 64 << 10  # For larger tensors, the extra copy costs more than it saves.
_MAX_LENGTH = 1 << 40


def count_rows(field: str, column: Any) -> int:
    column = _unnested(column)
    if isinstance(column, list | tuple | range) or (framework_of(column) and len(column.shape)):
        return len(column)
    raise TypeError(
        f"Column {field!r} must be a list with an entry for each row, or a tensor whose first "
        f"axis is the rows, not a single {type(column).__name__}."
    )


def pack(field: str, column: Any) -> tuple[Column, list[Encoded]]:
    counts, lengths, packs = [], [], []
    column = _unnested(column)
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


def _unnested(column: Any) -> Any:
    return column.unbind() if getattr(column, "is_nested", False) else column


def _explained(field: str, column: Any, start: int, error: Exception) -> Exception:
    where = f"Column {field!r}"
    for number in range(start, min(len(column), start + PACK_ROWS)):
        try:
            encode(column[number])
        except (TypeError, ValueError) as own:
            where, error = f"{where}, entry {number}", own
            break
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{where}: {error}")


_Packed = tuple[list[int], Iterator[tuple[int, Encoded]]]  # Lengths; each pack's count and value.


def _stacked(rows: Any) -> _Packed:
    if type(rows) is np.ndarray and rows.ndim == 1:  # Its entries are scalars, not views.
        lengths = list(map(_length, rows.tolist())) if rows.dtype.kind in "iu" else [1] * len(rows)
        return lengths, iter([(len(rows), encode(rows))])
    return _listed(list(rows))


def _listed(rows: list[Any]) -> _Packed:
    if not _are_alike(rows):
        return list(map(_length, rows)), _as_lists(rows)
    shapes = [row.shape for row in rows]
    lengths = [shape[0] for shape in shapes] if all(shapes) else list(map(_length, rows))
    counts = list(map(math.prod, shapes))
    if sum(counts) * rows[0].itemsize > _JOIN_BYTES * len(rows):
        return lengths, _as_lists(rows)
    return lengths, _joined(rows, shapes, counts)


def _length(value: Any) -> int:
    """For balancing. An integer stands for itself."""
    if type(value) is not int and (framework_of(value) or isinstance(value, np.generic)):
        if len(value.shape):
            return int(value.shape[0])
        value = int(value) if "int" in str(value.dtype) else 1
    if type(value) is int:
        return min(max(value, 0), _MAX_LENGTH)
    return len(value) if isinstance(value, str | bytes | list | tuple) else 1


def _are_alike(rows: list[Any]) -> bool:
    kind, torch = type(rows[0]), sys.modules.get("torch")
    if len(rows) < 2 or len(set(map(type, rows))) > 1:
        return False
    if kind is np.ndarray:
        return len({row.dtype for row in rows}) == 1 and rows[0].dtype.kind in "biufcV"
    if not torch or kind is not torch.Tensor or rows[0].is_quantized:
        return False
    forms = {(row.dtype, row.device, row.layout, row.is_nested) for row in rows}
    return forms == {(rows[0].dtype, rows[0].device, torch.strided, False)}


def _as_lists(rows: list[Any]) -> Iterator[tuple[int, Encoded]]:
    encoded = encode(rows)
    if encoded.nbytes <= PACK_BYTES or len(rows) == 1:
        yield len(rows), encoded
        return
    step = max(1, len(rows) * PACK_BYTES // encoded.nbytes)
    del encoded
    for start in range(0, len(rows), step):
        yield from _as_lists(rows[start : start + step])


def _joined(rows: list[Any], shapes: list[Any], counts: list[int]) -> Iterator[tuple[int, Encoded]]:
    first, is_numpy = rows[0], type(rows[0]) is np.ndarray
    unit = max(1, ALIGNMENT // max(1, first.itemsize))
    zeros = np.zeros(unit, first.dtype) if is_numpy else first.new_zeros(unit)
    gaps = {gap: zeros[:gap] for gap in {-count % unit for count in counts}}
    for start, end in _cuts(counts, PACK_BYTES // max(1, first.itemsize)):
        pieces = []
        for row, shape, count in zip(
            rows[start:end], shapes[start:end], counts[start:end], strict=True
        ):
            pieces.append(row if len(shape) == 1 else row.reshape(-1))
            if gap := -count % unit:
                pieces.append(gaps[gap])
        if is_numpy:
            flat = np.concatenate(pieces)
        else:
            with sys.modules["torch"].no_grad():
                flat = sys.modules["torch"].cat(pieces)
        axes = [number for shape in shapes[start:end] for number in (len(shape), *shape)]
        yield end - start, encode((flat, np.array(axes, "<i8").tobytes()))


def _cuts(counts: list[int], limit: int) -> Iterator[tuple[int, int]]:
    start = total = 0
    for end, count in enumerate(counts):
        if total + count > limit and end > start:
            yield start, end
            start, total = end, 0
        total += count
    yield start, len(counts)


def read(source: Source, indexes: Sequence[int], framework: str | None) -> list[Any]:
    """Some of a pack's rows."""
    via_numpy = framework not in (None, "numpy", "torch")  # The others cannot slice as views.
    value = unpack(source, "numpy" if via_numpy else framework, None)
    if type(value) is list:
        value = unpack(source, framework, None) if via_numpy else value
        return [value[index] for index in indexes]
    rows = _split(value, indexes) if type(value) is tuple else [value[i] for i in indexes]
    return [from_numpy(np.asarray(row), str(framework)) for row in rows] if via_numpy else rows


def _split(joined: tuple[Any, ...], indexes: Sequence[int]) -> list[Any]:
    flat, axes = joined
    unit, numbers = ALIGNMENT // flat.itemsize, iter(np.frombuffer(axes, "<i8").tolist())
    shapes = [tuple(itertools.islice(numbers, ndim)) for ndim in numbers]
    counts = list(map(math.prod, shapes))
    starts = [0, *itertools.accumulate(count + -count % unit for count in counts)]
    return [
        flat[starts[i] : starts[i] + counts[i]]
        if len(shapes[i]) == 1
        else flat[starts[i] : starts[i] + counts[i]].reshape(shapes[i])
        for i in indexes
    ]
