"""A ledger as the states that are saved for it, and back. docs/formats.md is the spec. No I/O."""

import time
from collections.abc import Callable, Iterable, Mapping

import msgspec

from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.records import Cell, Row
from tensorferry.queue.protocol import Label, Settings, pack_key

_ID_GAP = 1 << 36  # More ids than a node can issue between two commits.


class _Queue(msgspec.Struct, array_like=True):
    name: str
    tasks: tuple[str, ...]
    group_size: int | None
    max_bytes: int | None
    max_tries: int | None
    next_row: int
    next_pack: int
    finished: bool


class _Row(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    cells: dict[str, tuple[int, int, int]]
    owed: int
    set_aside: int
    tries: dict[int, int] | None
    group: tuple[int, Label, int] | None
    left_out: bool = False


class RowSnapshot(msgspec.Struct, gc=False):
    """Quick to take under the lock. A row's cells are replaced, never changed."""

    cells: Mapping[str, Cell]
    owed: int
    set_aside: int
    tries: dict[int, int] | None
    group: tuple[int, Label, int] | None
    left_out: bool


_encode = msgspec.msgpack.Encoder().encode
_decode_row = msgspec.msgpack.Decoder(_Row).decode


def queue_state(name: str, ledger: Ledger) -> bytes:
    settings = msgspec.structs.astuple(ledger.settings)
    return _encode([name, *settings, ledger.next_row, ledger.next_pack, ledger.finished])


def snapshot(ledger: Ledger, number: int) -> RowSnapshot | None:
    if (row := ledger.rows.get(number)) is None:
        return None
    group = (row.group.id, row.group.label, row.group.joined) if row.group else None
    tries = dict(row.tries) if row.tries else None
    return RowSnapshot(row.cells, row.owed, row.set_aside, tries, group, number in ledger.left_out)


def row_state(number: int, row: RowSnapshot) -> bytes:
    cells = {
        name: (c.pack.number, c.position(number), c.length(number)) for name, c in row.cells.items()
    }
    return _encode(_Row(cells, row.owed, row.set_aside, row.tries, row.group, row.left_out))


def packs_of(state: bytes) -> list[int]:
    return [pack for pack, _, _ in _decode_row(state).cells.values()]


def restore(
    uid: str, state: bytes, rows: Iterable[tuple[int, bytes]], size_of: Callable[[str], int | None]
) -> tuple[str, Ledger]:
    """The queue's name and ledger. `size_of` tells a key's size, if the store has it.

    Rows that lack a pack count as freed, and are the ledger's `changed` ones.
    """
    queue, now = msgspec.msgpack.decode(state, type=_Queue), time.monotonic()
    ledger = Ledger(Settings(queue.tasks, queue.group_size, queue.max_bytes, queue.max_tries))
    ledger.next_row, ledger.next_pack = queue.next_row + _ID_GAP, queue.next_pack
    ledger.finished, freed, packs = queue.finished, set(), ledger.packs
    vacated: list[int] = []
    for number, saved in rows:
        row = _decode_row(saved)
        sizes = {n: size_of(pack_key(uid, n)) for n, _, _ in row.cells.values() if n not in packs}
        if None in sizes.values():
            freed.add(number)
            vacated += row.group[:1] if row.group else ()
            continue
        cells = {}
        for name, (n, position, length) in row.cells.items():
            pack = packs.restore(n, sizes.get(n) or 0, name, number, length)
            cells[name] = Cell(pack, number, position, (length,))
        restored = Row(number, now, row.owed, cells, set_aside=row.set_aside, tries=row.tries)
        ledger.restore(restored, *row.group or (None, None, 0))
        if row.left_out:
            ledger.left_out[number] = 0
    ledger.changed = freed
    ledger.vacate(vacated)
    return queue.name, ledger
