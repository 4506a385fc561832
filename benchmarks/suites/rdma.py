"""The CPU time that RDMA needs before a NIC takes over. It needs the verbs module, but no NIC."""

import time

import ml_dtypes  # noqa: F401 - It gives numpy the name "bfloat16".
import numpy as np

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.results import Measurement
from tensorferry._native import Walk
from tensorferry.cli.local_bench import WORKLOADS
from tensorferry.kv.cache import PagedCache, memory_of
from tensorferry.kv.geometry import shards_of
from tensorferry.transfer.planner import Planner
from tensorferry.transfer.rdma.registry import verbs

KV = WORKLOADS["KV"]


def layered(work):
    """A tensor, and so a key, for each layer's keys and for its values, as engines have them."""
    layout = work.layout
    shape = work.pool, layout.kv_heads, layout.block_size, layout.head_dim
    keys, values = (
        [np.empty(shape, layout.dtype).swapaxes(1, 2) for _ in range(layout.layers)] for _ in "kv"
    )
    memory = memory_of(PagedCache(layout, keys, values))
    spans = memory.regions.table[memory.regions.table[:, 0].argsort()]
    return memory, np.column_stack([spans, np.arange(len(spans))])


class Planning(Contender):
    in_harness = True

    def start(self):
        (self.source, self.remote), (self.destination, self.local) = layered(KV), layered(KV)
        shards = shards_of(self.source.geometry), shards_of(self.destination.geometry)
        self.planner, self.seed = Planner(*shards), 0

    def run(self, job):
        return [self._plan() for _ in range(20)]

    def _plan(self):
        self.seed += 1
        tables = KV.tables(self.seed)
        started = time.thread_time()
        plan = self.planner.plan(*tables, range(KV.tokens))
        there = Walk(self.source.regions.table, plan.source)
        here = Walk(self.destination.regions.table, plan.destination)
        self.reads, _ = verbs().count_requests(self.remote, self.local, there, here)
        return time.thread_time() - started

    def verify(self, job):
        """No bytes move. Neighbouring pieces merge, and none is split."""
        if not 2 * KV.layout.layers <= self.reads <= KV.nbytes // KV.piece:
            raise ValueError(f"The plan has {self.reads} reads.")


def planning(rounds):
    planner = Planning("plan")
    yield from interleave("RDMA", KV.nbytes, {"tensorferry": planner}, rounds)
    yield Measurement("RDMA", "reads", "tensorferry", size=planner.reads)
