"""An endpoint's connections: it listens, dials, and turns each new wire into a peer."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tensorferry.errors import Aborted, Corrupt, PeerLost, TensorferryError, Unavailable
from tensorferry.handoff.messages import Hello
from tensorferry.handoff.peer import Handler, Peer, PeerInfo, Target
from tensorferry.handoff.ranks import Rank
from tensorferry.handoff.receive.producer import Producer
from tensorferry.handoff.receive.receiver import Receiver
from tensorferry.handoff.ring import share_ring
from tensorferry.handoff.send.consumer import Consumer
from tensorferry.net.address import is_path, join, split
from tensorferry.net.auth import Token
from tensorferry.net.listener import Listener
from tensorferry.net.reactor import Reactor
from tensorferry.net.streams import tcp_streams
from tensorferry.net.wire import Wire
from tensorferry.tensors.shard import Shard
from tensorferry.transfer.ends import Reader, Source
from tensorferry.transfer.rdma.nics import NicOptions
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.transports.rdma import Rdma


class Contents(NamedTuple):
    """What an endpoint holds, and how it tells which peers can exchange that with it."""

    rank: Rank
    shards: list[Shard]  # All are paged, those of one table alike, and a layer has one table.
    tables: int  # Of a request. A rank may have no shard of some.
    model: str | None
    geometry: msgspec.Raw
    check_peer: Callable[[Hello], PeerInfo]  # Raises if the two cannot.


class NetworkSettings(NamedTuple):
    token: Token
    listen: str
    advertise: str | None
    transport: str | None
    nic_options: NicOptions

    def on_a_free_port(self) -> "NetworkSettings":
        """For a forked child, since its parent still has the address."""
        if is_path(self.listen):
            return self._replace(listen="127.0.0.1:0", advertise=None)
        # A host alone holds for any port. A whole address leads to the parent.
        is_host = self.advertise and not is_path(self.advertise) and not split(self.advertise)[1]
        listen = join(split(self.listen)[0], 0)
        return self._replace(listen=listen, advertise=self.advertise if is_host else None)


class Connections:
    """Made and used under the reactor's lock. Dialled connections are kept and shared."""

    def __init__(
        self,
        reactor: Reactor,
        settings: NetworkSettings,
        contents: Contents,
        regions: Regions,
        sender: Handler,
        receiver: Receiver,
    ) -> None:
        self._reactor = reactor
        self._transport, self._streams = settings.transport, tcp_streams()
        self._contents = contents
        self._regions = regions
        self._rdma = Rdma(settings.nic_options, regions)
        self._sender, self._receiver = sender, receiver
        self._peers: set[Peer] = set()
        self._dialled: dict[Target, Peer] = {}
        self._dialling: dict[Target, list[Callable[[Any], None]]] = {}
        self._may_dial = True
        self.no_dials = threading.Event()
        self.no_dials.set()
        self.listener = Listener(
            reactor, settings.token, [settings.listen], settings.advertise, self._answer
        )

    def reach(self, target: Target, then: Callable[[Any], None]) -> None:
        """Call `then` with the peer or an error, now if it is connected. Calls keep their order."""
        if peer := self._dialled.get(target):
            then(peer)
        elif target in self._dialling:
            self._dialling[target].append(then)
        elif not self._may_dial:
            then(Aborted("The endpoint was closed."))
        else:
            try:
                self._reactor.spawn("dial", lambda: self._dial(target))
            except Unavailable as error:
                return then(error)
            self._dialling[target] = [then]
            self.no_dials.clear()

    def stop_dialling(self) -> None:
        """Dials that have begun go on."""
        self._may_dial = False

    def close(self, error: TensorferryError) -> None:
        self.listener.close()
        for peer in list(self._peers):
            peer.channel.close(error)
        # Callbacks make cycles, which must not keep the memory until the next collection.
        self._regions, self._rdma = Regions([]), Rdma()

    def _hello(self, sends: bool) -> Hello:
        return Hello(sends, self.listener.address, self._contents.model, self._contents.geometry)

    def _dial(self, target: Target) -> None:
        local, sends = self._transport != "tcp", target.incarnation is None
        try:
            with self.listener.dial(target.address, local, target.incarnation) as wire:
                wire.send(self._hello(sends))
                if (theirs := wire.receive(Hello)).sends == sends:
                    raise Corrupt("Both sides of a connection want the same role.")
                self._meet(wire, theirs, target)
        except Exception as cause:  # noqa: BLE001 - Whatever it is, callers are waiting to hear.
            error = cause
            if not isinstance(cause, TensorferryError):
                error = PeerLost(f"Cannot connect to {target.address}: {cause!r}.")
            with self._reactor.lock:
                self._finish_dial(target, error.with_traceback(None))

    def _answer(self, wire: Wire) -> None:
        theirs = wire.receive(Hello)
        wire.peer = theirs.address
        wire.send(self._hello(sends=not theirs.sends))
        self._meet(wire, theirs, None)

    def _meet(self, wire: Wire, theirs: Hello, target: Target | None) -> None:
        """Choosing a transport blocks on the wire, so it comes before the lock is taken."""
        info, regions = self._contents.check_peer(theirs), self._regions
        reader = source = None
        if info.serves and theirs.sends:
            reader = Reader(wire, self._transport, self._rdma, regions.device, self._streams)
        elif info.serves:
            source = Source(wire, regions, self._transport, self._rdma)
        common = self._reactor, wire, theirs.address, info, functools.partial(self._forget, target)
        with contextlib.ExitStack() as on_failure:
            if end := reader or source:
                on_failure.callback(end.close)
            ring = share_ring(wire, end)
            with self._reactor.lock:
                if self._reactor.stopped:
                    raise Aborted("The endpoint was closed.")
                receiver, shards = self._receiver, self._contents.shards
                peer = (
                    Producer(*common, receiver, receiver.dispatcher, reader, ring, shards, regions)
                    if theirs.sends
                    else Consumer(*common, self._sender, source, ring)
                )
                on_failure.pop_all()
                self._peers.add(peer)
                if target:
                    self._dialled[target] = peer
                    self._finish_dial(target, peer)

    def _forget(self, target: Target | None, peer: Peer) -> None:
        self._peers.discard(peer)
        if target:
            self._dialled.pop(target, None)

    def _finish_dial(self, target: Target, outcome: object) -> None:
        for then in self._dialling.pop(target, ()):
            then(outcome)
        if not self._dialling:
            self.no_dials.set()
