"""Values with two copies: a write beside one transfer, and what follows a keeper's kill."""

import contextlib
import itertools
import statistics
import time

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.results import Measurement
from benchmarks.sides import check, noise, timed
from tests.cluster.rig import Cluster
from tests.support import eventually

NBYTES, COUNT = 64 << 20, 16
WRITE, TRANSFER = "write with two copies", "read from another node"


class Writes(Contender):
    in_harness = True

    def __init__(self, cluster):
        super().__init__(WRITE, TRANSFER)
        self.near, self.far = cluster.stores
        self.value = noise(NBYTES)

    def prepare(self, job):
        if job == TRANSFER:
            self.near.set("key", self.value)

    def run(self, job):
        if job == TRANSFER:
            return [timed(self.far.get, "key")[0]]
        return [timed(self.near.set, "key", self.value, copies=2)[0]]

    def verify(self, job):
        check(self.far.stats()["used"] > NBYTES and (self.far.get("key") == self.value).all())

    def tidy(self, job):
        self.near.delete("key")


def _after_a_kill(cluster, value):
    """Seconds until a value has been read, and until all have two copies again."""
    victim, *others = cluster.nodes
    keys = [str(number) for number in range(COUNT)]
    for key in keys:
        victim.store.set(key, value, copies=2)
    key, reader = next(
        (key, node) for key, node in itertools.product(keys, others) if not _has(node, key)
    )
    started = time.perf_counter()
    victim.kill()
    found = reader.store.get(key)
    read = time.perf_counter() - started
    check((found == value).all())
    del found

    def is_whole():
        time.sleep(0.05)
        entries = cluster.directory.client.hmget("tensorferry:1:entries", keys)
        return all(b"+" in entry and victim_id not in entry for entry in entries)

    members = others[0].counter("nodes")
    victim_id = next(m["node"] for m in members if m["address"] == victim.address).encode()
    eventually(is_whole, 120)
    whole = time.perf_counter() - started
    check(all((each == value).all() for each in reader.store.mget(keys)))
    reader.store.delete(*keys)
    victim.start()
    return read, whole


def _has(node, key):
    return node.store._own.get().arena_map.lookup.contains(key)


def usual(rounds):
    with contextlib.closing(Cluster(2, "512MiB", disks=0)) as cluster:
        yield from interleave(
            "64 MiB, copies", NBYTES, {"tensorferry": Writes(cluster)}, 5 * rounds
        )
    with contextlib.closing(Cluster(3, "1280MiB", disks=0)) as cluster:
        samples = [_after_a_kill(cluster, noise(NBYTES)) for _ in range(rounds)]
    for job, each in zip(("read", "whole"), zip(*samples, strict=True), strict=True):
        median = round(statistics.median(each), 4)
        yield Measurement(
            "after a kill", job, "tensorferry", COUNT * NBYTES, rounds, rounds, median
        )
