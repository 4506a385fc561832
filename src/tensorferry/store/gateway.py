"""How the node takes in clients: shared memory for local ones, and streams for the rest."""

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from tensorferry import _native
from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.store import protocol
from tensorferry.store.arena import Arena
from tensorferry.store.contents import Contents
from tensorferry.store.disk import Disk
from tensorferry.store.owners import Owner
from tensorferry.store.pins import PinTables
from tensorferry.store.service import Service
from tensorferry.transfer.channel import Channel
from tensorferry.transfer.reactor import Reactor, log
from tensorferry.transfer.regions import locate
from tensorferry.transfer.session import Source
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.transports.tcp import tune_for_payload
from tensorferry.transfer.wire import Wire


class Gateway:
    """Made under the reactor's lock, which `stats` needs too. `welcome` blocks, without it."""

    def __init__(
        self,
        reactor: Reactor,
        capacity: int,
        disk: Disk | None,
        more_stats: Callable[[], dict[str, Any]],
        make_service: Callable[..., Service] = Service,
    ) -> None:
        self._reactor = reactor
        self._pins = PinTables(reactor)
        self._arena = Arena(capacity, self._pins.offsets)
        self.contents = Contents(reactor, self._arena, disk)
        self.service = make_service(reactor, self.contents, lambda: self.stats() | more_stats())
        self._sessions: dict[int, Owner] = {}
        self._rdma = Rdma()
        self._numbers = itertools.count()
        self._channels: set[Channel] = set()

    def welcome(self, wire: Wire, incarnation: bytes) -> None:
        attach = wire.receive(protocol.Attach)
        number = next(self._numbers) if attach.session is None else attach.session
        has_disk = self.contents.tier is not None
        capacity, clustered = self._arena.capacity, self.service.clustered
        wire.send(protocol.Attached(incarnation, number, capacity, has_disk, clustered))
        if not (attach.local and wire.is_local):
            return self._welcome_remote(wire)
        if attach.session is None:
            self._share_memory(wire, number, attach.pid)
        with self._reactor.lock:
            if number not in self._sessions:
                raise PeerLost("The client's session has ended.")
            self._open(wire, self._sessions[number], 0, lambda: None)

    def disconnect_all(self) -> None:
        for channel in list(self._channels):
            channel.close(PeerLost("The node is stopping."))

    def stats(self) -> dict[str, Any]:
        pinned: dict[int, int] = {}
        clients: dict[int, Counter[str]] = {}
        for table in self._pins.tables:
            pins = dict(table.pins().tolist())
            pinned |= pins
            clients.setdefault(table.pid, Counter()).update(
                pins=len(pins), pinned=sum(pins.values())
            )
        counters, (reads, read_bytes) = self.service.counters, self._pins.reads()
        return self.contents.stats() | {
            "pinned": sum(pinned.values()),
            "reads": counters["reads"] + reads,
            "read_bytes": counters["read_bytes"] + read_bytes,
            "writes": counters["writes"],
            "written_bytes": counters["written_bytes"],
            "connections": len(self._channels),
            "clients": [{"pid": pid, **held} for pid, held in sorted(clients.items())],
        }

    def _share_memory(self, wire: Wire, number: int, pid: int) -> None:
        wire.send_fds([self._arena.data.fd, self._arena.index.fd])
        fds = wire.receive_fds(2)
        with self._reactor.lock:
            self._pins.add(fds, pid, lambda: self.service.on_end(self._sessions.pop(number)))
            self._sessions[number] = Owner()

    def _welcome_remote(self, wire: Wire) -> None:
        owner = Owner()
        regions, _ = locate([self._arena.data.memory])
        with contextlib.ExitStack() as on_failure:
            # Registering an arena that has yet to grow would allocate all of it.
            demand = None if self._arena.backed == self._arena.capacity else "tcp"
            source = Source(wire, regions, demand, self._rdma)
            if not (server := source.server):
                raise PeerLost("The client chose no stream.")
            on_failure.callback(server.close)
            uploads = on_failure.enter_context(contextlib.closing(wire.lane()))
            tune_for_payload(uploads)
            # One hold covers all of the connection's loans, which end when it does.
            hold = source.holds.take()

            def closed() -> None:
                source.holds.revoke(hold)
                self.service.on_end(owner)
                server.interrupt()
                uploads.interrupt()

            with self._reactor.lock:
                self._reactor.spawn("serve", server.serve)
                self._reactor.spawn("upload", lambda: self._take_uploads(uploads, owner))
                self._open(wire, owner, hold, closed)
            on_failure.pop_all()

    def _open(self, wire: Wire, owner: Owner, hold: int, on_close: Callable[[], None]) -> None:
        def closed(_: TensorferryError) -> None:
            self._channels.discard(channel)
            self.service.on_disconnect(owner, channel)
            on_close()

        def on_request(request: protocol.Request) -> None:
            self.service.on_request(owner, channel, request)

        kinds = functools.reduce(operator.or_, self.service.handlers, protocol.Release)
        channel = Channel(self._reactor, wire, kinds, on_request, closed)
        self._channels.add(channel)
        channel.send(protocol.Ready(hold))

    def _take_uploads(self, wire: Wire, owner: Owner) -> None:
        extents = functools.partial(_native.Walk.extents, self._arena.data.memory)
        try:
            while True:
                number = wire.receive(protocol.Upload).id
                with self._reactor.lock:
                    reserved = owner.reserved.get(number)
                    if reserved is None:
                        return
                    destination = extents(reserved.reservation.offsets, reserved.sizes)
                wire.receive_payload(destination, reserved.gate)
                wire.send(protocol.Reply(number))
        except (TensorferryError, OSError) as error:
            log.debug("Stopped taking uploads from %s: %s", wire.peer, error)
        finally:
            wire.close()
