"""Reads from another host, and the directory's load. Hosts are namespaces on a bridge."""

import contextlib
import itertools
import sys
import time

import numpy as np

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.results import Measurement
from benchmarks.sides import check
from benchmarks.sides.store import Values
from benchmarks.suites.kv import MOONCAKE_TCP
from benchmarks.suites.sockets import BareSockets
from benchmarks.suites.store import TENFOLD, start_mooncake_master
from tests.cluster.loopback import LocalDirectory, connected
from tests.cluster.rig import Cluster
from tests.hosts import switched

WORKLOADS = {
    "64 MiB": Values(1, 64 << 20, 1),
    "256 x 64 KiB": Values(256, 64 << 10, 1),
    "1 KiB": Values(1, 1024, 200),
}
INTO = "read into out"


class Pair(Contender):
    """A writer on one host, and a reader on another."""

    def __init__(self, work, *jobs):
        super().__init__(*jobs)
        self.work = work

    def client(self, host, kind, *arguments):
        side, python = (f"store:{kind}", self.work, *arguments), [*host.enter, sys.executable]
        env = MOONCAKE_TCP | {"MC_TCP_BIND_ADDRESS": host.address}
        return self.workers(side, python=python, env=env)[0]

    def prepare(self, job):
        self.reader.call("prepare", job, write=False)
        self.writer.call("prepare", job)

    def run(self, job):
        return self.reader.call("run", job)

    def verify(self, job):
        self.reader.call("verify", job)

    def tidy(self, job):
        self.reader.call("tidy", job, delete=False)
        self.writer.call("tidy", job)


class Ours(Pair):
    side = "Tensorferry"

    def start(self):
        cluster = Cluster(2, str(self.work.capacity), disks=0)
        self.callback(cluster.close)
        for store in cluster.stores:  # They would take a share of the nodes' memory.
            store.close()
        self.writer, self.reader = (
            self.client(node.host, self.side, "numpy", node.socket) for node in cluster.nodes
        )


class OursCached(Ours):
    side = "TensorferryCache"


class Mooncake(Pair):
    def start(self):
        switch, hosts = self.enter_context(switched(2))
        master = start_mooncake_master(self, switch.address, switch.enter)
        self.writer, self.reader = (
            self.client(host, "RemoteMooncake", host.address, master, segment)
            for host, segment in zip(hosts, (self.work.capacity, 0), strict=True)
        )


class Sockets(BareSockets):
    def __init__(self, work, streams):
        super().__init__(INTO, work.size, work.size, streams=streams, calls=work.calls)

    def places(self):
        _, (far, near) = self.enter_context(switched(2))
        return far.address, far.enter, near.enter


def compare(workloads, rounds):
    for name, work in workloads.items():
        contenders = {
            "tensorferry": Ours(work, "read", INTO),
            "Mooncake": Mooncake(work, INTO),
            "bare socket": Sockets(work, 1),
            "bare sockets": Sockets(work, 2),
        }
        if name == "1 KiB":
            contenders["tensorferry, cache"] = OursCached(work, "read", INTO)
        yield from interleave(f"remote {name}", work.size, contenders, rounds)


def usual(rounds):
    return compare(WORKLOADS, rounds)


def tenfold(rounds):
    return compare(TENFOLD, rounds)


def _used(server):
    info = server.client.info("cpu", "memory")
    return np.array([info["used_cpu_sys"] + info["used_cpu_user"], info["used_memory"]])


class Directory(Contender):
    """Its times are the server's own processor time for a key, with the work that follows a call.

    The jobs come in this order, so each round's keys go through all of them.
    """

    in_harness = True

    def __init__(self, cluster, size, calls):
        super().__init__("set", "first get", "later get", "delete", "set with copies")
        self.cluster, self.size, self.calls = cluster, size, calls
        self.numbers, self.added = itertools.count(), {}

    def prepare(self, job):
        if job.startswith("set"):
            keys = (f"{number:048}" for number in self.numbers)
            self.batches = [list(itertools.islice(keys, self.size)) for _ in range(self.calls)]

    def run(self, job):
        near, far = self.cluster.stores
        writes = {
            "set": lambda keys: far.mset(keys, keys),
            "set with copies": lambda keys: far.mset(keys, keys, copies=2),
            "delete": lambda keys: far.delete(*keys),
        }
        before = _used(self.cluster.directory)
        self.got = list(map(writes.get(job, near.mget), self.batches))
        time.sleep(0.1)
        seconds, self.added[job] = (_used(self.cluster.directory) - before) / (
            self.size * self.calls
        )
        return [seconds]

    def verify(self, job):
        if job.endswith("get"):
            check(self.got == self.batches)
        else:
            check((self.batches[-1][-1] in self.cluster.stores[1]) == job.startswith("set"))


def _heartbeats(rounds):
    """The server's time for one. The other members are only leases, which is all that it reads."""
    with LocalDirectory() as server, connected(server.url) as node:
        server.client.zadd("tensorferry:1:leases", {f"{n:016x}": 1 << 60 for n in range(999)})
        node.ask("join", "127.0.0.1:1", node.run, [])
        for job, tag in ("usual", node.ask("beat", "0 0 0", "")[0]), ("changed", ""):
            before = _used(server)[0]
            for _ in range(500 * rounds):
                node.ask("beat", "0 0 0", tag)
            seconds = float(f"{(_used(server)[0] - before) / (500 * rounds):.4g}")
            yield Measurement("heartbeat", job, "tensorferry", 1, rounds, 500 * rounds, seconds)


def directory(rounds):
    yield from _heartbeats(rounds)
    with contextlib.closing(Cluster(2, "256MiB", disks=0)) as cluster:
        for name, size, calls in (("1 key a call", 1, 500), ("256 keys a call", 256, 40)):
            contender = Directory(cluster, size, calls)
            yield from interleave(name, 1, {"tensorferry": contender}, rounds)
    for job in ("set", "first get", "set with copies"):
        yield Measurement(
            "directory's memory", job, "tensorferry", memory=round(contender.added[job])
        )
