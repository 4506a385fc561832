"""The daemon: a store and its queues behind its listeners, from start to a clean stop."""

import contextlib
import functools
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

from tensorferry.capacity import available_memory
from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.queue.homes import ClusterQueueService
from tensorferry.queue.service import QueueService
from tensorferry.store.cluster.directory import Server
from tensorferry.store.cluster.service import ClusterService
from tensorferry.store.disk import Disk
from tensorferry.store.embedded import Start, Started, Stopped
from tensorferry.store.gateway import Gateway
from tensorferry.store.service import Service
from tensorferry.transfer.address import is_path
from tensorferry.transfer.auth import Token
from tensorferry.transfer.network import Network
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.wire import Refusal, Wire


class Node:
    """Make it on the main thread, and end the process with `leave`.

    Clients tell that it is alive by a lock which that thread holds until the kernel takes it away.
    """

    def __init__(
        self,
        token: Token,
        listen: Sequence[str],
        advertise: str | None,
        capacity: int,
        folder: str | None,
        disk_capacity: int | None,
        *,
        allocate_now: bool,
        directory: str | None = None,
    ) -> None:
        _raise_descriptor_limit()
        server = Server(directory) if directory is not None else None
        if server:
            listen = sorted(listen, key=is_path)  # The first is the one that other nodes are given.
            if is_path(advertise or listen[0]) or is_path(listen[0]):
                raise ValueError("A node of a cluster must listen on, and advertise, a host:port.")
        self._disk = Disk(folder, disk_capacity, clustered=bool(server)) if folder else None
        self._reactor = Reactor()
        capacity -= capacity % 64
        with self._reactor.lock:
            kind = functools.partial(ClusterService, server, token) if server else Service
            self._gateway = Gateway(self._reactor, capacity, self._disk, self._more_stats, kind)
            service, contents = self._gateway.service, self._gateway.contents
            self._cluster = service if isinstance(service, ClusterService) else None
            self._queues = (
                ClusterQueueService(self._reactor, self._cluster, contents)
                if self._cluster
                else QueueService(self._reactor, service, contents)
            )
            arena = contents.arena
            if allocate_now:
                arena.grow(capacity)
            self._network = Network(self._reactor, token, listen, advertise, self._welcome)
            arena.shelf.come_alive()
        self.address = self._network.address

    def join(self) -> None:
        """Join its cluster, if it has one. Until then, calls that need the directory fail."""
        if self._cluster:
            self._cluster.member.start(self.address)

    def stats(self) -> dict[str, Any]:
        with self._reactor.lock:
            return self._gateway.stats() | self._more_stats()

    def stop(self) -> None:
        """Take no more changes, and flush those that were made."""
        flushed: Future[Exception | None] = Future()
        with self._reactor.lock:
            self._network.close()
            self._gateway.disconnect_all()
        if self._cluster:
            self._cluster.member.leave()
        with self._reactor.lock:
            if not (tier := self._gateway.contents.tier):
                return
            tier.submit(tier.close, flushed.set_result)
        if error := flushed.result():
            raise error

    def _more_stats(self) -> dict[str, Any]:
        cluster = {"cluster": self._cluster.figures()} if self._cluster else {}
        return {"queues": self._queues.stats()} | cluster

    def _welcome(self, wire: Wire) -> None:
        with self._reactor.lock:  # The first caller may be ahead of the constructor.
            incarnation = self._network.incarnation
        self._gateway.welcome(wire, incarnation)


class StopRequest:
    """SIGTERM and SIGINT, as something to wait for."""

    def __init__(self) -> None:
        self.socket, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def wait(self, *others: socket.socket) -> None:
        select.select([self.socket, *others], [], [])


def leave(status: int) -> NoReturn:
    """Exit with the index still mapped, so that the kernel can mark the node as dead in it."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


def run_embedded() -> NoReturn:
    """The main function of an embedded node, whose owner is on standard input."""
    stop_request, owner = StopRequest(), Wire(socket.socket(fileno=0), "the store's owner")
    try:
        start = owner.receive(Start)
        node = Node(
            Token(start.token),
            [start.listen],
            None,
            available_memory()[0] // 2 if start.capacity is None else start.capacity,
            os.fsdecode(start.folder) if start.folder else None,
            start.disk_capacity,
            allocate_now=start.directory is not None,
            directory=start.directory,
        )
        node.join()
        owner.send(Started(node.address))
        stop_request.wait(owner.socket)
        node.stop()
        owner.send(Stopped())
    except PeerLost:
        pass
    except TensorferryError as error:
        try:
            owner.send(Refusal.of(error))
        except PeerLost:
            print(f"tensorferry: {error}", file=sys.stderr)
        leave(1)
    leave(0)


def _raise_descriptor_limit() -> None:
    """Each client takes a few descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
