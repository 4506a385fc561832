"""A running endpoint. Its calls ready the caller's memory, take the lock, and start a job."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tensorferry.errors import Aborted, TensorferryError
from tensorferry.handoff.connections import Connections, Contents, NetworkSettings
from tensorferry.handoff.job import Report
from tensorferry.handoff.messages import Selection
from tensorferry.handoff.peer import Peer, Target
from tensorferry.handoff.receive.job import Receive
from tensorferry.handoff.receive.receiver import Receiver
from tensorferry.handoff.send.job import Send
from tensorferry.handoff.send.sender import RemoteWorker, Sender
from tensorferry.handoff.tickets import Ticket
from tensorferry.lifetime import Origin
from tensorferry.net.reactor import Reactor
from tensorferry.transfer.memory import Memory

_CLOSE_SECONDS = 1


class Endpoint:
    """Thread-safe. Its callers have checked the arguments. Only `connect` and `close` wait."""

    def __init__(self, memory: Memory, contents: Contents, settings: NetworkSettings) -> None:
        self._origin = Origin()
        self._closed = self._joined = False
        self._reactor = reactor = Reactor()
        try:
            self._sender = Sender(reactor, self._reach)
            self._receiver = Receiver(
                reactor, contents.shards, contents.tables, memory.regions, self._reach
            )
            with reactor.lock:
                self._connections = Connections(
                    reactor, settings, contents, memory.regions, self._sender, self._receiver
                )
        except BaseException:
            reactor.stop()
            raise
        self._memory = memory  # Not sooner: after a failure, this object lives on in a cycle.
        listener = self._connections.listener
        self.address = listener.address
        self.issuer = Ticket.issuer(self.address, listener.incarnation, contents.rank)

    def connect(self, addresses: Sequence[str]) -> RemoteWorker:
        targets = list(map(Target, addresses))
        outcomes: list[Future[Peer | TensorferryError]] = [Future() for _ in targets]
        with self._reactor.lock:
            for target, outcome in zip(targets, outcomes, strict=True):
                self._reach(target, outcome.set_result)
        ranks = []
        for target, outcome in zip(targets, outcomes, strict=True):
            if isinstance(peer := outcome.result(), TensorferryError):
                # `peer` itself would make a cycle with this frame, which keeps the endpoint open.
                raise copy.copy(peer) from peer.__cause__
            ranks.append((target, peer.info))
        return RemoteWorker(ranks)

    def write(
        self,
        worker: RemoteWorker,
        selection: Selection,
        layer: int | None,
        timeout: float | None,
        stream: object,
        owner: object,
    ) -> Future[Report]:
        """The future keeps `owner` alive."""
        after = self._memory.begin_read(selection.spans, stream, layer)
        with self._reactor.lock:
            self._check_open()
            return self._sender.write(worker, selection, layer, timeout, after, owner).future

    def offer(self, key: bytes, selection: Selection, ttl: float | None, stream: object) -> Send:
        after = self._memory.begin_read(selection.spans, stream)
        with self._reactor.lock:
            self._check_open()
            return self._sender.offer(key, selection, ttl, after)

    def abort(self, worker: RemoteWorker, request: str) -> None:
        with self._reactor.lock:
            self._sender.abort(worker, request)

    def abort_unfinished(self, worker: RemoteWorker) -> None:
        with self._reactor.lock:
            self._sender.abort_unfinished(worker)

    def expect(self, selection: Selection, stream: object) -> Receive:
        writing = self._memory.begin_write(stream)
        with self._reactor.lock:
            self._check_open()
            return self._receiver.expect(selection, writing)

    def fetch(
        self, needed: list[Ticket], unneeded: list[Ticket], selection: Selection, stream: object
    ) -> Receive:
        writing = self._memory.begin_write(stream)
        with self._reactor.lock:
            self._check_open()
            return self._receiver.fetch(needed, unneeded, selection, writing)

    def release(self, tickets: list[Ticket]) -> None:
        with self._reactor.lock:
            for ticket in tickets:
                self._receiver.release(ticket, None)

    def renew(self, tickets: list[Ticket]) -> None:
        with self._reactor.lock:
            for ticket in tickets:
                self._receiver.renew(ticket)

    def usable(self) -> bool:
        return self._origin.is_here()

    def close_soon(self) -> None:
        """For a finalizer, which may run on any thread, even one that holds the lock."""
        if self._origin.is_here():
            self._reactor.post(lambda: self._shut_down(Aborted("The endpoint was closed.")))

    def close(self) -> None:
        """A forked child leaves its parent's endpoint alone."""
        if self._joined or not self._origin.is_here():
            return
        if self._reactor.lock.held():  # A signal handler has interrupted one of our own calls.
            return self.close_soon()
        error = Aborted("The endpoint was closed.")
        with self._reactor.lock:
            self._end_jobs(error)
        self._connections.no_dials.wait(_CLOSE_SECONDS)  # Releases and aborts may wait for them.
        with self._reactor.lock:
            self._shut_down(error)
        self._reactor.join(_CLOSE_SECONDS)
        self._joined = True

    def _reach(self, target: Target, then: Callable[[Any], None]) -> None:
        self._connections.reach(target, then)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This endpoint is closed.")

    def _end_jobs(self, error: TensorferryError) -> None:
        self._closed = True
        self._connections.stop_dialling()
        self._sender.close(error)
        self._receiver.close(error)

    def _shut_down(self, error: TensorferryError) -> None:
        if not self._reactor.stopped:
            self._end_jobs(error)
            self._connections.close(error)
            self._receiver.dispatcher.close()
            self._reactor.stop()
            self._memory = Memory.empty()  # This object is in a cycle, and so may live on.
