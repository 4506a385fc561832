"""Starts sends, and finds their receivers: a write goes to a worker, and an offer is fetched."""

import functools

from tensorferry.cuda.streams import Event
from tensorferry.errors import (
    Aborted,
    Corrupt,
    LayoutMismatch,
    Missing,
    StoreFull,
    TensorferryError,
)
from tensorferry.handoff import messages
from tensorferry.handoff.job import digest_mismatch
from tensorferry.handoff.messages import Abort, Fetch, Release, Selection
from tensorferry.handoff.peer import PeerInfo, Reach, Target, send_if_reached
from tensorferry.handoff.ranks import Rank, are_one_worker, listed
from tensorferry.handoff.send.consumer import Consumer
from tensorferry.handoff.send.job import OFFER_ENDED, Send
from tensorferry.handoff.send.pending_fetches import PendingFetches
from tensorferry.handoff.send.readiness import Readiness
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Refusal

_WRITE_TIMED_OUT = (
    "Request {!r} was not read within {} s. Did every decode rank call expect with this id?"
)
_OFFER_EXPIRED = "The offer of request {!r} expired after {} s."
_TOO_MANY = Refusal.of(StoreFull("Too many fetches are waiting for the sender's offer."))


class RemoteWorker:
    """All the ranks of one receiving worker, as they were when it was connected."""

    def __init__(self, ranks: list[tuple[Target, PeerInfo]]) -> None:
        if not are_one_worker(found := [info.rank for _, info in ranks]):
            raise LayoutMismatch(
                "connect needs one address for each rank of one decode worker, and got: "
                f"{listed(found)}."
            )
        self.ranks = ranks
        self.closed = False


class Sender:
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor, reach: Reach) -> None:
        self._reactor = reactor
        self._reach = reach
        self._readiness = Readiness(reactor)
        self._writes: dict[str, dict[Send, RemoteWorker]] = {}  # By request.
        self._offers: dict[bytes, Send] = {}  # By the key in their tickets.
        self._offered: set[str] = set()  # Their requests.
        self._pending: PendingFetches[Consumer] = PendingFetches()

    def write(
        self,
        worker: RemoteWorker,
        selection: Selection,
        layer: int | None,
        timeout: float | None,
        after: Event | None,
        owner: object,
    ) -> Send:
        if worker.closed:
            raise ValueError("This link is closed.")
        ready, on_end = after is None, self._forget_write
        send = Send(self._reactor, selection, layer, timeout, _WRITE_TIMED_OUT, ready, on_end)
        try:
            send.begin()
            self._writes.setdefault(send.request, {})[send] = worker
            if after:
                self._readiness.watch(send, after)
            for target, info in worker.ranks:
                if info.serves if layer is None else layer in info.layers:
                    self._reach(target, functools.partial(_serve_write, send, info))
                else:
                    send.finish_rank(info.rank)
        finally:
            send.start(owner)  # Last, since the receivers need not wait for it.
        return send

    def offer(
        self, key: bytes, selection: Selection, ttl: float | None, after: Event | None
    ) -> Send:
        request = selection.request
        if request in self._offered:
            raise ValueError(f"Request {request!r} is already on offer. Wait for it or cancel it.")
        if self._pending.has_ended(key):
            raise ValueError(f"This ticket for request {request!r} has been used. Make a new one.")
        ready, on_end = after is None, functools.partial(self._forget_offer, key)
        send = Send(self._reactor, selection, None, ttl, _OFFER_EXPIRED, ready, on_end)
        send.start()
        self._offers[key] = send
        self._offered.add(request)
        if after:
            self._readiness.watch(send, after)
        early = self._pending.collect(key)
        for rank, digest in early.releases:
            _release(send, rank, digest)
        for peer, fetch in early.fetches.items():
            self._on_fetch(peer, fetch)
        return send

    def abort(self, worker: RemoteWorker, request: str) -> None:
        for target, _ in worker.ranks:
            self._reach(target, functools.partial(send_if_reached, Abort(request)))
        for send, destination in list(self._writes.get(request, {}).items()):
            if destination is worker:
                send.end_after_abort(Aborted(f"Request {request!r} was aborted."))

    def abort_unfinished(self, worker: RemoteWorker) -> None:
        for request in [r for r, writes in self._writes.items() if worker in writes.values()]:
            self.abort(worker, request)

    def close(self, error: TensorferryError) -> None:
        writes = [send for sends in self._writes.values() for send in sends]
        for send in writes:
            for peer in send.holds:
                peer.channel.send(Abort(send.request))
        for send in writes:
            send.end_after_abort(error)
        for send in list(self._offers.values()):
            send.end(error)

    def on_message(self, peer: Consumer, message: messages.FromReceiver) -> None:
        match message:
            case messages.Done(holds, refusal):
                for hold, nbytes in holds:
                    if peer.source and (send := peer.holds.get(hold)):
                        if not refusal:
                            send.count(peer.source.choice, nbytes)
                        send.on_done(peer, refusal)
            case Fetch():
                self._on_fetch(peer, message)
            case Release():
                self._on_release(peer, message)
            case messages.Renew(offer) if offer in self._offers:
                self._offers[offer].renew()

    def on_lost(self, peer: Consumer, error: TensorferryError) -> None:
        for send in list(peer.holds.values()):
            send.end(error)
        # Its waiting fetches count as released, so that their offers need not run to the ttl.
        for fetch in self._pending.fetches_of(peer):
            self._on_release(peer, Release(fetch.offer, True, fetch.digest))

    def _on_fetch(self, peer: Consumer, fetch: Fetch) -> None:
        if send := self._offers.get(fetch.offer):
            try:
                _check_fetch(send.selection, fetch, peer.info)
                send.serve(peer, fetch.fetch)
            except TensorferryError as error:
                peer.channel.send(Abort(fetch.fetch, Refusal.of(error)))
        elif self._pending.may_wait(fetch):
            self._pending.add_fetch(peer, fetch)
            self._limit_pending()
        else:
            peer.channel.send(Abort(fetch.fetch, OFFER_ENDED))

    def _on_release(self, peer: Consumer, release: Release) -> None:
        if send := self._offers.get(release.offer):
            _release(send, peer.info.rank, release.digest)
        elif self._pending.may_wait(release):
            if fetch := self._pending.add_release(peer, peer.info.rank, release):
                peer.channel.send(Abort(fetch.fetch, OFFER_ENDED))
            self._limit_pending()

    def _limit_pending(self) -> None:
        for peer, fetch in self._pending.make_room():
            peer.channel.send(Abort(fetch.fetch, _TOO_MANY))

    def _forget_write(self, send: Send) -> None:
        writes = self._writes[send.request]
        del writes[send]
        if not writes:
            del self._writes[send.request]

    def _forget_offer(self, key: bytes, send: Send) -> None:
        del self._offers[key]
        self._offered.remove(send.request)
        self._pending.ended(key)


def _serve_write(send: Send, connected: PeerInfo, peer: Consumer | TensorferryError) -> None:
    if isinstance(peer, TensorferryError):
        send.end(peer)
    elif peer.info.rank != connected.rank:
        send.end(
            LayoutMismatch(
                f"The peer at {peer.address} has restarted as another rank. Connect again.\n"
                f"  before: {connected.layout}\n  now:    {peer.info.layout}"
            )
        )
    elif not send.ended:
        try:
            send.serve(peer)
        except TensorferryError as error:
            send.end(error)


def _check_fetch(offered: Selection, fetch: Fetch, receiver: PeerInfo) -> None:
    if fetch.digest != offered.digest:
        raise digest_mismatch(offered.request)
    if len(fetch.positions) != len(offered.spans):
        raise Corrupt(f"The fetch of request {offered.request!r} has other block tables.")
    for table in receiver.pagings:
        span, (start, end) = offered.spans[table], fetch.positions[table]
        if start < end and (start < span.start or end > span.end):
            raise Missing(
                f"Request {offered.request!r} offers tokens [{span.start}, {span.end}), "
                f"but the fetch wants [{start}, {end})."
            )


def _release(send: Send, rank: Rank, digest: bytes | None) -> None:
    if digest in (None, send.selection.digest):
        send.finish_rank(rank)
