"""The reader's end: RDMA reads over the rails that work, and the fallback while none does."""

import errno
import functools
import os
import weakref
from collections.abc import Callable

from tensorferry._native import Gate, Walk
from tensorferry.cuda import staging
from tensorferry.cuda.lanes import DeviceGate
from tensorferry.errors import Corrupt, TensorferryError
from tensorferry.net.reactor import log
from tensorferry.net.wire import Wire
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Numbers, Pieces
from tensorferry.transfer.rdma import gpu, messages
from tensorferry.transfer.rdma.landing import read_through
from tensorferry.transfer.rdma.nics import Selection, listed
from tensorferry.transfer.rdma.rails import Rail, RailMaker, Rails, Requests, key_table, span
from tensorferry.transfer.rdma.recovery import Recovery
from tensorferry.transfer.rdma.registry import Keys, Registry, verbs
from tensorferry.transfer.regions import Place, Regions, region_table
from tensorferry.transfer.transports.base import PeerRegion, Puller, Transport, Words
from tensorferry.transfer.transports.tcp import Read

_Routes = list[tuple[Rail, Numbers]]  # Each with the source's keys.


class ReaderEnd(Puller):
    """It makes its first `rails` on `wire`. Then call either `stay` or `leave`."""

    def __init__(
        self,
        wire: Wire,
        regions: list[PeerRegion],
        pool: Regions,
        registry: Registry,
        selection: Selection,
        select: Callable[[], Selection],
    ) -> None:
        self._regions, self._pool, self._registry, self._select = regions, pool, registry, select
        self._source_table = region_table((region.address, region.nbytes) for region in regions)
        self._flush = pool.device is not None and gpu.is_wanted() and gpu.needs_flush(pool.device)
        self._wakeup = os.eventfd(0)
        weakref.finalize(self, os.close, self._wakeup).atexit = False
        self._requests, self._closed = Requests(wire), False
        self._fallback: Puller | None = None
        self._cannot_stage: dict[int, str] = {}  # Why, by the rail's number.
        maker = RailMaker(pool, registry, regions[-1].address, self._wakeup)
        self._maker: RailMaker | None = maker
        self._buffers = maker.buffers
        self.rails = rails = maker.make(self._requests, selection, [])
        self._recovery = Recovery()
        self.stages = rails.source_stages or (pool.device is not None and not rails.is_direct)

    def stay(self, fallback: Transport | None, device: int | None) -> None:
        wire = self._requests.wire
        self._report()
        wire.send(messages.Joined(stays=True, has_fallback=bool(fallback)))
        self._requests = Requests(wire.sibling())
        try:
            self._requests.wire.watch_liveness()
            self._fallback = fallback.attach(wire, self._regions, device) if fallback else None
        except BaseException:
            self.close()
            raise

    def leave(self) -> None:
        self._requests.wire.send(messages.Joined(stays=False, has_fallback=False))

    def pull_then(
        self, source: list[Pieces], destination: Place, gate: Gate, words: Words
    ) -> list[bytearray]:
        self._recover()
        try:
            seen = super().pull_then(source, destination, gate, words)
        except OSError as error:
            self._drop_failed()
            if error.errno != errno.ENETDOWN or self.rails.working or not self._fallback:
                raise
            seen = [] if gate.closed else self._fallback.pull_then(source, destination, gate, words)
        self._drop_failed()
        self._report()
        return seen

    def pull(self, source: list[Pieces], destination: Place, gate: Gate) -> None:
        """ENETDOWN if no rail is left."""
        if not (rails := self.rails.working):
            raise OSError(errno.ENETDOWN, listed(self.rails.notes))
        walk = Walk(self._source_table, source)
        if not walk.nbytes:
            return
        if self.rails.source_stages and self._regions[source[0].regions[0]].on_gpu:
            with self._requests.lock:
                self._pull_windows(source, walk.nbytes, destination, gate)
        else:
            self._read_into(walk, [(rail, rail.remote) for rail in rails], destination, gate)

    def interrupt(self) -> None:
        os.eventfd_write(self._wakeup, 1)
        self._requests.wire.interrupt()
        if self._fallback:
            self._fallback.interrupt()

    def close(self) -> None:
        self._closed = True
        rails, self.rails = self.rails.working, self.rails._replace(working=[])
        for rail in rails:
            rail.queues.close()
        self._registry, self._pool, self._maker = Registry(), Regions([]), None
        if self._fallback:
            self._fallback.close()
        self._close_requests()

    def _close_requests(self) -> None:
        """An attempt at recovery may be using them. It calls this again as it ends."""
        if self._closed and self._recovery.running.acquire(False):
            self._recovery.take_outcome()
            self._requests.wire.close()
            self._recovery.running.release()

    def _drop_failed(self) -> None:
        if (rails := self.rails.without_failed(self._cannot_stage)) is not self.rails:
            self.rails = rails
            self._recovery.note_failure()
            log.warning("RDMA from %s: %s", self._requests.wire.peer, listed(rails.notes))

    def _recover(self) -> None:
        if made := self._recovery.take_outcome():
            kept = {rail.number for rail in made.working}
            for rail in self.rails.working:
                if rail.number not in kept:  # It stood in for a NIC that is back.
                    rail.queues.close()
            self.rails = made.without_failed(self._cannot_stage)
        if self.rails.notes and self._maker:
            attempt = functools.partial(self._make_rails, self._maker, self.rails.working)
            self._recovery.start_if_due(attempt, self._close_requests)

    def _make_rails(self, maker: RailMaker, connected: list[Rail]) -> Rails | None:
        try:
            return maker.make(self._requests, self._select(), connected)
        except (TensorferryError, OSError, RuntimeError, TypeError, ValueError) as error:
            log.debug("Cannot make rails to %s: %s", self._requests.wire.peer, error)
            return None

    def _report(self) -> None:
        """The source hears of a change before the transfer ends, so that its report is true too."""
        notes = self.rails.notes
        outage = None if self.rails.working else listed(notes)
        if (notes, outage) != (self.notes, self.outage):
            self.notes, self.outage = notes, outage
            self._requests.ask(messages.Status(notes, outage), messages.Acknowledged)

    def _pull_windows(
        self, source: list[Pieces], nbytes: int, destination: Place, gate: Gate
    ) -> None:
        """Once the rails have failed it takes the remaining windows unread, to stay in step."""
        wire, position, failure = self._requests.wire, 0, None
        wire.send(Read(source))
        while position < nbytes:
            window = wire.receive(messages.Window)
            if not window.nbytes:
                raise Corrupt("a window is malformed")
            for number in {rail.number for rail in self.rails.working} - window.keys.keys():
                self._cannot_stage[number] = "the source cannot stage GPU memory for it"
            rails = (rail for rail in self.rails.working if rail.number in window.keys)
            routes = [(rail, key_table(window.keys[rail.number])) for rail in rails]
            part = destination.part(position, window.nbytes)
            try:
                if not failure:
                    self._read_into(span(window.address, window.nbytes), routes, part, gate)
            except OSError as error:
                if error.errno != errno.ENETDOWN:
                    raise
                failure = error.args
            wire.send(messages.Taken())
            position += window.nbytes
        if failure:
            raise OSError(*failure)

    def _read_into(self, source: Walk, routes: _Routes, destination: Place, gate: Gate) -> None:
        def read(
            there: Walk, here: Walk, keys: Callable[[Rail], Keys | None] = lambda r: r.local
        ) -> None:
            keyed = [(r.queues, remote, own.table) for r, remote in routes if (own := keys(r))]
            verbs().read(keyed, there, here, gate, self._wakeup)

        def into_slot(chunk: Array, position: int) -> None:
            keys = functools.partial(self._slot_keys, chunk)
            read(source.part(position, chunk.nbytes), Walk.over([chunk]), keys)

        walk, device = destination
        if device is not None and not self.rails.is_direct:
            assert isinstance(gate, DeviceGate)
            staging.upload(device, walk, into_slot, gate)
        elif device is not None:
            read(source, walk, lambda rail: rail.on_gpu)
            if self._flush:
                gpu.flush(device)
        elif self._is_registered(walk):
            read(source, walk)
        else:
            read_through(self._buffers, source, walk, gate, read)

    def _slot_keys(self, chunk: Array, rail: Rail) -> Keys | None:
        try:
            return self._registry.slot_keys(rail.nic, chunk, exposed=False)
        except OSError as error:  # Its device may have been reset.
            self._cannot_stage[rail.number] = f"it cannot stage GPU memory ({error.strerror})"
            return None

    def _is_registered(self, walk: Walk) -> bool:
        """A walk lies either wholly within the pool, or wholly outside it."""
        [(address, _)], (starts, sizes) = walk.spans(1), self._pool.table.T
        return bool(((starts <= address) & (address < starts + sizes)).any())
