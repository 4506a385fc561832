"""A ledger's groups: which one a new row joins, and which are whole for a task. No I/O."""

from collections.abc import Collection, Iterable, Mapping

from tensorferry.node.queues.records import Group, Row, Task
from tensorferry.node.queues.snapshot import Snapshots
from tensorferry.queue.protocol import Label


class GroupTable(dict[int, Group]):
    """By id. `rows` and `tasks` are the ledger's own, and `size` is its `group_size`."""

    def __init__(
        self, rows: Mapping[int, Row], tasks: Collection[Task], snapshots: Snapshots
    ) -> None:
        self.size: int | None = None
        self._rows, self._tasks, self._snapshots = rows, tasks, snapshots
        self._unfilled: dict[Label, dict[int, Group]] = {}

    def with_room(self, label: Label) -> Iterable[int]:
        return self._unfilled.get(label, ())

    def join(self, row: Row, number: int, label: Label) -> Group:
        row.group = group = self.get(number) or Group(number, label, {})
        self[number] = group
        group.members[row.id] = None
        self.set_joined(group, group.joined + 1)
        return group

    def leave(self, row: Row, group: Group) -> None:
        del group.members[row.id]
        if not group.members:
            self.set_joined(group, -1)
            del self[group.id]

    def set_joined(self, group: Group, joined: int) -> None:
        """-1 closes it for good."""
        for snapshot in self._snapshots.open:
            snapshot.keep_group(group)
        group.joined = joined
        unfilled = self._unfilled.setdefault(group.label, {})
        if joined in (-1, self.size):
            unfilled.pop(group.id, None)
        else:
            unfilled[group.id] = group
        if not unfilled:
            del self._unfilled[group.label]

    def completed(self, rows: list[Row]) -> list[Row]:
        """The members of their groups, and those of them that have none."""
        members = [self._rows[number] for group in groups_of(rows) for number in group.members]
        return members + [row for row in rows if not row.group]

    def relist(self, rows: list[Row]) -> None:
        """These have changed, so update each task's ready groups."""
        for group in groups_of(rows) if self.size else ():
            tasks, fields = -(len(group.members) == self.size and not group.stale), -1
            for row in map(self._rows.__getitem__, group.members) if tasks else ():
                tasks &= row.owed & ~row.in_flight & ~row.set_aside
                fields &= row.fields
            for task in self._tasks:
                if group.listed_for & task.bit:
                    task.groups.remove([group])
            group.listed_for, group.fields = tasks, fields
            for task in self._tasks:
                if tasks & task.bit:
                    task.groups.add([group])


def groups_of(rows: list[Row]) -> Iterable[Group]:
    return {row.group.id: row.group for row in rows if row.group}.values()
