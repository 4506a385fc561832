"""`tcp`: the reader asks for pieces, and they stream from one pool straight into the other.

Payloads have a connection of their own, so an abort never waits behind them.
"""

import contextlib
import ipaddress
import socket

from tensorferry._native import Gate, Walk, fence
from tensorferry.errors import CudaError, TensorferryError
from tensorferry.net.reactor import log
from tensorferry.net.wire import Message, Wire
from tensorferry.transfer import windows
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.regions import Place, Regions
from tensorferry.transfer.transports.base import End, PeerRegion, Puller, Server, Words


class Read(Message, frozen=True):
    """Answered by the bare bytes of the pieces, and then of the trailer, read after them."""

    pieces: list[Pieces]
    trailer: tuple[Pieces, ...] = ()


class Tcp:
    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> None:
        return None

    def serve(self, wire: Wire, regions: Regions) -> Server:
        return _TcpServer(wire.sibling(), regions)

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        data_wire = wire.sibling()
        data_wire.watch_liveness()  # The reader may have no other connection that is watched.
        return _TcpPuller(data_wire)


def tune_for_payload(wire: Wire) -> None:
    """Nothing is congested on loopback, and BBR's pacing costs a fifth of the speed there."""
    with contextlib.suppress(OSError):
        if not wire.is_local and ipaddress.ip_address(wire.socket.getpeername()[0]).is_loopback:
            wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class _DataConnection(End):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        tune_for_payload(wire)

    def interrupt(self) -> None:
        self._wire.interrupt()

    def close(self) -> None:
        self._wire.close()


class _TcpServer(_DataConnection, Server):
    def __init__(self, wire: Wire, regions: Regions) -> None:
        super().__init__(wire)
        self._regions = regions

    def serve(self) -> None:
        try:
            while True:
                read = self._wire.receive(Read)
                for source in map(self._regions.resolve, (read.pieces, read.trailer)):
                    windows.drain(source, lambda window, _: self._wire.send_payload(window))
                    fence()
        except CudaError as error:
            log.error("Cannot stream to %s: %s", self._wire.peer, error)
        except (TensorferryError, OSError, ValueError, TypeError) as error:
            log.debug("Stopped streaming to %s: %s", self._wire.peer, error)
        finally:
            self.close()


class _TcpPuller(_DataConnection, Puller):
    def pull(self, source: list[Pieces], destination: Place, gate: Gate, *trailer: Pieces) -> None:
        self._wire.send(Read(source, trailer))
        windows.fill(destination, gate, lambda window, _: self._wire.receive_payload(window, gate))

    def pull_then(
        self, source: list[Pieces], destination: Place, gate: Gate, words: Words
    ) -> bytearray:
        self.pull(source, destination, gate, words.pieces())  # One round trip for both.
        seen = bytearray(8 * len(words.offsets))
        self._wire.receive_payload(Walk.over([seen]), gate)
        return seen
