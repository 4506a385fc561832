"""What the reader asks of the source, and the answers, on an authenticated connection.

A rail is a set of queue pairs between one port of the reader and one of the source. `Ports` and
`Terminals` make rails, as the two ends meet and whenever a NIC may have come back.
"""

from typing import Annotated, NamedTuple

import msgspec

from tensorferry.net.wire import Message
from tensorferry.transfer.rdma.fabric import Priority, Terminal
from tensorferry.transfer.rdma.nics import MAX_PORTS
from tensorferry.transfer.rdma.pairing import Pair, Port

Rows = list[tuple[int, int, int]]  # Address, size and key.


class Ports(Message, frozen=True):
    """Answered by Proposals. The source closes its rails that are not `connected`."""

    ports: Annotated[list[Port], msgspec.Meta(max_length=MAX_PORTS)]
    priority: Priority
    connected: Annotated[list[int], msgspec.Meta(max_length=MAX_PORTS)]
    failed: list[Pair]  # If there are any, the source looks for others, with spare ports too.


class Proposal(NamedTuple):
    number: int
    pair: Pair  # The reader's port, and the source's.
    terminal: Terminal
    keys: Rows


class Proposals(Message, frozen=True):
    """With `staged`, the source's GPU memory comes in windows, from now on."""

    rails: list[Proposal]
    kept: list[int]  # The connected rails that it would propose again.
    priority: Priority
    staged: bool
    notes: dict[str, str]  # What the source could not use, and why.
    has_ports: bool  # As its Selection says.
    has_usable_ports: bool


class Terminals(Message, frozen=True):
    """The reader's end of each proposed rail that it could open. Answered by Acknowledged."""

    terminals: dict[int, Terminal]


class Status(Message, frozen=True):
    """The reader's `notes` and `outage`, for the source's reports. Answered by Acknowledged."""

    notes: dict[str, str]
    outage: str | None


class Joined(Message, frozen=True):
    """Ends the set-up. If the reader `stays`, later requests have a connection of their own."""

    stays: bool
    has_fallback: bool  # Whether TCP's connections follow that one.


class Acknowledged(Message, frozen=True):
    pass


class Window(Message, frozen=True):
    """The next bytes of a Read are in this staging memory, with these keys for each rail."""

    address: int
    nbytes: int
    keys: dict[int, Rows]


class Taken(Message, frozen=True):
    """The source may reuse the window."""
