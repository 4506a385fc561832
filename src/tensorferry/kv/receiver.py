"""The decode side: matches what senders announce with what this process has asked for."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorferry.cuda.streams import Event
from tensorferry.errors import Aborted, Corrupt, TensorferryError
from tensorferry.kv import messages
from tensorferry.kv.coverage import Box
from tensorferry.kv.layout import KVLayout
from tensorferry.kv.lobby import Lobby
from tensorferry.kv.mover import Move
from tensorferry.kv.peer import Producer, telling
from tensorferry.kv.receive import Receive, digest_mismatch
from tensorferry.kv.selection import MAX_TEXT, Selection
from tensorferry.kv.tickets import Ticket
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.wire import Refusal

# Calls back, under the lock, once the ticket's endpoint has been reached or cannot be.
Reach = Callable[[Ticket, Callable[[Producer | TensorferryError], None]], None]


class _Fetch(NamedTuple):
    """One ticket of a fetch."""

    receive: Receive
    ticket: Ticket


class Receiver:
    """Used under the reactor's lock."""

    def __init__(
        self, reactor: Reactor, layout: KVLayout, device: int | None, reach: Reach
    ) -> None:
        self._reactor = reactor
        self._layout = layout
        self._device = device
        self._reach = reach
        self._expected: dict[str, Receive] = {}
        self._senders: dict[Receive, set[Producer]] = {}  # For every live receive.
        self._lobby: Lobby[Producer] = Lobby()
        self._fetches: dict[int, _Fetch] = {}
        self._fetching: set[bytes] = set()
        self._numbers = itertools.count()

    def expect(self, selection: Selection, after: Event | None) -> Receive:
        request = selection.request
        if request in self._expected:
            raise ValueError(f"Request {request!r} is already expected. Wait for it or cancel it.")
        receive = Receive(
            self._reactor, self._layout, self._device, selection, after, self._end_expect
        )
        self._expected[request] = receive
        self._senders[receive] = set()
        refusal, quitters, writes = self._lobby.collect(request)
        if refusal:
            receive.end(refusal.error())
            self._lobby.ended(request, receive.tokens, receive.refusal, quitters)
        for peer, write in writes:
            self._on_write(peer, write)
        receive.arrive([])  # An empty range is complete already.
        return receive

    def fetch(self, tickets: list[Ticket], selection: Selection, after: Event | None) -> Receive:
        offers = {ticket.offer for ticket in tickets}
        if offers & self._fetching:
            raise ValueError(f"Request {selection.request!r} is already being fetched.")
        numbers = [next(self._numbers) for _ in tickets]
        on_end = functools.partial(self._end_fetch, numbers)
        receive = Receive(self._reactor, self._layout, self._device, selection, after, on_end)
        receive.begin()
        self._fetching |= offers
        self._senders[receive] = set()
        for number, ticket in zip(numbers, tickets, strict=True):
            self._fetches[number] = _Fetch(receive, ticket)
        receive.arrive([])
        for number, ticket in zip(numbers, tickets, strict=True):
            if not receive.ended:
                self._reach(ticket, functools.partial(self._ask, number))
        return receive

    def release(self, ticket: Ticket, digest: bytes | None) -> None:
        """Best effort: an offer whose endpoint cannot be reached ends with its ttl."""
        self._reach(ticket, telling(messages.Release(ticket.offer, ticket.early, digest)))

    def renew(self, ticket: Ticket) -> None:
        self._reach(ticket, telling(messages.Renew(ticket.offer)))

    def close(self, error: TensorferryError) -> None:
        for receive in list(self._senders):
            receive.end(error)

    def on_message(self, peer: Producer, message: messages.FromSender) -> None:
        match message:
            case messages.Write(hold, selection, layer):
                _check_blocks(peer, selection)
                peer.last_selection = selection
                self._on_write(peer, _write(peer, hold, layer))
            case messages.WriteAgain(hold, layer):
                self._on_write(peer, _write(peer, hold, layer))
            case messages.Revoke(hold, request):
                self._lobby.remove(peer, request, hold)
            case messages.Abort(request) if len(request) <= MAX_TEXT:
                error = Aborted(f"The sender at {peer.address} aborted request {request!r}.")
                self._quit(peer, request, error)
            case messages.Grant(number, hold, table) if number in self._fetches:
                receive = self._fetches[number].receive
                tokens = receive.tokens
                _check_blocks(peer, Selection("", table, tokens.start, tokens.stop, b""))
                self._admit(receive, peer, hold, table, tokens, None)
            case messages.Deny(number, refusal) if number in self._fetches:
                self._fetches[number].receive.end(refusal.error())

    def on_lost(self, peer: Producer, error: TensorferryError) -> None:
        unfinished = peer.mover.receives() if peer.mover else set()
        for receive, senders in list(self._senders.items()):
            if peer not in senders:
                continue
            senders.remove(peer)
            # A rank that has delivered its share is free to go.
            share = Box(peer.route.heads, receive.tokens)
            if receive in unfinished or receive.coverage.lacks(range(receive.layers), share):
                if self._expected.get(receive.request) is receive:
                    self._quit(peer, receive.request, error)
                else:
                    receive.end(error)
        for request in self._lobby.requests_of(peer):
            self._quit(peer, request, error)

    def _quit(self, peer: Producer, request: str, error: TensorferryError) -> None:
        if receive := self._expected.get(request):
            receive.end(error)
        rank = peer.layout.tp_rank if peer.route.heads else None
        self._lobby.quit(peer, rank, request, Refusal.of(error))

    def _on_write(self, peer: Producer, write: messages.Write) -> None:
        selection = write.selection
        receive = self._expected.get(selection.request)
        if receive and receive.digest != selection.digest:
            receive.end(digest_mismatch(selection.request))
        elif receive:
            tokens = range(selection.start, selection.end)
            return self._admit(receive, peer, write.hold, selection.table, tokens, write.layer)
        verdict = self._lobby.arrive(peer, peer.layout.tp_rank, write)
        if isinstance(verdict, Refusal):
            peer.channel.send(messages.Decline(write.hold, verdict))
        elif not verdict:
            peer.channel.send(messages.Done([(write.hold, 0)]))

    def _admit(
        self,
        receive: Receive,
        peer: Producer,
        hold: int,
        table: bytes,
        tokens: range,
        layer: int | None,
    ) -> None:
        receive.begin()
        self._senders[receive].add(peer)
        layers = range(receive.layers) if layer is None else (layer,)
        claims = receive.coverage.claim(layers, Box(peer.route.heads, tokens))
        if claims and peer.mover:
            peer.mover.submit(Move(receive, hold, table, claims))
        else:
            peer.channel.send(messages.Done([(hold, 0)]))

    def _end_expect(self, receive: Receive) -> None:
        del self._expected[receive.request], self._senders[receive]
        self._lobby.ended(receive.request, receive.tokens, receive.refusal)

    def _ask(self, number: int, peer: Producer | TensorferryError) -> None:
        if number not in self._fetches:
            return None
        receive, ticket = self._fetches[number]
        if isinstance(peer, TensorferryError):
            return receive.end(peer)
        self._senders[receive].add(peer)
        tokens = receive.tokens
        peer.channel.send(
            messages.Fetch(
                number, ticket.offer, ticket.early, tokens.start, tokens.stop, receive.digest
            )
        )

    def _end_fetch(self, numbers: list[int], receive: Receive) -> None:
        del self._senders[receive]
        for number in numbers:
            ticket = self._fetches.pop(number).ticket
            self._fetching.discard(ticket.offer)
            if receive.refusal or not receive.tokens:
                self.release(ticket, receive.digest)


# A sender checks its own arguments, so one that fails these checks is broken, and is dropped.


def _write(peer: Producer, hold: int, layer: int | None) -> messages.Write:
    if peer.last_selection is None or not 0 <= (layer or 0) < peer.layout.layers:
        raise Corrupt(f"The peer at {peer.address} announced a layer that it does not have.")
    return messages.Write(hold, peer.last_selection, layer)


def _check_blocks(peer: Producer, selection: Selection) -> None:
    geometry = peer.route.source
    blocks, ragged = divmod(len(selection.table), 8)
    if (
        ragged
        or not 0 <= selection.start <= selection.end <= blocks * geometry.layout.block_size
        or len(selection.request) > MAX_TEXT
        or (blocks and (ids := selection.blocks.view(np.uint64))[ids.argmax()] >= geometry.blocks)
    ):
        raise Corrupt(f"The peer at {peer.address} announced blocks that its cache does not have.")
