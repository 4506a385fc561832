"""What the node keeps for each client: its reservations, its loans, and its calls under way."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.store.protocol import Reply, Request
from tensorferry.store.tier import Unhoused
from tensorferry.transfer.channel import Channel


class Reserved(NamedTuple):
    reservation: _native.Reservation
    keys: list[str]
    sizes: list[int]
    gate: _native.Gate  # For a remote client's upload.


@dataclass(eq=False)
class Owner:
    """A local session, which ends with its lifeline, or one remote connection."""

    calls: dict[int, "Call"] = field(default_factory=dict)
    reserved: dict[int, Reserved] = field(default_factory=dict)
    loans: dict[int, tuple[list[int], Unhoused]] = field(default_factory=dict)
    ended: bool = False


class Call(msgspec.Struct, eq=False):
    """A request that may have to wait: for a key, the disk, a queue, or a fork to finish."""

    owner: Owner
    channel: Channel
    request: Request
    timer: int | None = None
    awaited: str | None = None
    on_end: Callable[[], None] | None = None  # Once it has been answered or cancelled.
    out_of_time: bool = False
    unsettled_since: float | None = None
    spill_failure: StoreFull | None = None
    unhoused: Unhoused | None = None
    flow: Generator[None, None, Reply] | None = None  # In a cluster: the rest of its handler.
