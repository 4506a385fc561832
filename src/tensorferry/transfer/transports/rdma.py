"""`rdma`: the reader's NICs read the source's registered memory, with no work for its CPU."""

from tensorferry.errors import CudaError, Unavailable
from tensorferry.net.wire import Wire
from tensorferry.transfer.rdma import gpu, nics
from tensorferry.transfer.rdma.nics import NicOptions
from tensorferry.transfer.rdma.reader import ReaderEnd
from tensorferry.transfer.rdma.registry import Registry, verbs
from tensorferry.transfer.rdma.source import SourceEnd
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.transports.base import PeerRegion, Puller, Server


class Rdma:
    """Unlike the others it has an owner, whose connections share what it has registered.

    `pool` is the owner's memory that reads will go to. Ports are chosen anew for each
    connection, so one that replaces a failed connection avoids a NIC that has gone down.
    """

    def __init__(self, nic_options: NicOptions | None = None, pool: Regions | None = None) -> None:
        self._nic_options = nic_options or NicOptions()
        self._pool = pool or Regions([])
        self._registry = Registry()

    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> str | None:
        try:
            if not (selection := nics.select(self._nic_options)).nics:
                return selection.reason
            verbs()
            if device is not None and gpu.is_wanted():
                gpu.needs_flush(device)
        except (Unavailable, CudaError) as error:
            return str(error)
        return None

    def serve(self, wire: Wire, regions: Regions) -> Server:
        return SourceEnd(wire, regions, self._nic_options, self._registry)

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        selection = nics.select(
            self._nic_options, None if device is None else gpu.pci_address(device)
        )
        end = ReaderEnd(regions, self._pool, self._registry)
        try:
            end.join(wire, selection)
        except BaseException:
            end.close()
            raise
        return end
