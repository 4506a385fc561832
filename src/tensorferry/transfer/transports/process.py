"""`process`: the reader has the kernel copy from the source's address space, with threads."""

import functools
import socket
import struct

from tensorferry import _native
from tensorferry.errors import Unavailable
from tensorferry.net.wire import Wire
from tensorferry.transfer import windows
from tensorferry.transfer.plan import Pieces, runs
from tensorferry.transfer.regions import Place, Regions, region_table
from tensorferry.transfer.transports.base import PeerRegion, Puller, host_memory_obstacle

_CREDENTIALS = struct.Struct("iII")


def _peer_pid(wire: Wire) -> int:
    """As the kernel knows it, so a peer cannot point us at another process. 0 if out of sight."""
    credentials = wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[0])


class Process:
    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> str | None:
        if obstacle := host_memory_obstacle(wire, regions):
            return obstacle
        if not _peer_pid(wire):
            return "the peer is in another PID namespace; let the two containers share one"
        return None

    def serve(self, wire: Wire, regions: Regions) -> None:
        pass

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        puller = _ProcessPuller(_peer_pid(wire), regions)
        try:
            probe = bytearray(1)
            puller.pull([runs(1)], Place(_native.Walk.over([probe])), _native.Gate())
        except OSError as error:
            raise Unavailable(
                f"the kernel denies process_vm_readv ({error.strerror}); run both sides as one "
                "user with kernel.yama.ptrace_scope=0, or give the reader CAP_SYS_PTRACE"
            ) from error
        return puller


class _ProcessPuller(Puller):
    def __init__(self, pid: int, regions: list[PeerRegion]) -> None:
        self._pid = pid
        self._table = region_table((region.address, region.nbytes) for region in regions)

    def native(self) -> _native.Reader:
        return _native.Reader.of_memory(self._pid, self._table)

    def pull(self, source: list[Pieces], destination: Place, gate: _native.Gate) -> None:
        read = functools.partial(_native.read_process, self._pid)
        windows.fill_from(_native.Walk(self._table, source), destination, gate, read)
