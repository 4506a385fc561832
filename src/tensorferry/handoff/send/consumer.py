"""A peer that reads from this endpoint, and the holds that it has been given."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorferry._native import Ring
from tensorferry.errors import Corrupt
from tensorferry.handoff import messages
from tensorferry.handoff.peer import Handler, Peer, PeerInfo
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Wire
from tensorferry.transfer.ends import Source

if TYPE_CHECKING:
    from tensorferry.handoff.send.job import Send


class Consumer(Peer):
    """`source` is None if this endpoint does not serve it."""

    def __init__(
        self,
        reactor: Reactor,
        wire: Wire,
        address: str,
        info: PeerInfo,
        on_close: Callable[[Peer], None],
        handler: Handler,
        source: Source | None,
        ring: Ring | None,
    ) -> None:
        wire.ring = ring
        super().__init__(reactor, wire, address, info, on_close, handler, messages.FromReceiver)
        self.source = source
        self.holds: dict[int, Send] = {}
        if source and source.server:
            self._spawn("serve", source.server.serve)

    def take_hold(self, send: "Send") -> int:
        if self.source is None:
            raise Corrupt("The peer asked for shards that this rank does not serve.")
        hold = self.source.holds.take()
        self.holds[hold] = send
        return hold

    def revoke(self, hold: int) -> None:
        if self.source and self.holds.pop(hold, None):
            self.source.holds.revoke(hold)

    def announce(
        self, hold: int, selection: messages.Selection, layer: int | None, fetch: int | None
    ) -> None:
        changed = None if selection == self.last_selection else selection
        self.last_selection = selection
        self.channel.send(messages.Announce(hold, changed, layer, fetch))

    def _interrupt(self) -> None:
        if self.source and self.source.server:
            self.source.server.interrupt()
