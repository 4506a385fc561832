"""The prefill side: routes what receivers say to the writes and offers that it concerns."""

from concurrent.futures import Future

from tensorferry.cuda.streams import Event
from tensorferry.errors import TensorferryError
from tensorferry.kv import messages
from tensorferry.kv.job import Report
from tensorferry.kv.offers import Offers
from tensorferry.kv.peer import Consumer
from tensorferry.kv.readiness import Readiness
from tensorferry.kv.selection import Selection
from tensorferry.kv.writes import Write
from tensorferry.transfer.reactor import Reactor


class Sender:
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._readiness = Readiness(reactor)
        self.offers = Offers(reactor, self._readiness)
        self._writes: dict[str, dict[Write, object]] = {}  # By request, each with its link.

    def write(
        self,
        link: object,
        future: Future[Report],
        selection: Selection,
        layer: int | None,
        timeout: float | None,
        receivers: int,
        after: Event | None,
    ) -> Write:
        write = Write(self._reactor, future, selection, layer, timeout, receivers, self._forget)
        self._writes.setdefault(write.request, {})[write] = link
        if after:
            self._readiness.hold_back(write, after)
        return write

    def writes_of(self, link: object, request: str | None = None) -> list[Write]:
        groups = self._writes.values() if request is None else [self._writes.get(request, {})]
        return [write for group in groups for write, owner in group.items() if owner is link]

    def close(self, error: TensorferryError) -> None:
        writes = [write for group in self._writes.values() for write in group]
        for write in writes:
            write.abandon()
        for job in (*writes, *self.offers.live.values()):
            job.end(error)

    def on_message(self, peer: Consumer, message: messages.FromReceiver) -> None:
        match message:
            case messages.Done(holds):
                for hold, nbytes in holds:
                    if peer.source and (job := peer.holds.get(hold)):
                        job.count(peer.source.choice, nbytes)
                        job.delivered(peer)
            case messages.Decline(hold, refusal) if hold in peer.holds:
                peer.holds[hold].declined(peer, refusal.error())
            case messages.Fetch():
                self.offers.on_fetch(peer, message)
            case messages.Release():
                self.offers.on_release(peer, message)
            case messages.Renew(offer) if offer in self.offers.live:
                self.offers.live[offer].renew()

    def on_lost(self, peer: Consumer, error: TensorferryError) -> None:
        for job in list(peer.holds.values()):
            job.end(error)
        self.offers.on_lost(peer)

    def _forget(self, write: Write) -> None:
        group = self._writes[write.request]
        del group[write]
        if not group:
            del self._writes[write.request]
