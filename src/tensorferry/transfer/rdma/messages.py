"""The messages that connect two ends' rails, all sent on an authenticated connection.

A rail is a set of queue pairs between one port of the reader and one of the source.
"""

from typing import NamedTuple

from tensorferry.net.wire import Message

Terminal = tuple[list[int], int, int, int, int, list[int]]  # As in native/verbs/rail.h.
Rows = list[tuple[int, int, int]]  # Address, size and key.


class Ports(Message, frozen=True):
    """The network of each of the reader's ports."""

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
    """The reader's end of each proposed rail, or None where it could not open one."""

    terminals: list[Terminal | None]


class Joined(Message, frozen=True):
    """The source has connected its queue pairs, or failed to."""


class Window(Message, frozen=True):
    """The next bytes of a Read are in this staging memory, with these keys for each rail."""

    address: int
    nbytes: int
    keys: list[Rows]


class Taken(Message, frozen=True):
    """The source may reuse the window."""
