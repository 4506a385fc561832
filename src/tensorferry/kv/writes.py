"""Streaming on the prefill side: one `write_cache` call, from its holds to its future."""

from collections.abc import Callable
from concurrent.futures import Future

from tensorferry.errors import TensorferryError, Timeout
from tensorferry.kv import messages
from tensorferry.kv.job import Report
from tensorferry.kv.peer import Consumer, Holder
from tensorferry.kv.selection import Selection
from tensorferry.transfer.reactor import Reactor


class Write(Holder):
    """It succeeds once each of `receivers` decode ranks has what it wants, and fails with any."""

    def __init__(
        self,
        reactor: Reactor,
        future: Future[Report],
        selection: Selection,
        layer: int | None,
        timeout: float | None,
        receivers: int,
        on_end: Callable[["Write"], None],
    ) -> None:
        super().__init__(reactor, selection.request, future)
        self.begin()
        self._selection = selection
        self._layer = layer
        self._timeout = timeout
        self._waiting = receivers
        self._on_end = on_end
        self.aborted = False  # The receivers have been sent an Abort.
        self._holds: dict[Consumer, int] = {}
        self._timer = reactor.call_later(timeout, self._expire)

    def announce(self, peer: Consumer) -> None:
        try:
            self._holds[peer] = hold = peer.take(self)
        except TensorferryError as error:
            return self.end(error)
        self._once_ready(peer, hold, lambda: self._tell(peer, hold))

    def _tell(self, peer: Consumer, hold: int) -> None:
        if peer.last_selection == self._selection:
            peer.channel.send(messages.WriteAgain(hold, self._layer))
        else:
            peer.last_selection = self._selection
            peer.channel.send(messages.Write(hold, self._selection, self._layer))

    def abandon(self) -> None:
        """Tell the receivers that the rest of the request will not come either."""
        self.aborted = True
        for peer in self._holds:
            peer.channel.send(messages.Abort(self.request))

    def delivered(self, peer: Consumer) -> None:
        peer.revoke(self._holds.pop(peer))
        self._waiting -= 1
        if not self._waiting:
            self.end()

    def declined(self, peer: Consumer, error: TensorferryError) -> None:
        self.end(error)

    def _expire(self) -> None:
        self.end(
            Timeout(
                f"Request {self.request!r} was not read within {self._timeout} s. "
                "Did every decode rank call expect with this id?"
            )
        )

    def _let_go(self, error: TensorferryError | None) -> None:
        self.reactor.cancel(self._timer)
        for peer, hold in self._holds.items():
            peer.revoke(hold)
            if self._held_back is not None and not self.aborted:
                self._tell(peer, hold)  # It finds the hold revoked, and so fails without waiting.
            peer.channel.send(messages.Revoke(hold, self.request))
        self._holds.clear()
        self._on_end(self)
