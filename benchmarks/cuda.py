"""The GPU path against its targets, on the KV workload. Run it with `make bench-gpu`."""

import argparse
import statistics
import time

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.sides import timed
from tensorferry import Store, _native, cuda
from tensorferry.cli.gpus import ContiguousCopy, gpu_names
from tensorferry.cli.local_bench import WORKLOADS, Handoff, Workload, filled_pool
from tensorferry.cuda import kernel
from tensorferry.cuda.driver import context_of
from tensorferry.cuda.streams import Stream
from tensorferry.kv.cache import memory_of
from tensorferry.kv.geometry import shards_of
from tensorferry.transfer.planner import Planner

GPU = "cuda:0"
CAPS = (2, 8, 16, 32, 64, 128, kernel.LARGEST_GRID)


class Pieces:
    """The workload's pieces between two pools of this process."""

    def __init__(self, work):
        self._sides = [memory_of(filled_pool(work.layout, work.pool, GPU)) for _ in range(2)]
        source, destination = self._sides
        planner = Planner(shards_of(source.geometry), shards_of(destination.geometry))
        plan = planner.plan(*work.tables(0), range(work.tokens))
        walks = [s.regions.resolve(p).walk for s, p in zip(self._sides, plan, strict=True)]
        words, self._tiles = _native.gather_table(*walks)
        self._table = cuda.runtime().malloc(words.nbytes)
        cuda.runtime().memcpy(self._table, words)
        self._piece = work.piece
        self._starts = [
            [at for start, n in walk.spans() for at in range(start, start + n, work.piece)]
            for walk in walks
        ]
        self._context = context_of(0)
        self._stream = Stream(self._context, urgent=True)  # As a lane's is.

    def _launch(self, cap):
        kernel.launch(self._context, self._stream.handle, self._table.address, self._tiles, cap)

    def by_kernel(self, cap, repeats=8):
        started = time.monotonic()
        for _ in range(repeats):
            self._launch(cap)
        self._stream.synchronize()
        return (time.monotonic() - started) / repeats

    def beside(self, multiply, cap):
        """Seconds for one transfer, and for each of the products made until it ends."""
        started = time.monotonic()
        self._launch(cap)
        end = cuda.runtime().record(self._stream)
        products = [timed(multiply)[0]]
        while not end.done():
            products.append(timed(multiply)[0])
        return time.monotonic() - started, statistics.fmean(products)

    def one_by_one(self):
        """Straight on the bindings, so that none of our checks count against it."""
        copy, stream = self._context.api.cuMemcpyAsync, self._stream.handle
        started = time.monotonic()
        for source, destination in zip(*self._starts, strict=True):
            (status,) = copy(destination, source, self._piece, stream)
        self._stream.synchronize()
        assert not int(status), status
        return time.monotonic() - started


class Copies(Contender):
    """A job for each way to copy. The tests check the bytes of all but the hand-off."""

    in_harness = True

    def __init__(self, runs, handoff):
        super().__init__(*runs)
        self.runs, self.handoff = runs, handoff

    def run(self, job):
        cuda.runtime().set_device(0)  # The warm-up runs on another thread.
        return [self.runs[job]()]

    def verify(self, job):
        if self.runs[job] == self.handoff.run:
            self.handoff.verify()


def matrix_product():
    """A function that runs one layer's product for a decode batch. None without torch's CUDA."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    batch, weights = (torch.randn(n, 8192, dtype=torch.float16, device=GPU) for n in (256, 8192))

    def multiply():
        torch.mm(batch, weights)
        torch.cuda.current_stream().synchronize()

    return multiply


def print_caps(pieces, multiply, rounds):
    alone, beside = [], {cap: [] for cap in CAPS}
    for _ in range(1 + rounds):  # The first warms up.
        alone.append(timed(multiply)[0])
        for cap, samples in beside.items():
            samples.append(pieces.beside(multiply, cap))
    print(f"\n| {kernel.GRID_CAP} | Transfer, ms | Matrix product beside it, ms |\n|---|--:|--:|")
    print(f"| no transfer | | {statistics.median(alone[1:]) * 1e3:.3f} |")
    for cap, samples in beside.items():
        transfer, product = map(statistics.median, zip(*samples[1:], strict=True))
        print(f"| {cap} | {transfer * 1e3:.3f} | {product * 1e3:.3f} |")


def measure(work, pieces, rounds):
    tensor = cuda.runtime().malloc(work.nbytes)
    with Handoff(work, "cuda-ipc", gpu=GPU) as handoff, Store(capacity="2GiB") as store:
        runs = {
            "contiguous copy": ContiguousCopy(work.nbytes, "within").run,
            "gather kernel with no cap": lambda: pieces.by_kernel(kernel.LARGEST_GRID),
            "gather kernel": lambda: pieces.by_kernel(kernel.grid_cap()),
            "hand-off between processes": handoff.run,
            "a copy for each piece": pieces.one_by_one,
            "pinned copy to the host": ContiguousCopy(work.nbytes, "to host").run,
            "set": lambda: timed(store.set, "k", tensor)[0],
            "pinned copy from the host": ContiguousCopy(work.nbytes, "from host").run,
            "get": lambda: timed(store.get, "k", out=tensor)[0],
        }
        found = interleave("KV", work.nbytes, {"tensorferry": Copies(runs, handoff)}, rounds)
    return {each.job: each.median for each in found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--blocks", type=int, default=WORKLOADS["KV"].blocks)
    options = parser.parse_args()
    work = Workload(WORKLOADS["KV"].layout, options.blocks, 2 * options.blocks)
    cuda.runtime().set_device(0)
    pieces = Pieces(work)
    took = measure(work, pieces, options.rounds)
    print(f"{gpu_names()[0]}: {work.nbytes >> 20} MiB, medians of {options.rounds} rounds\n")
    print("| Copy | ms | GB/s |\n|---|--:|--:|")
    for name, seconds in took.items():
        print(f"| {name} | {seconds * 1e3:.3f} | {work.nbytes / seconds / 1e9:.1f} |")
    gather, whole = took["gather kernel"], took["hand-off between processes"]
    uncapped = took["gather kernel with no cap"]
    print("\n| Target | Measured | |\n|---|--:|---|")
    for name, value, least, most in [
        ("uncapped kernel at 0.8 of a plain copy", took["contiguous copy"] / uncapped, 0.8, None),
        ("at most 1 ms more from end to end", (whole - gather) * 1e3, None, 1),
        ("10 times a copy for each piece", took["a copy for each piece"] / whole, 10, None),
        ("set at 0.85 of a pinned copy", took["pinned copy to the host"] / took["set"], 0.85, None),
        ("get at 0.85 of one", took["pinned copy from the host"] / took["get"], 0.85, None),
    ]:
        met = value >= least if most is None else value <= most
        print(f"| {name} | {value:.2f} | {'met' if met else 'missed'} |")
    if multiply := matrix_product():
        print_caps(pieces, multiply, options.rounds)
    else:
        print("\nTiming a matrix product beside a transfer needs torch's CUDA build.")


if __name__ == "__main__":
    main()
