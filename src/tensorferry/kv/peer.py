"""Another endpoint, once the two have met: a Consumer reads from us, a Producer sends to us."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from tensorferry.errors import Corrupt, LayoutMismatch, TensorferryError, Unavailable
from tensorferry.kv import messages
from tensorferry.kv.job import Job
from tensorferry.kv.layout import served_heads
from tensorferry.kv.memory import Memory
from tensorferry.kv.mover import Mover
from tensorferry.kv.reshard import Route, check_convertible, check_geometry
from tensorferry.kv.selection import Selection
from tensorferry.transfer.channel import Channel
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.session import Reader, Source
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.wire import Message, Wire

_P_contra = TypeVar("_P_contra", contravariant=True)


class Local(NamedTuple):
    """This endpoint, as it meets others."""

    reactor: Reactor
    memory: Memory
    model: str | None
    transport: str | None
    rdma: Rdma


class Role(Protocol[_P_contra]):
    """What deals with one kind of peer. Both calls come under the reactor's lock."""

    def on_message(self, peer: _P_contra, message: Any) -> None: ...

    def on_lost(self, peer: _P_contra, error: TensorferryError) -> None: ...


def check_hello(ours: messages.Hello, theirs: messages.Hello) -> None:
    """Both sides run this, and reach the same verdict."""
    sender, receiver = (ours, theirs) if ours.sends else (theirs, ours)
    if ours.sends == theirs.sends:
        raise Corrupt("Both sides of a connection want the same role.")
    check_geometry(theirs.geometry, theirs.address)
    if sender.model != receiver.model:
        raise LayoutMismatch(
            f"The sender's model is {sender.model!r}, but the receiver's is {receiver.model!r} "
            f"(peer at {theirs.address}). A KV cache is valid only for the weights that made it."
        )
    check_convertible(sender.geometry, receiver.geometry, theirs.address)


class Peer:
    """Making one blocks, on the wire. From `start` on, it is used under the reactor's lock."""

    channel: Channel

    def __init__(self, local: Local, wire: Wire, hello: messages.Hello) -> None:
        self.address = hello.address
        self.layout = hello.geometry.layout
        self.last_selection: Selection | None = None  # Of the latest Write between us.
        self._local = local
        self._wire = wire

    def _open(self, role: Role[Any], kinds: Any, on_close: Callable[[], None]) -> None:
        def closed(error: TensorferryError) -> None:
            self._interrupt()
            on_close()
            role.on_lost(self, error)

        on_message = functools.partial(role.on_message, self)
        self.channel = Channel(self._local.reactor, self._wire, kinds, on_message, closed)

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        try:
            self._local.reactor.spawn(name, work)
        except Unavailable as error:
            self.channel.close(error)
            self.discard()
            raise

    def discard(self) -> None:
        """In place of `start`."""
        raise NotImplementedError

    def _interrupt(self) -> None:
        raise NotImplementedError


def telling(message: Message) -> Callable[[Peer | TensorferryError], None]:
    """For `reach`: sends the message if the peer could be reached."""
    return lambda peer: peer.channel.send(message) if isinstance(peer, Peer) else None


class Holder(Job):
    """A job that has at most one hold on each consumer."""

    _held_back: list[tuple["Consumer", int, Callable[[], None]]] | None = None

    def hold_back(self) -> None:
        """A GPU is still writing the blocks, so no peer may hear of them until `go_ahead`."""
        self._held_back = []

    def go_ahead(self) -> None:
        waiting, self._held_back = self._held_back or [], None
        for peer, hold, tell in waiting:
            if hold in peer.holds:
                tell()

    def _once_ready(self, peer: "Consumer", hold: int, tell: Callable[[], None]) -> None:
        if self._held_back is None:
            tell()
        else:
            self._held_back.append((peer, hold, tell))

    def delivered(self, peer: "Consumer") -> None:
        raise NotImplementedError

    def declined(self, peer: "Consumer", error: TensorferryError) -> None:
        raise NotImplementedError


class Consumer(Peer):
    """`source` is None if we hold no heads for it; then only aborts and releases pass."""

    def __init__(self, local: Local, wire: Wire, hello: messages.Hello) -> None:
        super().__init__(local, wire, hello)
        self.holds: dict[int, Holder] = {}
        self.source: Source | None = None
        ours = local.memory.geometry.layout
        if served_heads(ours.tp_size, ours.tp_rank, self.layout):
            self.source = Source(wire, local.memory.regions, local.transport, local.rdma)

    def start(self, role: Role["Consumer"], on_close: Callable[[], None]) -> None:
        self._open(role, messages.FromReceiver, on_close)
        if self.source and (server := self.source.server):
            self._spawn("serve", server.serve)

    def discard(self) -> None:
        if self.source and self.source.server:
            self.source.server.close()

    def take(self, job: Holder) -> int:
        if self.source is None:
            raise Corrupt("The peer asked for heads that this rank does not serve.")
        hold = self.source.holds.take()
        self.holds[hold] = job
        return hold

    def revoke(self, hold: int) -> None:
        if self.source and self.holds.pop(hold, None):
            self.source.holds.revoke(hold)

    def _interrupt(self) -> None:
        if self.source and self.source.server:
            self.source.server.interrupt()


class Producer(Peer):
    """`mover` is None if it holds no heads for us."""

    def __init__(self, local: Local, wire: Wire, hello: messages.Hello) -> None:
        super().__init__(local, wire, hello)
        self.route = Route(hello.geometry, local.memory.geometry)
        self.mover: Mover | None = None
        device = local.memory.regions.device
        self._reader = None
        if self.route.heads:
            self._reader = Reader(wire, local.transport, local.rdma, device)

    def start(self, role: Role["Producer"], on_close: Callable[[], None]) -> None:
        self._open(role, messages.FromSender, on_close)
        if self._reader:
            reactor, regions = self._local.reactor, self._local.memory.regions
            self.mover = Mover(
                reactor, self.channel, self._reader, self.route, regions, self.address
            )
            self._spawn("move", self.mover.run)

    def discard(self) -> None:
        if self._reader:
            self._reader.close()

    def _interrupt(self) -> None:
        if self.mover:
            self.mover.interrupt()
