"""The CPU time that RDMA needs before a NIC takes over. It needs the verbs module, but no NIC."""

import time

import numpy as np

from benchmarks.timing import interleave, medians
from tensorferry._native import Walk
from tensorferry.cli.trial import WORKLOADS
from tensorferry.kv.cache import PagedCache, memory_of
from tensorferry.kv.coverage import Box
from tensorferry.kv.layout import head_range
from tensorferry.kv.reshard import Route
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.rdma.registry import verbs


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


def main():
    import ml_dtypes  # noqa: F401 - It gives numpy the name "bfloat16".

    work, seeds = WORKLOADS["KV"], iter(range(10_000))
    (source, remote), (destination, local) = layered(work), layered(work)
    route, box = (
        Route(source.geometry, destination.geometry),
        Box(head_range(work.layout), range(work.tokens)),
    )
    counts = []

    def run():
        tables, plan = work.tables(next(seeds)), Plan([], [])
        started = time.thread_time()
        route.extend(plan, *tables, box, list(range(work.layout.layers)))
        there = Walk(source.regions.table, plan.source)
        here = Walk(destination.regions.table, plan.destination)
        counts.append(verbs().count_requests(remote, local, there, here))
        return time.thread_time() - started

    seconds = medians(interleave({"requests": run}, 201))["requests"]
    reads, chains = np.median(counts, axis=0)
    print(f"From block tables to {reads:.0f} reads in {chains:.0f} chains: {seconds * 1e3:.3f} ms")
    print(f"Their bytes take {work.nbytes * 8 / 400e9 * 1e3:.1f} ms on a 400G link.")


if __name__ == "__main__":
    main()
