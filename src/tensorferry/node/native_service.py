"""The store of a node that is in no cluster: native code answers small writes and deletes.

It runs on the reactor's thread in place of the epoll, and leaves the rest to the usual handlers.
"""

from tensorferry import _native
from tensorferry.net.channel import Channel
from tensorferry.net.reactor import Reactor, log
from tensorferry.node.calls import Calls
from tensorferry.node.contents import Contents
from tensorferry.node.loans import Lender
from tensorferry.node.owners import Call, Owner, ReplyChannel
from tensorferry.node.service import StoreService
from tensorferry.store import protocol

_Events = list[tuple[int, int]]


class NativeStoreService(StoreService):
    """A local connection is served natively from its second Put or Delete on."""

    def __init__(self, reactor: Reactor, calls: Calls, contents: Contents, lender: Lender) -> None:
        super().__init__(reactor, calls, contents, lender)
        self._epoll = epoll = reactor.epoll
        self._server = _native.ChangeServer(self._arena.index, epoll.fileno(), reactor.lock.raw)
        self._sockets: dict[ReplyChannel, int] = {}
        self._clients: dict[int, tuple[bytearray, bytearray, Owner]] = {}
        reactor.poll = self._poll

    def written(self) -> tuple[int, int]:
        writes, nbytes = super().written()
        return writes + self._server.writes, nbytes + self._server.written_bytes

    def on_disconnect(self, channel: ReplyChannel) -> None:
        if (socket := self._sockets.pop(channel, None)) is not None:
            del self._clients[socket]

    def _put(self, call: Call, request: protocol.Put) -> None:
        self._admit(call)
        super()._put(call, request)

    def _delete(self, call: Call, request: protocol.Delete) -> protocol.Reply:
        self._admit(call)
        return super()._delete(call, request)

    def _admit(self, call: Call) -> None:
        if (channel := call.channel) not in self._sockets and isinstance(channel, Channel):
            stream = channel.stream
            if stream.wire.is_local:
                socket = self._sockets[channel] = stream.wire.socket.fileno()
                self._clients[socket] = stream.inbox.rest, stream.backlog, call.owner

    def _poll(self, seconds: float | None, limit: int) -> _Events:
        if not self._clients:
            return self._epoll.poll(seconds, limit)
        # This needs no lock: without a disk, only this thread makes either of them true.
        every_put = bool(self._waiting) or self._contents.tracks_keys
        try:
            return self._server.poll(
                seconds, self._clients, self._on_put, every_put, self._contents.was_removed
            )
        except Exception:  # noqa: BLE001 - Every client depends on this thread.
            log.exception("A request hit an unexpected error.")
            return self._epoll.poll(0, limit)

    def _on_put(self, keys: list[str], expires: int, cache: bool) -> None:
        self._contents.was_set(keys, expires, cache)
        self._wake(keys)
