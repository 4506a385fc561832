"""What the node keeps for each client: its reservations, its loans, and its calls under way."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.node.tier import OffArena
from tensorferry.store.protocol import Reply, Request

# Returns the reply. Or it returns None, and later has `Calls` answer or resume the call.
Handler = Callable[["Call", Any], Reply | None]


class ReplyChannel(Protocol):
    """Where a call's reply goes: to a client's Channel, or to a part of the node itself."""

    @property
    def is_congested(self) -> bool: ...

    def send(self, message: Reply) -> None: ...


class Reserved(NamedTuple):
    reservation: _native.Reservation
    keys: list[str]
    sizes: list[int]
    gate: _native.Gate  # For a remote client's upload.


class Loan(NamedTuple):
    """The values of a Get, which stay in place until its Release. For a Lock, just `on_end`."""

    offsets: list[int]
    off_arena: OffArena
    on_end: Callable[[], None] | None


@dataclass(eq=False)
class Owner:
    """A local session, which ends with its liveness socket, or one remote connection."""

    calls: dict[int, "Call"] = field(default_factory=dict)
    reserved: dict[int, Reserved] = field(default_factory=dict)
    loans: dict[int, Loan] = field(default_factory=dict)
    ended: bool = False


class Call(msgspec.Struct, eq=False):
    """A request that may have to wait: for a key, the disk, a queue, or a fork to finish."""

    owner: Owner
    channel: ReplyChannel
    request: Request
    handler: Handler
    timer: int | None = None
    on_end: Callable[[], None] | None = None  # Once it has been answered or cancelled.
    waited_for_compaction: bool = False
    out_of_time: bool = False
    blocked_by_fork_since: float | None = None
    spill_failure: StoreFull | None = None
    off_arena: OffArena | None = None
    generator: Generator[None, None, Reply] | None = None  # In a cluster: the rest of its handler.

    @property
    def is_under_way(self) -> bool:
        """Whether it has been neither answered nor cancelled."""
        return self.owner.calls.get(self.request.id) is self
