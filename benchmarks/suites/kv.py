"""The KV hand-off beside NIXL, Mooncake's Transfer Engine, a bare copy and bare sockets."""

import os
from unittest import mock

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.sides import check
from benchmarks.suites.sockets import BareSockets
from tensorferry import KVLayout
from tensorferry.cli.local_bench import WORKLOADS, Handoff, Workload
from tensorferry.cli.worker import Worker
from tensorferry.net.tls import CERT, KEY
from tests.net import certificates

JOB, UNPREPARED = "hand-off", "hand-off, unprepared"
TRANSPORTS = "shm", "process", "tcp"
KV = WORKLOADS["KV"]
SMALLEST = Workload(KVLayout(1, 8, 16, 16, "bfloat16"), 1, 1024)
SWEEP_BYTES = 64 << 20
# Other numbers of lanes, and writing in place of reading, are no faster.
MOONCAKE_TCP = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_SLICE_SIZE": str(1 << 20),
}


class Ours(Contender):
    def __init__(self, work, transport, *, calls=1, tp=(1, 1), jobs=(JOB,), tls=False, env=()):
        super().__init__(*jobs)
        self.arguments, self.calls, self.tls = (work, transport, tp), calls, tls
        self.env = dict(env)

    def start(self):
        files = certificates.make(self.folder(), "bench") if self.tls else ("", "")
        with mock.patch.dict(os.environ, zip((CERT, KEY), files, strict=True), **self.env):
            self.handoff = self.open()

    def open(self):
        return self.enter_context(Handoff(*self.arguments))

    def run(self, job):
        return [self.handoff.run(layerwise=job == "layer by layer") for _ in range(self.calls)]

    def verify(self, job):
        self.handoff.verify()


class BareCopy(Contender):
    def __init__(self, work, calls=1):
        super().__init__(JOB)
        self.work, self.calls = work, calls

    def start(self):
        self.worker = self.enter_context(Worker("tensorferry.cli.local_bench:BareCopy", self.work))
        self.worker.result()

    def run(self, job):
        return [self.worker.call("run") for _ in range(self.calls)]

    def verify(self, job):
        self.worker.call("verify")


class Peer(Contender):
    def __init__(self, work, calls, *jobs):
        super().__init__(*jobs)
        self.work, self.calls, self.seed = work, calls, 0
        self.shape = 2 * work.layout.layers, work.pool, work.piece

    def run(self, job):
        seconds = []
        for _ in range(self.calls):
            self.seed += 1
            seconds.append(self.move(job, *self.work.tables(self.seed)))
        return seconds

    def verify(self, job):
        source, destination = self.work.tables(self.seed)
        self.sender.start("digest", source)
        check(self.receiver.call("digest", destination) == self.sender.result())


class Nixl(Peer):
    def __init__(self, work, calls, env=None):
        super().__init__(work, calls, JOB, UNPREPARED)
        self.env = env

    def start(self):
        sides = (("kv:Nixl", self.shape, name) for name in ("prefill", "decode"))
        self.sender, self.receiver = self.workers(*sides, env=self.env)
        self.sender.call("meet", *self.receiver.call("describe"))

    def move(self, job, source, destination):
        self.receiver.start("wait")
        started = self.sender.call("write", source, destination, prepared=job == JOB)
        return self.receiver.result() - started


class Mooncake(Peer):
    def start(self):
        sides = [("kv:Mooncake", self.shape)] * 2
        self.sender, self.receiver = self.workers(*sides, env=MOONCAKE_TCP)
        self.receiver.call("meet", *self.sender.call("describe"))

    def move(self, job, source, destination):
        return self.receiver.call("read", source, destination)


def contenders(work, calls=1):
    streams, pool_bytes = 1 + (work.nbytes > 1 << 20), work.nbytes // work.blocks * work.pool
    return {
        "tensorferry, shm": Ours(work, "shm", calls=calls),
        "tensorferry, process": Ours(work, "process", calls=calls),
        "NIXL": Nixl(work, calls),
        "tensorferry, tcp": Ours(work, "tcp", calls=calls),
        "NIXL, TCP": Nixl(work, calls, {"UCX_TLS": "tcp"}),
        "Mooncake": Mooncake(work, calls, JOB),
        "bare copy": BareCopy(work, calls),
        "bare sockets": BareSockets(JOB, work.nbytes, pool_bytes, streams=streams, calls=calls),
    }


def compare(name, work, entrants, rounds):
    """The faster of NIXL's two ways counts."""
    found = interleave(name, work.nbytes, entrants, rounds)
    kept = {each.contender: each for each in found if each.job == JOB}
    for each in found:
        prepared = kept[each.contender]
        if not each.failure and each.median < prepared.median:
            each.job, each.first = JOB, prepared.first
            kept[each.contender] = each
    return kept.values()


def usual(rounds):
    for name, work in WORKLOADS.items():
        tls = {"tensorferry, TLS": Ours(work, "tcp", tls=True)} if work is KV else {}
        yield from compare(name, work, contenders(work) | tls, rounds)


def latency(rounds):
    yield from compare("2 x 4 KiB", SMALLEST, contenders(SMALLEST, calls=200), rounds)


def of_pieces(kib):
    count = SWEEP_BYTES // (kib << 10)
    layers = min(32, count // 16)  # A block table has at least 8 entries to scatter.
    blocks = count // (2 * layers)
    return Workload(KVLayout(layers, 8, 4 * kib, 16, "bfloat16"), blocks, 2 * blocks)


def pieces(rounds):
    for kib in (1, 4, 16, 64, 256, 1024):
        work = of_pieces(kib)
        yield from compare(f"{kib} KiB pieces", work, contenders(work), rounds)


def tenfold(rounds):
    """A contender holds 5 GiB, so they run three at a time."""
    work = Workload(KV.layout, 10 * KV.blocks, 10 * KV.blocks)
    entrants = list(contenders(work).items())
    for first in range(0, len(entrants), 3):
        yield from compare("KV x 10", work, dict(entrants[first : first + 3]), rounds)


def resharding(rounds):
    for name, work in WORKLOADS.items():
        for transport in TRANSPORTS:
            same = Ours(work, transport, jobs=("whole", "layer by layer"))
            entrants = {f"tensorferry, same TP, {transport}": same} | {
                f"tensorferry, TP {a} to {b}, {transport}": Ours(
                    work, transport, tp=(a, b), jobs=["whole"]
                )
                for a, b in ((4, 1), (1, 4))
            }
            yield from interleave(name, work.nbytes, entrants, rounds)
