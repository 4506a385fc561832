"""`shm`: the reader maps the source's shared memory once, and copies from it with threads."""

import os

from tensorferry import _native
from tensorferry._native import address_of
from tensorferry.errors import Unavailable
from tensorferry.net.wire import Wire
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer import windows
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.regions import Place, Regions, region_table
from tensorferry.transfer.shared_memory import map_peer_segment
from tensorferry.transfer.transports.base import PeerRegion, Puller, host_memory_obstacle


class Shm:
    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> str | None:
        if obstacle := host_memory_obstacle(wire, regions):
            return obstacle
        if not all(region.shared for region in regions):
            return "the source is not in shared memory; let tensorferry allocate it"
        return None

    def serve(self, wire: Wire, regions: Regions) -> None:
        wire.send_fds([region.fd for region in regions.all if region.fd is not None])

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        fds = wire.receive_fds(len(regions))
        try:
            return _ShmPuller(list(map(map_peer_segment, fds, (r.nbytes for r in regions))))
        except (OSError, ValueError) as error:
            raise Unavailable(f"the source's memory cannot be mapped ({error})") from error
        finally:
            for fd in fds:
                os.close(fd)


class _ShmPuller(Puller):
    def __init__(self, views: list[Array]) -> None:
        self._views = views
        self._table = region_table((address_of(view), view.nbytes) for view in views)

    def native(self) -> _native.Reader:
        return _native.Reader.of_memory(0, self._table)

    def pull(self, source: list[Pieces], destination: Place, gate: _native.Gate) -> None:
        windows.fill_from(_native.Walk(self._table, source), destination, gate, _native.copy)

    def close(self) -> None:
        self._table = region_table([])
        self._views.clear()
