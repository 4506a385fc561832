"""What a ledger is made of. There are millions of these, so the garbage collector skips them."""

from collections.abc import Mapping, Sequence

import msgspec

from tensorferry.node.queues.ready_rows import ReadyRows
from tensorferry.queue.protocol import Label


class Pack(msgspec.Struct, gc=False):
    """A store value that holds one field of some rows.

    The node does not know an entry's bytes. It goes by its *weight*: one more than its length.
    """

    number: int
    nbytes: int
    field: str
    rows: Sequence[int]  # Those that it was written for.
    weight: int
    used: int  # The weight of the entries that rows still use.
    holds: int = 0  # By batches.


class Cell(msgspec.Struct, gc=False, frozen=True):
    """One field of rows with consecutive ids, whose entries follow one another in a pack."""

    pack: Pack
    first_row: int
    first_position: int
    lengths: Sequence[int]

    def position(self, row: int) -> int:
        return self.first_position + row - self.first_row

    def length(self, row: int) -> int:
        return self.lengths[row - self.first_row]

    def weight(self, rows: Sequence[int]) -> int:
        """Of some of its rows, each given once."""
        lengths = self.lengths if len(rows) == len(self.lengths) else map(self.length, rows)
        return len(rows) + sum(lengths)


class Group(msgspec.Struct, gc=False):
    """Rows with one label. Once it is full, that label starts another."""

    id: int  # That of its first row.
    label: Label
    members: dict[int, None]
    joined: int = 0  # Members, and those that every task has acknowledged.
    listed_for: int = 0  # The tasks that wait for all of it, and
    fields: int = 0  # the fields that all of it has.
    stale: bool = False


class Row(msgspec.Struct, gc=False):
    """`fields` is a mask of fields. `owed`, `in_flight` and `set_aside` are masks of tasks."""

    id: int
    born: float
    owed: int
    cells: Mapping[str, Cell]  # Shared with its neighbours.
    group: Group | None = None
    fields: int = 0
    version: int | None = None
    in_flight: int = 0
    set_aside: int = 0
    tries: dict[int, int] | None = None  # Failures, by the task's bit.
    stale: bool = False  # It is dropped once nothing of its group is in flight.


class Task:
    """A row that it is owed is waiting, in flight, set aside, or stale."""

    def __init__(self, bit: int) -> None:
        self.bit = bit
        self.rows = ReadyRows()  # Those that wait.
        self.groups = ReadyRows()  # Those that are whole, and all waiting.
        self.in_flight = 0
        self.owed = 0
        # Since the node started: the rows taken, and their ages then, in versions and in seconds.
        self.taken = self.taken_age = 0
        self.taken_wait = 0.0
        self.last_age = 0  # That of the latest step's oldest row.

    def count_taken(self, rows: list[Row], newest: int | None, now: float) -> None:
        self.taken += len(rows)
        self.taken_wait += sum([now - row.born for row in rows])
        if newest is not None:
            ages = [newest - row.version for row in rows if row.version is not None]
            self.taken_age += sum(ages)
            self.last_age = max(ages, default=0)

    def waiting(self, rows: list[Row]) -> list[Row]:
        bit = self.bit
        return [
            row
            for row in rows
            if row.owed & bit and not ((row.in_flight | row.set_aside) & bit or row.stale)
        ]
