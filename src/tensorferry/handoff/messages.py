"""What two endpoints say to each other. A connection carries shards in one direction."""

from typing import NamedTuple

import msgspec
import numpy as np

from tensorferry.net.wire import Message, Refusal
from tensorferry.transfer.plan import Numbers

MAX_TEXT = 1024  # Bytes of a request id or a digest.
MAX_TABLES = 256  # Block tables of one request.

Key = str | int  # Names a receive: the request id of an `expect`, or the number of a Fetch.


class Span(NamedTuple):
    """Positions [start, end), with a block table from position 0 as int64 bytes."""

    table: bytes
    start: int
    end: int

    @property
    def blocks(self) -> Numbers:
        return np.frombuffer(self.table, np.int64)

    @property
    def positions(self) -> range:
        return range(self.start, self.end)


NO_SPAN = Span(b"", 0, 0)


class Selection(NamedTuple):
    """A part of a request: a span for each of its block tables."""

    request: str
    spans: tuple[Span, ...]
    digest: bytes

    @property
    def positions(self) -> list[range]:
        return [range(start, end) for _, start, end in self.spans]


def check_request_id(request_id: str) -> str:
    if not isinstance(request_id, str):
        raise TypeError(f"request_id must be a str, not {type(request_id).__name__}.")
    if not 0 < len(request_id.encode()) <= MAX_TEXT:
        raise ValueError(f"request_id must be 1 to {MAX_TEXT} bytes long.")
    return str(request_id)


class Hello(Message, frozen=True):
    """`model` and `geometry` are read only by the endpoint's `check_peer`."""

    sends: bool
    address: str
    model: str | None
    geometry: msgspec.Raw


class Announce(Message, frozen=True):
    """One layer of the selection, or all, is ready, and will not change while the hold stands."""

    hold: int
    selection: Selection | None  # None repeats the last one, whose block table may be long.
    layer: int | None
    fetch: int | None = None  # The Fetch that it answers, if any.


class Revoke(Message, frozen=True):
    """Drops an announcement that waits for its `expect`. The hold table protects the receiver."""

    hold: int
    request: str


class Abort(Message, frozen=True):
    """Nothing more will come for this receive. That of a Fetch says why."""

    key: Key
    refusal: Refusal | None = None


class Done(Message, frozen=True):
    """The receiver has finished with these (hold, bytes moved). With a refusal, it has failed."""

    holds: list[tuple[int, int]]
    refusal: Refusal | None = None


class Fetch(Message, frozen=True):
    """Asks for the announcement of an offer."""

    fetch: int
    offer: bytes
    early: bool  # The ticket was made ahead of its offer, so wait for that.
    positions: list[tuple[int, int]]  # The start and end in each table.
    digest: bytes


class Release(Message, frozen=True):
    """With a digest, it counts only if that is the offer's: a wrong fetch cannot end an offer."""

    offer: bytes
    early: bool
    digest: bytes | None


class Renew(Message, frozen=True):
    offer: bytes


FromSender = Announce | Revoke | Abort
FromReceiver = Done | Fetch | Release | Renew
