"""`rdma`: the reader's NICs read the source's registered memory, with no work for its CPU."""

import copy
import functools
import threading

from tensorferry.errors import CudaError, Unavailable
from tensorferry.net.wire import Wire
from tensorferry.transfer.rdma import gpu, nics
from tensorferry.transfer.rdma.nics import NicOptions, Selection
from tensorferry.transfer.rdma.rails import Rails
from tensorferry.transfer.rdma.reader import ReaderEnd
from tensorferry.transfer.rdma.registry import Registry, verbs
from tensorferry.transfer.rdma.source import SourceEnd
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.transports.base import PeerRegion, Puller, Server, Transport


class Rdma:
    """Unlike the others it has an owner, whose connections share what it has registered.

    `pool` is the owner's memory that reads will go to.
    """

    def __init__(self, nic_options: NicOptions | None = None, pool: Regions | None = None) -> None:
        self._nic_options = nic_options or NicOptions()
        self._pool = pool or Regions([])
        self._registry = Registry()
        self._has_worked = threading.Event()
        self._fallback: Transport | None = None

    def with_fallback(self, fallback: Transport) -> "Rdma":
        """The same, for a connection that uses `fallback` for as long as no NIC works."""
        other = copy.copy(self)
        other._fallback = fallback
        return other

    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> str | None:
        try:
            selection = nics.select(self._nic_options)
            if not (selection.nics or (selection.has_ports and self._fallback)):
                return selection.reason
            verbs()
            if device is not None and gpu.is_wanted():
                gpu.needs_flush(device)
        except (Unavailable, CudaError) as error:
            return str(error)
        return None

    def serve(self, wire: Wire, regions: Regions) -> Server:
        select = functools.partial(_select, self._nic_options, regions.device)
        return SourceEnd(wire, regions, self._registry, select, self._fallback)

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        select = functools.partial(_select, self._nic_options, device)
        selection = select()
        end = ReaderEnd(wire, regions, self._pool, self._registry, selection, select)
        if end.rails.working:
            self._has_worked.set()
        elif not self._is_outage(selection, end.rails):
            end.leave()
            raise Unavailable(nics.listed(end.rails.notes))
        end.stay(self._fallback, device)
        return end

    def _is_outage(self, selection: Selection, rails: Rails) -> bool:
        """Whether RDMA, which does not work now, is worth waiting for on the fallback.

        Many hosts have ports that are not cabled, or that reach nothing. For those, `tcp` itself
        is better: it needs no Python, and probes nothing.
        """
        if not (self._fallback and selection.has_ports and rails.source_has_ports):
            return False
        one_host_is_down = bool(selection.nics) != rails.source_has_usable_ports
        return one_host_is_down or selection.is_named or self._has_worked.is_set()


def _select(nic_options: NicOptions, device: int | None) -> Selection:
    return nics.select(nic_options, None if device is None else gpu.pci_address(device))
