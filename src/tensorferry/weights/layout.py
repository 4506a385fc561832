"""How a version's tensors are stored, and the check that its ranks' parts make a whole. No I/O.

A *group* is the same box of several like tensors, such as every layer's `up_proj`. Its *roster*
gives each of them a *slot*. A *pack* is a stored array of consecutive slots.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from tensorferry.errors import Corrupt, LayoutMismatch
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.codec import Blank, blank_header
from tensorferry.tensors.dtypes import DTYPES, itemsize
from tensorferry.tensors.shard import Box
from tensorferry.tensors.sharded import Axes, box_at
from tensorferry.transfer.catalog import Catalog, Family
from tensorferry.transfer.plan import Numbers

FORMAT = 1
PACK_BYTES = 256 << 20  # Unless one shard is larger.

_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Axes = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=63)]


class Group(msgspec.Struct, frozen=True, array_like=True, order=True, gc=False):
    roster: _Count  # Its place in the list of rosters.
    dtype: str
    shape: _Axes
    offset: _Axes
    extent: _Axes
    slots: _Count
    per_pack: Annotated[int, msgspec.Meta(ge=1)]

    @property
    def box(self) -> Box:
        return box_at((self.shape, self.offset), self.extent)

    @property
    def slot_bytes(self) -> int:
        return math.prod(self.extent) * itemsize(self.dtype)

    @property
    def packs(self) -> int:
        return -(-self.slots // self.per_pack) if self.slot_bytes else 0

    def frame(self, pack: int) -> "Framing":
        slots = min(self.per_pack, self.slots - pack * self.per_pack)
        return framing(self.dtype, (slots, *self.extent))

    def digest(self, rosters: Sequence[bytes]) -> str:
        """Equal for ranks that hold the same boxes of the same tensors."""
        form = msgspec.msgpack.encode(msgspec.structs.astuple(self)[1:])
        return xxhash.xxh3_128_hexdigest(rosters[self.roster] + form)


class Framing(NamedTuple):
    """A stored value that is one array."""

    header: bytes
    nbytes: int  # Of the array.
    size: int  # Of the value.


@functools.lru_cache(maxsize=4096)
def framing(dtype: str, shape: Axes) -> Framing:
    header, nbytes = blank_header(Blank(shape, dtype, "numpy")), math.prod(shape) * itemsize(dtype)
    return Framing(header, nbytes, len(header) + nbytes + -nbytes % ALIGNMENT)


class Layout(msgspec.Struct, frozen=True, array_like=True):
    rosters: list[bytes]
    groups: list[Group]


class Part(msgspec.Struct, frozen=True, array_like=True):
    """What one rank holds. `stored` are the groups whose packs it wrote."""

    format: int
    attempt: str
    layout: Layout
    stored: list[_Count]


class Index(msgspec.Struct, frozen=True, array_like=True):
    """A complete version. `homes` gives each group's rank, and its number in that rank's part."""

    format: int
    identity: str
    attempts: list[str]
    homes: list[tuple[_Count, _Count]]
    layout: bytes


class _Versioned(msgspec.Struct, array_like=True):
    format: int


def decode(data: object, kind: type[_T]) -> _T:
    try:
        assert isinstance(data, bytes)
        if kind in (Part, Index) and (found := decode(data, _Versioned).format) != FORMAT:
            raise Corrupt(f"These weights are in format {found}. Upgrade tensorferry to read them.")
        return msgspec.msgpack.decode(data, type=kind)
    except (AssertionError, msgspec.DecodeError) as error:
        raise Corrupt(f"A record of stored weights is malformed: {error}.") from None


def encode_roster(names: list[str], slots: list[int]) -> bytes:
    """Tied names have the same slot."""
    return zlib.compress(msgspec.msgpack.encode((names, slots)), 1)


def _decode_roster(roster: bytes) -> tuple[list[str], Numbers]:
    try:
        names, slots = decode(zlib.decompress(roster), tuple[list[str], list[_Count]])
        return names, np.array(slots, np.int64).reshape(len(names))
    except (zlib.error, ValueError, OverflowError) as error:
        raise Corrupt(f"A list of stored weights is malformed: {error}.") from None


def merge(parts: Sequence[Part], identity: str) -> Index:
    """Its layout is the same whichever ranks stored the groups that several hold."""
    rosters = sorted({roster for part in parts for roster in part.layout.rosters})
    numbers = {roster: number for number, roster in enumerate(rosters)}
    homes: dict[Group, tuple[int, int]] = {}
    for rank, part in enumerate(parts):
        try:
            for number in part.stored:
                group = part.layout.groups[number]
                roster = numbers[part.layout.rosters[group.roster]]
                homes.setdefault(msgspec.structs.replace(group, roster=roster), (rank, number))
        except IndexError:
            raise Corrupt(f"The record of rank {rank}'s weights is malformed.") from None
    groups = sorted(homes)
    layout = msgspec.msgpack.encode(Layout(rosters, groups))
    return Index(
        FORMAT, identity, [p.attempt for p in parts], list(map(homes.__getitem__, groups)), layout
    )


class Stored(NamedTuple):
    """Where one box of a family lies."""

    group: int
    slots: Numbers  # By member.


class Contents:
    """A layout, as readers use it. LayoutMismatch unless its boxes tile every tensor."""

    def __init__(self, encoded: bytes, title: str) -> None:
        layout = decode(encoded, Layout)
        self.encoded, self.groups, self._title = encoded, layout.groups, title
        self.catalog = Catalog()
        self.stored: list[list[Stored]] = []  # By family and box.
        rosters = list(map(_decode_roster, layout.rosters))
        self._groups_of: dict[int, list[int]] = {}  # By roster: those that have bytes.
        for number, group in enumerate(self.groups):
            _check(group, rosters)
            if group.slot_bytes:
                self._groups_of.setdefault(group.roster, []).append(number)
        self.nbytes = sum(group.slots * group.slot_bytes for group in self.groups)
        filled = {number: rosters[number] for number in self._groups_of}
        for among, (names, slots) in _by_rosters(filled).items():
            self._add_family(among, names, slots)
        empty = {(g.roster, g.dtype, g.shape) for g in self.groups if not g.slot_bytes}
        for number, dtype, shape in sorted(empty):
            self._add_empty(rosters[number][0], dtype, shape)
        for number in set(range(len(rosters))) - {group.roster for group in self.groups}:
            for name in set(rosters[number][0]) - self.catalog.numbers.keys():
                raise LayoutMismatch(f"{self._fault(name)} was stored by no rank.")
        self.catalog.numbers = dict(sorted(self.catalog.numbers.items()))

    def _fault(self, name: str) -> str:
        return f"{self._title} is not whole: tensor {name!r}"

    def _agreed(self, name: str, forms: set[tuple[str, Axes]]) -> tuple[str, Axes]:
        if len(forms) > 1:
            both = " and as ".join(f"{d} of shape {s}" for d, s in sorted(forms)[:2])
            raise LayoutMismatch(f"{self._fault(name)} was published as {both}.")
        return forms.pop()

    def _add_empty(self, names: list[str], dtype: str, shape: Axes) -> None:
        """An empty shard only says what its tensor is."""
        catalog = self.catalog
        known = {catalog.find(name)[0]: name for name in names if name in catalog.numbers}
        for family, name in known.items():
            self._agreed(name, {catalog.families[family][:2], (dtype, shape)})
        if others := [name for name in names if name not in catalog.numbers]:
            _check_tiling(self._fault(others[0]), shape, [])
            catalog.add(Family(dtype, shape, []), others, np.arange(len(others)))
            self.stored.append([])

    def _add_family(self, rosters: Axes, names: list[str], slots: Numbers) -> None:
        """`slots` has a row for each name, with its slot in each of the rosters."""
        held = [(n, column) for column, r in enumerate(rosters) for n in self._groups_of[r]]
        forms = {(self.groups[n].dtype, self.groups[n].shape) for n, _ in held}
        dtype, shape = self._agreed(names[0], forms)
        boxes = {self.groups[n].box: (n, column) for n, column in held}
        _check_tiling(self._fault(names[0]), shape, list(boxes))
        used = sorted({column for _, column in boxes.values()})
        if len(used) == 1:
            rows, members = np.unique(slots[:, used[0]], return_inverse=True)
        else:
            rows, members = np.unique(slots[:, used], axis=0, return_inverse=True)
        columns = dict(zip(used, rows.reshape(len(rows), -1).T.copy(), strict=True))
        self.catalog.add(Family(dtype, shape, list(boxes)), names, members.reshape(-1))
        self.stored.append([Stored(n, columns[column]) for n, column in boxes.values()])


def _check(group: Group, rosters: list[tuple[list[str], Numbers]]) -> None:
    try:
        is_sound = group.dtype in DTYPES and rosters[group.roster][1].max() < group.slots
        is_sound &= len(group.box) == len(group.shape) and group.slots <= len(
            rosters[group.roster][0]
        )
    except (IndexError, ValueError):
        is_sound = False
    if not is_sound:
        raise Corrupt(f"A group of stored weights is malformed: {group}.")


def _by_rosters(
    rosters: dict[int, tuple[list[str], Numbers]],
) -> dict[Axes, tuple[list[str], Numbers]]:
    """The names that are in just these rosters, with their slots."""
    everyone = [name for names, _ in rosters.values() for name in names]
    if len(set(everyone)) == len(everyone):
        return {(n,): (names, slots[:, None]) for n, (names, slots) in rosters.items()}
    places: dict[str, tuple[list[int], list[int]]] = {}
    for number, (names, slots) in rosters.items():
        for name, slot in zip(names, slots.tolist(), strict=True):
            among, at = places.setdefault(name, ([], []))
            among.append(number)
            at.append(slot)
    alike: dict[Axes, dict[str, list[int]]] = {}
    for name, (among, at) in places.items():
        alike.setdefault(tuple(among), {})[name] = at
    return {k: (list(v), np.array(list(v.values()), np.int64)) for k, v in alike.items()}


def _check_tiling(where: str, shape: Axes, boxes: list[Box]) -> None:
    overlapping = np.tri(len(boxes), k=-1, dtype=bool)
    for axis in range(len(shape) if len(boxes) > 1 else 0):
        start, stop = np.array([(box[axis].start, box[axis].stop) for box in boxes]).T
        overlapping &= (start[:, None] < stop) & (start < stop[:, None])
    for a, b in np.argwhere(overlapping)[:1]:
        raise LayoutMismatch(
            f"{where} has shards that overlap: {_text(boxes[b])} and {_text(boxes[a])}."
        )
    if (covered := sum(math.prod(map(len, box)) for box in boxes)) != math.prod(shape):
        some = ", ".join(map(_text, boxes[:4])) + (" and more" if len(boxes) > 4 else "")
        raise LayoutMismatch(
            f"{where} of shape {shape} has a gap. Its shards cover {covered:,} of "
            f"{math.prod(shape):,} elements: {some or 'all are empty'}."
        )


def _text(box: Box) -> str:
    return f"[{', '.join(f'{axis.start}:{axis.stop}' for axis in box)}]"
