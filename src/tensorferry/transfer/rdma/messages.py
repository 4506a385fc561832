"""How two ends join their rails. It is all on a connection that has been authenticated."""

from typing import NamedTuple

from tensorferry.transfer.wire import Message

Terminal = tuple[list[int], int, int, int, int, list[int]]  # As in native/verbs/rail.h.
Rows = list[tuple[int, int, int]]  # Address, size and key.


class Ports(Message, frozen=True):
    """The network of each of the reader's."""

    networks: list[str]


class Proposal(NamedTuple):
    reader_port: int
    label: str
    terminal: Terminal
    keys: Rows


class Proposals(Message, frozen=True):
    """With `staged`, the source's GPU memory comes in windows, on a connection of their own."""

    rails: list[Proposal]
    staged: bool
    notes: dict[str, str]  # What the source could not use, and why.


class Terminals(Message, frozen=True):
    """The reader's, for each proposal that it takes up."""

    terminals: list[Terminal | None]


class Joined(Message, frozen=True):
    """The source's ends are ready, or have failed."""


class Window(Message, frozen=True):
    """The next bytes of a Read are in this staging memory, with these keys for each rail."""

    address: int
    nbytes: int
    keys: list[Rows]


class Taken(Message, frozen=True):
    """The source may reuse the window."""
