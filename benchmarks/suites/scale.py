"""A node with many keys, a queue with a long backlog, and an embedded node's start."""

import numpy as np
import psutil

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.results import Measurement
from benchmarks.sides import check, timed
from tensorferry import Queue, Sampler, Store

VALUE_BYTES, BATCH, CALLS = 64, 64, 32


class Filled(Contender):
    """A client, in the harness, of a node that holds `count` things."""

    in_harness = True

    def __init__(self, count):
        super().__init__(*self.JOBS)
        self.count = count

    def start(self):
        others = set(psutil.Process().children())
        self.store = self.enter_context(Store(capacity="256MiB"))
        [node] = set(psutil.Process().children()) - others
        before = self._beside_the_arena(node)
        in_the_arena = self.fill()
        self.overhead = round((self._beside_the_arena(node) - before + in_the_arena) / self.count)

    def _beside_the_arena(self, node):
        return node.memory_info().rss - self.store.stats()["allocated"]


class Keys(Filled):
    JOBS = "get", "set"

    def fill(self):
        self.random = np.random.default_rng(0)
        self.values = self.random.integers(0, 256, (self.count, VALUE_BYTES), "u1")
        for first in range(0, self.count, 10_000):
            numbers = range(first, first + 10_000)
            self.store.mset(list(map(self.key, numbers)), [self.values[n] for n in numbers])
        return self.store.stats()["used"] - self.values.nbytes

    def key(self, number):
        return f"request-{number:012}"

    def prepare(self, job):
        self.drawn = self.random.choice(self.count, 1000, replace=False)
        self.keys = list(map(self.key, self.drawn))
        if job == "set":
            self.values[self.drawn] += 1

    def run(self, job):
        if job == "get":
            return [timed(self.store.get, key)[0] for key in self.keys]
        pairs = zip(self.keys, self.values[self.drawn], strict=True)
        return [timed(self.store.set, *pair)[0] for pair in pairs]

    def verify(self, job):
        check(np.array_equal(list(map(self.store.get, self.keys)), self.values[self.drawn]))


class Backlog(Filled):
    JOBS = "take", "take groups"

    def fill(self):
        self.queue = Queue(self.store, "q", tasks=["t"], group_size=4)
        self.written = self.taken = 0
        self.put(self.count)
        return 0

    def put(self, count):
        for first in range(0, count, 4096):
            numbers = range(self.written + first, self.written + min(count, first + 4096))
            self.queue.put({"x": numbers}, groups=[number // 4 for number in numbers])
        self.written += count

    def run(self, job):
        sampler, self.got = Sampler(groups=job == "take groups"), []

        def take():
            with self.queue.take("t", ["x"], size=BATCH, timeout=0, sampler=sampler) as batch:
                self.got += batch["x"]

        return [timed(take)[0] for _ in range(CALLS)]

    def verify(self, job):
        check(self.got == list(range(self.taken, self.taken + CALLS * BATCH)))

    def tidy(self, job):
        self.taken += CALLS * BATCH
        self.put(CALLS * BATCH)


class Embedded(Contender):
    in_harness = True

    def run(self, job):
        seconds, self.store = timed(Store)
        return [seconds]

    def verify(self, job):
        self.store.set("key", "value")
        check(self.store.get("key") == "value")

    def tidy(self, job):
        self.store.close()


def scale(rounds):
    for workload, kind, fewest in (("keys", Keys, 100_000), ("backlog", Backlog, 10_000)):
        nodes = {f"tensorferry, {count:,}": kind(count) for count in (fewest, 1_000_000)}
        yield from interleave(workload, 1, nodes, rounds)
        for name, node in nodes.items():
            yield Measurement(workload, "overhead of each", name, memory=node.overhead)
    yield from interleave("embedded node", 1, {"tensorferry": Embedded("start")}, rounds)
