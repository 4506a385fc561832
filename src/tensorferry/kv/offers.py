"""Tickets on the prefill side: offers, and the fetches and releases that come for them."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tensorferry.cuda.streams import Event
from tensorferry.errors import Aborted, Missing, StoreFull, TensorferryError, Timeout
from tensorferry.kv.messages import Deny, Fetch, Grant, Release
from tensorferry.kv.peer import Consumer, Holder
from tensorferry.kv.readiness import Readiness
from tensorferry.kv.receive import digest_mismatch
from tensorferry.kv.selection import MAX_TEXT, Selection
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.wire import Refusal

MAX_EARLY = 16_384  # Fetches and releases that wait for their offers. The oldest makes room.
MAX_ENDED = 16_384  # Ended offers that are remembered, so that a late fetch fails at once.

_GONE = Refusal.of(Aborted("The offer has ended: it expired, or was cancelled or fetched."))
_Rank = tuple[int, int]  # tp_size, tp_rank


def _rank(peer: Consumer) -> _Rank:
    return peer.layout.tp_size, peer.layout.tp_rank


class Offering(Holder):
    """It succeeds once every rank of a decode worker has fetched or released it."""

    def __init__(
        self, reactor: Reactor, selection: Selection, ttl: float | None, on_end: Callable[[], None]
    ) -> None:
        super().__init__(reactor, selection.request, Future())
        self._selection = selection
        self._ttl = ttl
        self._on_end = on_end
        self._grants: dict[Consumer, tuple[int, int]] = {}  # hold, fetch
        self._finished: set[_Rank] = set()
        self._timer = reactor.call_later(ttl, self._expire)

    def renew(self) -> None:
        self.reactor.cancel(self._timer)
        self._timer = self.reactor.call_later(self._ttl, self._expire)

    def fetch(self, peer: Consumer, fetch: Fetch) -> None:
        offered = self._selection
        try:
            if fetch.digest != offered.digest:
                raise digest_mismatch(self.request)
            if fetch.start < offered.start or fetch.end > offered.end:
                raise Missing(
                    f"Request {self.request!r} offers tokens [{offered.start}, {offered.end}), "
                    f"but the fetch wants [{fetch.start}, {fetch.end})."
                )
            self._withdraw(peer)
            hold = peer.take(self)
        except TensorferryError as error:
            return peer.channel.send(Deny(fetch.fetch, Refusal.of(error)))
        self.begin()
        self._grants[peer] = hold, fetch.fetch
        grant = Grant(fetch.fetch, hold, offered.table)
        self._once_ready(peer, hold, lambda: peer.channel.send(grant))

    def release(self, rank: _Rank, digest: bytes | None) -> None:
        if digest not in (None, self._selection.digest):
            return
        for peer in [peer for peer in self._grants if _rank(peer) == rank]:
            self._withdraw(peer)
        self._finished.add(rank)
        if sum(size == rank[0] for size, _ in self._finished) == rank[0]:
            self.end()

    def delivered(self, peer: Consumer) -> None:
        peer.revoke(self._grants.pop(peer)[0])
        self.release(_rank(peer), None)

    def declined(self, peer: Consumer, error: TensorferryError) -> None:
        self.delivered(peer)  # That rank wants no more of it.

    def _withdraw(self, peer: Consumer, refusal: Refusal = _GONE) -> None:
        if peer in self._grants:
            hold, fetch = self._grants.pop(peer)
            peer.revoke(hold)
            peer.channel.send(Deny(fetch, refusal))

    def _expire(self) -> None:
        self.end(Timeout(f"The offer of request {self.request!r} expired after {self._ttl} s."))

    def _let_go(self, error: TensorferryError | None) -> None:
        self.reactor.cancel(self._timer)
        refusal = Refusal.of(Aborted(f"The sender gave up: {error}")) if error else _GONE
        for peer in list(self._grants):
            self._withdraw(peer, refusal)
        self._on_end()


class _Early(NamedTuple):
    """What came for an offer before it was made. A release outlives its connection."""

    fetches: dict[Consumer, Fetch]
    releases: set[tuple[_Rank, bytes | None]]


class Offers:
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor, readiness: Readiness) -> None:
        self._reactor = reactor
        self._readiness = readiness
        self.live: dict[bytes, Offering] = {}
        self._requests: set[str] = set()
        self._ended: OrderedDict[bytes, None] = OrderedDict()
        self._early: OrderedDict[bytes, _Early] = OrderedDict()
        self._early_count = 0

    def add(
        self, key: bytes, selection: Selection, ttl: float | None, after: Event | None
    ) -> Offering:
        request = selection.request
        if request in self._requests:
            raise ValueError(f"Request {request!r} is already on offer. Wait for it or cancel it.")
        if key in self._ended:
            raise ValueError(f"This ticket for request {request!r} has been used. Make a new one.")
        offering = Offering(self._reactor, selection, ttl, lambda: self._remove(key))
        self.live[key] = offering
        self._requests.add(request)
        if after:
            self._readiness.hold_back(offering, after)
        early = self._take_early(key)
        for rank, digest in early.releases:
            offering.release(rank, digest)
        for peer, fetch in early.fetches.items():
            self.on_fetch(peer, fetch)
        return offering

    def on_fetch(self, peer: Consumer, fetch: Fetch) -> None:
        if offering := self.live.get(fetch.offer):
            offering.fetch(peer, fetch)
        elif self._may_come(fetch):
            early = self._take_early(fetch.offer)
            early.fetches[peer] = fetch
            self._put_early(fetch.offer, early)
        else:
            peer.channel.send(Deny(fetch.fetch, _GONE))

    def on_release(self, peer: Consumer, release: Release) -> None:
        if offering := self.live.get(release.offer):
            offering.release(_rank(peer), release.digest)
        elif self._may_come(release):
            early = self._take_early(release.offer)
            if fetch := early.fetches.pop(peer, None):
                peer.channel.send(Deny(fetch.fetch, _GONE))
            early.releases.add((_rank(peer), release.digest))
            self._put_early(release.offer, early)

    def on_lost(self, peer: Consumer) -> None:
        """Its waiting fetches count as released, so that their offers need not run to the ttl."""
        for key, early in list(self._early.items()):
            if fetch := early.fetches.get(peer):
                self.on_release(peer, Release(key, True, fetch.digest))

    def _may_come(self, message: Fetch | Release) -> bool:
        small = len(message.offer) + len(message.digest or b"") <= 2 * MAX_TEXT
        return message.early and small and message.offer not in self._ended

    def _take_early(self, key: bytes) -> _Early:
        early = self._early.pop(key, None) or _Early({}, set())
        self._early_count -= len(early.fetches) + len(early.releases)
        return early

    def _put_early(self, key: bytes, early: _Early) -> None:
        self._early[key] = early
        self._early_count += len(early.fetches) + len(early.releases)
        while self._early_count > MAX_EARLY:
            full = Refusal.of(StoreFull("Too many fetches are waiting for the sender's offer."))
            for peer, fetch in self._take_early(next(iter(self._early))).fetches.items():
                peer.channel.send(Deny(fetch.fetch, full))

    def _remove(self, key: bytes) -> None:
        self._requests.remove(self.live.pop(key).request)
        self._ended[key] = None
        if len(self._ended) > MAX_ENDED:
            self._ended.popitem(last=False)
