"""The connector metadata that vLLM carries between the scheduler and its workers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorferry.kv.layout import Layout, StateLayout, first_needed

Tables = dict[int, list[int]]  # vLLM's block ids, by the number of its KV cache group.

NULL_BLOCK = 0  # What vLLM's tables have for a block that was freed, or never needed.


class Group(NamedTuple):
    """One of vLLM's KV cache groups. `layout` is that of any of its layers."""

    block_size: int  # In tokens.
    layout: Layout

    def table(self, block_ids: list[int], stop: int) -> list[int]:
        """For the tokens before `stop`. A state lies in the block of its last token."""
        table = block_ids[: -(-stop // self.block_size)]
        return table[-1:] if isinstance(self.layout, StateLayout) else table

    def moved(self, table: list[int], start: int, stop: int) -> list[int]:
        """The entries of its `table` that a transfer of those tokens reads or writes."""
        if isinstance(self.layout, StateLayout):
            return table
        return table[max(start, first_needed(self.layout, stop)) // self.block_size :]


class RankInfo(NamedTuple):
    """What a worker sends the scheduler in vLLM's handshake."""

    issuer: str
    groups: dict[int, Group]
    stored_layouts: Layout | dict[str, Layout] | None  # None if prefixes cannot be stored.


class HandOff(NamedTuple):
    """Tokens [start, stop) of a request, to offer or to fetch."""

    request: str
    tickets: Any  # One for each prefill rank. To fetch, they are as an API client sent them.
    tables: Tables
    start: int
    stop: int
    digest: bytes


class Prefix(NamedTuple):
    """The blocks of `hashes` from token `start`, to save or to load. A save may omit groups."""

    version: str | None
    hashes: list[bytes]
    tables: Tables
    start: int


@dataclass
class StepTransfers:
    """What the workers start in one engine step. Offers and saves go by the name of their hold."""

    fetches: list[HandOff] = field(default_factory=list)
    loads: dict[str, Prefix] = field(default_factory=dict)  # By request.
    offers: dict[str, HandOff] = field(default_factory=dict)
    saves: dict[str, Prefix] = field(default_factory=dict)
    aborted_requests: set[str] = field(default_factory=set)  # Their fetch or load is to end.
    cancelled_offers: list[str] = field(default_factory=list)
    renewed_offers: list[str] = field(default_factory=list)
    releases: list[Any] = field(default_factory=list)  # The tickets of other engines' offers.
    renewals: list[Any] = field(default_factory=list)
