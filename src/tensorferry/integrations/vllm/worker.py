"""The connector's worker side: runs the scheduler's transfers on one rank's cache."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorferry.errors import TensorferryError
from tensorferry.handoff.handles import Incoming, Offer, renew
from tensorferry.handoff.job import Report
from tensorferry.integrations.vllm.caches import RankCaches
from tensorferry.integrations.vllm.copies import Copies
from tensorferry.integrations.vllm.metadata import HandOff, Prefix, RankInfo, StepTransfers
from tensorferry.integrations.vllm.prefixes import FailSafePrefixCache, log
from tensorferry.integrations.vllm.settings import Settings, open_store
from tensorferry.kv.endpoint import KVEndpoint
from tensorferry.kv.prefix import PrefixCache

# Tickets come from API clients, so they may be anything.
_REFUSALS = TensorferryError, TypeError, ValueError


class Received(NamedTuple):
    """Requests whose blocks this rank no longer writes. Those that failed are in both."""

    ended: set[str]
    failed: set[str]


class Worker:
    """Used from the thread that runs the model. No call of a step waits for a copy or a peer.

    `number` is the rank's place in the engine. `mark` records an event on the thread's stream, or
    gives None where the device has no queue of work.
    """

    def __init__(
        self,
        settings: Settings,
        model: str,
        caches: RankCaches,
        number: int,
        mark: Callable[[], Any],
    ) -> None:
        self._settings, self._model, self._caches = settings, model, caches
        self._number, self._mark = number, mark
        self._endpoint: KVEndpoint | None = None
        self.wake()
        self._store = open_store(settings) if caches.stored else None
        self._prefixes = self._saves = self._loads = None
        if self._store and caches.stored:
            self._prefixes = FailSafePrefixCache(self._store, caches.stored.caches, model)
            self._saves = Copies(self._prefixes, "save", settings.timeout)
            self._loads = Copies(self._prefixes, "load", settings.timeout)
        self._step = StepTransfers()  # From its start until its end.
        self._offers: dict[str, tuple[Offer, str]] = {}  # By hold, each with its request.
        self._fetches: dict[str, tuple[Incoming, float]] = {}  # With their deadlines.
        self._received = Received(set(), set())
        self._ended_holds: dict[str, bool] = {}
        self._counters: Counter[str] = Counter()
        self._transports: set[str] = set()

    @property
    def rank_info(self) -> RankInfo:
        stored = self._caches.stored
        return RankInfo(self._awake.issuer, self._caches.groups, stored.layouts if stored else None)

    def start_step(self, transfers: StepTransfers) -> None:
        """Called before a step's forward pass, with which fetches and loads overlap."""
        self._step = transfers
        for fetch in transfers.fetches:
            self._fetch(fetch)
        for request, load in transfers.loads.items():
            self._load(request, load)
        for request in transfers.aborted_requests:
            if request in self._fetches:
                self._fetches[request][0].cancel()
            elif self._loads:
                self._loads.abort(request)
        for hold in self._offers.keys() & transfers.cancelled_offers:
            self._offers[hold][0].cancel()
        for hold in self._offers.keys() & transfers.renewed_offers:
            renew(self._offers[hold][0])
        for call, each in (
            (KVEndpoint.release, transfers.releases),
            (KVEndpoint.renew, transfers.renewals),
        ):
            for tickets in each:
                with contextlib.suppress(*_REFUSALS):
                    call(self._awake, tickets)

    def end_step(self) -> None:
        """Offers and saves follow the step's work, which is all queued, the drafter's too."""
        transfers, self._step = self._step, StepTransfers()
        for hold, offer in transfers.offers.items():
            self._offer(hold, offer)
        if transfers.saves and self._saves:
            after = self._mark()
            for hold, save in transfers.saves.items():
                self._saves.start(hold, save.version, after, functools.partial(self._save, save))

    def poll(self) -> Received:
        """Notes all that has ended. Each result is given once."""
        for request, (incoming, deadline) in list(self._fetches.items()):
            if incoming.done() or time.monotonic() > deadline:
                del self._fetches[request]
                self._fetched(request, incoming)
        for request, count in self._loads.take_ended().items() if self._loads else ():
            self._counters["loaded_tokens"] += count or 0
            self._note_received(request, "failed_loads" if count is None else None)
        for hold, (offer, request) in list(self._offers.items()):
            if offer.done():
                del self._offers[hold]
                self._offered(hold, offer, request)
        for hold, count in self._saves.take_ended().items() if self._saves else ():
            self._counters.update({"failed_saves": 1} if count is None else {"saved_tokens": count})
            self._ended_holds[hold] = count is not None
        received, self._received = self._received, Received(set(), set())
        return received

    def take_ended_holds(self) -> dict[str, bool]:
        """The offers and saves that `poll` found ended, and whether each succeeded."""
        ended, self._ended_holds = self._ended_holds, {}
        return ended

    def take_counters(self) -> dict[str, float]:
        counters, self._counters = self._counters, Counter()
        return dict(+counters)

    def end_holds(self, holds: list[str]) -> None:
        """Afterwards nothing reads their blocks. Saves first get some time to finish."""
        for hold in holds:
            self._step.offers.pop(hold, None)
            self._step.saves.pop(hold, None)
            if hold in self._offers:
                self._offers[hold][0].cancel()
        if self._saves:
            self._saves.end(self._settings.store_timeout, holds)

    def sleep(self) -> None:
        """Afterwards nothing uses the cache's memory, and peers let go of it."""
        if self._saves and self._loads:
            self._saves.end(self._settings.store_timeout)
            self._loads.end(0)
        if self._endpoint:
            self._endpoint.close()
            self._endpoint = None

    def wake(self) -> None:
        """The memory is at the same addresses but is new, so peers must meet a new endpoint."""
        settings = self._settings
        self._endpoint = self._endpoint or KVEndpoint(
            self._caches.handed_off.caches,
            listen=settings.listen,
            advertise=settings.advertise,
            model=self._model,
            transport=settings.transport,
        )

    def close(self) -> None:
        self.sleep()
        for each in self._saves, self._loads, self._prefixes, self._store:
            if each:
                each.close()

    @property
    def _awake(self) -> KVEndpoint:
        if self._endpoint is None:
            raise ValueError("The engine is asleep.")
        return self._endpoint

    def _offer(self, hold: str, spec: HandOff) -> None:
        self._counters["offers"] += 1
        offer = self._awake.offer(
            hold,
            self._caches.handed_off.block_ids(spec.tables),
            spec.stop,
            ttl=self._settings.ttl,
            digest=spec.digest,
            ticket=spec.tickets[self._number],
        )
        self._offers[hold] = offer, spec.request

    def _offered(self, hold: str, offer: Offer, request: str) -> None:
        try:
            self._counters["sent_bytes"] += offer.wait(timeout=0).nbytes
            self._ended_holds[hold] = True
        except TensorferryError as error:
            self._counters["unclaimed_offers"] += 1
            self._ended_holds[hold] = False
            log.warning("The blocks of request %r were not fetched: %s", request, error)

    def _fetch(self, spec: HandOff) -> None:
        self._caches.clear_partial_blocks(spec.tables, spec.start, spec.stop)
        block_ids = self._caches.handed_off.block_ids(spec.tables, spec.start)
        try:
            incoming = self._awake.fetch(
                spec.tickets, block_ids, spec.stop, start=spec.start, digest=spec.digest
            )
        except _REFUSALS as error:
            return self._not_fetched(spec.request, error)
        self._fetches[spec.request] = incoming, time.monotonic() + self._settings.timeout

    def _fetched(self, request: str, incoming: Incoming) -> None:
        try:
            report = incoming.wait(timeout=0)  # Cancels it, if it is still under way.
        except TensorferryError as error:
            return self._not_fetched(request, error)
        self._log_transport(report)
        self._counters.update(
            {"fetches": 1, "fetched_bytes": report.nbytes, "fetch_seconds": report.seconds}
        )
        self._note_received(request, None)

    def _log_transport(self, report: Report) -> None:
        if report.transport not in self._transports:
            self._transports.add(report.transport)
            log.info("Fetching by %s. Not used: %s", report.transport, report.skipped)

    def _not_fetched(self, request: str, error: Exception) -> None:
        log.warning("Cannot fetch the blocks of request %r: %s", request, error)
        self._note_received(request, "failed_fetches")

    def _note_received(self, request: str, failure: str | None) -> None:
        self._received.ended.add(request)
        if failure:
            self._counters[failure] += 1
            self._received.failed.add(request)

    def _load(self, request: str, spec: Prefix) -> None:
        assert self._loads
        stored = self._caches.stored
        assert stored
        stop = len(spec.hashes) * stored.step

        def load(prefixes: PrefixCache) -> int | None:
            """How many tokens were loaded, or None unless that is all of them."""
            block_ids = stored.block_ids(spec.tables, spec.start)
            found = prefixes.load(None, block_ids, start=spec.start, hashes=spec.hashes)
            return stop - spec.start if found == stop else None

        self._caches.clear_partial_blocks(spec.tables, spec.start, stop)
        self._loads.start(request, spec.version, self._mark(), load)

    def _save(self, spec: Prefix, prefixes: PrefixCache) -> int:
        assert self._caches.stored
        block_ids = self._caches.stored.block_ids(spec.tables)
        return prefixes.save(None, block_ids, start=spec.start, hashes=spec.hashes)
