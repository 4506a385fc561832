"""The reader's end: RDMA reads, straight into registered memory or through a buffer that is."""

import functools
import itertools
import mmap
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorferry import _native
from tensorferry._native import Gate, Walk
from tensorferry.cuda import staging
from tensorferry.cuda.lanes import DeviceGate
from tensorferry.errors import Corrupt, Unavailable
from tensorferry.net.wire import Wire
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Numbers, Pieces, runs
from tensorferry.transfer.rdma import gpu, messages
from tensorferry.transfer.rdma.nics import MAX_NICS, Nic, Selection
from tensorferry.transfer.rdma.registry import Keys, Registry, verbs
from tensorferry.transfer.rdma.source import register_slots, slot_keys
from tensorferry.transfer.regions import Place, Regions, region_of, region_table
from tensorferry.transfer.transports.base import PeerRegion, Puller
from tensorferry.transfer.transports.tcp import Read

if TYPE_CHECKING:
    from tensorferry import _verbs

_BUFFER_BYTES = 4 << 20
_PROBE_BYTES = 16 << 10


class _Rail(NamedTuple):
    number: int  # Among the source's proposals.
    nic: Nic
    queues: "_verbs.Rail"
    remote: Numbers
    local: Keys


def _table(rows: messages.Rows) -> Numbers:
    return np.array(rows, np.int64).reshape(-1, 3)


def _span(address: int, nbytes: int) -> Walk:
    return Walk(region_table([(address, nbytes)]), [runs(nbytes)])


class ReaderEnd(Puller):
    """`pool` is where most reads will go. It is registered once, and other memory never."""

    def __init__(self, regions: list[PeerRegion], pool: Regions, registry: Registry) -> None:
        self.notes: dict[str, str] = {}
        self._regions, self._pool, self._registry = regions, pool, registry
        self._source_table = region_table((region.address, region.nbytes) for region in regions)
        # Not from the heap: before Linux 5.12, a forked child lacks every page that is registered.
        self._buffer = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE), np.uint8)
        self._rails: list[_Rail] = []
        self._staging_wire: Wire | None = None
        self._direct = pool.device is not None and gpu.is_wanted()
        self._flush = self._direct and pool.device is not None and gpu.needs_flush(pool.device)
        self._wakeup = os.eventfd(0)
        weakref.finalize(self, os.close, self._wakeup).atexit = False

    def join(self, wire: Wire, selection: Selection) -> None:
        """Unavailable unless at least one rail carries a read."""
        wire.send(messages.Ports([nic.network for nic in selection.nics]))
        offered = wire.receive(messages.Proposals)
        self.notes |= selection.unusable | offered.notes
        terminals: list[messages.Terminal | None] = [None] * len(offered.rails)
        for number, proposal in enumerate(offered.rails):
            nic = selection.nics[proposal.reader_port % len(selection.nics)]
            try:
                self._rails.append(self._connect(number, nic, proposal))
                terminals[number] = self._rails[-1].queues.terminal
            except OSError as error:
                self.notes[str(nic)] = str(error.strerror)
        wire.send(messages.Terminals(terminals))
        wire.receive(messages.Joined)
        if offered.staged:
            self._staging_wire = wire.sibling()
            self._staging_wire.watch_liveness()
        with ThreadPoolExecutor(MAX_NICS, "tensorferry-probe") as threads:  # A failure takes 4 s.
            works = list(threads.map(functools.partial(self._probe, offered), self._rails))
        self._rails = list(itertools.compress(self._rails, works))
        if not self._rails:
            raise Unavailable("; ".join(f"{what}: {why}" for what, why in self.notes.items()))
        if self._direct:
            self._register_gpu()
        self.stages = offered.staged or (self._pool.device is not None and not self._direct)

    def pull(self, source: list[Pieces], destination: Place, gate: Gate) -> None:
        walk = Walk(self._source_table, source)
        if not walk.nbytes:
            return
        if not (self._staging_wire and self._regions[source[0].regions[0]].on_gpu):
            return self._read_into(walk, [rail.remote for rail in self._rails], destination, gate)
        self._staging_wire.send(Read(source))
        position = 0
        while position < walk.nbytes:
            window = self._staging_wire.receive(messages.Window)
            if not window.nbytes or len(window.keys) <= self._rails[-1].number:
                raise Corrupt("a window is malformed")
            remote = [_table(window.keys[rail.number]) for rail in self._rails]
            part = destination.part(position, window.nbytes)
            self._read_into(_span(window.address, window.nbytes), remote, part, gate)
            self._staging_wire.send(messages.Taken())
            position += window.nbytes

    def interrupt(self) -> None:
        os.eventfd_write(self._wakeup, 1)
        if self._staging_wire:
            self._staging_wire.interrupt()

    def close(self) -> None:
        while self._rails:
            self._rails.pop().queues.close()
        self._registry, self._pool = Registry(), Regions([])
        if self._staging_wire:
            self._staging_wire.close()

    def _connect(self, number: int, nic: Nic, proposal: messages.Proposal) -> _Rail:
        registry = self._registry
        on_host = [region for region in self._pool.all if region.device is None]
        local = registry.keys(nic, on_host, exposed=False, keep=True)
        local += registry.keys(nic, [region_of(self._buffer)], exposed=False, keep=False)
        if self._pool.device is not None:
            register_slots(registry, nic, self._pool.device, exposed=False)
        queues = registry.rail(nic, serves=False)
        queues.connect(proposal.terminal)
        return _Rail(number, nic, queues, _table(proposal.keys), local)

    def _probe(self, offered: messages.Proposals, rail: _Rail) -> bool:
        """Two active ports need not reach each other, or not with full packets: so try a read."""
        there = _span(self._regions[-1].address, _PROBE_BYTES)
        here = Walk.over([self._buffer[:_PROBE_BYTES]])
        try:
            verbs().read(
                [(rail.queues, rail.remote, rail.local.table)], there, here, Gate(), self._wakeup
            )
        except OSError as error:
            self.notes[f"{rail.nic} to {offered.rails[rail.number].label}"] = str(error.strerror)
            return False
        return True

    def _register_gpu(self) -> None:
        keys = functools.partial(self._registry.keys, exposed=False, keep=True)
        try:
            self._rails = [
                rail._replace(local=rail.local + keys(rail.nic, self._pool.all))
                for rail in self._rails
            ]
        except OSError as error:
            self._direct = False
            self.notes["GPUDirect"] = f"{error.strerror}, so GPU memory is staged"

    def _read_into(
        self, source: Walk, remote: list[Numbers], destination: Place, gate: Gate
    ) -> None:
        def read(
            there: Walk, here: Walk, keys: Callable[[_Rail], Keys] = lambda r: r.local
        ) -> None:
            rails = zip(self._rails, remote, strict=True)
            routes = [(rail.queues, table, keys(rail).table) for rail, table in rails]
            verbs().read(routes, there, here, gate, self._wakeup)

        def into_slot(chunk: Array, position: int) -> None:
            keys = functools.partial(slot_keys, self._registry, chunk=chunk, exposed=False)
            read(source.part(position, chunk.nbytes), Walk.over([chunk]), lambda r: keys(r.nic))

        walk, device = destination
        if device is not None and not self._direct:
            assert isinstance(gate, DeviceGate)
            staging.upload(device, walk, into_slot, gate)
        elif device is not None or self._is_registered(walk):
            read(source, walk)
            if device is not None and self._flush:
                gpu.flush(device)
        else:
            for position in range(0, walk.nbytes, _BUFFER_BYTES):
                buffer = Walk.over([self._buffer[: walk.nbytes - position]])
                read(source.part(position, buffer.nbytes), buffer)
                _native.copy(buffer, walk.part(position, buffer.nbytes), gate)

    def _is_registered(self, walk: Walk) -> bool:
        """A walk lies either wholly within the pool, or wholly outside it."""
        [(address, _)], (starts, sizes) = walk.spans(1), self._pool.table.T
        return bool(((starts <= address) & (address < starts + sizes)).any())
