"""How the node takes in clients: shared memory for local ones, and streams for the rest."""

import functools
import itertools
from collections.abc import Callable

from tensorferry import _native
from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.net.channel import Channel
from tensorferry.net.reactor import Reactor, log
from tensorferry.net.wire import Wire
from tensorferry.node.arena import Arena
from tensorferry.node.calls import Calls
from tensorferry.node.owners import Owner
from tensorferry.node.pins import PinTables
from tensorferry.node.router import Router
from tensorferry.store import protocol
from tensorferry.transfer.ends import Source
from tensorferry.transfer.holds import HoldTable
from tensorferry.transfer.regions import locate
from tensorferry.transfer.transports.base import Server
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.transports.tcp import tune_for_payload


class Gateway:
    """`welcome` blocks, without the reactor's lock. It keeps `channels` up to date."""

    def __init__(
        self,
        reactor: Reactor,
        arena: Arena,
        pins: PinTables,
        calls: Calls,
        router: Router,
        channels: set[Channel],
        *,
        has_disk: bool,
        clustered: bool,
    ) -> None:
        self._reactor, self._arena, self._pins = reactor, arena, pins
        self._calls, self._router, self._channels = calls, router, channels
        self._has_disk, self._clustered = has_disk, clustered
        self._sessions: dict[int, Owner] = {}
        self._rdma = Rdma()
        self._numbers = itertools.count()

    def welcome(self, wire: Wire, incarnation: bytes) -> None:
        attach = wire.receive(protocol.Attach)
        number = next(self._numbers) if attach.session is None else attach.session
        capacity, has_disk, clustered = self._arena.capacity, self._has_disk, self._clustered
        wire.send(protocol.Attached(incarnation, number, capacity, has_disk, clustered))
        if not (attach.local and wire.is_local):
            return self._welcome_remote(wire, attach.downloads)
        if attach.session is None:
            self._share_memory(wire, number, attach.pid)
        with self._reactor.lock:
            if number not in self._sessions:
                raise PeerLost("The client's session has ended.")
            self._open(wire, self._sessions[number], [0], lambda: None)

    def disconnect_all(self) -> None:
        for channel in list(self._channels):
            channel.close(PeerLost("The node is stopping."))

    def _share_memory(self, wire: Wire, number: int, pid: int) -> None:
        wire.send_fds([self._arena.data.fd, self._arena.index_memory.fd])
        fds = wire.receive_fds(2)
        with self._reactor.lock:
            self._pins.add(fds, pid, lambda: self._calls.end_owner(self._sessions.pop(number)))
            self._sessions[number] = Owner()

    def _welcome_remote(self, wire: Wire, downloads: int) -> None:
        owner = Owner()
        regions, _ = locate([self._arena.data.memory])
        # Registering an arena that has yet to grow would allocate all of it.
        demand = None if self._arena.backed == self._arena.capacity else "tcp"
        holds: list[tuple[HoldTable, int]] = []
        ends: list[Server | Wire] = []
        # Each has a name and its work, which closes that end when it returns.
        unstarted: list[tuple[str, Callable[[], None], Server | Wire]] = []

        def closed() -> None:
            for table, hold in holds:
                table.revoke(hold)
            self._calls.end_owner(owner)
            for end in ends:
                end.interrupt()

        try:
            for _ in range(downloads or 1):
                source = Source(wire, regions, demand, self._rdma)
                if not (server := source.server):
                    raise PeerLost("The client chose no stream.")
                unstarted.append(("serve", server.serve, server))
                # A stream's one hold covers all of the connection's loans, which end when it does.
                holds.append((source.holds, source.holds.take()))
            if not downloads:
                uploads = wire.sibling()
                unstarted.append(("upload", lambda: self._take_uploads(uploads, owner), uploads))
                tune_for_payload(uploads)
            with self._reactor.lock:
                while unstarted:
                    self._reactor.spawn(*unstarted[-1][:2])
                    ends.append(unstarted.pop()[2])
                self._open(wire, owner, [hold for _, hold in holds], closed)
        except BaseException:
            for end in ends:
                end.interrupt()
            for _, _, end in unstarted:
                end.close()
            raise

    def _open(
        self, wire: Wire, owner: Owner, holds: list[int], on_close: Callable[[], None]
    ) -> None:
        def closed(_: TensorferryError) -> None:
            self._channels.discard(channel)
            self._router.on_disconnect(owner, channel)
            on_close()

        def on_request(request: protocol.Request) -> None:
            self._router.on_request(owner, channel, request)

        def on_drain() -> None:
            self._calls.on_drain(channel)

        kinds = self._router.request_types
        channel = Channel(self._reactor, wire, kinds, on_request, closed, on_drain=on_drain)
        self._channels.add(channel)
        for hold in holds:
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
