"""What passes between the scheduler and its workers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorferry.kv.layout import KVLayout


class Card(NamedTuple):
    """How a worker introduces itself."""

    issuer: str
    layout: KVLayout


class HandOff(NamedTuple):
    """Tokens [start, stop) of a request, to offer or to fetch."""

    request: str
    tickets: Any  # One for each prefill rank. To fetch, they are as an API client sent them.
    block_ids: list[int]
    start: int
    stop: int
    digest: bytes


class Prefix(NamedTuple):
    """The blocks of `hashes` from token `start`, to save or to load."""

    request: str
    version: str | None
    hashes: list[bytes]
    block_ids: list[int]
    start: int


@dataclass
class Orders:
    """For one step."""

    offers: dict[str, HandOff] = field(default_factory=dict)  # By the name on their tickets.
    fetches: list[HandOff] = field(default_factory=list)
    releases: list[Any] = field(default_factory=list)
    renewals: list[Any] = field(default_factory=list)
    loads: list[Prefix] = field(default_factory=list)
    saves: list[Prefix] = field(default_factory=list)
