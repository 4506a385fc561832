"""What a client and a node say to each other, and the limits on it.

A request's `id` is unique within the session, and names whatever the request leaves held.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from tensorferry.arguments import integer, size
from tensorferry.errors import TensorferryError
from tensorferry.net.connection import Request as Request
from tensorferry.net.streams import MAX_STREAMS
from tensorferry.net.wire import Message, Refusal

MAX_KEY_BYTES = 4096
MAX_BATCH = 1 << 18
MAX_COPIES = 8
MAX_CREATED = 8192  # Each tensor of an `mcreate` takes two of a process's 65,530 mappings.
MAX_BATCH_KEY_BYTES = 16 << 20
WEIGHTS_PREFIX = ".weights/"  # The keys under it are listed with no scan of the others.
INLINE_BYTES = 32 << 10  # Smaller writes travel with their request, in one round trip.

INDEX_BYTES = 10 << 30  # Address space only. It holds 100 million keys.
PIN_TABLE_BYTES = 256 << 20  # Address space only. It holds 16 million pins.
# A pin table's header, in 8-byte words, as in native/store/lookup.h.
PINS_USED, PINS_READY, PINS_FORKS, PINS_READS, PINS_READ_BYTES, PINS_KEPT = range(6)
PINS_START = 8
# The byte that comes with a table. The node sends OWN_TABLE too, once, to say that it takes those.
CHILDS_TABLE, OWN_TABLE = b"\0", b"\1"

_TEXT = (str, bytes)
_Key = Annotated[str, msgspec.Meta(max_length=MAX_KEY_BYTES)]
_Keys = Annotated[list[_Key], msgspec.Meta(max_length=MAX_BATCH)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)] | None
_Copies = Annotated[int, msgspec.Meta(ge=1, le=MAX_COPIES)]
_Offset = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
# What a client does with a chain. Until it has "saved" it, an absent block may be on its way.
Step = Literal["load", "saving", "saved"]


def check_key(key: str) -> str:
    if type(key) is str and key.isascii() and len(key) <= MAX_KEY_BYTES:
        return key
    return check_keys([key])[0]


def check_keys(keys: Sequence[str]) -> list[str]:
    """The keys as plain str, which numpy's strings and enums are not."""
    if isinstance(keys, _TEXT):
        raise TypeError(f"keys must be a sequence of keys, not the single {keys[:40]!r}.")
    try:
        keys = list(map(str.__str__, keys))
    except TypeError:
        raise TypeError("keys must be a sequence, and each key must be a str.") from None
    if len(keys) > MAX_BATCH:
        raise ValueError(f"A batch has at most {MAX_BATCH:,} keys, not {len(keys):,}.")
    total = len("".join(keys).encode())
    if total > MAX_KEY_BYTES and (longest := max(map(len, map(str.encode, keys)))) > MAX_KEY_BYTES:
        raise ValueError(f"A key has at most {MAX_KEY_BYTES:,} bytes, not {longest:,}.")
    if total > MAX_BATCH_KEY_BYTES:
        raise ValueError(f"A batch's keys have at most {MAX_BATCH_KEY_BYTES >> 20} MiB in all.")
    return keys


def check_copies(copies: int, cache: bool) -> int:
    if (copies := integer("copies", copies, 1, MAX_COPIES)) > 1 and cache:
        raise ValueError("A cache value may be evicted, so it cannot have copies.")
    return copies


def check_sizes(
    capacity: float | str | None, folder: object, disk_capacity: float | str | None
) -> tuple[int | None, int | None]:
    """A node's capacity and its disk's, in bytes."""
    memory = None if capacity is None else size("capacity", capacity)
    if memory is not None and not 4096 <= memory <= 1 << 44:
        raise ValueError(f"capacity must be from 4KiB to 16TiB, not {capacity!r}.")
    if disk_capacity is not None and folder is None:
        raise ValueError("disk_capacity needs a dir.")
    if folder == "":
        raise ValueError("dir is empty. Name a folder, or leave it out.")
    if disk_capacity is None:
        return memory, None
    return memory, min(size("disk_capacity", disk_capacity), 1 << 62)


class Invalid(TensorferryError):
    """A wrong argument that only the node can tell. The caller gets a ValueError."""


class Attach(Message, frozen=True):
    """Opens a connection. Those of one local session share what the session holds.

    Another node asks for `downloads` streams, gets a Ready for each, and has none for uploads.
    """

    local: bool
    session: int | None
    pid: int
    downloads: Annotated[int, msgspec.Meta(ge=0, le=MAX_STREAMS)] = 0


class Attached(Message, frozen=True):
    incarnation: bytes
    session: int
    capacity: int
    has_disk: bool
    clustered: bool = False


class Ready(Message, frozen=True):
    """Ends the set-up. A remote reader checks `hold` after each read."""

    hold: int


class Put(Request, frozen=True):
    keys: _Keys
    values: list[bytes]
    ttl: Seconds
    cache: bool
    copies: _Copies = 1


class Reserve(Request, frozen=True):
    """Answered by offsets, which stay reserved until Commit or Release."""

    keys: _Keys
    sizes: list[_Size]


class Upload(Request, frozen=True):
    """On a remote client's upload connection, ahead of a reservation's bytes."""


class Commit(Request, frozen=True):
    ttl: Seconds
    cache: bool
    copies: _Copies = 1


class Get(Request, frozen=True):
    """Answered by each key's offset, size and version (0 if absent), all held until Release.

    The offset is -1 for a value on disk that had no room in the arena. Read that by Excerpt.
    With `takes_data`, one small value may come in the answer's `data`, and then nothing is held.
    """

    keys: _Keys
    timeout: Seconds
    need_all: bool
    takes_data: bool = False


class Borrow(Request, frozen=True):
    """From another node of the cluster. As Get, but of this node's values, at these versions.

    Up to INLINE_BYTES come in the answer's `data` instead, end to end, and then nothing is held.
    """

    keys: _Keys
    versions: list[int]


class Peek(Request, frozen=True):
    """As Borrow, at any version, if the value is in memory and can come in the answer."""

    key: _Key


class Stage(Request, frozen=True):
    """From the node of a write with copies: take its bytes, from `data` or that node's memory.

    Answered by this node's epoch.
    """

    name: _Key
    node: _Key
    address: _Key
    epoch: _Key
    keys: _Keys
    sizes: list[_Size]
    offsets: list[_Offset]
    data: bytes
    expires: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
    copies: _Copies


class Install(Request, frozen=True):
    """Publish what was staged, with versions from `first`. With 0, discard it."""

    name: _Key
    first: _Offset


class Drain(Request, frozen=True):
    """Answered by how many plain values the node still keeps, their bytes, and its queues."""

    is_on: bool


class Forget(Request, frozen=True):
    """Answered by the ids of the dead nodes that had this id or address."""

    node: _Key


class Excerpt(Request, frozen=True):
    """Answered by some bytes, from `start`, of a value that the Get with id `get` holds."""

    get: int
    key: _Key
    start: Annotated[int, msgspec.Meta(ge=0)]


class Slice(Request, frozen=True):
    """In a cluster: store, as a cache value under `key`, a header and a part of another value.

    The part is `run` bytes at each row + index * stride, as in a plan, and only it is fetched.
    If the answer names the source, nothing was stored: that is here, or must be read whole.
    """

    key: _Key
    header: bytes
    source: _Key
    source_bytes: _Size
    rows: list[_Offset]
    loops: Annotated[list[tuple[_Size, _Offset]], msgspec.Meta(max_length=64)]
    run: _Size


class Lock(Request, frozen=True):
    """Answered by the places of up to `limit` names that were free. They are held until Release."""

    names: _Keys
    shared: bool
    limit: Annotated[int, msgspec.Meta(ge=0, le=MAX_BATCH)]


class Release(Request, frozen=True):
    """Cancels a request and ends what it holds. Neither it nor a subclass has an answer."""


class Delete(Request, frozen=True):
    """Answered by how many were present. With a version, only that version counts."""

    keys: _Keys
    version: int | None


class Chain(Message, frozen=True):
    """Says that each key is a block that needs the next one, its parent."""

    step: Step
    has_head: bool  # Otherwise the chain goes on in another request, which repeats the last key.


class Has(Request, frozen=True):
    """Answered by 1 or 0 for each key. With `touch`, that counts as a use of each, in order."""

    keys: _Keys
    touch: bool
    chain: Chain | None = None  # Only with `touch`.


class List(Request, frozen=True):
    """Answered by a page of sorted keys, their sizes, and then 1 if more follow, or 0.

    In a cluster, `stats["nodes"]` has the address of each key's node.
    """

    prefix: _Key
    after: str | None


class Flush(Request, frozen=True):
    pass


class Stats(Request, frozen=True):
    pass


class Reply(Message, frozen=True, omit_defaults=True):
    id: int
    numbers: list[int] = msgspec.field(default_factory=list)
    keys: list[str] = msgspec.field(default_factory=list)
    stats: dict[str, Any] = msgspec.field(default_factory=dict)
    data: bytes = b""
    refusal: Refusal | None = None
