"""The source's end. Its NICs serve the reads, so it has work only where it stages GPU memory."""

import contextlib
import functools
import logging
import threading
from typing import TYPE_CHECKING, NamedTuple

from tensorferry._native import address_of
from tensorferry.cuda import staging
from tensorferry.cuda.lanes import SLOT_BYTES, SLOTS, borrow
from tensorferry.errors import CudaError, PeerLost, TensorferryError, Unavailable
from tensorferry.net.reactor import log
from tensorferry.net.wire import Wire
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.rdma import gpu, messages, nics
from tensorferry.transfer.rdma.nics import Nic, NicOptions
from tensorferry.transfer.rdma.registry import Keys, Registry, verbs
from tensorferry.transfer.regions import Region, Regions
from tensorferry.transfer.transports.base import Server
from tensorferry.transfer.transports.tcp import Read

if TYPE_CHECKING:
    from tensorferry import _verbs


class _Rail(NamedTuple):
    nic: Nic
    reader_port: int
    queues: "_verbs.Rail"
    keys: Keys


def slot_keys(registry: Registry, nic: Nic, chunk: Array, *, exposed: bool) -> Keys:
    """For the whole staging slot that starts with the chunk. Slots are few, and are kept."""
    slot = Region(address_of(chunk), SLOT_BYTES, None, chunk)
    return registry.keys(nic, [slot], exposed=exposed, keep=True)


def register_slots(registry: Registry, nic: Nic, device: int, *, exposed: bool) -> None:
    """If they do not fit in locked memory, find out while another transport can still be chosen."""
    with borrow(device) as lane:
        for number in range(SLOTS):
            slot_keys(registry, nic, lane.slot(number), exposed=exposed)


class SourceEnd(Server):
    def __init__(
        self, wire: Wire, regions: Regions, nic_options: NicOptions, registry: Registry
    ) -> None:
        self._regions, self._registry = regions, registry
        self._rails: list[_Rail] = []
        self._staging_wire: Wire | None = None
        self._stopped = threading.Event()
        notes: dict[str, str] = {}
        networks = wire.receive(messages.Ports).networks[: nics.MAX_NICS]
        staged = False
        try:
            staged = self._open(nic_options, networks, notes)
        except (Unavailable, CudaError) as error:
            notes["the source"] = str(error)
            self._rails.clear()
        proposals = [
            messages.Proposal(r.reader_port, str(r.nic), r.queues.terminal, r.keys.table.tolist())
            for r in self._rails
        ]
        wire.send(messages.Proposals(proposals, staged, notes))
        terminals = wire.receive(messages.Terminals).terminals
        for rail, terminal in zip(self._rails, terminals, strict=False):
            with contextlib.suppress(OSError, TypeError):  # The reader's first read will tell it.
                if terminal:
                    rail.queues.connect(terminal)
        wire.send(messages.Joined())
        if staged:
            self._staging_wire = wire.sibling()

    def serve(self) -> None:
        try:
            while wire := self._staging_wire:
                walk, device = self._regions.resolve(wire.receive(Read).pieces)
                if device is None:
                    raise ValueError("only GPU memory is staged")
                staging.download(device, walk, self._expose_window)
            self._stopped.wait()
        except (CudaError, OSError) as error:
            level = logging.DEBUG if isinstance(error, PeerLost) else logging.ERROR
            log.log(level, "Cannot stage GPU memory: %s", error)
        except (TensorferryError, ValueError, TypeError) as error:
            log.debug("Stopped staging GPU memory: %s", error)
        finally:
            self.close()

    def interrupt(self) -> None:
        self._stopped.set()
        if self._staging_wire:
            self._staging_wire.interrupt()

    def close(self) -> None:
        while self._rails:
            self._rails.pop().queues.close()
        self._registry, self._regions = Registry(), Regions([])
        if self._staging_wire:
            self._staging_wire.close()

    def _open(self, nic_options: NicOptions, networks: list[str], notes: dict[str, str]) -> bool:
        """Returns whether GPU memory must be staged."""
        device = self._regions.device
        selection = nics.select(nic_options, None if device is None else gpu.pci_address(device))
        if not selection.nics:
            raise Unavailable(selection.reason)
        verbs()
        notes |= {f"the source's {label}": why for label, why in selection.unusable.items()}
        pairs = nics.pair(networks, [nic.network for nic in selection.nics])
        if not pairs:
            raise Unavailable("its ports are on another kind of network")
        *lasting, holds = self._regions.all
        for reader_port, number in pairs:
            nic, registry = selection.nics[number], self._registry
            try:
                on_host = [region for region in lasting if region.device is None]
                keys = registry.keys(nic, on_host, exposed=True, keep=True)
                keys += registry.keys(nic, [holds], exposed=True, keep=False)
                if device is not None:
                    register_slots(registry, nic, device, exposed=True)
                self._rails.append(_Rail(nic, reader_port, registry.rail(nic, serves=True), keys))
            except OSError as error:
                notes[f"the source's {nic}"] = str(error.strerror)
        if device is None or not gpu.is_wanted():
            return device is not None
        keys_for = functools.partial(self._registry.keys, regions=lasting, exposed=True, keep=True)
        try:
            self._rails = [r._replace(keys=r.keys + keys_for(r.nic)) for r in self._rails]
        except OSError as error:
            notes["the source's GPUDirect"] = f"{error.strerror}, so GPU memory is staged"
            return True
        return False

    def _expose_window(self, chunk: Array, _: int) -> None:
        assert self._staging_wire
        keys = [slot_keys(self._registry, rail.nic, chunk, exposed=True) for rail in self._rails]
        tables = [each.table.tolist() for each in keys]
        self._staging_wire.send(messages.Window(address_of(chunk), chunk.nbytes, tables))
        self._staging_wire.receive(messages.Taken)
