"""The sample queue beside TransferQueue and a bare copy, and our backend for TransferQueue."""

from benchmarks.contender import Contender, OneProcess
from benchmarks.interleave import interleave
from benchmarks.sides.queue import LARGE_BYTES

PLAIN, COMPARING = "put and take", "put, take and compare"


class Pair(Contender):
    """A producer, which starts the queue, and a consumer, which joins it."""

    def __init__(self, count, jobs, *side):
        super().__init__(*jobs)
        self.count, self.side, self.seed = count, side, 0

    def start(self):
        [self.producer] = self.workers(self.side)
        [self.consumer] = self.workers((*self.side, self.producer.call("address")))

    def prepare(self, job):
        self.seed += 1
        for worker in {self.producer, self.consumer}:
            worker.call("draw", self.count, self.seed)
        self.producer.call("convert")

    def run(self, job):
        return [self.producer.call("put") + self.consumer.call("take", job == COMPARING)]

    def verify(self, job):
        self.consumer.call("verify")

    def tidy(self, job):
        for worker in {self.producer, self.consumer}:
            worker.call("tidy")


class BareCopy(Pair):
    def start(self):
        [self.producer] = [self.consumer] = self.workers(("queue:BareCopy", self.count))


def compare(count, jobs, rounds):
    contenders = {
        "tensorferry, numpy": Pair(count, jobs, "queue:Tensorferry", "numpy"),
        "tensorferry, torch": Pair(count, jobs, "queue:Tensorferry", "torch"),
        "TransferQueue": Pair(count, jobs, "queue:TransferQueue"),
        "bare copy": BareCopy(count, jobs),
    }
    return interleave(f"{count:,} samples", count, contenders, rounds)


def usual(rounds):
    return compare(1024, (COMPARING, PLAIN), rounds)


def tenfold(rounds):
    return compare(10_240, (COMPARING,), rounds)


def backend(rounds):
    contenders = {
        name: OneProcess(("put", "get", "get and sum"), "queue:KeyValueCalls", kind)
        for name, kind in (("tensorferry", "Tensorferry"), ("TransferQueue", "SimpleStorage"))
    }
    return interleave("TransferQueue's calls", LARGE_BYTES, contenders, rounds)
