"""Columns as store values and back. docs/formats.md is the spec.

Encoding and converting a small tensor costs more than copying it, so a column is cut into *packs*
of many rows, and alike tensors are joined into one.
"""

import bisect
import itertools
import math
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorferry.queue.protocol import Column
from tensorferry.store.values import Source, unpack
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.codec import Encoded, encode
from tensorferry.tensors.frameworks import framework_of, from_numpy

# One row keeps its whole pack alive, and a remote reader fetches all of it.
PACK_ROWS = 128
PACK_BYTES = 1 << 20
_MAP_BYTES = 256 << 10  # Smaller packs are copied for torch: a process has few mappings.
_ZEROS = [bytes(count) for count in range(ALIGNMENT)]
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
    alike = _alike(rows)
    if alike is None:
        return list(map(_length, rows)), _as_lists(rows)
    shapes = [row.shape for row in alike]
    lengths = [shape[0] for shape in shapes] if all(shapes) else list(map(_length, rows))
    counts = list(map(math.prod, shapes))
    if sum(counts) * rows[0].itemsize > PACK_BYTES * len(rows) // 2:
        return lengths, _as_lists(rows)
    return lengths, _joined(rows[0], alike, shapes, counts)


def _length(value: Any) -> int:
    """For balancing. An integer stands for itself."""
    if type(value) is not int and (framework_of(value) or isinstance(value, np.generic)):
        if len(value.shape):
            return int(value.shape[0])
        value = int(value) if "int" in str(value.dtype) else 1
    if type(value) is int:
        return min(max(value, 0), _MAX_LENGTH)
    return len(value) if isinstance(value, str | bytes | list | tuple) else 1


def _alike(rows: list[Any]) -> list[Any] | None:
    """The rows, as numpy views if they can be, if they are tensors that can be joined."""
    kind, torch = type(rows[0]), sys.modules.get("torch")
    if len(rows) < 2 or len(set(map(type, rows))) > 1:
        return None
    if torch and kind is torch.Tensor:
        try:
            rows = list(map(kind.numpy, rows))
        except (TypeError, RuntimeError):  # bfloat16, on a GPU, or with a gradient, for example.
            forms = {(r.dtype, r.device, r.layout, r.is_nested or r.is_quantized) for r in rows}
            return (
                rows if forms == {(rows[0].dtype, rows[0].device, torch.strided, False)} else None
            )
    elif kind is not np.ndarray:
        return None
    dtype = rows[0].dtype
    is_plain = dtype.isnative and dtype.kind in "biufcV" and dtype.itemsize
    return rows if is_plain and [row.dtype for row in rows].count(dtype) == len(rows) else None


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
    like: Any, rows: list[Any], shapes: list[Any], counts: list[int]
) -> Iterator[tuple[int, Encoded]]:
    itemsize = like.itemsize
    nbytes = [count * itemsize for count in counts]
    gaps = [-size % ALIGNMENT for size in nbytes]
    for start, end in _cuts(nbytes):
        numbers = [number for shape in shapes[start:end] for number in (len(shape), *shape)]
        axes = struct.pack(f"<{len(numbers)}q", *numbers)
        pieces: list[Any] = [None] * (2 * (end - start))
        if type(rows[0]) is np.ndarray:
            # The rows take the place of a stand-in's frame, so each is copied only once.
            pieces[::2], pieces[1::2] = rows[start:end], [_ZEROS[gap] for gap in gaps[start:end]]
            total = (sum(nbytes[start:end]) + sum(gaps[start:end])) // itemsize
            (header, _, *rest), size = encode((_stand_in(like, total), axes))
            yield end - start, Encoded([header, *pieces, *rest], size)
        else:
            zeros = {gap: like.new_zeros(gap // itemsize) for gap in set(gaps[start:end])}
            pieces[::2] = [row.detach().reshape(-1) for row in rows[start:end]]
            pieces[1::2] = [zeros[gap] for gap in gaps[start:end]]
            yield end - start, encode((sys.modules["torch"].cat(pieces), axes))


def _stand_in(like: Any, count: int) -> Any:
    if type(like) is np.ndarray:
        return np.ndarray(count, like.dtype, _ZEROS[-1], 0, [0])
    return like.new_empty_strided((count,), (0,))


def _cuts(nbytes: list[int]) -> Iterator[tuple[int, int]]:
    totals, start = [0, *itertools.accumulate(nbytes)], 0
    while start < len(nbytes):
        end = max(start + 1, bisect.bisect(totals, totals[start] + PACK_BYTES) - 1)
        yield start, end
        start = end


def read(source: Source, indexes: Sequence[int], framework: str | None) -> list[Any]:
    """Some of a pack's rows."""
    via_numpy = framework not in (None, "numpy", "torch")  # The others cannot slice as views.
    copy = False if source.nbytes >= _MAP_BYTES else None
    value = unpack(source, "numpy" if via_numpy else framework, copy)
    if type(value) is list:
        value = unpack(source, framework, copy) if via_numpy else value
        return [value[index] for index in indexes]
    rows = _split(value, indexes) if type(value) is tuple else [value[i] for i in indexes]
    return [from_numpy(np.asarray(row), str(framework)) for row in rows] if via_numpy else rows


def _split(joined: tuple[Any, ...], indexes: Sequence[int]) -> list[Any]:
    flat, axes = joined
    unit, numbers = ALIGNMENT // flat.itemsize, struct.unpack(f"<{len(axes) // 8}q", axes)
    shapes, counts = [], list(numbers[1::2])
    if set(numbers[::2]) != {1}:
        rest = iter(numbers)
        shapes = [tuple(itertools.islice(rest, ndim)) for ndim in rest]
        counts = list(map(math.prod, shapes))
    sizes = counts * 2
    sizes[::2], sizes[1::2] = counts, [-count % unit for count in counts]
    if type(flat) is not np.ndarray and 2 * len(indexes) > len(counts):
        pieces = flat.unsafe_split_with_sizes(sizes)  # Only unsafe for a tensor with a gradient.
        rows = [pieces[2 * i] for i in indexes]
    else:
        edges = [0, *itertools.accumulate(sizes)]
        rows = [flat[edges[2 * i] : edges[2 * i + 1]] for i in indexes]
    return [r.reshape(shapes[i]) for r, i in zip(rows, indexes, strict=True)] if shapes else rows
