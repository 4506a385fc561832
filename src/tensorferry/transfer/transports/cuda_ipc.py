"""`cuda-ipc`: the reader maps the source's GPU memory once, and one kernel copies each plan.

CUDA forbids freeing memory that another process has mapped. So the reader holds a liveness socket,
which it closes after its mappings, and the source keeps its regions until then.
"""

import contextlib
import os
import socket

from tensorferry import _native
from tensorferry._native import Gate, Walk, address_of
from tensorferry.cuda import ipc
from tensorferry.cuda.lanes import DeviceGate, borrow
from tensorferry.errors import Corrupt, CudaError, Unavailable
from tensorferry.limits import start_thread
from tensorferry.net.wire import Message, Wire, close_on_fork
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.regions import Place, Region, Regions, region_table
from tensorferry.transfer.shared_memory import map_peer_segment
from tensorferry.transfer.transports.base import OTHER_HOST, PeerRegion, Puller


class Handles(Message, frozen=True):
    """One for each GPU region. The liveness socket and the hold table follow, as descriptors."""

    handles: list[bytes]
    problem: str | None  # If set, nothing follows.


class CudaIpc:
    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> str | None:
        if not (len(regions) > 1 and all(region.on_gpu for region in regions[:-1])):
            return "the source is in host memory"
        if device is None:
            return "the destination is in host memory"
        return None if wire.is_local else OTHER_HOST

    def serve(self, wire: Wire, regions: Regions) -> None:
        *exported, holds = regions.all
        try:
            handles = list(map(_export, exported))
        except Unavailable as error:
            return wire.send(Handles([], str(error).rstrip(".")))
        ours, theirs = map(close_on_fork, socket.socketpair())
        ours.settimeout(None)
        with theirs:
            start_thread("export", lambda: _keep(exported, ours))
            wire.send(Handles(handles, None))
            assert holds.fd is not None
            wire.send_fds([theirs.fileno(), holds.fd])

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        offered = wire.receive(Handles)
        if offered.problem:
            raise Unavailable(offered.problem)
        liveness_socket, holds = wire.receive_fds(2)
        with contextlib.ExitStack() as on_failure:
            try:
                puller = _IpcPuller(close_on_fork(socket.socket(fileno=liveness_socket)))
                on_failure.callback(puller.close)
                puller.open(offered.handles, holds, regions, device)
            except (CudaError, OSError, ValueError) as error:
                cause = str(error).rstrip(".")
                raise Unavailable(
                    f"the source's GPU memory cannot be opened ({cause}); let each process see "
                    "both GPUs, and let containers share their IPC and PID namespaces"
                ) from error
            finally:
                os.close(holds)
            on_failure.pop_all()
        return puller


def _export(region: Region) -> bytes:
    if region.device is None:
        raise Unavailable("the source is in host memory")
    whole = DeviceArray(region.address, (region.nbytes,), None, "uint8", region.device, None)
    return ipc.export(whole)


def _keep(regions: list[Region], liveness_socket: socket.socket) -> None:
    """Keeps the regions alive until the reader closes the socket, even after we have closed."""
    with liveness_socket, contextlib.suppress(OSError):
        liveness_socket.recv(1)


class _IpcPuller(Puller):
    def __init__(self, liveness_socket: socket.socket) -> None:
        self._liveness_socket = liveness_socket
        liveness_socket.settimeout(None)
        self._mappings: list[DeviceArray | Array] = []
        self._table = self._holds_table = region_table([])

    def open(
        self, handles: list[bytes], holds: int, regions: list[PeerRegion], device: int | None
    ) -> None:
        spans = []
        for handle, region in zip(handles, regions[:-1], strict=True):
            self._mappings.append(ipc.open_export(handle, device))
            spans.append(_span(self._mappings[-1], region))
        self._table = region_table(spans)
        self._mappings.append(view := map_peer_segment(holds, regions[-1].nbytes))
        self._holds_table = region_table([(0, 0)] * len(spans) + [(address_of(view), view.nbytes)])

    def pull(self, source: list[Pieces], destination: Place, gate: Gate) -> None:
        if destination.device is None:  # Only the holds are read into host memory.
            return _native.copy(Walk(self._holds_table, source), destination.walk, gate)
        assert isinstance(gate, DeviceGate)
        self._check_source()
        with borrow(destination.device, gate) as lane:
            lane.gather(Walk(self._table, source), destination.walk)
        self._check_source()

    def close(self) -> None:
        self._table = self._holds_table = region_table([])
        self._mappings.clear()
        self._liveness_socket.close()

    def _check_source(self) -> None:
        """CUDA promises nothing about the memory of a process that has ended."""
        with contextlib.suppress(BlockingIOError):
            self._liveness_socket.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
            raise ConnectionError("its process has ended")


def _span(mapping: DeviceArray | Array, region: PeerRegion) -> tuple[int, int]:
    if not (isinstance(mapping, DeviceArray) and mapping.contiguous):
        raise Corrupt("a handle is not for plain bytes")
    return mapping.address, min(mapping.nbytes, region.nbytes)
