"""An open version: where its bytes are on this host, and the hold that keeps it whole.

A client that maps a lone node's memory pins every pack. Any other shares the version's `read`
lock, and fetches slices as they are asked for.
"""

import contextlib
import itertools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from tensorferry._native import Pin, address_of
from tensorferry.errors import Missing, TensorferryError
from tensorferry.files.header import TensorInfo
from tensorferry.files.weights import Sources
from tensorferry.lifetime import Origin
from tensorferry.store import calls
from tensorferry.store.client import run_on
from tensorferry.store.locks import Locks
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps
from tensorferry.tensors.dtypes import Array, carrier, itemsize
from tensorferry.tensors.survey import dense_strides
from tensorferry.transfer.boxes import Located, distance
from tensorferry.transfer.catalog import Move
from tensorferry.transfer.plan import Numbers
from tensorferry.weights.distribution import Wanted, distribute, read_privately, require_size
from tensorferry.weights.slices import Cut, Slice, cell_bytes, cut
from tensorferry.weights.versions import Versions

_Value = Any  # A Pin, or private bytes.
_Held = dict[Slice, dict[Slice, _Value]]  # By cell.
_BATCH_KEYS = 1 << 16
_MAP_BYTES = 4 << 20  # A smaller tensor is copied, which is quicker and takes no mapping.


class OpenVersion:
    """Raises Missing if the version has gone. `is_writable` tensors need a private mapping."""

    def __init__(self, versions: Versions, version: int, ranks: int, is_writable: bool) -> None:
        self._versions, self._store = versions, versions.store
        self._version, self._ranks, self._is_writable = version, ranks, is_writable
        self._origin, self._locks = Origin(), None
        session = self._store._own.get()
        self._is_alone = session.alone
        try:
            if not (session.arena_map and session.alone):
                self._locks = Locks(session)
                if not self._locks.take_one(versions.keys.lock("read", version), shared=True):
                    raise Missing(f"{versions.title(version)} is being freed.")
            if not versions.has_all_parts(version, ranks):
                raise Missing(f"{versions.title(version)} has lost a rank's part.")
            index = versions.index(version, ranks)
            self.identity, self._contents = index.identity, versions.contents(index, version)
            self._pack_keys = versions.pack_keys(version, index, self._contents)
            self._packs = run_on(self._store, self._pin_packs)
        except BaseException:
            if self._locks:
                self._locks.close()
            raise
        self.catalog = self._contents.catalog
        self._slices: _Held = {}
        self._slice_prefix = versions.keys.slices(version, index.identity)

    @property
    def names(self) -> Collection[str]:
        return self.catalog.numbers

    def info(self, name: str) -> TensorInfo:
        dtype, shape, _ = self.catalog.families[self.catalog.find(name)[0]]
        return TensorInfo(dtype, shape, math.prod(shape) * itemsize(dtype))

    def view(self, name: str) -> tuple[Array, str] | None:
        family, member = self.catalog.find(name)
        if len(stored := self._contents.stored[family]) != 1 or stored[0].group not in self._packs:
            return None
        [(number, slots)] = stored
        group = self._contents.groups[number]
        pack, slot = divmod(int(slots[member]), group.per_pack)
        pin, start = self._packs[number][pack], len(group.frame(pack).header)
        start += slot * group.slot_bytes
        if self._is_writable:
            if not isinstance(pin, Pin) or group.slot_bytes < _MAP_BYTES:
                return None
            pin, start = pin.owner.map_part(pin, start, group.slot_bytes), 0
        array = np.ndarray(group.shape, carrier(group.dtype), pin, start)
        array.flags.writeable &= self._is_writable
        return array, group.dtype

    def locate(self, moves: list[Move]) -> Sources:
        near, far = self._split(moves)
        held = self._with([each for _, each in far])
        found = [(move, self._in_packs(move)) for move in near]
        for move, each in far:
            chosen = _covering(held, each)
            assert chosen
            found.append(self._in_slice(move, each, chosen, held[each.cell][chosen]))
        return Sources(found, (self._packs, held))

    def fetch(self, moves: list[Move] | None) -> None:
        if moves is not None:
            cuts = [each for _, each in self._split(moves)[1]]
        else:
            limit = cell_bytes(self._contents.nbytes)
            cuts = [
                each
                for number, group in enumerate(self._contents.groups)
                if number not in self._packs
                for each in cut(number, group, group.box, np.arange(group.slots), limit)
            ]
        self._slices = self._slices | self._with(cuts)

    def close(self) -> None:
        """The last reader of a version that is no longer listed frees it."""
        self._packs, self._slices = {}, {}
        if not (self._locks and self._origin.is_here()):
            return
        self._locks.close()
        versions = self._versions
        with contextlib.suppress(TensorferryError, ValueError):  # The next `publish` does it then.
            if not versions.has([versions.keys.index(self._version, self._ranks)]):
                keys = [*itertools.chain(*self._pack_keys), *versions.under(self._slice_prefix)]
                with Locks(self._store._own.get()) as locks:
                    versions.free_packs(locks, self._version, keys)

    def _pin_packs(self, session: Session) -> Steps[dict[int, list[_Value]]]:
        """Those of each group that is all on this host."""
        keys = list(itertools.chain(*self._pack_keys))
        values: list[_Value] = []
        for start in range(0, len(keys), _BATCH_KEYS):
            batch = keys[start : start + _BATCH_KEYS]
            if not self._locks:
                values += (yield from calls.fetch(session, batch, 0, True))[0]
            else:  # A pack's key names its content, so the directory need not be asked.
                arena_map = session.arena_map
                values += (arena_map and arena_map.lookup.find(arena_map, batch)) or [None] * len(
                    batch
                )
        packs, rest = {}, iter(values)
        for number, group in enumerate(self._contents.groups):
            found = [value for value in itertools.islice(rest, group.packs) if value is not None]
            if len(found) == group.packs:
                for pack, value in enumerate(found):
                    require_size(
                        self._pack_keys[number][pack], value.nbytes, group.frame(pack).size
                    )
                packs[number] = found
        return packs

    def _split(self, moves: list[Move]) -> tuple[list[Move], list[tuple[Move, Cut]]]:
        """Those that can be read from packs, and the others' cuts."""
        near, far, limit = [], [], cell_bytes(self._contents.nbytes)
        for move in moves:
            number, slots = self._contents.stored[move.family][move.part]
            if number in self._packs:
                near.append(move)
            else:
                cuts = cut(
                    number, self._contents.groups[number], move.box, slots[move.members], limit
                )
                far += [(move, each) for each in cuts]
        return near, far

    def _with(self, cuts: list[Cut]) -> _Held:
        """For these cuts' cells: the slices that are held, and any others that the cuts need."""
        held = {each.cell: dict(self._slices.get(each.cell, ())) for each in cuts}
        cells = {each.exact: each.cell for each in cuts if not _covering(held, each)}
        for each, value in self._bring(list(cells)).items():
            held[cells[each]][each] = value
        return held

    def _bring(self, slices: list[Slice]) -> dict[Slice, _Value]:
        wanted = {each: self._wanted(each) for each in slices}
        if not wanted:
            return {}
        if not self._origin.is_here():
            raise ValueError("These weights were opened before a fork. Open them again.")
        assert self._locks
        try:
            if self._is_alone:
                return {k: run_on(self._store, read_privately, v) for k, v in wanted.items()}
            with Locks(self._store._own.get()) as locks:
                fetched = distribute(self._store, locks, list(wanted.values()))
        except Missing:
            raise Missing(
                f"{self._versions.title(self._version)} has gone since it was opened: a node has "
                "restarted, or this one was cut off from its cluster."
            ) from None
        return {each: fetched[about.key] for each, about in wanted.items()}

    def _wanted(self, each: Slice) -> Wanted:
        group = self._contents.groups[each.group]
        pack = self._pack_keys[each.group][each.pack], group.frame(each.pack).size
        return Wanted(self._slice_prefix + each.name, each.frame(group), *pack, each.pieces(group))

    def _in_packs(self, move: Move) -> Located:
        number, slots = self._contents.stored[move.family][move.part]
        group = self._contents.groups[number]
        strides = dense_strides(group.extent, itemsize(group.dtype))
        offset, slots = distance(group.box, move.box, strides), slots[move.members]
        starts = [
            address_of(v) + len(group.frame(n).header) for n, v in enumerate(self._packs[number])
        ]
        if len(starts) == 1:  # Most groups, for which the division would be most of the work.
            return Located(slots * group.slot_bytes, starts[0] + offset, strides)
        packs, within = np.divmod(slots, group.per_pack)
        return Located(np.array(starts)[packs] + within * group.slot_bytes, offset, strides)

    def _in_slice(
        self, move: Move, each: Cut, chosen: Slice, value: _Value
    ) -> tuple[Move, Located]:
        group = self._contents.groups[chosen.group]
        size, box = itemsize(group.dtype), each.exact.box
        strides = dense_strides(chosen.extent, size)
        places: Numbers = np.searchsorted(np.frombuffer(chosen.slots, np.int64), each.slots)
        offset = (
            address_of(value) + len(chosen.frame(group).header) + distance(chosen.box, box, strides)
        )
        part = move._replace(
            box=box, members=move.members[each.places], entries=move.entries[each.places]
        )
        return part, Located(places * math.prod(chosen.extent) * size, offset, strides)


def _covering(held: _Held, each: Cut) -> Slice | None:
    return next((other for other in held[each.cell] if other.covers(each.exact)), None)
