"""A ledger as the states that are saved for it, and back. docs/formats.md is the spec. No I/O.

The disk tier has a state for each row. A checkpoint has one for each *run* of alike neighbours.
"""

import itertools
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from tensorferry.errors import Corrupt
from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.records import Cell, Row
from tensorferry.node.queues.snapshot import Snapshot
from tensorferry.queue.protocol import MAX_ROWS, Label, Settings, pack_key

_T = TypeVar("_T")
_ID_GAP = 1 << 36  # More ids than a node can issue between two commits, or two checkpoints.
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Id = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Group = tuple[int, Label, int] | None


class _Queue(msgspec.Struct, array_like=True):
    name: str
    tasks: tuple[str, ...]
    group_size: int | None
    max_bytes: int | None
    max_tries: int | None
    next_row: _Id
    next_pack: _Id
    finished: bool
    min_version: int | None = None
    max_version: int | None = None
    dropped: _Count = 0
    dropped_stale: _Count = 0
    late: tuple[tuple[Label, _Count], ...] = ()


class _Row(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    cells: dict[str, tuple[_Count, _Count, _Count]]
    owed: int
    set_aside: int
    tries: dict[int, int] | None
    group: _Group
    left_out: bool = False
    version: int | None = None


class _Run(msgspec.Struct, array_like=True, gc=False):
    """Rows with consecutive ids and entries, which differ only in their lengths and groups."""

    first: _Id
    row: _Row
    lengths: list[list[_Count]]  # For each of the row's fields, those of the rows that follow it.
    groups: Sequence[tuple[_Id, _Group]] = ()  # Each row with another group than the one before.


class RowSnapshot(msgspec.Struct, gc=False):
    """Quick to take under the lock. A row's cells and tries are replaced, never changed."""

    cells: Mapping[str, Cell]
    owed: int
    set_aside: int
    tries: dict[int, int] | None
    group: _Group
    left_out: bool
    version: int | None


_encode = msgspec.msgpack.Encoder().encode
_decode_row = msgspec.msgpack.Decoder(_Row).decode
_shared_in_a_run = operator.attrgetter("cells", "owed", "set_aside", "tries", "version")
_group_of = operator.attrgetter("group")


def queue_state(name: str, ledger: Ledger) -> bytes:
    versions = ledger.versions
    return _encode(
        [
            *(name, *msgspec.structs.astuple(ledger.settings)),
            *(ledger.next_row, ledger.next_pack, ledger.finished),
            *(versions.minimum, versions.newest, ledger.dropped, ledger.dropped_stale),
            list(versions.late.items()),
        ]
    )


def snapshot(ledger: Ledger, number: int) -> RowSnapshot | None:
    if (row := ledger.rows.get(number)) is None:
        return None
    group = (row.group.id, row.group.label, row.group.joined) if row.group else None
    return _snapshot(row, group, number in ledger.left_out)


def _snapshot(row: Row, group: _Group, left_out: bool) -> RowSnapshot:
    return RowSnapshot(row.cells, row.owed, row.set_aside, row.tries, group, left_out, row.version)


def row_state(number: int, row: RowSnapshot) -> bytes:
    return _encode(_record(number, row))


def _record(number: int, row: RowSnapshot) -> _Row:
    cells = {
        name: (c.pack.number, c.position(number), c.length(number)) for name, c in row.cells.items()
    }
    return _Row(cells, row.owed, row.set_aside, row.tries, row.group, row.left_out, row.version)


def runs_of(of: Snapshot, rows: list[Row]) -> tuple[bytes, dict[int, int]]:
    """A page of a checkpoint, and the size of each pack that it names."""
    runs, sizes = [], {}
    for run in _alike(rows, of.left_out):
        row, lengths = run[0], []
        for cell in row.cells.values():
            start = row.id - cell.first_row
            lengths.append(cell.lengths[start + 1 : start + len(run)])
            sizes[cell.pack.number] = cell.pack.nbytes
        (_, group), *groups = [
            (next(members).id, (each.id, each.label, of.joined(each)) if each else None)
            for each, members in itertools.groupby(run, _group_of)
        ]
        record = _record(row.id, _snapshot(row, group, row.id in of.left_out))
        runs.append((row.id, record, lengths, groups))
    return _encode(runs), sizes


def _alike(rows: list[Row], apart: set[int]) -> Iterator[list[Row]]:
    for _, some in itertools.groupby(rows, _shared_in_a_run):
        run = list(some)
        ids = range(run[0].id, run[-1].id + 1)
        if len(ids) == len(run) and (not apart or apart.isdisjoint(ids)):
            yield run
        else:
            yield from ([row] for row in run)


def packs_of(state: bytes) -> list[int]:
    return [pack for pack, _, _ in _decode_row(state).cells.values()]


def empty_ledger(state: bytes, *, durable: bool = False) -> tuple[str, Ledger]:
    """The queue's name and ledger. Restore its rows, and then have it drop the old ones."""
    queue = _checked(lambda: msgspec.msgpack.decode(state, type=_Queue))
    given: list[Any] = [queue.tasks, queue.group_size, queue.max_bytes, queue.max_tries]
    ledger = Ledger(_checked(lambda: msgspec.convert(given, Settings)), durable=durable)
    if len(ledger.tasks) != len(queue.tasks):
        raise Corrupt("A saved queue names a task twice.")
    ledger.next_row, ledger.next_pack = queue.next_row + _ID_GAP, queue.next_pack
    ledger.finished = queue.finished
    ledger.dropped, ledger.dropped_stale = queue.dropped, queue.dropped_stale
    ledger.versions.minimum, ledger.versions.newest = queue.min_version, queue.max_version
    ledger.versions.late.update(queue.late)
    return queue.name, ledger


def restore(
    uid: str, state: bytes, rows: Iterable[tuple[int, bytes]], size_of: Callable[[str], int | None]
) -> tuple[str, Ledger]:
    """From the disk tier. `size_of` tells a key's size, if the store has it.

    Rows that lack a pack count as freed, and are the ledger's `changed` ones.
    """
    (name, ledger), now = empty_ledger(state), time.monotonic()
    freed, packs = set(), ledger.packs
    vacated: list[int] = []
    for number, saved in rows:
        row = _decode_row(saved)
        new = (n for n, _, _ in row.cells.values() if n not in packs)
        if all((sizes := {n: size_of(pack_key(uid, n)) or 0 for n in new}).values()):
            _restore_run(ledger, _Run(number, row, [[]] * len(row.cells)), sizes, now)
        else:
            freed.add(number)
            vacated += row.group[:1] if row.group else ()
    ledger.changed, ledger.first_unsaved = freed, ledger.next_row
    ledger.vacate(vacated)
    return name, ledger


def restore_runs(ledger: Ledger, page: bytes, sizes: Mapping[int, int]) -> None:
    """From a checkpoint, in order. After an error the ledger is of no use."""
    now = time.monotonic()
    for run in _checked(lambda: msgspec.msgpack.decode(page, type=list[_Run])):
        if not _fits(ledger, run, sizes):
            raise Corrupt(f"Saved row {run.first} does not fit its queue.")
        _restore_run(ledger, run, sizes, now)


def _fits(ledger: Ledger, run: _Run, sizes: Mapping[int, int]) -> bool:
    row, packs = run.row, {pack: field for field, (pack, _, _) in run.row.cells.items()}
    groups = (run.first, row.group), *run.groups
    starts = [at for at, _ in groups]
    return (
        len(run.lengths) == len(row.cells) == len(packs)
        and len(counts := set(map(len, run.lengths))) == 1
        and max(counts) < MAX_ROWS
        and next(reversed(ledger.rows), -1) < run.first < ledger.next_row - _ID_GAP - max(counts)
        and 0 < row.owed < 1 << len(ledger.tasks)
        and not row.set_aside & ~row.owed
        and starts == sorted(set(starts))
        and starts[-1] <= run.first + max(counts)
        and all(0 <= g[0] <= at if g else not ledger.settings.group_size for at, g in groups)
        and all(pack in sizes and pack < ledger.next_pack for pack in packs)
        and all(ledger.packs[n].field == field for n, field in packs.items() if n in ledger.packs)
    )


def _restore_run(ledger: Ledger, run: _Run, sizes: Mapping[int, int], now: float) -> None:
    row, cells = run.row, {}
    ids = range(run.first, run.first + 1 + len(run.lengths[0]))
    for (field, (number, position, length)), rest in zip(
        row.cells.items(), run.lengths, strict=True
    ):
        lengths = length, *rest
        pack = ledger.packs.restore(number, sizes.get(number, 0), field, ids, lengths)
        cells[field] = Cell(pack, run.first, position, lengths)
    rows = [
        Row(number, now, row.owed, cells, None, 0, row.version, 0, row.set_aside, row.tries)
        for number in ids
    ]
    ledger.restore(
        rows, [(at - run.first, group) for at, group in ((ids[0], row.group), *run.groups)]
    )
    if row.left_out:
        ledger.left_out |= dict.fromkeys(ids, 0)


def _checked(decode: Callable[[], _T]) -> _T:
    try:
        return decode()
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Corrupt(f"A saved queue is malformed: {error}.") from error
