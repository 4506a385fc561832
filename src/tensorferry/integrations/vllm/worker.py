"""A worker's half: carries out the scheduler's orders on one rank's cache."""

import contextlib
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tensorferry.errors import TensorferryError
from tensorferry.integrations.vllm.orders import Card, HandOff, Orders, Prefix
from tensorferry.integrations.vllm.prefixes import Prefixes, log
from tensorferry.integrations.vllm.settings import Settings
from tensorferry.kv.cache import PagedCache
from tensorferry.kv.endpoint import KVEndpoint
from tensorferry.kv.handles import Incoming, Offer
from tensorferry.kv.job import Report
from tensorferry.store.client import Store

# What they count. Each rank adds its own.
FIGURES = {
    "offers": "Requests whose blocks were offered to a decode engine",
    "unclaimed_offers": "Offers that expired or failed",
    "sent_bytes": "Bytes that decode engines fetched",
    "fetches": "Requests whose blocks came from a prefill engine",
    "failed_fetches": "Fetches that were refused or failed",
    "fetched_bytes": "Bytes fetched from prefill engines",
    "fetch_seconds": "Time that the fetches took",
    "loaded_tokens": "Tokens loaded from the prefix cache",
    "failed_loads": "Loads that found less than was matched",
    "saved_tokens": "Tokens saved to the prefix cache",
    "failed_saves": "Saves that the store did not take",
}
# Tickets come from API clients, so they may be anything.
_REFUSALS = TensorferryError, TypeError, ValueError


class Results(NamedTuple):
    """Requests whose blocks this rank has finished with. Those that failed are also `received`."""

    sent: set[str]
    received: set[str]
    failed: set[str]


class Worker:
    """Used from the thread that runs the model."""

    def __init__(self, settings: Settings, model: str, cache: PagedCache) -> None:
        self._settings = settings
        self._layout = cache.layout
        self._endpoint = KVEndpoint(
            cache,
            listen=settings.listen,
            advertise=settings.advertise,
            model=model,
            transport=settings.transport,
        )
        self._store = Store(settings.store) if settings.store else None
        self._prefixes = self._store and Prefixes(self._store, cache, model)
        self._loader = ThreadPoolExecutor(1, "tensorferry-load")
        self._offers: dict[str, Offer] = {}
        self._fetches: dict[str, tuple[Incoming, float]] = {}  # With their deadlines.
        self._loads: dict[str, Future[int | None]] = {}
        self._results = Results(set(), set(), set())
        self._figures: Counter[str] = Counter()
        self._transports: set[str] = set()
        self.card = Card(self._endpoint.issuer, cache.layout)

    def start(self, orders: Orders) -> None:
        """Before a step's forward pass, during which all of this goes on."""
        for name, offer in orders.offers.items():
            self._offer(name, offer)
        for fetch in orders.fetches:
            self._fetch(fetch)
        for call, each in (
            (self._endpoint.release, orders.releases),
            (self._endpoint.renew, orders.renewals),
        ):
            for tickets in each:
                with contextlib.suppress(*_REFUSALS):
                    call(tickets)
        for load in orders.loads:
            self._loads[load.request] = self._loader.submit(self._load, load)

    def save(self, orders: Orders) -> None:
        """After the forward pass. It waits, so vLLM need not keep the blocks for it."""
        for order in orders.saves:
            count = self._save(order)
            self._figures.update({"failed_saves": 1} if count is None else {"saved_tokens": count})

    def poll(self, finished: set[str]) -> Results:
        """`finished` are requests that vLLM has ended. Each result is given once."""
        for request, offer in list(self._offers.items()):
            if offer.done():
                del self._offers[request]
                self._offered(request, offer)
        for request, (incoming, deadline) in list(self._fetches.items()):
            if request in finished:
                incoming.cancel()
            if incoming.done() or time.monotonic() > deadline:
                del self._fetches[request]
                self._fetched(request, incoming)
        for request, load in list(self._loads.items()):
            if load.done():
                count = self._loads.pop(request).result()
                self._figures["loaded_tokens"] += count or 0
                self._received(request, "failed_loads" if count is None else None)
        results, self._results = self._results, Results(set(), set(), set())
        return results

    def take_figures(self) -> dict[str, float]:
        figures, self._figures = self._figures, Counter()
        return dict(+figures)

    def close(self) -> None:
        self._endpoint.close()
        if self._store:
            self._store.close()
        self._loader.shutdown()

    def _offer(self, name: str, order: HandOff) -> None:
        self._figures["offers"] += 1
        self._offers[order.request] = self._endpoint.offer(
            name,
            order.block_ids,
            order.stop,
            ttl=self._settings.ttl,
            digest=order.digest,
            ticket=order.tickets[self._layout.tp_rank],
        )

    def _offered(self, request: str, offer: Offer) -> None:
        self._results.sent.add(request)
        try:
            self._figures["sent_bytes"] += offer.wait(timeout=0).nbytes
        except TensorferryError as error:
            self._figures["unclaimed_offers"] += 1
            log.warning("The blocks of request %r were not fetched: %s", request, error)

    def _fetch(self, order: HandOff) -> None:
        try:
            incoming = self._endpoint.fetch(
                order.tickets, order.block_ids, order.stop, start=order.start, digest=order.digest
            )
        except _REFUSALS as error:
            return self._not_fetched(order.request, error)
        self._fetches[order.request] = incoming, time.monotonic() + self._settings.timeout

    def _fetched(self, request: str, incoming: Incoming) -> None:
        try:
            report = incoming.wait(timeout=0)  # Cancels it, if it is still under way.
        except TensorferryError as error:
            return self._not_fetched(request, error)
        self._announce(report)
        self._figures.update(
            {"fetches": 1, "fetched_bytes": report.nbytes, "fetch_seconds": report.seconds}
        )
        self._received(request, None)

    def _announce(self, report: Report) -> None:
        if report.transport not in self._transports:
            self._transports.add(report.transport)
            log.info("Fetching by %s. Not used: %s", report.transport, report.skipped)

    def _not_fetched(self, request: str, error: Exception) -> None:
        log.warning("Cannot fetch the blocks of request %r: %s", request, error)
        self._received(request, "failed_fetches")

    def _received(self, request: str, failure: str | None) -> None:
        self._results.received.add(request)
        if failure:
            self._figures[failure] += 1
            self._results.failed.add(request)

    def _load(self, order: Prefix) -> int | None:
        """How many tokens were loaded, or None unless that is all of them."""
        assert self._prefixes
        stop = self._prefixes.attempt(
            order.version,
            lambda cache: cache.load(None, order.block_ids, start=order.start, hashes=order.hashes),
        )
        return stop - order.start if stop == len(order.hashes) * self._layout.block_size else None

    def _save(self, order: Prefix) -> int | None:
        assert self._prefixes
        return self._prefixes.attempt(
            order.version,
            lambda cache: cache.save(None, order.block_ids, start=order.start, hashes=order.hashes),
        )
