"""Weight sync: beside its peers, to many hosts, and the planning of a large mixture of experts."""

import contextlib
import itertools
import pathlib
import shutil
import statistics
import sys
import tempfile
import time
from unittest import mock

import numpy as np
import psutil

from benchmarks import processes
from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.results import Measurement
from benchmarks.sides import check, timed
from benchmarks.sides.weights import NBYTES
from tensorferry import Shard, Store, WeightSync
from tensorferry.transfer import boxes
from tests.cluster.rig import Cluster

MODEL, BOTH = "Qwen3-0.6B", "publish and load"
LINK = "500mbit"


def together(workers, *call):
    """The seconds from the first one's start to the last one's end."""
    for worker in workers:
        worker.start(*call)
    starts, ends = zip(*(worker.result(600) for worker in workers), strict=True)
    return max(ends) - min(starts)


class Way(Contender):
    """All contenders use the same four ranks, since each would otherwise need 2 GiB of its own."""

    in_harness = True

    def __init__(self, ranks, name, jobs=("publish", "load", BOTH)):
        super().__init__(*jobs)
        self.ranks, self.trainers, self.engines, self.name = ranks, ranks[:2], ranks[2:], name

    def prepare(self, job):
        if job != "publish":
            together(self.engines, "timed", "wipe")

    def run(self, job):
        seconds = 0
        if job != "load":
            seconds = together(self.trainers, "timed", f"publish_{self.name}")
        if job != "publish":
            seconds += together(self.engines, "timed", f"load_{self.name}")
        return [seconds]

    def verify(self, job):
        if job != "publish":
            together(self.engines, "timed", "verify")


class Ray(Way):
    def start(self):
        address = self.ranks[0].call("start_ray", None)
        for rank in self.ranks[1:]:
            rank.call("start_ray", address)

    def tidy(self, job):
        if job != "publish":
            together(self.trainers, "timed", "free_ray")


class Checkpoint(Way):
    def __init__(self, ranks, folder):
        super().__init__(ranks, "checkpoint")
        self.path = pathlib.Path(folder, "checkpoint")

    def tidy(self, job):
        if job != "publish":
            shutil.rmtree(self.path)


class Broadcast(Way):
    def run(self, job):
        return [together(self.ranks, "timed", "broadcast")]


def usual(rounds):
    with Contender() as rig:
        folder = rig.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        store = rig.enter_context(Store(capacity=2.2 * NBYTES))
        env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        ranks = rig.workers(
            *(("weights:Rank", n, folder, store.address) for n in range(4)), env=env
        )
        rig.callback(processes.kill_descendants, [psutil.Process(r.process.pid) for r in ranks])
        contenders = {
            "tensorferry": Way(ranks, "tensorferry"),
            "bare copy": Way(ranks, "bare"),
            "gloo": Broadcast(ranks, "broadcast", [BOTH]),
            "torch.distributed.checkpoint": Checkpoint(ranks, folder),
            "Ray": Ray(ranks, "ray"),
        }
        yield from interleave(MODEL, NBYTES, contenders, rounds)
        for job, some in ("publish", ranks[:2]), ("load", ranks[2:]):
            extra = sum(rank.call("extra_memory", f"{job}_tensorferry") for rank in some)
            yield Measurement(f"{MODEL}, extra memory", job, "tensorferry", NBYTES, memory=extra)


def _limit(host, device):
    shaping = f"qdisc add dev {device} root tbf rate {LINK} burst 256k latency 20ms"
    host.run("tc", "-batch", "-", lines=[shaping])


def _sent(host):
    rows = map(str.split, pathlib.Path(f"/proc/{host.pid}/net/dev").read_text().splitlines())
    return next(int(row[9]) for row in rows if row[0] == "wire:")


def fleet(rounds):
    """Each host's link is limited both ways. The size is what the trainer's host sent."""
    with Contender() as rig, contextlib.closing(Cluster(9, str(int(1.05 * NBYTES)), 0)) as cluster:
        hosts = []
        for number, node in enumerate(cluster.nodes):
            _limit(node.host, "wire")
            _limit(cluster.directory.host, f"port{number}")
            hosts += rig.workers(
                ("weights:Host", node.socket), python=[*node.host.enter, sys.executable]
            )
        samples = {1: [], 8: []}
        for version, (_, count) in enumerate(itertools.product(range(rounds), samples)):
            expected, engines = hosts[0].call("publish", version), hosts[1 : 1 + count]
            before = _sent(cluster.nodes[0].host)
            seconds = together(engines, "fetch")
            samples[count].append((seconds, _sent(cluster.nodes[0].host) - before))
            for engine in engines:
                engine.start("digest")
            check({engine.result() for engine in engines} == {expected})
    for count, each in samples.items():
        seconds, sent = map(statistics.median, zip(*each, strict=True))
        name = f"tensorferry, {count}"
        yield Measurement("engine hosts", "fetch", name, NBYTES, rounds, rounds, round(seconds, 3))
        yield Measurement("engine hosts", "sent by the trainer", name, memory=int(sent))


EXPERTS = [
    f"model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.weight"
    for layer, expert, matrix in itertools.product(range(53), range(384), ("gate", "up", "down"))
][:60_000]
_RANKS, _SHAPE = 64, (64, 2)


def _publish_experts(sync, values, is_split):
    for rank in range(_RANKS):
        if is_split:
            rows = values[:, rank : rank + 1].unbind()
            own = {
                name: Shard(row, _SHAPE, (rank, 0)) for name, row in zip(EXPERTS, rows, strict=True)
            }
        else:
            own = {n: values[k] for k, n in enumerate(EXPERTS) if k // 3 % 384 // 6 == rank}
        for version in 1, 2:
            sync.publish(version, own, rank, _RANKS)


def _planning_seconds(sync, version, destinations):
    """Of `open` and `copy_to`, less the copy of the bytes itself."""
    copies, copy = [], boxes.copy_locally
    started = time.perf_counter()
    with (
        mock.patch.object(
            boxes, "copy_locally", lambda *ends: copies.append(timed(copy, *ends)[0])
        ),
        sync.open(version) as weights,
    ):
        weights.copy_to(destinations)
    return time.perf_counter() - started - sum(copies)


def planning(rounds):
    """The tensors are tiny, since only their number counts. The reader takes half of each."""
    import torch

    values = torch.from_numpy(np.random.default_rng(0).random((len(EXPERTS), *_SHAPE), "f4"))
    out = torch.zeros(len(EXPERTS), _SHAPE[0], 1)
    halves = {n: Shard(t, _SHAPE, (0, 1)) for n, t in zip(EXPERTS, out.unbind(), strict=True)}
    for name, is_split in ("experts on one rank", False), ("experts split over all", True):
        with Store(capacity="512MiB") as store:
            _publish_experts(WeightSync(store, "experts"), values, is_split)
            samples = {"first": [], "later": []}
            for _ in range(rounds):
                sync = WeightSync(store, "experts")
                for version, each in enumerate(samples.values(), 1):
                    out.zero_()
                    each.append(_planning_seconds(sync, version, halves))
                    check(torch.equal(out, values[:, :, 1:]))
        for job, each in samples.items():
            median = float(f"{statistics.median(each):.4g}")
            yield Measurement(name, job, "tensorferry", len(EXPERTS), rounds, rounds, median)
