"""Rows out of the packs that `packs` makes."""

import itertools
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.queue.packs import interleave, read_shapes
from tensorferry.store.batch_mappings import BatchMappings
from tensorferry.store.values import Source, privately, tensor_maker
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.codec import map_frames, outline
from tensorferry.tensors.dtypes import DTYPES
from tensorferry.tensors.frameworks import exchange_for, from_numpy

_MAP_BYTES = 256 << 10  # Smaller packs are copied for torch: a process has few mappings.


def read_rows(
    source: Source,
    positions: Sequence[int],
    framework: str | None,
    mappings: BatchMappings | None = None,
) -> list[Any]:
    """Some of a pack's rows."""
    value = outline(source)
    copy, mappings = (False, mappings) if source.nbytes >= _MAP_BYTES else (None, None)
    if type(value) is list:
        make_tensor = tensor_maker(source, framework, copy, mappings)
        return [map_frames(value[position], make_tensor) for position in positions]
    frame, axes = value if type(value) is tuple else (value, None)
    target = framework or frame.framework
    if axes and target == "torch" and (exchange := exchange_for(frame.dtype)) and not _in_worker():
        flat = frame.view(privately(source, copy, mappings))
        return _native.split_rows(exchange, flat, DTYPES[frame.dtype][0], axes, positions)
    via_numpy = target not in ("numpy", "torch")  # The others cannot slice as views.
    whole = tensor_maker(source, "numpy" if via_numpy else target, copy, mappings)(frame)
    rows = _split(whole, axes, positions) if axes else [whole[position] for position in positions]
    return [from_numpy(np.asarray(row), target) for row in rows] if via_numpy else rows


def _in_worker() -> bool:
    """A DataLoader sends each storage in a file of its own, so there a pack's rows share one."""
    return sys.modules["torch"].utils.data.get_worker_info() is not None


def _split(flat: Any, axes: bytes, positions: Sequence[int]) -> list[Any]:
    unit, numbers = ALIGNMENT // flat.itemsize, struct.unpack(f"<{len(axes) // 8}q", axes)
    shapes, counts = [], list(numbers[1::2])
    if set(numbers[::2]) != {1}:
        shapes = read_shapes(axes)
        counts = list(map(math.prod, shapes))
    sizes = interleave(counts, [-count % unit for count in counts])
    if type(flat) is not np.ndarray and 2 * len(positions) > len(counts):
        pieces = flat.unsafe_split_with_sizes(sizes)  # Only unsafe for a tensor with a gradient.
        rows = list(map(pieces[::2].__getitem__, positions))
    else:
        edges = [0, *itertools.accumulate(sizes)]
        rows = [flat[edges[2 * i] : edges[2 * i + 1]] for i in positions]
    return [r.reshape(shapes[i]) for r, i in zip(rows, positions, strict=True)] if shapes else rows
