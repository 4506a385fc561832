"""`tcp`: the reader asks for pieces, and they stream from one pool straight into the other.

Payloads have connections of their own, so an abort never waits behind them. A large read is cut
into a stripe for each. native/copy/tcp.cpp is both ends for host memory in the clear, and the code
here adds TLS and GPUs.
"""

import contextlib
import functools
import ipaddress
import socket

from tensorferry import _native
from tensorferry._native import Gate, Walk, fence
from tensorferry.errors import CudaError, Exhausted, TensorferryError
from tensorferry.limits import start_thread
from tensorferry.net.reactor import log
from tensorferry.net.wire import Message, Wire
from tensorferry.transfer import windows
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.regions import Place, Regions
from tensorferry.transfer.transports.base import End, PeerRegion, Puller, Server, Words


class Read(Message, frozen=True):
    """Answered by the bare bytes of the pieces, and then of the trailer, read after them.

    With `nbytes`, only that many of the pieces' bytes are wanted, from `begin`.
    """

    pieces: list[Pieces]
    trailer: tuple[Pieces, ...] = ()
    begin: int = 0
    nbytes: int | None = None


class Tcp:
    def __init__(self, streams: int) -> None:
        self._streams = streams

    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> None:
        return None

    def serve(self, wire: Wire, regions: Regions) -> Server:
        return _TcpServer(self._siblings(wire), regions)

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        wires = self._siblings(wire)
        for each in wires:
            each.watch_liveness()  # The reader may have no other connection that is watched.
        return _TcpPuller(wires, len(regions) - 1)

    def _siblings(self, wire: Wire) -> list[Wire]:
        with contextlib.ExitStack() as on_failure:
            siblings = (contextlib.closing(wire.sibling()) for _ in range(self._streams))
            wires = list(map(on_failure.enter_context, siblings))
            on_failure.pop_all()
        return wires


def tune_for_payload(wire: Wire) -> None:
    """Nothing is congested on loopback, and BBR's pacing costs a fifth of the speed there."""
    with contextlib.suppress(OSError):
        if _is_loopback(wire):
            wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def useful_streams(wire: Wire, streams: int) -> int:
    """Within a host no flow is capped, so streams beyond the cores only get in each other's way."""
    with contextlib.suppress(OSError):
        if wire.is_local or _is_loopback(wire):
            return min(streams, _native.copy_threads())
    return streams


def _is_loopback(wire: Wire) -> bool:
    return not wire.is_local and ipaddress.ip_address(wire.socket.getpeername()[0]).is_loopback


class _DataConnections(End):
    def __init__(self, wires: list[Wire]) -> None:
        self._wires = wires
        for wire in wires:
            tune_for_payload(wire)

    def interrupt(self) -> None:
        for wire in self._wires:
            wire.interrupt()

    def close(self) -> None:
        for wire in self._wires:
            wire.close()


class _TcpServer(_DataConnections, Server):
    def __init__(self, wires: list[Wire], regions: Regions) -> None:
        super().__init__(wires)
        self._regions = regions

    def serve(self) -> None:
        first, *others = self._wires
        threads = []
        try:
            for wire in others:
                threads.append(start_thread("serve", functools.partial(self._serve, wire)))
            self._serve(first)
        except (Exhausted, RuntimeError) as error:
            log.warning("Cannot stream to %s: %s", first.peer, error)
        finally:
            self.interrupt()
            for thread in threads:
                thread.join()
            self.close()

    def _serve(self, wire: Wire) -> None:
        try:
            if self._regions.device is None and not wire.is_encrypted:
                _native.serve_reads(wire.socket.fileno(), self._regions.table)
            while True:
                read = wire.receive(Read)
                whole, trailer = map(self._regions.resolve, (read.pieces, read.trailer))
                nbytes = whole.walk.nbytes if read.nbytes is None else read.nbytes
                for source in whole.part(read.begin, nbytes), trailer:
                    windows.drain(source, lambda window, _: wire.send_payload(window))
                    fence()
        except CudaError as error:
            log.error("Cannot stream to %s: %s", wire.peer, error)
        except (TensorferryError, OSError, ValueError, TypeError) as error:
            log.debug("Stopped streaming to %s: %s", wire.peer, error)
        finally:
            self.interrupt()


class _TcpPuller(_DataConnections, Puller):
    def __init__(self, wires: list[Wire], hold_region: int) -> None:
        super().__init__(wires)
        self._hold_region = hold_region

    def native(self) -> _native.Reader | None:
        if self._wires[0].is_encrypted:
            return None
        sockets = [wire.socket.fileno() for wire in self._wires]
        return _native.Reader.of_sockets(sockets, self._hold_region, self._wires[0].io_timeout or 0)

    def pull_then(
        self, source: list[Pieces], destination: Place, gate: Gate, words: Words
    ) -> list[bytearray]:
        def read(wire: Wire, stripe: tuple[int, int]) -> bytearray:
            wire.send(Read(source, (words.pieces(),), *stripe))  # One round trip for both.
            part = destination.part(*stripe)
            windows.fill(part, gate, lambda window, _: wire.receive_payload(window, gate))
            seen = bytearray(8 * len(words.offsets))
            wire.receive_payload(Walk.over([seen]), gate)
            return seen

        stripes = _native.stripes(destination.walk.nbytes, len(self._wires))
        left = iter(list(zip(self._wires, stripes, strict=False)))  # The threads share it.
        all_seen: list[bytearray] = []
        failures: list[BaseException] = []

        def work() -> None:
            try:
                for wire, stripe in left:
                    all_seen.append(read(wire, stripe))
            except BaseException as error:  # noqa: BLE001 - The caller raises it.
                failures.append(error)
                self.interrupt()  # The other stripes must not wait on.

        threads = []
        with contextlib.suppress(Exhausted, RuntimeError):  # The others take its stripe.
            for _ in stripes[1:]:
                threads.append(start_thread("stripe", work))
        work()
        for thread in threads:
            thread.join()
        if failures:
            raise failures.pop(0)
        return all_seen
