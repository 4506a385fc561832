"""Another endpoint, once the two have met: a Consumer reads from us, a Producer sends to us."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tensorferry.errors import TensorferryError, Unavailable
from tensorferry.handoff.messages import Selection
from tensorferry.handoff.ranks import Rank
from tensorferry.net.channel import Channel
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Message, Wire
from tensorferry.tensors.shard import Shard


class PeerInfo:
    """What the endpoint's `check_peer` makes of a peer's Hello.

    `shards` are those of the peer that pass between the two. Of senders that hold the same box,
    only one has it there. `layout` is for error messages.
    """

    def __init__(self, rank: Rank, shards: list[Shard], layout: str) -> None:
        self.rank = rank
        self.shards = shards
        self.layout = layout
        self.serves = bool(shards)  # Without it, only aborts and releases pass.
        self.layers = {shard.layer for shard in shards}
        self.pagings = {shard.table: shard.paging for shard in shards if shard.paging}


class Target(NamedTuple):
    """A consumer is whoever is at its address; a producer is the one that made a ticket."""

    address: str
    incarnation: bytes | None = None


# Calls back, under the reactor's lock, with the peer or with the reason why it cannot be reached.
Reach = Callable[[Target, Callable[[Any], None]], None]


class Handler(Protocol):
    """Deals with one kind of peer. Both calls come under the reactor's lock."""

    def on_message(self, peer: Any, message: Any) -> None: ...

    def on_lost(self, peer: Any, error: TensorferryError) -> None: ...


class Peer:
    """Made and used under the reactor's lock."""

    def __init__(
        self,
        reactor: Reactor,
        wire: Wire,
        address: str,
        info: PeerInfo,
        on_close: Callable[["Peer"], None],
        handler: Handler,
        kinds: Any,
        reads: bool = True,
    ) -> None:
        def closed(error: TensorferryError) -> None:
            self._interrupt()
            on_close(self)
            handler.on_lost(self, error)

        self.address = address
        self.info = info
        self.last_selection: Selection | None = None  # Of the latest Announce between us.
        self._reactor = reactor
        on_message = functools.partial(handler.on_message, self)
        self.channel = Channel(reactor, wire, kinds, on_message, closed, reads=reads)

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        try:
            self._reactor.spawn(name, work)
        except Unavailable as error:
            self.channel.close(error)
            raise

    def _interrupt(self) -> None:
        """Make the thread that moves its payloads end."""
        raise NotImplementedError


def send_if_reached(message: Message, peer: Peer | TensorferryError) -> None:
    if isinstance(peer, Peer):
        peer.channel.send(message)
