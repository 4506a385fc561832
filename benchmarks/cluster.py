"""Reads from another host, and the directory's load. Run `make bench-cluster`.

The hosts are network namespaces on a bridge, as in the tests.
"""

import argparse
import contextlib
import functools
import itertools
import os
import pathlib
import sys
import time

from benchmarks.cluster_sides import WORKLOADS
from benchmarks.store import daemon
from benchmarks.timing import interleave, medians
from tensorferry.cli.output import print_table
from tensorferry.cli.worker import Worker
from tests.cluster.rig import Cluster


def contenders(stack, cluster, peers):
    """Each one's writer, or None, and its reader."""
    near, far = cluster.nodes
    env = os.environ | {"PYTHONPATH": os.getcwd(), "GLOG_minloglevel": "2"}

    def side(node, kind, *args, python=sys.executable):
        command, bind = [*node.host.enter, python], {"MC_TCP_BIND_ADDRESS": node.host.address}
        worker = Worker(f"benchmarks.cluster_sides:{kind}", *args, python=command, env=env | bind)
        stack.enter_context(worker).result()
        return worker

    def sockets(streams):
        sender, receiver = side(far, "Socket", streams), side(near, "Socket", streams)
        sender.call("listen", far.host.address)
        receiver.call("connect", far.host.address)
        sender.call("serve")
        return None, receiver

    writer = side(far, "Tensorferry", far.socket)
    sides = {
        "socket": sockets(1),
        "2 sockets": sockets(2),
        "tensorferry": (writer, side(near, "Tensorferry", near.socket)),
        "with out=": (writer, side(near, "Tensorferry", near.socket, True)),
    }
    if peers:
        [mooncake], host = peers.glob("lib/*/site-packages/mooncake"), cluster.directory.host
        options = f"--rpc_address={host.address}", "--metrics_host=127.0.0.1"
        daemon(stack, *host.enter, mooncake / "mooncake_master", *options)
        time.sleep(2)
        master, python = f"{host.address}:50051", peers / "bin/python"
        sides["Mooncake"] = tuple(
            side(node, "Mooncake", node.host.address, master, segment, python=python)
            for node, segment in ((far, 512 << 20), (near, 0))
        )
    return sides


def compare(sides, rounds):
    numbers, rows = itertools.count(), []

    def first_read(workload, writer, reader):
        keys = [f"key-{next(numbers)}" for _ in range(WORKLOADS[workload][0])]
        if writer:
            writer.call("write", workload, keys)
        seconds = reader.call("timed", workload, keys)
        if writer:
            writer.call("delete", keys)
        return seconds

    for workload in WORKLOADS:
        runs = {n: functools.partial(first_read, workload, *pair) for n, pair in sides.items()}
        seconds = medians(interleave(runs, rounds)).values()
        rows.append([workload, *(f"{each * 1e3:.2f}" for each in seconds)])
    print_table(["first read of", *(f">{name} ms" for name in sides)], rows)


def load(cluster):
    """The server's own processor time and memory, with the work that follows each call."""
    near, far = cluster.stores
    server, rows = cluster.directory.client, []

    def spent():
        time.sleep(0.1)
        info = server.info("cpu")
        return info["used_cpu_sys"] + info["used_cpu_user"]

    for size, count in ((1, 2000), (256, 51_200)):
        keys = [f"{n:048}" for n in range(count)]
        batches = [keys[start : start + size] for start in range(0, count, size)]
        jobs = {
            "set": lambda batch: far.mset(batch, batch),
            "first get on another node": near.mget,
            "later get": near.mget,
            "delete": lambda batch: far.delete(*batch),
        }
        memory = server.info("memory")["used_memory"]
        for name, job in jobs.items():
            before, started = spent(), time.perf_counter()
            for batch in batches:
                job(batch)
            seconds = (time.perf_counter() - started) / len(batches)
            cost = (spent() - before) / count
            each = max(0, server.info("memory")["used_memory"] - memory) / count
            rows.append([name, size, f"{seconds * 1e6:,.0f}", f"{cost * 1e6:.1f}", f"{each:.0f}"])
    print_table(["call", ">keys", ">us a call", ">directory us a key", ">its bytes a key"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=pathlib.Path, help="Mooncake's environment")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    with contextlib.closing(Cluster(2, "512MiB", disks=0)) as cluster:
        with contextlib.ExitStack() as stack:
            peers = options.peers and options.peers.absolute()
            compare(contenders(stack, cluster, peers), options.rounds)
        load(cluster)


if __name__ == "__main__":
    main()
