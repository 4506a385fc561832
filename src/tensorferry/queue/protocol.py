"""What a queue's client and its node say to each other, and the limits on it.

No message carries a field's value. Those lie in *packs*, which are plain values of the store.
"""

from typing import Annotated

import msgspec

from tensorferry.store.protocol import MAX_BATCH, Release, Request, Seconds

MAX_NAME_BYTES = 128
MAX_TASKS = 64
MAX_FIELDS = 1024
MAX_ROWS = 1 << 17  # Of one call or one step.
MAX_WRITTEN = 1 << 20  # Rows times fields.
MAX_READ = MAX_BATCH
MAX_RANKS = 1 << 16
MAX_BACKLOG = 1 << 24
DEFAULT_TRIES = 5
PACK_PREFIX = ".queue/"

Label = int | str | None  # A group's id.
_Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_BYTES)]
_Names = Annotated[tuple[_Name, ...], msgspec.Meta(max_length=MAX_FIELDS)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
_Rows = Annotated[list[int], msgspec.Meta(max_length=MAX_ROWS)]


def pack_key(uid: str, number: int) -> str:
    return f"{PACK_PREFIX}{uid}/{number}"


def finished_text(task: str) -> str:
    """How the message of a take's Finished starts. Any rest tells of rows that are set aside."""
    return f"The queue is finished, and task {task!r} has no more rows to take."


def name_is_taken(name: str) -> str:
    return f"Queue {name!r} exists. Delete it first, or restore under another name."


class Record(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Part of a message."""


class Settings(Record, frozen=True):
    """None stands for whatever the queue has, or else for the default."""

    tasks: Annotated[tuple[_Name, ...], msgspec.Meta(min_length=1, max_length=MAX_TASKS)] | None
    group_size: _Positive | None = None
    max_bytes: _Positive | None = None
    max_tries: _Positive | None = None


class BatchSpec(Record, frozen=True):
    """What a take asks for. All the ranks of a step give the same."""

    task: _Name
    fields: _Names
    size: _Positive
    groups: bool = False
    dp_size: _Ranks = 1
    replicas: _Ranks = 1
    balance_by: _Name | None = None
    drop_last: bool = False
    at_least: _Positive | None = None
    budget: _Positive | None = None

    @property
    def consumers(self) -> int:
        """How many consumers take each step."""
        return self.dp_size * self.replicas


class Requester(Record, frozen=True):
    """Who takes a batch.

    `consumer` tells a rank's replicas apart. A DataLoader's workers share their trainer's.
    A worker's `turn` is its loader's name and a count, since a loader's steps go out in order.
    """

    holder: int
    consumer: int
    rank: _Count = 0
    turn: tuple[_Name, int] | None = None

    @property
    def loader(self) -> str | None:
        return self.turn[0] if self.turn else None


class Column(Record, frozen=True):
    """One field of a write: its packs' rows and bytes, and each row's length."""

    field: _Name
    counts: list[_Positive]
    sizes: list[_Positive]
    lengths: list[_Count]


class Places(Record, frozen=True):
    """Where values lie: for each field and row, the number of a pack and a position in it."""

    rows: list[int]
    groups: list[Label]
    versions: list[int | None]
    packs: list[list[int]]
    positions: list[list[int]]


class Open(Request, frozen=True):
    """Answered by the queue's uid, which no other has had, and its tasks.

    If it lives on another node of the cluster, the answer is that address, as `stats["home"]`.
    With `restore`, the queue must not exist, and becomes what the Restore with that id has built.
    """

    name: _Name
    settings: Settings
    restore: int | None = None


class Restore(Request, frozen=True):
    """Begins a queue from a saved state, out of sight until an Open. Answered as that is."""

    name: _Name
    state: bytes


class RestoreRows(Request, frozen=True):
    """Adds what a ReadRows gave to the Restore with this id. The client then writes the packs."""

    restore: int
    runs: bytes
    packs: dict[_Count, _Positive]


class Join(Request, frozen=True):
    """Answered by a new *holder* of batches, which ends with this connection."""


class Abandon(Release, frozen=True):
    """Undoes the Admit, Save or Restore, or else the holder's Take, that has this id."""

    holder: int | None = None


class Copied(Release, frozen=True):
    """The holder's Take that has this id no longer needs its packs."""

    holder: int


class Settle(Request, frozen=True):
    """Acknowledges or returns a Take's batch. `failed` are the rows to blame, and None is all."""

    holder: int
    take: int
    ack: bool
    failed: _Rows | None = None


class Claim(Request, frozen=True):
    """Moves a Take's batch to another holder, for whom it has this request's id."""

    holder: int
    take: int
    new_holder: int


class OnQueue(Request, frozen=True):
    name: _Name
    uid: _Name


class Admit(OnQueue, frozen=True):
    """Answered by the first of `packs` numbers, whose keys last until Append or this connection."""

    packs: Annotated[int, msgspec.Meta(ge=0, le=MAX_BATCH)]
    nbytes: _Count
    new_rows: _Count | None  # None for fields of rows that exist.
    grouped: bool
    timeout: Seconds


class Append(OnQueue, frozen=True):
    """Follows the Admit with this id. Answered by the first new row's id."""

    columns: Annotated[list[Column], msgspec.Meta(min_length=1, max_length=MAX_FIELDS)]
    rows: _Rows | None
    groups: list[int | _Name] | None
    version: int | None = None


class Take(OnQueue, frozen=True):
    """Answered by Places, whose packs stay until the batch is settled.

    A number in the answer asks the client to copy its values out of them, and then to send Copied.
    """

    spec: BatchSpec
    requester: Requester
    timeout: Seconds


class Locate(OnQueue, frozen=True):
    """Answered by Places, whose packs may go at any time."""

    rows: _Rows
    fields: _Names


class Drop(OnQueue, frozen=True):
    rows: _Rows


class DropOlder(OnQueue, frozen=True):
    """Answered by how many rows it has dropped, and then 1 if another would drop more, or 0."""

    version: int


class Save(OnQueue, frozen=True):
    """Answered by the queue's state. Its rows and packs stay as they are now, until Abandon."""


class ReadRows(OnQueue, frozen=True):
    """Answered by the next rows of the Save with this id, and each new pack's number and size."""

    save: int


class Retry(OnQueue, frozen=True):
    rows: _Rows


class ListFailed(OnQueue, frozen=True):
    """Answered by the first MAX_ROWS rows after `after` that are set aside."""

    after: int


class Finish(OnQueue, frozen=True):
    pass


class Destroy(OnQueue, frozen=True):
    pass


class Describe(OnQueue, frozen=True):
    pass
