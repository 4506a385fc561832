"""Timed, verified hand-offs within one host, for `bench`, `doctor` and the benchmarks."""

import contextlib
import dataclasses
import time
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import xxhash

from tensorferry import _native
from tensorferry.cli.worker import Worker
from tensorferry.cuda import copies
from tensorferry.errors import Corrupt
from tensorferry.handoff.job import Report
from tensorferry.kv.cache import PagedCache, memory_of
from tensorferry.kv.endpoint import KVEndpoint
from tensorferry.kv.geometry import shards_of
from tensorferry.kv.heads import head_range
from tensorferry.kv.layout import KVLayout
from tensorferry.tensors.bits import view_bits
from tensorferry.tensors.device import DeviceArray
from tensorferry.tensors.dtypes import itemsize, numpy_dtype
from tensorferry.transfer.plan import Numbers
from tensorferry.transfer.planner import Planner


class Workload(NamedTuple):
    """A request of `blocks` blocks, scattered over pools of `pool` blocks."""

    layout: KVLayout
    blocks: int
    pool: int

    @property
    def tokens(self) -> int:
        return self.blocks * self.layout.block_size

    @property
    def piece(self) -> int:
        layout = self.layout
        return layout.block_size * layout.kv_heads * layout.head_dim * itemsize(layout.dtype)

    @property
    def nbytes(self) -> int:
        return self.piece * self.blocks * 2 * self.layout.layers

    def tables(self, seed: int) -> tuple[Numbers, Numbers]:
        """The source's and the destination's block tables."""
        draw = np.random.default_rng(seed).permutation
        return draw(self.pool)[: self.blocks], draw(self.pool)[: self.blocks]


WORKLOADS = {
    "KV": Workload(KVLayout(32, 8, 128, 16, "bfloat16"), 128, 256),  # Llama-3-8B, 2,048 tokens.
    "KV small": Workload(KVLayout(32, 8, 16, 16, "bfloat16"), 128, 1024),
}


def _host_pool(layout: KVLayout, blocks: int, shared: bool) -> PagedCache:
    """Filled with random bytes, so that every page is resident and no two are equal."""
    if shared:
        cache = PagedCache.allocate(layout, blocks)
    else:
        heads = len(head_range(layout))
        shape = (2, layout.layers, blocks, heads, layout.block_size, layout.head_dim)
        cache = PagedCache(layout, *np.empty(shape, numpy_dtype(layout.dtype)).swapaxes(3, 4))
    generator = np.random.default_rng()
    for tensor in (*cache.keys, *cache.values):
        words = tensor.swapaxes(1, 2).view(np.uint64)
        words[...] = generator.bit_generator.random_raw(words.shape)
    return cache


def _gpu_pool(layout: KVLayout, blocks: int, device: str) -> PagedCache:
    """It holds random bytes."""
    cache, generator = PagedCache.allocate(layout, blocks, device=device), np.random.default_rng()
    for tensor in (*cache.keys, *cache.values):
        array = view_bits(tensor).array
        assert isinstance(array, DeviceArray)
        words = generator.bit_generator.random_raw(array.nbytes // 8)
        copies.upload([(array, words)], after=())
    return cache


def filled_pool(
    layout: KVLayout, blocks: int, gpu: str | None = None, shared: bool = False
) -> PagedCache:
    return _gpu_pool(layout, blocks, gpu) if gpu else _host_pool(layout, blocks, shared)


def checksums(cache: PagedCache, table: Numbers) -> dict[int, int]:
    """One for each head."""
    sums = dict.fromkeys(head_range(cache.layout), 0)
    for tensor in map(copies.on_host, (*cache.keys, *cache.values)):
        for index, head in enumerate(sums):
            cells = tensor[table, :, index].tobytes()
            sums[head] = xxhash.xxh3_64_intdigest(cells, sums[head])
    return sums


class Rank:
    """One side, in a Worker. Its times are comparable across processes."""

    def __init__(
        self,
        work: Workload,
        layout: KVLayout,
        transport: str,
        gpu: str | None,
        listen: str = "127.0.0.1:0",
    ) -> None:
        self._work = work
        self._cache = filled_pool(layout, work.pool, gpu, shared=transport == "shm")
        self._endpoint = KVEndpoint(self._cache, transport=transport, listen=listen)

    def address(self) -> str:
        return self._endpoint.address

    def connect(self, addresses: list[str]) -> None:
        self._link = self._endpoint.connect(addresses)

    def expect(self, seed: int) -> None:
        self._incoming = self._endpoint.expect(
            str(seed), self._work.tables(seed)[1], self._work.tokens
        )

    def wait(self) -> float:
        self._incoming.wait()
        return time.monotonic()

    def draw(self, seed: int) -> None:
        """Choose the next request's blocks, which takes longer than a small hand-off."""
        self._next = str(seed), self._work.tables(seed)[0], self._work.tokens

    def start_writes(self, layerwise: bool) -> tuple[float, list[Future[Report]]]:
        layers = range(self._cache.layout.layers) if layerwise else [None]
        started = time.monotonic()
        return started, [self._link.write_cache(*self._next, layer=layer) for layer in layers]

    def write(self, layerwise: bool) -> float:
        started, sent = self.start_writes(layerwise)
        for future in sent:
            future.result()
        return started

    def checksums(self, table: Numbers) -> dict[int, int]:
        return checksums(self._cache, table)


class Handoff(contextlib.ExitStack):
    """A prefill worker joined to a decode worker, with a process for each rank.

    `shm` uses pools from `PagedCache.allocate`, and the other transports ordinary numpy memory.
    With `gpu`, such as "cuda:0", both pools are there.
    """

    def __init__(
        self, work: Workload, transport: str, tp: tuple[int, int] = (1, 1), gpu: str | None = None
    ) -> None:
        super().__init__()
        self._work = work
        self._gpu = gpu
        self._seed = 0
        try:
            self._prefill, self._decode = (self._start(transport, size) for size in tp)
            for rank in self._prefill + self._decode:
                rank.result()
            addresses = [rank.call("address") for rank in self._decode]
            for rank in self._prefill:
                rank.call("connect", addresses)
        except BaseException:
            self.close()
            raise

    def _start(self, transport: str, tp_size: int) -> list[Worker]:
        layout = dataclasses.replace(self._work.layout, tp_size=tp_size)
        layouts = (dataclasses.replace(layout, tp_rank=r) for r in range(tp_size))
        workers = (self._worker(self._work, each, transport, self._gpu) for each in layouts)
        return list(map(self.enter_context, workers))

    def _worker(self, *arguments: object) -> Worker:
        return Worker(f"{__name__}:Rank", *arguments)

    def run(self, layerwise: bool = False) -> float:
        """Seconds from the first `write_cache` to the last `wait` returning, on fresh blocks."""
        self._seed += 1
        for rank in self._prefill:
            rank.call("draw", self._seed)
        for rank in self._decode:
            rank.call("expect", self._seed)
            rank.start("wait")
        for rank in self._prefill:
            rank.start("write", layerwise)
        started: float = min(rank.result() for rank in self._prefill)
        ended: float = max(rank.result() for rank in self._decode)
        return ended - started

    def verify(self) -> None:
        """Check the bytes of the last run."""
        sides = self._prefill, self._decode
        for ranks, table in zip(sides, self._work.tables(self._seed), strict=True):
            for rank in ranks:
                rank.start("checksums", table)
        sent, received = (
            {pair for rank in ranks for pair in rank.result().items()} for ranks in sides
        )
        check_arrival(sent, received)


class BareCopy:
    """The machine's limit: the same pieces, copied natively on all cores within one process."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        self._seed = 0
        self._pools = [filled_pool(work.layout, work.pool, shared=True) for _ in range(2)]

    def run(self) -> float:
        """Seconds for the copy alone, without planning."""
        self._seed += 1
        work, (source, destination) = self._work, map(memory_of, self._pools)
        planner = Planner(shards_of(source.geometry), shards_of(destination.geometry))
        plan = planner.plan(*work.tables(self._seed), range(work.tokens))
        there = _native.Walk(source.regions.table, plan.source)
        here = _native.Walk(destination.regions.table, plan.destination)
        started = time.monotonic()
        _native.copy(there, here, _native.Gate())
        return time.monotonic() - started

    def verify(self) -> None:
        """Check the bytes of the last run."""
        check_arrival(*map(checksums, self._pools, self._work.tables(self._seed)))


def check_arrival(sent: object, received: object) -> None:
    if sent != received:
        raise Corrupt("The bytes that arrived are not those that were sent.")
