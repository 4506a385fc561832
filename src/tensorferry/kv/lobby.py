"""What a receiver remembers of requests that it is not expecting at the moment. No I/O.

Writes may come before their `expect`, and may trail after it has ended. Both memories are bounded.
"""

import time
from collections import Counter, OrderedDict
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


def _weight(write: Write) -> int:
    selection = write.selection
    return _OVERHEAD + len(selection.table) + len(selection.request) + len(selection.digest)


class Lobby(Generic[_S]):
    def __init__(self) -> None:
        self._parked: dict[str, dict[tuple[_S, int], Write]] = {}
        self._weights: Counter[_S] = Counter()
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
        if self._weights[sender] + _weight(write) > MAX_PARKED_BYTES:
            return Refusal.of(StoreFull("Too many writes are waiting for the receiver's expect."))
        self.remove(sender, request, write.hold)
        self._weights[sender] += _weight(write)
        self._parked.setdefault(request, {})[sender, write.hold] = write
        return True

    def remove(self, sender: _S, request: str, hold: int) -> Write | None:
        writes = self._parked.get(request, {})
        write = writes.pop((sender, hold), None)
        if write:
            self._weights[sender] -= _weight(write)
            if not self._weights[sender]:
                del self._weights[sender]
            if not writes:
                del self._parked[request]
        return write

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

    def quit(self, sender: _S, rank: int, request: str, refusal: Refusal) -> None:
        """A sender has given up a request. The next `expect` hears of it, unless one has."""
        holds = [hold for other, hold in self._parked.get(request, ()) if other == sender]
        for hold in holds:
            self.remove(sender, request, hold)
        ending = self._ending(request)
        if ending is None or (holds and ending.tokens is not None):
            self._remember(request, ending := _Ending(refusal, None))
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
