"""The store beside Ray, Redis and Mooncake Store, and at scale. Run `make bench-store`."""

import argparse
import contextlib
import functools
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import tensorferry
from benchmarks.store_sides import WORKLOADS
from benchmarks.timing import interleave, medians
from tensorferry.cli.output import print_table
from tensorferry.cli.worker import Worker

JOBS = "write", "read", "read and sum", "read into out"


def daemon(stack, *command, stdout=subprocess.DEVNULL):
    process = subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def serve(stack, capacity):
    command = sys.executable, "-m", "tensorferry", "serve", "--listen", "127.0.0.1:0"
    node = daemon(stack, *command, "--capacity", capacity, stdout=subprocess.PIPE)
    return node, node.stdout.readline().strip()


def contenders(stack, peers):
    socket = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "redis")
    daemon(stack, "redis-server", "--port", "0", "--unixsocket", socket, "--save", "")
    [mooncake] = peers.glob("lib/*/site-packages/mooncake")
    daemon(
        stack, mooncake / "mooncake_master", "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"
    )
    time.sleep(2)
    options = "--host=127.0.0.1", "--metadata_server=P2PHANDSHAKE", "--global_segment_size=1GB"
    daemon(stack, mooncake / "mooncake_client", *options)
    _, address = serve(stack, "1GiB")
    time.sleep(3)
    theirs = peers / "bin/python"
    env = os.environ | {"PYTHONPATH": os.getcwd(), "GLOG_minloglevel": "2", "MC_STORE_MEMCPY": "1"}
    sides = {}
    for name, python, kind, *args in [
        ("numpy", sys.executable, "Tensorferry", address, "numpy"),
        ("torch", sys.executable, "Tensorferry", address, "torch"),
        ("Ray", theirs, "Ray"),
        ("Redis", theirs, "Redis", socket),
        ("Mooncake", theirs, "Mooncake", "127.0.0.1:50052"),
    ]:
        side = Worker(f"benchmarks.store_sides:{kind}", *args, python=[python], env=env)
        sides[name] = stack.enter_context(side)
        side.result()
        stack.callback(side.call, "close")
    return sides


def compare(peers, rounds):
    rows = []
    with contextlib.ExitStack() as stack:
        sides = contenders(stack, peers)
        for workload in WORKLOADS:
            for job in JOBS:
                runs = {
                    n: functools.partial(s.call, "run", workload, job) for n, s in sides.items()
                }
                seconds = medians(interleave(runs, rounds)).values()
                rows.append([workload, job, *(f"{each * 1e6:,.1f}" for each in seconds)])
    print_table(["workload", "job", *(f">{name} us" for name in sides)], rows)


def memory_beside_the_arena(node, store):
    status = pathlib.Path(f"/proc/{node.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024 - store.stats()["allocated"]


def scale(rounds):
    """Two stores take turns, at random keys."""
    value, generator, runs, overheads = np.ones(64, "u1"), np.random.default_rng(0), {}, {}

    def timed(call, count):
        keys = [f"request-{n:012}" for n in generator.integers(0, count, 2000)]
        started = time.perf_counter()
        for key in keys:
            call(key)
        return (time.perf_counter() - started) / len(keys)

    with contextlib.ExitStack() as stack:
        for count in (100_000, 1_000_000):
            node, address = serve(stack, "256MiB")
            store = stack.enter_context(tensorferry.Store(address))
            before = memory_beside_the_arena(node, store)
            for start in range(0, count, 10_000):
                keys = [f"request-{n:012}" for n in range(start, start + 10_000)]
                store.mset(keys, [value] * len(keys))
            taken = memory_beside_the_arena(node, store) - before + store.stats()["used"]
            overheads[count] = taken / count - value.nbytes
            runs["get", count] = functools.partial(timed, store.get, count)
            runs["set", count] = functools.partial(
                timed, functools.partial(store.set, value=value), count
            )
        seconds = medians(interleave(runs, rounds))
    print_table(
        [">keys", ">get us", ">set us", ">overhead, bytes a key"],
        (
            (f"{n:,}", *(f"{seconds[job, n] * 1e6:.1f}" for job in ("get", "set")), f"{extra:.0f}")
            for n, extra in overheads.items()
        ),
    )


def start_up(rounds):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        with tensorferry.Store():
            times.append(time.perf_counter() - started)
    print(f"An embedded node starts in {statistics.median(times):.2f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=pathlib.Path, required=True, help="their environment")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    compare(options.peers.absolute(), options.rounds)
    scale(options.rounds)
    start_up(options.rounds)


if __name__ == "__main__":
    main()
