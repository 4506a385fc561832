"""One queue's rows: the fields that each has, and where it stands with each task. No I/O."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensorferry.errors import Finished, Missing
from tensorferry.node.queues.group_table import GroupTable, groups_of
from tensorferry.node.queues.pack_table import PackTable
from tensorferry.node.queues.ready_rows import IdSet
from tensorferry.node.queues.records import Cell, Pack, Row, Task
from tensorferry.node.queues.snapshot import Snapshot, Snapshots
from tensorferry.node.queues.versions import Versions
from tensorferry.queue.protocol import DEFAULT_TRIES, MAX_FIELDS, Column, Label, Places, Settings
from tensorferry.store.protocol import Invalid


class Ledger:
    """A call that raises has changed nothing. The caller deletes the packs in `packs.garbage`.

    A row is *stale* if it, or one of its group, is older than `versions.minimum`. It is dropped at
    once, unless that would break up a batch. Then no task can take it, until it goes.
    """

    def __init__(self, settings: Settings, *, durable: bool = False) -> None:
        self.tasks = {name: Task(1 << n) for n, name in enumerate(settings.tasks or ())}
        self.rows: dict[int, Row] = {}
        self.snapshots = Snapshots()
        self.groups = GroupTable(self.rows, self.tasks.values(), self.snapshots)
        self.configure(settings)
        self.packs = PackTable()
        self.versions = Versions()
        self.set_aside_ids = IdSet()
        self.stale_rows = self.dropped = self.dropped_stale = 0
        # Rows that a `drop_last` skipped, each with the tasks that have found a field missing.
        self.left_out: dict[int, int] = {}
        self.next_row = self.next_pack = 0
        self.finished = False
        # For a journal: the rows that differ from its own.
        self.changed: set[int] | None = set() if durable else None
        self.first_unsaved = 0
        self._bits: dict[str, int] = {}

    def configure(self, settings: Settings) -> None:
        """Its tasks never change, nor its group_size once it has had rows."""
        self.settings, self.groups.size = settings, settings.group_size

    @property
    def max_tries(self) -> int:
        return self.settings.max_tries or DEFAULT_TRIES

    @property
    def field_count(self) -> int:
        return len(self._bits)

    def mask(self, fields: Iterable[str]) -> int:
        """A field that was never written has a bit that no row has."""
        return sum({self._bits.get(field, 1 << MAX_FIELDS) for field in fields})

    def check_new(self, grouped: bool) -> None:
        if self.finished:
            raise Finished("The queue has been finished, so it takes no new rows.")
        if self.settings.group_size and not grouped:
            raise Invalid("This queue has a group_size, so new rows need `groups`.")

    def add(
        self,
        columns: list[Column],
        first_pack: int,
        labels: Sequence[Label] | None,
        now: float,
        version: int | None = None,
    ) -> int:
        """New rows, with consecutive ids. Returns the first."""
        self.check_new(labels is not None)
        self._learn(column.field for column in columns)
        first, owed = self.next_row, (1 << len(self.tasks)) - 1
        fields = self.mask(column.field for column in columns)
        ids = range(first, first + len(columns[0].lengths))
        rows = [
            Row(number, now, owed, cells, None, fields, version)
            for run, cells in self.packs.add(ids, columns, first_pack)
            for number in run
        ]
        self.next_row += len(rows)
        stale = []
        for row, label in zip(rows, labels or (), strict=False):
            number = next(iter(self.groups.with_room(label)), row.id)
            if self.versions.count_if_late(label) or self.groups.join(row, number, label).stale:
                stale.append(row)
        self._enter(rows)
        self._expire(rows if self.versions.is_old(version) else stale)
        return first

    def restore(
        self, rows: list[Row], groups: list[tuple[int, tuple[int, Label, int] | None]]
    ) -> None:
        """Take in saved rows that share their cells, and whose packs have been restored.

        `groups` has each position at which a group starts, with its id, label and `joined`.
        """
        self._learn(rows[0].cells)
        fields = self.mask(rows[0].cells)
        for row in rows:
            row.fields = fields
        for (start, group), (end, _) in itertools.pairwise([*groups, (len(rows), None)]):
            if group:
                number, label, joined = group
                for row in rows[start:end]:
                    self.groups.join(row, number, label)
                self.groups.set_joined(self.groups[number], joined)
        self.set_aside_ids.add(row.id for row in rows if row.set_aside)
        self._enter(rows)

    def vacate(self, groups: Iterable[int]) -> None:
        """For each, one member that the journal has was dropped since, and left its place."""
        for group in filter(None, map(self.groups.get, groups)):
            self.groups.set_joined(group, group.joined - 1)
            self._note(self.find(group.members))

    def write(
        self,
        ids: list[int],
        columns: list[Column],
        first_pack: int,
        moved_from: Pack | None = None,
        version: int | None = None,
    ) -> None:
        """Add or replace fields. Rows that have gone, or left `moved_from`, are passed over."""
        rows = self.find(ids)
        self._learn(column.field for column in columns)
        fields = self.mask(column.field for column in columns)
        wanted = self.cells_in(moved_from) if moved_from else self.rows
        self._unlist(rows)
        for run, cells in self.packs.add(ids, columns, first_pack):
            before, after = None, cells
            for number in run:
                if number not in wanted:
                    self.packs.stop_using(cells.values(), [number])
                    continue
                if (row := self.rows[number]).fields & fields:
                    replaced = [row.cells[name] for name in cells if name in row.cells]
                    self.packs.stop_using(replaced, [number])
                if row.cells is not before:
                    before, after = row.cells, {**row.cells, **cells}
                row.cells = after
                row.fields |= fields
        self._list(rows)
        if version is not None:
            self._set_version(rows, version)

    def cells_in(self, pack: Pack) -> dict[int, Cell]:
        """By the id of each row that still uses the pack."""
        cells = {row.id: row.cells[pack.field] for row in self.find(pack.rows)}
        return {number: cell for number, cell in cells.items() if cell.pack is pack}

    def find(self, ids: Iterable[int]) -> list[Row]:
        """Those that are still here, once each."""
        ids = dict.fromkeys(ids)
        for number in (min(ids), max(ids)) if ids else ():
            if not 0 <= number < self.next_row:
                raise Invalid(f"The queue never issued the row id {number}.")
        return list(filter(None, map(self.rows.get, ids)))

    def locate(self, ids: list[int], fields: Sequence[str]) -> Places:
        for number in itertools.filterfalse(self.rows.__contains__, ids):
            raise Missing(f"The queue has no row {number}.")
        rows = list(map(self.rows.__getitem__, ids))
        labels = [row.group.label if row.group else None for row in rows]
        versions = [row.version for row in rows]
        places = Places(ids, labels, versions, [[] for _ in fields], [[] for _ in fields])
        for cells, run in _runs(rows):
            is_range = run == list(range(run[0], run[0] + len(run)))
            for field, packs, positions in zip(fields, places.packs, places.positions, strict=True):
                if (cell := cells.get(field)) is None:
                    raise Missing(f"Row {run[0]} has no field {field!r} yet.")
                packs += [cell.pack.number] * len(run)
                if is_range:
                    positions += range(first := cell.position(run[0]), first + len(run))
                else:
                    positions += map(cell.position(0).__add__, run)
        return places

    def hand_out(self, task: Task, rows: list[Row]) -> None:
        """The rows must be waiting for the task."""
        task.rows.remove(rows)
        for row in rows:
            row.in_flight |= task.bit
        task.in_flight += len(rows)
        self.groups.relist(rows)

    def ack(self, task: Task, ids: Iterable[int]) -> None:
        """The rows must be in flight for the task, or gone."""
        rows = self._end_flight(task, ids)
        task.owed -= len(rows)
        self.snapshots.keep_rows(rows)
        for row in rows:
            row.owed &= ~task.bit
            if row.set_aside:
                self._mark_set_aside(row, row.set_aside & row.owed)
        self._note(rows)
        self._free([row for row in rows if not row.owed])
        self._expire_landed(rows)

    def give_back(self, task: Task, ids: Iterable[int]) -> None:
        """The rows must be in flight for the task, or gone."""
        rows = self._end_flight(task, ids)
        task.rows.add(task.waiting(rows))
        self.groups.relist(rows)
        self._expire_landed(rows)

    def count_try(self, task: Task, failed: Iterable[int]) -> None:
        """One that has failed too often is set aside for all tasks: they may need its fields."""
        spent, blamed = [], self.find(failed)
        self.snapshots.keep_rows(blamed)
        for row in blamed:
            row.tries = tries = dict(row.tries or {})
            tries[task.bit] = tries.get(task.bit, 0) + 1
            if tries[task.bit] >= self.max_tries:
                spent.append(row)
        self._note(blamed)
        self.set_aside(self.groups.completed(spent), -1)

    def set_aside(self, rows: list[Row], tasks: int) -> None:
        self._unlist(rows)
        for row in rows:
            self._mark_set_aside(row, row.set_aside | row.owed & tasks)
        self._list(rows)

    def retry(self, ids: list[int]) -> None:
        rows = [row for row in self.groups.completed(self.find(ids)) if row.set_aside]
        self._unlist(rows)
        for row in rows:
            self._mark_set_aside(row, 0)
            row.tries = None
        self._list(rows)

    def drop(self, ids: list[int]) -> None:
        """A dropped row leaves a place in its group, which a new row may take."""
        self._remove(rows := self.find(ids))
        self.dropped += len(rows)
        self._expire_landed(rows)

    def drop_older(self, version: int, limit: int | None = None) -> int:
        """Returns how many rows went. With `limit`, call it until `versions` has no old rows."""
        minimum = self.versions.minimum
        self.versions.minimum = version if minimum is None else max(minimum, version)
        return self.drop_old_rows(limit)

    def drop_old_rows(self, limit: int | None = None) -> int:
        return self._expire(list(map(self.rows.__getitem__, self.versions.old_rows(limit))))

    def begin_snapshot(self) -> Snapshot:
        pages = self.snapshots.pages
        snapshot = Snapshot(self.rows, pages, self.left_out, self.next_row, self.next_pack)
        self.snapshots.open.append(snapshot)
        return snapshot

    def _expire(self, stale: list[Row]) -> int:
        """These rows and their groups are stale. Returns how many could be dropped now."""
        if not stale:
            return 0
        rows = self.groups.completed(stale)
        if busy := {_unit_of(row) for row in rows if row.in_flight}:
            self._set_stale([row for row in rows if _unit_of(row) in busy and not row.stale], True)
            rows = [row for row in rows if _unit_of(row) not in busy]
        for group in groups_of(rows) if (size := self.settings.group_size or 0) else ():
            if group.joined < size:
                self.versions.expect_late(group.label, size - group.joined)
        self._remove(rows)
        self.dropped_stale += len(rows)
        return len(rows)

    def _expire_landed(self, rows: list[Row]) -> None:
        """Their flight has ended, so stale rows that waited for that may go."""
        if self.stale_rows:
            self._expire([row for row in rows if row.stale and (row.group or row.id in self.rows)])

    def _set_version(self, rows: list[Row], version: int) -> None:
        listed = [row for row in rows if not row.stale]
        self.versions.remove(listed)
        for row in rows:
            row.version = version
        self.versions.add(listed)
        if self.versions.is_old(version):
            self._expire(rows)
        elif stale := self.groups.completed([row for row in rows if row.stale]):
            old = {_unit_of(row) for row in stale if self.versions.is_old(row.version)}
            self._set_stale([row for row in stale if _unit_of(row) not in old], False)

    def _set_stale(self, rows: list[Row], stale: bool) -> None:
        self._unlist(rows)
        (self.versions.remove if stale else self.versions.add)(rows)
        for row in rows:
            row.stale = stale
            if row.group:
                row.group.stale = stale
        self.stale_rows += len(rows) if stale else -len(rows)
        self._list(rows)

    def _remove(self, rows: list[Row]) -> None:
        self._unlist(rows)
        for row in rows:
            for task in self.tasks.values():
                task.owed -= bool(row.owed & task.bit)
                task.in_flight -= bool(row.in_flight & task.bit)
            self._mark_set_aside(row, 0)
            if row.group:
                self.groups.set_joined(row.group, row.group.joined - 1)
        self._free(rows)
        self.groups.relist(rows)

    def _learn(self, fields: Iterable[str]) -> None:
        new = [field for field in fields if field not in self._bits]
        if len(self._bits) + len(new) > MAX_FIELDS:
            raise Invalid(f"A queue has at most {MAX_FIELDS:,} distinct fields.")
        for field in new:
            self._bits[field] = 1 << len(self._bits)

    def _enter(self, rows: list[Row]) -> None:
        self.rows |= {row.id: row for row in rows}
        self.versions.add(rows)
        self.snapshots.count(rows, 1)
        for task in self.tasks.values():
            task.owed += len([row for row in rows if row.owed & task.bit])
        self._list(rows)

    def _end_flight(self, task: Task, ids: Iterable[int]) -> list[Row]:
        rows = list(filter(None, map(self.rows.get, ids)))
        for row in rows:
            row.in_flight &= ~task.bit
        task.in_flight -= len(rows)
        return rows

    def _free(self, rows: list[Row]) -> None:
        self._note(rows)
        listed = [row for row in rows if not row.stale] if self.stale_rows else rows
        self.versions.remove(listed)
        self.snapshots.count(rows, -1)
        self.stale_rows -= len(rows) - len(listed)
        for row in rows:
            del self.rows[row.id]
            if self.changed and row.id >= self.first_unsaved:
                self.changed.discard(row.id)
            if row.group:
                self.groups.leave(row, row.group)
        for cells, run in _runs(rows):
            self.packs.stop_using(cells.values(), run)
        if self.changed is not None and self.settings.group_size:
            # Those that stay are now the only record of how many have joined their group.
            self._note(self.groups.completed([row for row in rows if row.group]))

    def _note(self, rows: list[Row]) -> None:
        if self.changed is not None:
            self.changed.update(row.id for row in rows)

    def _mark_set_aside(self, row: Row, tasks: int) -> None:
        if bool(tasks) != bool(row.set_aside):
            (self.set_aside_ids.add if tasks else self.set_aside_ids.remove)([row.id])
        row.set_aside = tasks

    def _unlist(self, rows: list[Row]) -> None:
        """Take them out of the tasks' ready rows while they change. `_list` puts them back."""
        self.snapshots.keep_rows(rows)
        for task in self.tasks.values():
            task.rows.remove(task.waiting(rows))

    def _list(self, rows: list[Row]) -> None:
        for task in self.tasks.values():
            task.rows.add(task.waiting(rows))
        self.groups.relist(rows)
        self._note(rows)


def _runs(rows: list[Row]) -> Iterator[tuple[Mapping[str, Cell], list[int]]]:
    """The ids of neighbours that share their cells."""
    for cells, run in itertools.groupby(rows, operator.attrgetter("cells")):
        yield cells, [row.id for row in run]


def _unit_of(row: Row) -> int:
    return row.group.id if row.group else row.id
