"""What a receiver remembers of requests that it is not expecting at the moment. No I/O.

Writes may come before their `expect`, and may trail after it has ended. Both memories are bounded.
"""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tensorferry.errors import StoreFull
from tensorferry.handoff.messages import Selection
from tensorferry.handoff.ranks import Rank
from tensorferry.net.wire import Refusal
from tensorferry.tensors.shard import overlap

MAX_WAITING_BYTES = 64 << 20  # Of announcements, for each sender.
MAX_ENDINGS = 4096
ENDING_SECONDS = 60
_OVERHEAD, _SPAN_OVERHEAD = 384, 128

_S = TypeVar("_S", bound=Hashable)


class PendingWrite(NamedTuple):
    hold: int
    selection: Selection
    layer: int | None


@dataclass
class _Ending:
    """How the last use of a request id ended."""

    refusal: Refusal | None
    positions: (
        list[range] | None
    )  # What the `expect` wanted; None if senders aborted before it came.
    aborted_ranks: set[Rank] = field(default_factory=set)  # Their next write starts a new use.
    at: float = field(default_factory=time.monotonic)


class _Usage:
    """The memory that one sender's waiting writes take. Those with equal tables share one."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._tables: dict[bytes, tuple[bytes, int]] = {}

    def add(self, write: PendingWrite) -> PendingWrite:
        spans = []
        for span in write.selection.spans:
            table, users = self._tables.get(span.table, (span.table, 0))
            self._tables[table] = table, users + 1
            self.nbytes += 0 if users else len(table)
            spans.append(span._replace(table=table))
        self.nbytes += _weight(write.selection)
        return write._replace(selection=write.selection._replace(spans=tuple(spans)))

    def remove(self, write: PendingWrite) -> None:
        for span in write.selection.spans:
            table, users = self._tables.pop(span.table)
            if users > 1:
                self._tables[table] = table, users - 1
            else:
                self.nbytes -= len(table)
        self.nbytes -= _weight(write.selection)


def _weight(selection: Selection) -> int:
    """Without its tables."""
    spans = _SPAN_OVERHEAD * len(selection.spans)
    return _OVERHEAD + spans + len(selection.request) + len(selection.digest)


class PendingWrites(Generic[_S]):
    def __init__(self) -> None:
        self._waiting: dict[str, dict[tuple[_S, int], PendingWrite]] = {}
        self._usage: defaultdict[_S, _Usage] = defaultdict(_Usage)
        self._endings: OrderedDict[str, _Ending] = OrderedDict()

    def arrive(self, sender: _S, rank: Rank, write: PendingWrite) -> Refusal | bool:
        """True if the write now waits here, False if it is not needed, or why it is refused."""
        request = write.selection.request
        if ending := self._ending(request):
            if ending.positions is None:
                ending.aborted_ranks.discard(rank)
                if not ending.aborted_ranks:
                    del self._endings[request]
            elif ending.refusal:
                if rank not in ending.aborted_ranks:
                    return ending.refusal
            elif any(map(overlap, ending.positions, write.selection.positions)):
                del self._endings[request]  # These positions came before, so this is a new use.
            else:
                return False
        self.remove(sender, request, write.hold)
        if self._usage[sender].nbytes > MAX_WAITING_BYTES:
            return Refusal.of(StoreFull("Too many writes are waiting for the receiver's expect."))
        self._waiting.setdefault(request, {})[sender, write.hold] = self._usage[sender].add(write)
        return True

    def remove(self, sender: _S, request: str, hold: int) -> None:
        writes = self._waiting.get(request, {})
        write = writes.pop((sender, hold), None)
        if write:
            self._usage[sender].remove(write)
            if not self._usage[sender].nbytes:
                del self._usage[sender]
            if not writes:
                del self._waiting[request]

    def collect(
        self, request: str
    ) -> tuple[Refusal | None, set[Rank], list[tuple[_S, PendingWrite]]]:
        """For a new `expect`: why and which ranks have aborted it, and the waiting writes."""
        writes = [(sender, write) for (sender, _), write in self._waiting.get(request, {}).items()]
        for sender, write in writes:
            self.remove(sender, request, write.hold)
        ending = self._ending(request)
        self._endings.pop(request, None)
        if ending and ending.positions is None:
            return ending.refusal, ending.aborted_ranks, writes
        return None, set(), writes

    def ended(
        self,
        request: str,
        positions: list[range],
        refusal: Refusal | None,
        aborted_ranks: Iterable[Rank] = (),
    ) -> None:
        """An `expect` has ended, with a refusal if it failed."""
        self._remember(request, _Ending(refusal, positions, set(aborted_ranks)))

    def abort(self, sender: _S, rank: Rank | None, request: str, refusal: Refusal) -> None:
        """A sender has given up a request. The next `expect` hears of it, unless one has.

        `rank` is None for a sender that never writes to this receiver.
        """
        holds = [hold for other, hold in self._waiting.get(request, ()) if other == sender]
        for hold in holds:
            self.remove(sender, request, hold)
        ending = self._ending(request)
        if ending is None or (holds and ending.positions is not None):
            self._remember(request, ending := _Ending(refusal, None))
        if rank is not None:
            ending.aborted_ranks.add(rank)

    def requests_of(self, sender: _S) -> list[str]:
        return [r for r, writes in self._waiting.items() if any(s == sender for s, _ in writes)]

    def _ending(self, request: str) -> _Ending | None:
        ending = self._endings.get(request)
        return ending if ending and time.monotonic() - ending.at < ENDING_SECONDS else None

    def _remember(self, request: str, ending: _Ending) -> None:
        self._endings[request] = ending
        self._endings.move_to_end(request)
        if len(self._endings) > MAX_ENDINGS:
            self._endings.popitem(last=False)
