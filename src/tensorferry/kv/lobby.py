"""What a receiver remembers of requests that it is not expecting at the moment. No I/O.

Writes may come before their `expect`, and may trail after it has ended. Both memories are bounded.
"""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tensorferry.errors import StoreFull
from tensorferry.kv.layout import overlap
from tensorferry.kv.messages import Write
from tensorferry.transfer.wire import Refusal

MAX_PARKED_BYTES = 64 << 20  # Of announcements, for each sender.
MAX_ENDINGS = 4096
ENDING_SECONDS = 60
_OVERHEAD = 512

_S = TypeVar("_S", bound=Hashable)


@dataclass
class _Ending:
    """How the last use of a request id ended."""

    refusal: Refusal | None
    tokens: range | None  # What the `expect` wanted; None if its senders quit before any came.
    quitters: set[int] = field(default_factory=set)  # Ranks whose next write starts a new use.
    at: float = field(default_factory=time.monotonic)


class _Load:
    """The memory that one sender's waiting writes take. Those with equal tables share one."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._tables: dict[bytes, tuple[bytes, int]] = {}

    def add(self, write: Write) -> Write:
        table, users = self._tables.get(write.selection.table, (write.selection.table, 0))
        self._tables[table] = table, users + 1
        self.nbytes += _weight(write, with_table=not users)
        return Write(write.hold, write.selection._replace(table=table), write.layer)

    def remove(self, write: Write) -> None:
        table, users = self._tables.pop(write.selection.table)
        if users > 1:
            self._tables[table] = table, users - 1
        self.nbytes -= _weight(write, with_table=users == 1)


def _weight(write: Write, with_table: bool) -> int:
    request, table, _, _, digest = write.selection
    return _OVERHEAD + len(request) + len(digest) + with_table * len(table)


class Lobby(Generic[_S]):
    def __init__(self) -> None:
        self._parked: dict[str, dict[tuple[_S, int], Write]] = {}
        self._loads: defaultdict[_S, _Load] = defaultdict(_Load)
        self._endings: OrderedDict[str, _Ending] = OrderedDict()

    def arrive(self, sender: _S, rank: int, write: Write) -> Refusal | bool:
        """True if the write now waits here, False if it is not needed, or why it is refused."""
        request = write.selection.request
        if ending := self._ending(request):
            if ending.tokens is None:
                ending.quitters.discard(rank)
                if not ending.quitters:
                    del self._endings[request]
            elif ending.refusal:
                if rank not in ending.quitters:
                    return ending.refusal
            elif overlap(ending.tokens, range(write.selection.start, write.selection.end)):
                del self._endings[request]  # These tokens came before, so this is a new use.
            else:
                return False
        self.remove(sender, request, write.hold)
        if self._loads[sender].nbytes > MAX_PARKED_BYTES:
            return Refusal.of(StoreFull("Too many writes are waiting for the receiver's expect."))
        self._parked.setdefault(request, {})[sender, write.hold] = self._loads[sender].add(write)
        return True

    def remove(self, sender: _S, request: str, hold: int) -> None:
        writes = self._parked.get(request, {})
        write = writes.pop((sender, hold), None)
        if write:
            self._loads[sender].remove(write)
            if not self._loads[sender].nbytes:
                del self._loads[sender]
            if not writes:
                del self._parked[request]

    def collect(self, request: str) -> tuple[Refusal | None, set[int], list[tuple[_S, Write]]]:
        """For a new `expect`: why and which senders have already quit, and the waiting writes."""
        writes = [(sender, write) for (sender, _), write in self._parked.get(request, {}).items()]
        for sender, write in writes:
            self.remove(sender, request, write.hold)
        ending = self._ending(request)
        self._endings.pop(request, None)
        if ending and ending.tokens is None:
            return ending.refusal, ending.quitters, writes
        return None, set(), writes

    def ended(
        self, request: str, tokens: range, refusal: Refusal | None, quitters: Iterable[int] = ()
    ) -> None:
        """An `expect` has ended, with a refusal if it failed."""
        self._remember(request, _Ending(refusal, tokens, set(quitters)))

    def quit(self, sender: _S, rank: int | None, request: str, refusal: Refusal) -> None:
        """A sender has given up a request. The next `expect` hears of it, unless one has.

        `rank` is None for a sender that never writes to this receiver.
        """
        holds = [hold for other, hold in self._parked.get(request, ()) if other == sender]
        for hold in holds:
            self.remove(sender, request, hold)
        ending = self._ending(request)
        if ending is None or (holds and ending.tokens is not None):
            self._remember(request, ending := _Ending(refusal, None))
        if rank is not None:
            ending.quitters.add(rank)

    def requests_of(self, sender: _S) -> list[str]:
        return [r for r, writes in self._parked.items() if any(s == sender for s, _ in writes)]

    def _ending(self, request: str) -> _Ending | None:
        ending = self._endings.get(request)
        return ending if ending and time.monotonic() - ending.at < ENDING_SECONDS else None

    def _remember(self, request: str, ending: _Ending) -> None:
        self._endings[request] = ending
        self._endings.move_to_end(request)
        if len(self._endings) > MAX_ENDINGS:
            self._endings.popitem(last=False)
