"""The KV hand-off between processes that are busy with Python, beside the same when idle."""

import os
import time

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.sides import check
from benchmarks.suites.kv import SMALLEST, of_pieces

# Seconds from the order to the first write, so that the receiver has begun to wait or to poll.
LEAD = {None: 0.002, "polls": 0.002, "thread": 0.03}
LOADS = {
    "idle": (None, None),
    "receiver polls": (None, "polls"),
    "sender polls": ("polls", None),
    "both poll": ("polls", "polls"),
    "receiver's thread": (None, "thread"),
    "sender's thread": ("thread", None),
}


class Busy(Contender):
    def __init__(self, work, transport, loads, jobs, calls=1, cores=None):
        super().__init__(*jobs)
        self.sides = [("busy:BusyRank", work, transport, load, cores) for load in loads]
        self.work, self.calls, self.seed = work, calls, 0
        self.lead = max(map(LEAD.get, loads))

    def start(self):
        self.sender, self.receiver = self.workers(*self.sides)
        self.sender.call("connect", [self.receiver.call("address")])

    def run(self, job):
        return [self.hand_over(job == "layer by layer") for _ in range(self.calls)]

    def hand_over(self, layerwise):
        self.seed += 1
        self.receiver.start("receive", self.seed)
        self.sender.start("send", self.seed, layerwise, time.monotonic() + self.lead)
        return self.receiver.result() - self.sender.result()

    def verify(self, job):
        source, destination = self.work.tables(self.seed)
        check(self.sender.call("checksums", source) == self.receiver.call("checksums", destination))


def usual(rounds):
    entrants = {
        f"tensorferry, {name}": Busy(SMALLEST, "shm", loads, ["whole"], calls=15)
        for name, loads in LOADS.items()
    }
    yield from interleave("busy, 2 x 4 KiB", SMALLEST.nbytes, entrants, rounds)
    work, jobs = of_pieces(32), ["whole", "layer by layer"]
    entrants = {
        f"tensorferry, {name}": Busy(work, "shm", loads, jobs, calls=3)
        for name, loads in LOADS.items()
    }
    left = max(1, len(os.sched_getaffinity(0)) - 1)
    entrants["tensorferry, a core less"] = Busy(work, "shm", LOADS["idle"], jobs, 3, left)
    yield from interleave("busy, 64 MiB", work.nbytes, entrants, rounds)
