"""A running endpoint: its listener, its connections, and the two roles that use them."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorferry.errors import Aborted, PeerLost, TensorferryError, Unavailable
from tensorferry.kv.memory import Memory
from tensorferry.kv.messages import Hello
from tensorferry.kv.peer import Consumer, Local, Producer, check_hello
from tensorferry.kv.receiver import Receiver
from tensorferry.kv.sender import Sender
from tensorferry.kv.tickets import Ticket
from tensorferry.transfer.address import is_path
from tensorferry.transfer.auth import Token
from tensorferry.transfer.network import Network
from tensorferry.transfer.rdma.nics import Wishes
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.wire import Wire

_CLOSE_SECONDS = 1


class Settings(NamedTuple):
    memory: Memory
    token: Token
    listen: str
    advertise: str | None
    model: str | None
    transport: str | None
    wishes: Wishes

    def elsewhere(self) -> "Settings":
        """The same, on a free port of the same interface."""
        host = "127.0.0.1" if is_path(self.listen) else self.listen.rpartition(":")[0]
        return self._replace(listen=f"{host}:0", advertise=None)


class Target(NamedTuple):
    """A consumer is whoever is at its address; a producer is the one that made a ticket."""

    address: str
    incarnation: bytes | None = None


class Switchboard:
    """Dialled connections are kept and shared. Methods need `reactor.lock`, except to close."""

    def __init__(self, settings: Settings) -> None:
        self.pid = os.getpid()
        self.reactor = Reactor()
        rdma = Rdma(settings.wishes, settings.memory.regions)
        self._local = Local(self.reactor, settings.memory, settings.model, settings.transport, rdma)
        self.sender = Sender(self.reactor)
        layout, device = settings.memory.geometry.layout, settings.memory.regions.device
        self.receiver = Receiver(self.reactor, layout, device, self._reach_issuer)
        self.closed = False
        self._peers: set[Consumer | Producer] = set()
        self._dialled: dict[Target, Consumer | Producer] = {}
        self._dialling: dict[Target, list[Callable[[Any], None]]] = {}
        self._no_dials = threading.Event()
        self._no_dials.set()
        try:
            with self.reactor.lock:  # A caller may arrive at once, and needs the address.
                self._network = Network(
                    self.reactor,
                    settings.token,
                    [settings.listen],
                    settings.advertise,
                    self._answer,
                )
        except BaseException:
            self.reactor.stop()
            raise
        self.address = self._network.address
        self.issuer = Ticket(
            self.address, self._network.incarnation, layout.tp_size, layout.tp_rank
        )

    def reach(self, target: Target, then: Callable[[Any], None]) -> None:
        """Call `then` with the peer or an error, now if it is connected. Calls keep their order."""
        if peer := self._dialled.get(target):
            then(peer)
        elif target in self._dialling:
            self._dialling[target].append(then)
        elif self.closed:
            then(Aborted("The endpoint was closed."))
        else:
            try:
                self.reactor.spawn("dial", lambda: self._dial(target))
            except Unavailable as error:
                return then(error)
            self._dialling[target] = [then]
            self._no_dials.clear()

    @property
    def memory(self) -> Memory:
        return self._local.memory

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("This endpoint is closed.")

    def close_soon(self) -> None:
        """For a finalizer, which may run on any thread, even one that holds the lock."""
        if self.pid == os.getpid():
            self.reactor.post(lambda: self._shut_down(Aborted("The endpoint was closed.")))

    def close(self) -> None:
        if self.pid != os.getpid():  # A forked child leaves its parent's endpoint alone.
            return
        if self.reactor.lock.held():  # A signal handler has interrupted one of our own calls.
            return self.close_soon()
        error = Aborted("The endpoint was closed.")
        with self.reactor.lock:
            self._end_jobs(error)
        self._no_dials.wait(_CLOSE_SECONDS)  # Releases and aborts may be waiting to leave.
        with self.reactor.lock:
            self._shut_down(error)
        self.reactor.join(_CLOSE_SECONDS)

    def _end_jobs(self, error: TensorferryError) -> None:
        self.closed = True
        self.sender.close(error)
        self.receiver.close(error)

    def _shut_down(self, error: TensorferryError) -> None:
        if not self.reactor.stopped:
            self._end_jobs(error)
            self._network.close()
            for peer in list(self._peers):
                peer.channel.close(error)
            self.reactor.stop()
            # Callbacks make cycles, which must not keep the cache until the next collection.
            self._local = self._local._replace(memory=self._local.memory.emptied(), rdma=Rdma())

    def _reach_issuer(self, ticket: Ticket, then: Callable[[Any], None]) -> None:
        self.reach(Target(ticket.address, ticket.incarnation), then)

    def _hello(self, sends: bool) -> Hello:
        return Hello(sends, self._network.address, self._local.model, self._local.memory.geometry)

    def _dial(self, target: Target) -> None:
        local = self._local.transport != "tcp"
        try:
            with self._network.dial(target.address, local, target.incarnation) as wire:
                wire.send(ours := self._hello(sends=target.incarnation is None))
                self._meet(wire, ours, wire.receive(Hello), target)
        except Exception as cause:  # noqa: BLE001 - Whatever it is, callers are waiting to hear.
            error = cause
            if not isinstance(cause, TensorferryError):
                error = PeerLost(f"Cannot connect to {target.address}: {cause!r}.")
            with self.reactor.lock:
                self._finish_dial(target, error.with_traceback(None))

    def _answer(self, wire: Wire) -> None:
        theirs = wire.receive(Hello)
        wire.peer = theirs.address
        wire.send(ours := self._hello(sends=not theirs.sends))
        self._meet(wire, ours, theirs, None)

    def _meet(self, wire: Wire, ours: Hello, theirs: Hello, target: Target | None) -> None:
        check_hello(ours, theirs)
        peer = (Consumer if ours.sends else Producer)(self._local, wire, theirs)

        def forget() -> None:
            self._peers.discard(peer)
            if target:
                self._dialled.pop(target, None)

        with self.reactor.lock:
            if self.reactor.stopped:
                peer.discard()
                raise Aborted("The endpoint was closed.")
            self._peers.add(peer)
            if isinstance(peer, Consumer):
                peer.start(self.sender, forget)
            else:
                peer.start(self.receiver, forget)
            if target:
                self._dialled[target] = peer
                self._finish_dial(target, peer)

    def _finish_dial(self, target: Target, outcome: object) -> None:
        for then in self._dialling.pop(target, ()):
            then(outcome)
        if not self._dialling:
            self._no_dials.set()
