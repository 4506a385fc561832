"""The public face of the hand-off. It checks arguments, and leaves the work to the switchboard."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

from tensorferry.arguments import seconds
from tensorferry.cuda import lanes
from tensorferry.kv.cache import PagedCache, memory_of
from tensorferry.kv.handles import Incoming, Offer
from tensorferry.kv.layout import served_heads
from tensorferry.kv.link import Link
from tensorferry.kv.selection import Selection, check_destination, select
from tensorferry.kv.switchboard import Settings, Switchboard
from tensorferry.kv.tickets import Ticket, seal, unseal_all
from tensorferry.lifetime import Closing, LockPerProcess
from tensorferry.transfer.address import check as check_address
from tensorferry.transfer.auth import Token
from tensorferry.transfer.rdma.nics import Wishes
from tensorferry.transfer.transports import check_demand


class KVEndpoint(Closing):
    """Sends and receives the blocks of one PagedCache. Thread-safe.

    In every call, `block_ids` is the request's block table from token 0, the call concerns tokens
    [start, num_tokens), and `digest` must be equal on both sides. On a GPU, a transfer comes after
    the work queued so far on `stream`, or else on the framework's current stream.
    """

    def __init__(
        self,
        cache: PagedCache,
        *,
        listen: str = "127.0.0.1:0",
        advertise: str | None = None,
        token: str | bytes | None = None,
        model: str | None = None,
        transport: str | None = None,
        nics: Sequence[str] | None = None,
        gid_index: int | None = None,
    ) -> None:
        if not isinstance(model, str | None):
            raise TypeError(f"model must be a name or None, not {type(model).__name__}.")
        wishes = Wishes.of(nics, gid_index)
        memory = memory_of(cache)
        if memory.regions.device is not None:
            lanes.prepare(memory.regions.device)
        self.cache = cache
        self._geometry = memory.geometry
        self._unwritable = memory.unwritable
        self._token = Token(token)
        self._settings: Settings | None = Settings(
            memory,
            self._token,
            check_address(listen),
            advertise,
            model,
            check_demand(transport),
            wishes,
        )
        self._board: Switchboard | None = None
        self._open(self._settings)

    @property
    def address(self) -> str:
        """What peers pass to `connect`."""
        return self._running().address

    @property
    def issuer(self) -> str:
        """What `make_ticket` needs in order to make tickets for this endpoint's offers."""
        return seal(self._running().issuer, self._token)

    def connect(self, addresses: Sequence[str]) -> Link:
        """A link to a decode worker, given one address for each of its ranks."""
        return Link(self._running, self._geometry, addresses)

    def expect(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        digest: str | bytes | None = None,
        stream: object = None,
    ) -> Incoming:
        """Receive what senders write under this id, before or after this call."""
        selection = self._destination(request_id, block_ids, num_tokens, start, digest, stream)
        board = self._running()
        after, arrival = board.memory.before_writing(stream), board.memory.arrival(selection)
        with board.reactor.lock:
            board.check_open()
            return Incoming(board.receiver.expect(selection, after), self, arrival)

    def offer(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        ttl: float | None = 60,
        digest: str | bytes | None = None,
        ticket: str | None = None,
        stream: object = None,
    ) -> Offer:
        """Let any decode worker fetch these blocks. Do not change them until the offer is done.

        `ticket` is one that `make_ticket` made ahead of this call.
        """
        selection = select(self._geometry, request_id, block_ids, num_tokens, start, digest, stream)
        ttl = seconds("ttl", ttl)
        board = self._running()
        if ticket is None:
            issued = board.issuer.issue(request_id, early=False)
        else:
            [issued] = unseal_all([ticket], self._token)
            if (issued.incarnation, issued.request) != (board.issuer.incarnation, request_id):
                raise ValueError(f"This ticket is not this endpoint's for request {request_id!r}.")
        text = seal(issued, self._token)
        after = board.memory.before_reading(selection, None, stream)
        with board.reactor.lock:
            board.check_open()
            return Offer(board.sender.offers.add(issued.offer, selection, ttl, after), self, text)

    def fetch(
        self,
        tickets: Sequence[str],
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        digest: str | bytes | None = None,
        stream: object = None,
    ) -> Incoming:
        """Receive an offer, given one ticket from each prefill rank. Never waits."""
        opened = _one_for_each_rank(unseal_all(tickets, self._token))
        selection = self._destination(
            opened[0].request, block_ids, num_tokens, start, digest, stream
        )
        layout = self._geometry.layout
        needed = [t for t in opened if served_heads(t.tp_size, t.tp_rank, layout)]
        board = self._running()
        after, arrival = board.memory.before_writing(stream), board.memory.arrival(selection)
        with board.reactor.lock:
            board.check_open()
            incoming = Incoming(board.receiver.fetch(needed, selection, after), self, arrival)
            for ticket in opened:
                if ticket not in needed:
                    board.receiver.release(ticket, selection.digest)
        return incoming

    def release(self, tickets: Sequence[str]) -> None:
        """Tell the prefill ranks that this rank will not fetch. Never waits."""
        opened = unseal_all(tickets, self._token)
        board = self._running()
        with board.reactor.lock:
            for ticket in opened:
                board.receiver.release(ticket, None)

    def renew(self, tickets: Sequence[str]) -> None:
        """Start the ttl of each offer afresh. Never waits."""
        opened = unseal_all(tickets, self._token)
        board = self._running()
        with board.reactor.lock:
            for ticket in opened:
                board.receiver.renew(ticket)

    def close(self) -> None:
        """End every transfer with Aborted. Afterwards nothing reads or writes the blocks."""
        if board := self._board:
            board.close()
            self._finalizer.detach()
        self._board = self._settings = None

    def _destination(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        start: int,
        digest: Any,
        stream: object,
    ) -> Selection:
        if self._unwritable:
            raise ValueError(f"This cache cannot receive, because {self._unwritable}.")
        selection = select(self._geometry, request_id, block_ids, num_tokens, start, digest, stream)
        check_destination(selection, self._geometry.layout)
        return selection

    def _open(self, settings: Settings) -> Switchboard:
        self._board = board = Switchboard(settings)
        self._finalizer = weakref.finalize(self, board.close_soon)
        return board

    def _running(self) -> Switchboard:
        board, settings = self._board, self._settings
        if board is None or settings is None:
            raise ValueError("This endpoint is closed.")
        if board.pid == os.getpid():
            return board
        # A forked child is a new peer. The parent still has the address, so it takes another.
        with _reopening.mine():
            if self._board is board:
                self._open(settings.elsewhere())
        return self._running()


_reopening = LockPerProcess()


def _one_for_each_rank(tickets: list[Ticket]) -> list[Ticket]:
    if not tickets:
        raise ValueError("fetch needs one ticket from each prefill rank, and got none.")
    first = tickets[0]
    if any((t.request, t.tp_size) != (first.request, first.tp_size) for t in tickets):
        raise ValueError("These tickets are for different requests or different prefill workers.")
    ranks = sorted(ticket.tp_rank for ticket in tickets)
    if ranks != list(range(first.tp_size)):
        raise ValueError(
            f"fetch needs one ticket from each of {first.tp_size} prefill ranks, "
            f"and got those of ranks {ranks}."
        )
    return tickets
