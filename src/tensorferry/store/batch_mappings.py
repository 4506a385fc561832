"""Copy-on-write views of the values that one call reads, where neighbours share a mapping.

A mapping for each small value would cost more than copying it. Mappings are never shared between
calls: a page that was written is no longer the arena's, and would hide the next value put there.
"""

import weakref
from collections.abc import Iterable

from tensorferry import _native
from tensorferry.tensors.dtypes import Array

# A view keeps its whole mapping, and so the pages that were written through its neighbours.
_STRETCH_BYTES = 16 << 20
_MAX_VALUE_BYTES = 4 << 20  # A mapping reaches this far into the next stretch.
_MAX_MAPPINGS = 1024  # A process has few, and may keep one small tensor from each of many calls.

_live: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


class BatchMappings:
    """For values of one arena, all of which were pinned before the first view."""

    def __init__(self) -> None:
        self._mapped: dict[int, Array | None] = {}
        self._given: set[int] = set()

    def views(self, pins: Iterable[_native.Pin]) -> list[_native.Slice | None]:
        """Each pins its value alone. None for a value that cannot share a mapping."""
        mappings, given, part = self._mapped, self._given, _native.Slice
        views: list[_native.Slice | None] = []
        for pin in pins:
            offset, nbytes, mapping = pin.offset, pin.nbytes, None
            within = offset % _STRETCH_BYTES
            if nbytes <= _MAX_VALUE_BYTES and offset not in given:  # Two reads share no bytes.
                given.add(offset)
                if (start := offset - within) not in mappings:
                    mappings[start] = _map(pin, start)
                mapping = mappings[start]
            views.append(None if mapping is None else part(mapping, within, nbytes, pin))
        return views


def _map(pin: _native.Pin, start: int) -> Array | None:
    if len(_live) >= _MAX_MAPPINGS:
        return None
    try:
        mapping: Array = pin.owner.map_stretch(start, _STRETCH_BYTES + _MAX_VALUE_BYTES)
    except OSError:  # At a limit of the process, where a copy may still fit.
        return None
    _live[id(mapping)] = mapping
    return mapping
