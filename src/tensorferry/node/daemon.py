"""The daemon: a store and its queues behind its listeners, from start to a clean stop.

`assemble` makes every part. A request goes from the Gateway through the Router to a service's
handler, which works on the Contents, and has Calls answer it.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn

from tensorferry.net.address import is_path
from tensorferry.net.auth import Token
from tensorferry.net.channel import Channel
from tensorferry.net.listener import Listener
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Wire
from tensorferry.node.arena import Arena
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import Server
from tensorferry.node.cluster.fetcher import Fetcher
from tensorferry.node.cluster.inventory import Inventory
from tensorferry.node.cluster.maintenance import MaintenanceService
from tensorferry.node.cluster.member import Member
from tensorferry.node.cluster.outbox import Outbox
from tensorferry.node.cluster.quick_reads import QuickReads
from tensorferry.node.cluster.reads import Reads
from tensorferry.node.cluster.repairs import Repairs
from tensorferry.node.cluster.replaced import ReplacedValues
from tensorferry.node.cluster.service import ClusterStoreService
from tensorferry.node.cluster.staging import StagingService
from tensorferry.node.cluster.stats import ClusterStatsService
from tensorferry.node.cluster.watchers import Watchers
from tensorferry.node.contents import Contents
from tensorferry.node.disk import Disk
from tensorferry.node.eviction import Blocks
from tensorferry.node.gateway import Gateway
from tensorferry.node.loans import Lender
from tensorferry.node.native_service import NativeStoreService
from tensorferry.node.pins import PinTables
from tensorferry.node.queues.cluster import ClusterQueueService
from tensorferry.node.queues.journal import Journal
from tensorferry.node.queues.service import QueueService
from tensorferry.node.queues.state import QueueState
from tensorferry.node.queues.waiting import WaitingCalls
from tensorferry.node.router import Router, Service
from tensorferry.node.service import StoreService
from tensorferry.node.stats import StatsService
from tensorferry.node.tier import Tier


class Parts(NamedTuple):
    gateway: Gateway
    contents: Contents
    stats: StatsService | ClusterStatsService
    member: Member | None


def assemble(
    reactor: Reactor, capacity: int, disk: Disk | None, cluster: tuple[Server, Token] | None
) -> Parts:
    """Under the reactor's lock. Each part knows only those that were made before it."""
    queues: dict[str, QueueState] = {}
    channels: set[Channel] = set()
    pins = PinTables(reactor)
    arena = Arena(capacity, pins.offsets)
    blocks = Blocks(clustered=bool(cluster))

    # A node that is alone leaves these two empty.
    outbox, replaced = Outbox(reactor), ReplacedValues(reactor, arena)
    on_drop = outbox.add_changed if cluster else lambda _: None

    journal = Journal(disk, queues) if disk else None
    tier = Tier(reactor, arena, blocks, disk, journal, on_drop) if disk and journal else None
    calls = Calls(reactor, arena, tier)
    lender = Lender(calls, arena)
    waiting = WaitingCalls(reactor, calls)
    contents = Contents(
        reactor,
        arena,
        tier,
        blocks,
        on_drop=on_drop,
        on_room=waiting.on_room,
        on_pressure=replaced.release_all,
    )
    if tier and journal:
        contents.remove(journal.restore(tier.stored))

    others: list[Service] = []
    store: StoreService
    queue_service: QueueService
    stats: StatsService | ClusterStatsService
    if cluster:
        server, token = cluster
        inventory, watchers = Inventory(contents, replaced, outbox), Watchers()
        fetcher = Fetcher(reactor, contents, outbox, token)
        member = Member(reactor, server, contents, inventory, outbox, watchers, fetcher, queues)
        reads = Reads(reactor, calls, contents, lender, member, fetcher, watchers)
        quick = QuickReads(reactor, calls, contents, lender, member, fetcher, reads)
        store = ClusterStoreService(
            reactor, calls, contents, lender, member, reads, quick, replaced
        )
        queue_service = ClusterQueueService(
            reactor, calls, contents, queues, waiting, Router(calls, [store]), member
        )
        local_stats = StatsService(contents, pins, lender, store, queues, channels)
        repairs = Repairs(reactor, calls, contents, member, outbox)
        stats = ClusterStatsService(calls, local_stats, member, fetcher, repairs)
        others += (
            StagingService(reactor, calls, contents, member),
            MaintenanceService(calls, contents, member),
        )
    else:
        member = None
        store = NativeStoreService(reactor, calls, contents, lender)
        queue_service = QueueService(
            reactor, calls, contents, queues, waiting, Router(calls, [store]), contents.remove
        )
        stats = StatsService(contents, pins, lender, store, queues, channels)

    router = Router(calls, [store, queue_service, stats, *others])
    gateway = Gateway(
        reactor, arena, pins, calls, router, channels, has_disk=bool(disk), clustered=bool(cluster)
    )
    return Parts(gateway, contents, stats, member)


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
        flush_every: float | None = None,
    ) -> None:
        _raise_descriptor_limit()
        server = Server(directory) if directory is not None else None
        if server:
            listen = sorted(listen, key=is_path)  # The first is the one that other nodes are given.
            if is_path(advertise or listen[0]) or is_path(listen[0]):
                raise ValueError("A node of a cluster must listen on, and advertise, a host:port.")
        disk = Disk(folder, disk_capacity, clustered=bool(server)) if folder else None
        self._reactor = Reactor()
        capacity -= capacity % 64
        with self._reactor.lock:
            parts = assemble(self._reactor, capacity, disk, (server, token) if server else None)
            self._gateway, self._contents, self._stats, self._member = parts
            arena = self._contents.arena
            if allocate_now:
                arena.grow(capacity)
            if flush_every and self._contents.tier:
                self._contents.tier.flush_every(flush_every)
            self._listener = Listener(self._reactor, token, listen, advertise, self._welcome)
            arena.index.come_alive()
        self.address = self._listener.address

    def join(self) -> None:
        """Join its cluster, if it has one. Until then, calls that need the directory fail."""
        if self._member:
            self._member.start(self.address)

    def stats(self) -> dict[str, Any]:
        with self._reactor.lock:
            return self._stats.collect()

    def stop(self) -> None:
        """Take no more changes, and flush those that were made."""
        flushed: Future[Exception | None] = Future()
        with self._reactor.lock:
            self._listener.close()
            self._gateway.disconnect_all()
        if self._member:
            self._member.leave()
        with self._reactor.lock:
            if not (tier := self._contents.tier):
                return
            tier.submit(tier.close, flushed.set_result)
        if error := flushed.result():
            raise error

    def _welcome(self, wire: Wire) -> None:
        with self._reactor.lock:  # The first caller may be ahead of the constructor.
            incarnation = self._listener.incarnation
        self._gateway.welcome(wire, incarnation)


class StopRequest:
    """SIGTERM and SIGINT, as something to wait for."""

    def __init__(self) -> None:
        self.socket, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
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


def _raise_descriptor_limit() -> None:
    """Each client takes a few descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
