"""Timed, verified fetches between two hosts, for `bench --listen` and `bench ADDRESS`."""

import contextlib
import statistics
import time
from typing import Any

from tensorferry.cli.local_bench import Workload, check_arrival, checksums, filled_pool
from tensorferry.errors import PeerLost, TensorferryError, Unavailable
from tensorferry.kv.endpoint import KVEndpoint
from tensorferry.net.address import join
from tensorferry.net.auth import Token
from tensorferry.net.dial import dial
from tensorferry.net.listener import Listener
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Message, Refusal, Wire

TRANSPORTS = "rdma", "tcp"


class Begin(Message, frozen=True):
    work: Workload


class OfferRequest(Message, frozen=True):
    seed: int
    verify: bool


class Offered(Message, frozen=True):
    ticket: str
    checksums: dict[int, int]


def listen(address: str, gpu: str | None) -> str:
    """Offer blocks to whoever has the token, until the process ends. Returns the address."""
    reactor = Reactor()

    def welcome(wire: Wire) -> None:
        reactor.spawn("bench", lambda: _offer(wire, gpu))

    with reactor.lock:
        return Listener(reactor, Token(), [address], None, welcome).address


def _offer(wire: Wire, gpu: str | None) -> None:
    with contextlib.closing(wire), contextlib.suppress(PeerLost):
        try:
            work = wire.receive(Begin).work
            host = "127.0.0.1" if wire.is_local else wire.socket.getsockname()[0]
            cache = filled_pool(work.layout, work.pool, gpu)
            with KVEndpoint(cache, listen=join(host, 0)) as endpoint:
                while True:
                    request = wire.receive(OfferRequest)
                    table = work.tables(request.seed)[0]
                    sums = checksums(cache, table) if request.verify else {}
                    offer = endpoint.offer(str(request.seed), table, work.tokens)
                    wire.send(Offered(offer.ticket, sums))
        except TensorferryError as error:
            wire.send(Refusal.of(error))


def measure(
    address: str, work: Workload, transport: str, rounds: int, gpu: str | None
) -> dict[str, Any]:
    """The time runs from `fetch` to its end, so it includes a round trip for the grant."""
    with dial(address, Token(), False, None) as wire:
        wire.send(Begin(work))
    wire.watch_liveness()
    cache, times = filled_pool(work.layout, work.pool, gpu), []
    with contextlib.closing(wire), KVEndpoint(cache, transport=transport) as endpoint:
        for seed in range(rounds + 2):
            wire.send(OfferRequest(seed, seed == rounds + 1))
            offered, table = wire.receive(Offered), work.tables(seed)[1]
            started = time.monotonic()
            try:
                endpoint.fetch([offered.ticket], table, work.tokens).wait(timeout=120)
            except Unavailable as error:
                return {"error": str(error)}
            times.append(time.monotonic() - started)
    check_arrival(offered.checksums, checksums(cache, table))
    seconds = statistics.median(times[2:])
    return {"seconds": seconds, "gb_per_s": work.nbytes / seconds / 1e9}
