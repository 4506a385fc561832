"""Matches what senders announce with what this process has expected or fetched."""

import functools
import itertools
import weakref

from tensorferry._native import first_outside
from tensorferry.errors import Aborted, Corrupt, TensorferryError
from tensorferry.handoff import messages
from tensorferry.handoff.job import digest_mismatch
from tensorferry.handoff.messages import (
    MAX_TEXT,
    NO_SPAN,
    Abort,
    Announce,
    Done,
    Key,
    Selection,
    Span,
)
from tensorferry.handoff.peer import Reach, Target, send_if_reached
from tensorferry.handoff.receive.coverage import CrossSections, RequestCoverage
from tensorferry.handoff.receive.dispatcher import Dispatcher
from tensorferry.handoff.receive.job import Receive
from tensorferry.handoff.receive.pending_writes import PendingWrite, PendingWrites
from tensorferry.handoff.receive.producer import Producer
from tensorferry.handoff.tickets import Ticket
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Message, Refusal
from tensorferry.tensors.shard import UNBOUNDED, Paging, Shard
from tensorferry.transfer.memory import Writing
from tensorferry.transfer.regions import Regions


class Receiver:
    """Used under the reactor's lock."""

    def __init__(
        self, reactor: Reactor, shards: list[Shard], tables: int, regions: Regions, reach: Reach
    ) -> None:
        self.dispatcher = Dispatcher(
            reactor, shards, tables, regions, self._on_selection, self._on_copied
        )
        self._reactor = reactor
        self._is_on_gpu = regions.device is not None
        self._reach = reach
        self._tables = tables
        self._pagings = {shard.table: shard.paging for shard in shards if shard.paging}
        self._wanted = CrossSections(((s.box, number) for number, s in enumerate(shards)), shards)
        self._layers = {
            layer: frozenset(number for number, shard in enumerate(shards) if shard.layer == layer)
            for layer in {shard.layer for shard in shards}
        }
        self._receives: dict[Key, Receive] = {}  # A fetch has a key for each of its tickets.
        self._senders: dict[Receive, set[Producer]] = {}  # For every live receive.
        self._numbered: dict[int, Receive] = {}  # While the dispatcher may report on them.
        self._draining: weakref.WeakSet[Receive] = weakref.WeakSet()  # Ended during a copy.
        self._pending: PendingWrites[Producer] = PendingWrites()
        self._fetching: set[bytes] = set()  # The offers of live fetches.
        self._unanswered: set[Key] = set()  # Fetches whose announcement has not come.
        self._fetch_numbers = itertools.count()

    def expect(self, selection: Selection, writing: Writing) -> Receive:
        request = selection.request
        if request in self._receives:
            raise ValueError(f"Request {request!r} is already expected. Wait for it or cancel it.")
        receive = self._begin(selection, writing, {request: None})
        refusal, aborted_ranks, writes = self._pending.collect(request)
        if refusal:
            receive.end(refusal.error())
            self._pending.ended(request, receive.positions, receive.refusal, aborted_ranks)
        for peer, write in writes:
            self._on_announce(peer, request, *write)
        receive.arrive()  # An empty range is complete already.
        self.dispatcher.resume()
        return receive

    def fetch(
        self, needed: list[Ticket], unneeded: list[Ticket], selection: Selection, writing: Writing
    ) -> Receive:
        offers = {ticket.offer for ticket in needed}
        if offers & self._fetching:
            raise ValueError(f"Request {selection.request!r} is already being fetched.")
        self._fetching |= offers
        tickets = {next(self._fetch_numbers): ticket for ticket in needed}
        self._unanswered.update(tickets)
        receive = self._begin(selection, writing, dict(tickets.items()))
        receive.begin()
        receive.arrive()
        self.dispatcher.resume()
        positions, digest = [(span.start, span.end) for span in selection.spans], selection.digest
        for number, ticket in tickets.items():
            if not receive.ended:
                fetch = messages.Fetch(number, ticket.offer, ticket.early, positions, digest)
                self._reach(_issuer(ticket), functools.partial(self._send_fetch, fetch))
        for ticket in unneeded:
            self.release(ticket, digest)
        return receive

    def release(self, ticket: Ticket, digest: bytes | None) -> None:
        self._tell_issuer(ticket, messages.Release(ticket.offer, ticket.early, digest))

    def renew(self, ticket: Ticket) -> None:
        self._tell_issuer(ticket, messages.Renew(ticket.offer))

    def close(self, error: TensorferryError) -> None:
        """Once the caller has released the lock, nothing writes the blocks."""
        for receive in list(self._senders):
            receive.end(error)
        for receive in self._draining:
            self._reactor.lock.defer(receive.complete_future)

    def on_message(self, peer: Producer, message: messages.FromSender) -> None:
        match message:
            case Announce(hold, _, layer, fetch):
                selection = self._on_selection(peer, message)
                key = selection.request if fetch is None else fetch
                self._on_announce(peer, key, hold, selection, layer)
            case messages.Revoke(hold, request):
                self._pending.remove(peer, request, hold)
            case Abort(str(request)) if len(request) <= MAX_TEXT:
                error = Aborted(f"The sender at {peer.address} aborted request {request!r}.")
                self._abort_request(peer, request, error)
            case Abort(int(fetch), Refusal() as refusal) if fetch in self._receives:
                self._receives[fetch].end(refusal.error())

    def on_lost(self, peer: Producer, error: TensorferryError) -> None:
        unfinished = peer.unfinished()
        for receive, senders in list(self._senders.items()):
            is_copying = receive in unfinished or peer.number in receive.unreported()
            if not (is_copying or peer in senders or peer.number in receive.reported):
                continue
            coverage = self._take_over(receive)
            senders.discard(peer)
            # A rank that has delivered its share is free to go.
            share = peer.supplies[None].at(receive.positions)
            if is_copying or coverage.lacks_any(share):
                if self._receives.get(receive.request) is receive:
                    self._abort_request(peer, receive.request, error)
                else:
                    receive.end(error)
        for request in self._pending.requests_of(peer):
            self._abort_request(peer, request, error)
        self.dispatcher.senders.pop(peer.number, None)
        for receive in list(self._numbered.values()):
            self._forget_if_reported(receive)

    def _begin(
        self, selection: Selection, writing: Writing, keys: dict[Key, Ticket | None]
    ) -> Receive:
        on_end = functools.partial(self._forget, keys)
        receive = Receive(
            self._reactor, self.dispatcher, list(keys), selection, self._layers, writing, on_end
        )
        self._senders[receive] = set()
        self._numbered[receive.number] = receive
        if self._is_on_gpu:
            self._take_over(receive)
        for key in keys:
            self._receives[key] = receive
        return receive

    def _take_over(self, receive: Receive) -> RequestCoverage:
        """Grant its claims here from now on, starting from those that the dispatcher granted."""
        if receive.coverage is None:
            receive.withdraw()
            coverage = RequestCoverage(self._wanted.at(receive.positions), self._pagings)
            for number, layer, start, end in receive.expectation.claims():
                peer = self.dispatcher.senders[number]
                self._senders[receive].add(peer)
                offered = peer.supplies[layer].at([range(start, end)] * self._tables)
                coverage.arrive(coverage.claim(offered))
            receive.coverage = coverage
        return receive.coverage

    def _forget_if_reported(self, receive: Receive) -> None:
        if receive.ended and self.dispatcher.senders.keys().isdisjoint(receive.unreported()):
            self._numbered.pop(receive.number, None)

    def _forget(self, keys: dict[Key, Ticket | None], receive: Receive) -> None:
        del self._senders[receive]
        self._forget_if_reported(receive)
        if receive.is_being_written:
            self._draining.add(receive)
        for key, ticket in keys.items():
            del self._receives[key]
            if ticket is None:
                self._pending.ended(receive.request, receive.positions, receive.refusal)
                continue
            self._fetching.discard(ticket.offer)
            # It can succeed without a sender, if it wants no position of that one's tables.
            if receive.refusal or key in self._unanswered:
                self.release(ticket, receive.digest)
            self._unanswered.discard(key)

    def _on_selection(self, peer: Producer, announce: Announce) -> Selection:
        peer.last_selection = selection = _checked_selection(peer, announce, self._tables)
        return selection

    def _on_copied(
        self,
        peer: Producer,
        number: int,
        fetch: int | None,
        holds: list[tuple[int, int]],
        whole: bool,
    ) -> None:
        if not (receive := self._numbered.get(number)):
            return
        receive.reported[peer.number] = receive.reported.get(peer.number, 0) + len(holds)
        if fetch is not None:
            self._unanswered.discard(fetch)
        peer.finish(receive, holds, whole)
        if number in self._numbered:
            self._forget_if_reported(receive)

    def _on_announce(
        self, peer: Producer, key: Key, hold: int, selection: Selection, layer: int | None
    ) -> None:
        receive = self._receives.get(key)
        if receive and receive.digest != selection.digest:
            receive.end(digest_mismatch(selection.request))
        elif receive:
            receive.begin()
            self._unanswered.discard(key)
            self._senders[receive].add(peer)
            take = self.dispatcher.native.take
            if not receive.coverage and take(
                receive.expectation, peer.number, hold, selection, layer
            ):
                return None
            offered = peer.supplies[layer].at(selection.positions)
            if claims := self._take_over(receive).claim(offered):
                return peer.submit(receive, hold, selection.spans, claims)
            return peer.channel.send(Done([(hold, 0)]))
        if isinstance(key, str):  # A fetch that has ended has released its ticket already.
            write = PendingWrite(hold, selection, layer)
            verdict = self._pending.arrive(peer, peer.info.rank, write)
            if verdict is not True:
                peer.channel.send(Done([(hold, 0)], verdict or None))

    def _abort_request(self, peer: Producer, request: str, error: TensorferryError) -> None:
        if receive := self._receives.get(request):
            receive.end(error)
        rank = peer.info.rank if peer.info.serves else None
        self._pending.abort(peer, rank, request, Refusal.of(error))

    def _send_fetch(self, fetch: messages.Fetch, peer: Producer | TensorferryError) -> None:
        if not (receive := self._receives.get(fetch.fetch)):
            return None
        if isinstance(peer, TensorferryError):
            return receive.end(peer)
        self._senders[receive].add(peer)
        peer.channel.send(fetch)

    def _tell_issuer(self, ticket: Ticket, message: Message) -> None:
        """Best effort: an offer whose endpoint cannot be reached ends with its ttl."""
        self._reach(_issuer(ticket), functools.partial(send_if_reached, message))


def _issuer(ticket: Ticket) -> Target:
    return Target(ticket.address, ticket.incarnation)


def _checked_selection(peer: Producer, announce: Announce, tables: int) -> Selection:
    """With only the spans of the tables that the peer serves.

    A sender checks its own arguments, so one that fails here is broken, and is dropped.
    """
    selection, pagings = announce.selection or peer.last_selection, peer.info.pagings
    if selection is None or announce.layer not in peer.supplies:
        raise Corrupt(f"The peer at {peer.address} announced a layer that it does not have.")
    if announce.selection is None:
        return selection
    if (
        len(selection.spans) != tables
        or len(selection.request) > MAX_TEXT
        or not all(_fits(selection.spans[table], paging) for table, paging in pagings.items())
    ):
        raise Corrupt(f"The peer at {peer.address} announced blocks that its cache does not have.")
    if len(pagings) == tables:
        return selection
    served = (span if table in pagings else NO_SPAN for table, span in enumerate(selection.spans))
    return selection._replace(spans=tuple(served))


def _fits(span: Span, paging: Paging) -> bool:
    blocks, ragged = divmod(len(span.table), 8)
    if ragged or not 0 <= span.start <= span.end <= min(blocks * paging.size, len(UNBOUNDED)):
        return False
    return first_outside(span.table, paging.blocks) < 0
