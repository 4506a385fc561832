"""Makes the reader's rails: it agrees on pairs of ports with the source, and tries each."""

import functools
import itertools
import mmap
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from tensorferry._native import Gate, Walk
from tensorferry.errors import Corrupt, PeerLost
from tensorferry.net.dial import SET_UP_SECONDS
from tensorferry.net.wire import Message, Wire
from tensorferry.transfer.plan import Numbers, runs
from tensorferry.transfer.rdma import gpu, memlock, messages
from tensorferry.transfer.rdma.fabric import path
from tensorferry.transfer.rdma.landing import BUFFER_BYTES
from tensorferry.transfer.rdma.nics import MAX_NICS, Nic, Selection
from tensorferry.transfer.rdma.pairing import Pair
from tensorferry.transfer.rdma.registry import Keys, Registry, merged, verbs
from tensorferry.transfer.regions import Regions, region_of, region_table

if TYPE_CHECKING:
    from tensorferry import _verbs

_PROBE_BYTES = 16 << 10
_M = TypeVar("_M", bound=Message)


class Rail(NamedTuple):
    number: int  # The source's name for it.
    pair: Pair
    nic: Nic
    queues: "_verbs.Rail"
    remote: Numbers
    local: Keys  # For the pool in host memory, and the buffers.
    on_gpu: Keys | None = None


class Rails(NamedTuple):
    """What a reader can use."""

    working: list[Rail]
    notes: dict[str, str]  # What it cannot, and why.
    source_stages: bool = False
    is_direct: bool = False  # Whether the pool's GPU memory is registered for every rail.
    source_has_ports: bool = False
    source_has_usable_ports: bool = False

    def without_failed(self, others: Mapping[int, str]) -> "Rails":
        """`others` says, by number, why rails whose queue pairs are sound cannot be used."""
        reasons = [rail.queues.failure or others.get(rail.number) for rail in self.working]
        if not any(reasons):
            return self
        pairs = list(zip(self.working, reasons, strict=True))
        failed = {" to ".join(rail.pair): why for rail, why in pairs if why}
        working = [rail for rail, why in pairs if not why]
        return self._replace(working=working, notes=self.notes | failed)


def key_table(rows: messages.Rows) -> Numbers:
    return np.array(rows, np.int64).reshape(-1, 3)


def span(address: int, nbytes: int) -> Walk:
    return Walk(region_table([(address, nbytes)]), [runs(nbytes)])


class Requests:
    """The connection on which the source answers. Hold `lock` for as long as an answer lasts."""

    def __init__(self, wire: Wire) -> None:
        self.wire, self.lock = wire, threading.Lock()

    def ask(self, request: Message, answer: type[_M], seconds: float | None = None) -> _M:
        """With `seconds`, the source may be silent for that long, whatever the wire allows."""
        with self.lock:
            deadline = self.wire.deadline
            try:
                if seconds and deadline is None:
                    self.wire.deadline = time.monotonic() + seconds
                self.wire.send(request)
                return self.wire.receive(answer)
            except PeerLost:
                self.wire.interrupt()  # A late answer would pass for that of the next request.
                raise
            finally:
                self.wire.deadline = deadline


class RailMaker:
    """One thread at a time uses it, while another may read over the rails that it has made.

    `pool` is where most reads will go. It is registered once, and other memory never.
    """

    def __init__(self, pool: Regions, registry: Registry, holds_address: int, wakeup: int) -> None:
        self._pool, self._registry = pool, registry
        self._on_host = [region for region in pool.all if region.device is None]
        self._holds_address, self._wakeup = holds_address, wakeup
        # Not from the heap: before Linux 5.12, a forked child lacks every page that is registered.
        memory = mmap.mmap(-1, BUFFER_BYTES + _PROBE_BYTES, mmap.MAP_PRIVATE)
        self._memory = np.frombuffer(memory, np.uint8)
        self.buffers = self._memory[:BUFFER_BYTES]  # Every rail can read into them.
        self._is_direct = pool.device is not None and gpu.is_wanted()
        self._gpu_notes: dict[str, str] = {}
        self._seen: set[str] = set()

    def make(self, requests: Requests, selection: Selection, connected: list[Rail]) -> Rails:
        """The best rails that work now. Those `connected` are taken to, and may be among them."""
        notes, failed = selection.problems(self._seen), list[Pair]()
        for _ in ("the chosen ports", "with spares"):
            numbers, priority = [rail.number for rail in connected], selection.fabric.priority
            ports = messages.Ports(selection.ports(), priority, numbers, failed)
            offered = requests.ask(ports, messages.Proposals, SET_UP_SECONDS)  # It registers.
            notes |= offered.notes
            made = self._connect_all(requests, selection, offered, notes)
            working = [rail for rail in connected if rail.number in offered.kept]
            working += self._probe_all(made, notes)
            if working or not (failed := [rail.pair for rail in made]):
                break
        working = self._with_gpu(working or connected)
        has_ports = offered.has_ports, offered.has_usable_ports
        return Rails(working, notes | self._gpu_notes, offered.staged, self._is_direct, *has_ports)

    def _connect_all(
        self,
        requests: Requests,
        selection: Selection,
        offered: messages.Proposals,
        notes: dict[str, str],
    ) -> list[Rail]:
        nics, made = selection.by_label(), []
        if any(proposal.pair[0] not in nics for proposal in offered.rails):
            raise Corrupt("The source proposed a port that it was not offered.")
        for proposal in offered.rails:
            nic = nics[proposal.pair[0]]
            try:
                rail = self._open(nic, proposal)
                ends = rail.queues.terminal, proposal.terminal
                rail.queues.connect(
                    ends[1], path(*ends, selection.fabric.priority, offered.priority)
                )
                made.append(rail)
            except OSError as error:
                nbytes = sum(region.nbytes for region in merged(self._on_host))
                count = len({each.pair[0] for each in offered.rails})
                stages = self._pool.device is not None
                notes[str(nic)] = memlock.explain(error, nbytes, count, stages=stages)
        if made:
            terminals = {rail.number: rail.queues.terminal for rail in made}
            requests.ask(messages.Terminals(terminals), messages.Acknowledged)
        return made

    def _open(self, nic: Nic, proposal: messages.Proposal) -> Rail:
        registry = self._registry
        queues = registry.rail(nic, serves=False)
        local = registry.keys(nic, self._on_host, exposed=False, keep=True)
        local += registry.keys(nic, [region_of(self._memory)], exposed=False, keep=False)
        if self._pool.device is not None:
            registry.register_slots(nic, self._pool.device, exposed=False)
        return Rail(proposal.number, proposal.pair, nic, queues, key_table(proposal.keys), local)

    def _probe_all(self, rails: list[Rail], notes: dict[str, str]) -> list[Rail]:
        """Two active ports need not reach each other, or not with full packets: so try a read."""
        there, here = span(self._holds_address, _PROBE_BYTES), self._memory[BUFFER_BYTES:]

        def probe(rail: Rail) -> bool:
            route = rail.queues, rail.remote, rail.local.table
            try:
                verbs().read([route], there, Walk.over([here]), Gate(), self._wakeup)
            except OSError as error:
                notes[" to ".join(rail.pair)] = rail.queues.failure or str(error.strerror)
                return False
            return True

        with ThreadPoolExecutor(2 * MAX_NICS, "tensorferry-probe") as threads:  # Each may take 4 s.
            return list(itertools.compress(rails, threads.map(probe, rails)))

    def _with_gpu(self, rails: list[Rail]) -> list[Rail]:
        """Once a NIC has refused the GPU's memory, all of them stage it."""
        if not self._is_direct:
            return rails
        on_gpu = [region for region in self._pool.all if region.device is not None]
        keys = functools.partial(self._registry.keys, regions=on_gpu, exposed=False, keep=True)
        try:
            return [rail._replace(on_gpu=keys(rail.nic)) for rail in rails]
        except OSError as error:
            self._is_direct = False
            self._gpu_notes["GPUDirect"] = f"{error.strerror}, so GPU memory is staged"
            return rails
