"""Keeps vLLM from reusing the blocks that workers still read for a save or an offer."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class _Hold:
    blocks: list[Any]
    on_end: Callable[[bool], None] | None
    reports: int = 0
    has_failed: bool = False


class Holds:
    """Each is a reference to blocks of vLLM's `pool`, and so outlasts their request."""

    def __init__(self, pool: Any, ranks: int) -> None:
        self._pool, self._ranks = pool, ranks
        self._holds: dict[str, _Hold] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._holds)

    def __len__(self) -> int:
        return len(self._holds)

    def take(self, block_ids: Iterable[int], on_end: Callable[[bool], None] | None = None) -> str:
        """Returns its name. `on_end` learns whether every rank succeeded."""
        name = secrets.token_hex(8)  # Clients have a say in request ids, and may repeat them.
        blocks = [self._pool.blocks[number] for number in block_ids]
        self._pool.touch(blocks)
        self._holds[name] = _Hold(blocks, on_end)
        return name

    def report(self, outcomes: Mapping[str, list[bool]]) -> None:
        """Each hold's successes and failures, of which every rank gives one."""
        for name, successes in outcomes.items():
            if hold := self._holds.get(name):
                hold.reports += len(successes)
                hold.has_failed |= not all(successes)
                if hold.reports == self._ranks:
                    self.end(name, succeeded=not hold.has_failed)

    def end(self, name: str, *, succeeded: bool = False) -> None:
        """Only once no worker reads its blocks."""
        if hold := self._holds.pop(name, None):
            self._pool.free_blocks(reversed(hold.blocks))  # So that a tail is reused first.
            if hold.on_end:
                hold.on_end(succeeded)
