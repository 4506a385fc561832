"""Plans the copy between two caches that may differ in TP size, block size and strides. No I/O."""

import functools
from typing import NamedTuple

import numpy as np

from tensorferry.errors import Corrupt, LayoutMismatch
from tensorferry.kv.coverage import Box
from tensorferry.kv.geometry import Geometry, Placement
from tensorferry.kv.layout import head_range, served_heads, value_dim
from tensorferry.tensors.dtypes import itemsize
from tensorferry.transfer.plan import Axis, Numbers, Pattern, Pieces, Plan, patterns

_Strides = tuple[int, int, int, int]
_MAX_NUMBER = 1 << 47  # More than any memory, and small enough for a plan's 64-bit arithmetic.


def check_geometry(geometry: Geometry, peer: str) -> None:
    """A peer's description of its cache must be one that plans can be made from."""
    layout, parts = geometry.layout, geometry.parts
    widths = {"keys": layout.head_dim, "values": value_dim(layout)}
    wanted = {name: width for name, width in widths.items() if width}
    wanted |= {scales: 1 for name in wanted if (scales := f"{name[:-1]}_scales") in parts}
    numbers = [geometry.blocks, layout.block_size, layout.tp_size]
    for part in parts.values():
        numbers += (n for each in part.layers for n in (each.region, each.offset, *each.strides))
    if {name: part.width for name, part in parts.items()} != wanted:
        problem = "its tensors are not those of its layout"
    elif any(len(part.layers) != layout.layers for part in parts.values()):
        problem = "its tensors have another number of layers than its layout"
    elif any(parts[name].dtype != layout.dtype for name in widths.keys() & parts.keys()):
        problem = "its tensors have another dtype than its layout"
    elif geometry.blocks < 0 or max(map(abs, numbers)) > _MAX_NUMBER:
        problem = "a size or offset is out of range"
    else:
        return
    raise Corrupt(f"The peer at {peer} described its cache wrongly: {problem}.")


def check_convertible(source: Geometry, destination: Geometry, peer: str) -> None:
    sent, held = _meaning(source), _meaning(destination)
    for name in sent:
        if sent[name] != held[name]:
            raise LayoutMismatch(
                f"The sender's {name} is {sent[name]!r}, but the receiver's is {held[name]!r} "
                f"(peer at {peer}). Start both engines with the same {name}.\n"
                f"  sender:   {source.layout}\n  receiver: {destination.layout}"
            )


def _meaning(geometry: Geometry) -> dict[str, object]:
    """All that must be equal on both sides. The rest is converted."""
    layout, parts = geometry.layout, geometry.parts
    opaque = layout.encoding is not None
    return {
        "layers": layout.layers,
        "kv_heads": layout.kv_heads,
        "head_dim": layout.head_dim,
        "value_dim": value_dim(layout),
        "dtype": layout.dtype,
        "key_scales dtype": parts["key_scales"].dtype if "key_scales" in parts else None,
        "value_scales dtype": parts["value_scales"].dtype if "value_scales" in parts else None,
        "encoding": layout.encoding,
        "block_size, under an encoding": layout.block_size if opaque else None,
        # Transposing a cell whose bytes only a kernel understands would scramble it.
        "order within an encoded cell": sorted(
            {
                f"{name}: {'tokens' if p.strides[1] > p.strides[3] else 'elements'} outermost"
                for name, part in parts.items()
                for p in part.layers
                if opaque and part.width > 1 and layout.block_size > 1
            }
        ),
    }


class _Kind(NamedTuple):
    """Tensors of one kind are walked alike, so one Pieces covers them all."""

    source: _Strides
    destination: _Strides
    width: int
    itemsize: int


class _Rows(NamedTuple):
    """Runs of `tokens` tokens that cross no block boundary on either side."""

    tokens: int
    source_index: Numbers  # Into the block table.
    source_slot: Numbers  # Within the block.
    destination_index: Numbers
    destination_slot: Numbers


class Route:
    """What one sending rank gives one receiving rank. The geometries must be convertible."""

    def __init__(self, source: Geometry, destination: Geometry) -> None:
        self.source, self.destination = source, destination
        self.heads = served_heads(source.layout.tp_size, source.layout.tp_rank, destination.layout)
        self._first_heads = head_range(source.layout).start, head_range(destination.layout).start
        members: dict[_Kind, list[tuple[int, int, int, int, int]]] = {}
        self._cell_bytes = 0  # For one layer, head and token.
        for name, part in destination.parts.items():
            size = itemsize(part.dtype)
            self._cell_bytes += part.width * size
            theirs: list[Placement] = source.parts[name].layers
            for layer, (there, here) in enumerate(zip(theirs, part.layers, strict=True)):
                kind = _Kind(there.strides, here.strides, part.width, size)
                members.setdefault(kind, []).append((layer, *there[:2], *here[:2]))
        # Rows of layer, source region and offset, destination region and offset.
        kinds = {k: np.array(sorted(m), np.int64).T.copy() for k, m in members.items()}
        # Every request asks for the same sets of layers: all of them, or each alone.
        self._places = functools.lru_cache(256)(functools.partial(_places, kinds))

    def extend(
        self, plan: Plan, source: Numbers, destination: Numbers, box: Box, layers: list[int]
    ) -> None:
        """Add a box to the plan, given both block tables."""
        tokens = self._copied(box.tokens)
        sizes = self.source.layout.block_size, self.destination.layout.block_size
        source_head, destination_head = (box.heads.start - first for first in self._first_heads)
        for kind, places in self._places(*layers):
            for rows in _cut(tokens.start, tokens.stop, *sizes):
                walk_there, walk_here = _patterns(kind, rows.tokens, len(box.heads))
                there = _offsets(kind.source, source[rows.source_index], rows.source_slot)
                here = _offsets(
                    kind.destination, destination[rows.destination_index], rows.destination_slot
                )
                there += source_head * kind.source[2]
                here += destination_head * kind.destination[2]
                order = there.argsort()  # So that neighbouring source blocks merge.
                plan.source.append(Pieces(places[0], places[1], there[order], *walk_there))
                plan.destination.append(Pieces(places[2], places[3], here[order], *walk_here))

    def nbytes(self, claims: dict[Box, list[int]]) -> int:
        return self._cell_bytes * sum(
            len(layers) * len(box.heads) * len(self._copied(box.tokens))
            for box, layers in claims.items()
        )

    def _copied(self, tokens: range) -> range:
        if self.destination.layout.encoding is None:
            return tokens
        size = self.destination.layout.block_size
        return range(tokens.start - tokens.start % size, tokens.stop + -tokens.stop % size)


def _places(kinds: dict[_Kind, Numbers], *layers: int) -> list[tuple[_Kind, list[Numbers]]]:
    """For each kind, its tensors of these layers: source regions and offsets, then ours."""
    chosen = set(layers)
    return [
        (kind, list(members[1:].compress([n in chosen for n in members[0].tolist()], axis=1)))
        for kind, members in kinds.items()
    ]


def _offsets(strides: _Strides, blocks: Numbers, slots: Numbers) -> Numbers:
    return blocks * strides[0] + slots * strides[1]


@functools.lru_cache(maxsize=256)
def _patterns(kind: _Kind, tokens: int, heads: int) -> tuple[Pattern, Pattern]:
    counts = tokens, heads, kind.width
    return patterns(map(Axis, counts, kind.source[1:], kind.destination[1:]), kind.itemsize)


@functools.lru_cache(maxsize=8)  # A request's layers arrive one by one, with the same range.
def _cut(start: int, stop: int, source_size: int, destination_size: int) -> list[_Rows]:
    firsts = np.arange(start - start % source_size, stop, source_size)
    firsts[0] = start
    if source_size != destination_size:
        others = np.arange(start + -start % destination_size, stop, destination_size)
        firsts = np.union1d(firsts, others)
    lengths = np.append(firsts[1:], stop) - firsts
    return [
        _Rows(length, *np.divmod(alike, source_size), *np.divmod(alike, destination_size))
        for length in sorted(set(lengths.tolist()))
        for alike in [firsts[lengths == length]]
    ]
