"""The queue beside TransferQueue, and with a long backlog. Run `make bench-queue`."""

import argparse
import contextlib
import functools
import itertools
import os
import time

import numpy as np

from benchmarks.queue_sides import LARGE_BYTES, ROWS, SIZE
from benchmarks.store import memory_beside_the_arena, serve
from benchmarks.timing import interleave, medians
from tensorferry import Queue, Sampler, Store
from tensorferry.cli.output import print_table
from tensorferry.cli.worker import Worker


def start(stack, kind, *args):
    env = os.environ | {"PYTHONPATH": os.getcwd(), "TQ_LOGGING_LEVEL": "ERROR"}
    side = stack.enter_context(Worker(f"benchmarks.queue_sides:{kind}", *args, env=env))
    side.result()
    stack.callback(side.call, "close")
    return side


def put_then_take(producer, consumer, seeds):
    seed = next(seeds)
    put, (take, reading) = producer.call("put", seed), consumer.call("take", seed)
    return put + take, put + take + reading


def compare(rounds):
    with contextlib.ExitStack() as stack:
        _, address = serve(stack, "256MiB")
        pairs = {
            f"tensorferry, {name}": [start(stack, "Tensorferry", address, name) for _ in range(2)]
            for name in ("torch", "numpy")
        }
        default = start(stack, "TransferQueue", "SimpleStorage")
        pairs["TransferQueue"] = default, start(stack, "TransferQueue", "", default.call("address"))
        runs = {
            name: functools.partial(put_then_take, *pair, itertools.count())
            for name, pair in pairs.items()
        }
        rates = {n: ROWS / np.median(each, axis=0) for n, each in interleave(runs, rounds).items()}
        print_table(
            ["Queue workload", ">samples/s", ">ratio", ">and every byte read", ">ratio"],
            (
                (
                    name,
                    *(
                        text
                        for ours, theirs in zip(each, rates["TransferQueue"], strict=True)
                        for text in (f"{ours:,.0f}", f"{ours / theirs:.1f}x")
                    ),
                )
                for name, each in rates.items()
            ),
        )
        backends, rows = (
            {"default": default, "ours": start(stack, "TransferQueue", "Tensorferry")},
            [],
        )
        for job in ("put", "get", "get and sum"):
            runs = {n: functools.partial(side.call, "kv", job) for n, side in backends.items()}
            theirs, ours = medians(interleave(runs, rounds)).values()
            rows.append([job, f"{theirs * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{theirs / ours:.1f}x"])
        title = f"TransferQueue's KV calls, {LARGE_BYTES >> 20} MiB"
        print_table([title, ">its default ms", ">our backend ms", ">ratio"], rows)


def backlog(rounds):
    """Each round takes 32 batches, and then puts as many rows back."""

    def put(queue, count):
        for first in range(0, count, 4096):
            numbers = range(first, min(count, first + 4096))
            queue.put({"x": numbers}, groups=[number // 4 for number in numbers])

    def timed(queue, sampler):
        started = time.perf_counter()
        for _ in range(32):
            queue.take("t", ["x"], size=SIZE, timeout=0, sampler=sampler).ack()
        seconds = (time.perf_counter() - started) / 32
        put(queue, 32 * SIZE)
        return seconds

    runs, overheads = {}, {}
    with contextlib.ExitStack() as stack:
        for count in (10_000, 1_000_000):
            node, address = serve(stack, "256MiB")
            store = stack.enter_context(Store(address))
            queue = Queue(store, "q", tasks=["t"], group_size=4)
            before = memory_beside_the_arena(node, store)
            put(queue, count)
            overheads[count] = (memory_beside_the_arena(node, store) - before) / count
            for groups in (False, True):
                runs[count, groups] = functools.partial(timed, queue, Sampler(groups=groups))
        seconds = medians(interleave(runs, rounds))
    print_table(
        [">backlog", ">take and ack, us", ">of whole groups, us", ">ledger, bytes a row"],
        (
            (f"{n:,}", *(f"{seconds[n, g] * 1e6:.0f}" for g in (False, True)), f"{extra:.0f}")
            for n, extra in overheads.items()
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    compare(options.rounds)
    backlog(options.rounds)


if __name__ == "__main__":
    main()
