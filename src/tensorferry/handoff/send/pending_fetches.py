"""What a sender remembers of offers that are not live. No I/O.

Fetches and releases may come before their offer, and after it has ended. Both memories are bounded.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from tensorferry.handoff.messages import MAX_TABLES, MAX_TEXT, Fetch, Release
from tensorferry.handoff.ranks import Rank

MAX_EARLY = 16_384  # Fetches and releases that wait for their offers. The oldest makes room.
MAX_ENDED = 16_384  # Ended offers that are remembered, so that a late fetch fails at once.

_R = TypeVar("_R", bound=Hashable)


class Early(Generic[_R]):
    """What came for an offer before it was made. A release outlives its connection."""

    def __init__(self) -> None:
        self.fetches: dict[_R, Fetch] = {}
        self.releases: set[tuple[Rank, bytes | None]] = set()  # Each with its digest.

    def __len__(self) -> int:
        return len(self.fetches) + len(self.releases)


class PendingFetches(Generic[_R]):
    def __init__(self) -> None:
        self._early: OrderedDict[bytes, Early[_R]] = OrderedDict()
        self._count = 0
        self._ended: OrderedDict[bytes, None] = OrderedDict()

    def may_wait(self, message: Fetch | Release) -> bool:
        small = len(message.offer) + len(message.digest or b"") <= 2 * MAX_TEXT
        small &= isinstance(message, Release) or len(message.positions) <= MAX_TABLES
        return message.early and small and not self.has_ended(message.offer)

    def add_fetch(self, receiver: _R, fetch: Fetch) -> None:
        early = self.collect(fetch.offer)
        early.fetches[receiver] = fetch
        self._put(fetch.offer, early)

    def add_release(self, receiver: _R, rank: Rank, release: Release) -> Fetch | None:
        """Returns that receiver's waiting fetch, which the release replaces."""
        early = self.collect(release.offer)
        fetch = early.fetches.pop(receiver, None)
        early.releases.add((rank, release.digest))
        self._put(release.offer, early)
        return fetch

    def make_room(self) -> list[tuple[_R, Fetch]]:
        """Drop the oldest until the rest are within the limit. Returns the dropped fetches."""
        dropped: list[tuple[_R, Fetch]] = []
        while self._count > MAX_EARLY:
            dropped += self.collect(next(iter(self._early))).fetches.items()
        return dropped

    def collect(self, offer: bytes) -> Early[_R]:
        early = self._early.pop(offer, None) or Early()
        self._count -= len(early)
        return early

    def fetches_of(self, receiver: _R) -> list[Fetch]:
        return [each.fetches[receiver] for each in self._early.values() if receiver in each.fetches]

    def ended(self, offer: bytes) -> None:
        self._ended[offer] = None
        if len(self._ended) > MAX_ENDED:
            self._ended.popitem(last=False)

    def has_ended(self, offer: bytes) -> bool:
        return offer in self._ended

    def _put(self, offer: bytes, early: Early[_R]) -> None:
        self._early[offer] = early
        self._count += len(early)
