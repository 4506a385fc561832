"""Blocks on their way out: one write or one offer, from its holds to its future."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future

from tensorferry.errors import Aborted, TensorferryError, Timeout
from tensorferry.handoff.job import Job, Report, uncancellable_future
from tensorferry.handoff.messages import Abort, Revoke, Selection
from tensorferry.handoff.ranks import Rank, cover_a_worker
from tensorferry.handoff.send.consumer import Consumer
from tensorferry.lifetime import Origin
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Refusal

OFFER_ENDED = Refusal.of(Aborted("The offer has ended: it expired, or was cancelled or fetched."))


class Send(Job):
    """It succeeds once every rank of one receiving worker has finished with it.

    `timeout_text` is formatted with the request and the timeout. Unless it is `ready`, a GPU is
    still writing the blocks, and no peer hears of them until `set_ready`.
    """

    def __init__(
        self,
        reactor: Reactor,
        selection: Selection,
        layer: int | None,
        timeout: float | None,
        timeout_text: str,
        ready: bool,
        on_end: Callable[["Send"], None],
    ) -> None:
        super().__init__(reactor, selection.request)
        self.selection = selection
        self.holds: dict[Consumer, tuple[int, int | None]] = {}  # Each with the Fetch it answers.
        self._layer = layer
        self._timeout = timeout
        self._timeout_text = timeout_text
        self._ready = ready
        self._on_end = on_end
        self._abort_sent = False
        self._finished: set[Rank] = set()
        self._timer = -1

    def start(self, owner: object = None) -> None:
        """Make its future and its timer. With an `owner`, the future can be cancelled, and keeps
        the owner alive.
        """
        self.future = uncancellable_future() if owner is None else _CancellableFuture(self, owner)
        if not self.ended:
            self.renew()

    def serve(self, peer: Consumer, fetch: int | None = None) -> None:
        """Put a hold on the blocks for one peer, and announce them as soon as they are ready."""
        if peer in self.holds:
            self._take_back(peer, OFFER_ENDED)
        hold = peer.take_hold(self)
        self.holds[peer] = hold, fetch
        self.begin()
        if self._ready:
            peer.announce(hold, self.selection, self._layer, fetch)

    def set_ready(self) -> None:
        self._ready = True
        for peer, (hold, fetch) in self.holds.items():
            peer.announce(hold, self.selection, self._layer, fetch)

    def on_done(self, peer: Consumer, refusal: Refusal | None) -> None:
        """A rank's failure fails a write. To an offer it is only a rank that wants no more."""
        hold, fetch = self.holds[peer]
        if refusal and fetch is None:
            return self.end(refusal.error())
        del self.holds[peer]
        peer.revoke(hold)
        self.finish_rank(peer.info.rank)

    def finish_rank(self, rank: Rank) -> None:
        for peer in list(self.holds):
            if peer.info.rank == rank:
                self._take_back(peer, OFFER_ENDED)
        self._finished.add(rank)
        if len(self._finished) >= rank.tp_size and (
            (rank.tp_size == 1 and not rank.absent_layers)
            or cover_a_worker(self._finished, rank.tp_size)
        ):
            self.end()

    def renew(self) -> None:
        self.reactor.cancel(self._timer)
        self._timer = self.reactor.call_later(self._timeout, self._expire)

    def end_after_abort(self, error: TensorferryError) -> None:
        """For a write whose receivers have been sent an Abort."""
        self._abort_sent = True
        self.end(error)

    def _expire(self) -> None:
        self.end(Timeout(self._timeout_text.format(self.request, self._timeout)))

    def _take_back(self, peer: Consumer, refusal: Refusal) -> None:
        hold, fetch = self.holds.pop(peer)
        peer.revoke(hold)
        if fetch is not None:
            return peer.channel.send(Abort(fetch, refusal))
        if not (self._ready or self._abort_sent):
            # The receiver finds the hold revoked, and so fails without waiting.
            peer.announce(hold, self.selection, self._layer, None)
        peer.channel.send(Revoke(hold, self.request))

    def _clean_up(self, error: TensorferryError | None) -> None:
        self.reactor.cancel(self._timer)
        refusal = Refusal.of(Aborted(f"The sender gave up: {error}")) if error else OFFER_ENDED
        for peer in list(self.holds):
            self._take_back(peer, refusal)
        self._on_end(self)


class _CancellableFuture(Future[Report]):
    """Cancelling it takes the blocks back first."""

    def __init__(self, send: Send, owner: object) -> None:
        super().__init__()
        self._send = weakref.ref(send)
        self._owner = owner
        self._origin = Origin()

    def cancel(self) -> bool:
        send = self._send()
        if send is None or not self._origin.is_here():
            return self.cancelled()
        error = Aborted(f"The write of request {send.request!r} was cancelled.")
        with send.reactor.lock:
            was_running = send.end_without_outcome(error)
        if was_running:
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()
