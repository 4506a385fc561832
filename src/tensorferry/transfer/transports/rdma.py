"""`rdma`: the reader's NICs read the source's registered memory, with no work for its CPU."""

from tensorferry.errors import CudaError, Unavailable
from tensorferry.transfer.rdma import gpu, nics
from tensorferry.transfer.rdma.nics import Wishes
from tensorferry.transfer.rdma.reader import ReaderEnd
from tensorferry.transfer.rdma.registry import Registry, verbs
from tensorferry.transfer.rdma.source import SourceEnd
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.transports.base import PeerRegion, Puller, Server
from tensorferry.transfer.wire import Wire


class Rdma:
    """Unlike the others it has an owner, whose connections share what it has registered.

    `landing` is the owner's memory that reads will go to. Ports are chosen anew for each
    connection, so one that replaces a failed connection avoids a NIC that has gone down.
    """

    def __init__(self, wishes: Wishes | None = None, landing: Regions | None = None) -> None:
        self._wishes = wishes or Wishes()
        self._landing = landing or Regions([])
        self._registry = Registry()

    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> str | None:
        try:
            if not (selection := nics.select(self._wishes)).nics:
                return selection.reason
            verbs()
            if device is not None and gpu.is_wanted():
                gpu.needs_flush(device)
        except (Unavailable, CudaError) as error:
            return str(error)
        return None

    def serve(self, wire: Wire, regions: Regions) -> Server:
        return SourceEnd(wire, regions, self._wishes, self._registry)

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        selection = nics.select(self._wishes, None if device is None else gpu.pci_address(device))
        end = ReaderEnd(regions, self._landing, self._registry)
        try:
            end.join(wire, selection)
        except BaseException:
            end.close()
            raise
        return end
