"""The source's end. Its NICs serve the reads, so it only makes rails and stages GPU memory."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorferry._native import address_of
from tensorferry.cuda import staging
from tensorferry.errors import Corrupt, CudaError, PeerLost, TensorferryError, Unavailable
from tensorferry.limits import start_thread
from tensorferry.net.reactor import log
from tensorferry.net.wire import Wire
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.rdma import gpu, memlock, messages, pairing
from tensorferry.transfer.rdma.fabric import Priority, path
from tensorferry.transfer.rdma.nics import Nic, Selection
from tensorferry.transfer.rdma.pairing import Pair
from tensorferry.transfer.rdma.registry import Keys, Registry, merged, verbs
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.transports.base import Server, Transport
from tensorferry.transfer.transports.tcp import Read

if TYPE_CHECKING:
    from tensorferry import _verbs

_Request: Any = messages.Ports | messages.Terminals | messages.Status | messages.Joined | Read
_UNPAIRED = "its ports are on another kind of network, or in another partition"


class _Rail(NamedTuple):
    pair: Pair
    nic: Nic
    queues: "_verbs.Rail"
    keys: Keys


class SourceEnd(Server):
    def __init__(
        self,
        wire: Wire,
        regions: Regions,
        registry: Registry,
        select: Callable[[], Selection],
        fallback: Transport | None,
    ) -> None:
        self._regions, self._registry, self._select = regions, registry, select
        self._rails: dict[int, _Rail] = {}
        self._numbers = itertools.count()
        self._priorities = Priority(), Priority()  # Ours and the reader's.
        self._gpu_notes: dict[str, str] = {}
        self._seen: set[str] = set()
        self._is_direct = False
        self._wire: Wire | None = None
        self._fallback: Server | None = None
        try:
            joined = self._answer(wire)
            if joined.stays:
                self._wire = wire.sibling()
            if joined.has_fallback and fallback:
                self._fallback = fallback.serve(wire, regions)
        except BaseException:
            self.close()
            raise

    def serve(self) -> None:
        thread = None
        try:
            if self._fallback:
                thread = start_thread("serve", self._fallback.serve)
            if self._wire:
                self._answer(self._wire)
        except (CudaError, OSError, RuntimeError) as error:
            level = logging.DEBUG if isinstance(error, PeerLost) else logging.ERROR
            log.log(level, "Cannot serve a reader over RDMA: %s", error)
        except (TensorferryError, ValueError, TypeError) as error:
            log.debug("Stopped serving a reader over RDMA: %s", error)
        finally:
            self.interrupt()
            if thread:
                thread.join()
            self.close()

    def interrupt(self) -> None:
        for end in (self._wire, self._fallback):
            if end:
                end.interrupt()

    def close(self) -> None:
        self._keep_only([])
        self._registry, self._regions = Registry(), Regions([])
        for end in (self._wire, self._fallback):
            if end:
                end.close()
        self._fallback = None  # It has the regions too.

    def _answer(self, wire: Wire) -> messages.Joined:
        """Until the set-up ends, or else until the connection does."""
        while True:
            match request := wire.receive(_Request):
                case messages.Joined():
                    return request
                case messages.Ports():
                    wire.send(self._propose(request))
                case messages.Terminals():
                    self._connect(request)
                    wire.send(messages.Acknowledged())
                case messages.Status():
                    self.notes, self.outage = request.notes, request.outage
                    wire.send(messages.Acknowledged())
                case Read():
                    self._stage(wire, request)

    def _keep_only(self, numbers: list[int]) -> None:
        for number in self._rails.keys() - numbers:
            self._rails.pop(number).queues.close()

    def _propose(self, request: messages.Ports) -> messages.Proposals:
        self._keep_only(request.connected)
        selection = self._usable_selection()
        problems = selection.problems(self._seen)
        notes = {f"the source's {label}": why for label, why in problems.items()}
        if request.failed:
            pairs = pairing.pair_with_spares(request.ports, selection.ports(), request.failed)
        else:
            pairs = pairing.pair(request.ports, selection.ports())
        if selection.nics and request.ports and not (pairs or request.failed):
            notes["the source"] = _UNPAIRED
        self._priorities = selection.fabric.priority, request.priority
        connected = {rail.pair: number for number, rail in self._rails.items()}
        nics, proposals = selection.by_label(), []
        stages = self._regions.device is not None
        for pair in (pair for pair in pairs if pair not in connected):
            try:
                self._rails[number := next(self._numbers)] = rail = self._open(pair, nics[pair[1]])
            except CudaError as error:
                notes[f"the source's {pair[1]}"] = str(error)
            except OSError as error:
                on_host = merged(each for each in self._regions.all[:-1] if each.device is None)
                sizes = sum(region.nbytes for region in on_host), len({ours for _, ours in pairs})
                notes[f"the source's {pair[1]}"] = memlock.explain(error, *sizes, stages=stages)
            else:
                keys = rail.keys.table.tolist()
                proposals.append(messages.Proposal(number, pair, rail.queues.terminal, keys))
        return messages.Proposals(
            proposals,
            [connected[pair] for pair in pairs if pair in connected],
            selection.fabric.priority,
            stages and not self._is_direct,
            notes | self._gpu_notes,
            selection.has_ports,
            bool(selection.nics),
        )

    def _usable_selection(self) -> Selection:
        try:
            if (selection := self._select()).has_ports:
                verbs()
                has_gpu = self._regions.device is not None
                self._is_direct = has_gpu and gpu.is_wanted() and not self._gpu_notes
        except (Unavailable, CudaError) as error:
            return Selection([], str(error), {})
        return selection

    def _open(self, pair: Pair, nic: Nic) -> _Rail:
        registry, device = self._registry, self._regions.device
        *lasting, holds = self._regions.all
        queues = registry.rail(nic, serves=True)
        on_host = [region for region in lasting if region.device is None]
        keys = registry.keys(nic, on_host, exposed=True, keep=True)
        # Only payloads gain from relaxed ordering.
        strict = nic._replace(relaxed_ordering=False)
        keys += registry.keys(strict, [holds], exposed=True, keep=False)
        if device is not None:
            registry.register_slots(nic, device, exposed=True)
        if self._is_direct:
            on_gpu = [region for region in lasting if region.device is not None]
            try:
                keys += registry.keys(nic, on_gpu, exposed=True, keep=True)
            except OSError as error:  # Then every rail stages it.
                self._is_direct = False
                note = f"{error.strerror}, so GPU memory is staged"
                self._gpu_notes["the source's GPUDirect"] = note
        return _Rail(pair, nic, queues, keys)

    def _connect(self, request: messages.Terminals) -> None:
        for number, terminal in request.terminals.items():
            with contextlib.suppress(OSError, TypeError, KeyError):  # The reader's probe will fail.
                queues = self._rails[number].queues
                queues.connect(terminal, path(queues.terminal, terminal, *self._priorities))

    def _stage(self, wire: Wire, read: Read) -> None:
        def expose(chunk: Array, _: int) -> None:
            keys = {}
            for number, rail in self._rails.items():
                try:
                    slot = self._registry.slot_keys(rail.nic, chunk, exposed=True)
                    keys[number] = slot.table.tolist()
                except OSError as error:  # Its device may have been reset.
                    log.warning("Cannot stage GPU memory for %s: %s", rail.nic, error)
            try:
                wire.send(messages.Window(address_of(chunk), chunk.nbytes, keys))
                wire.receive(messages.Taken)
            except BaseException:
                self._keep_only([])  # No hold covers the slot, which another transfer now gets.
                raise

        try:
            walk, device = self._regions.resolve(read.pieces)
        except (TypeError, ValueError) as error:
            raise Corrupt(f"The peer cannot read that: {error}.") from error
        if device is None:
            raise Corrupt("The peer asked for host memory to be staged.")
        staging.download(device, walk, expose)
