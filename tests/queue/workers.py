"""Producers and consumers for other processes, and what the tests share."""

import os
import time
from concurrent.futures import Future
from threading import Thread

import numpy as np

from tensorferry import Queue, Sampler, Store
from tests.support import eventually


def payload(number):
    return np.arange(number, number + 1 + number % 7 * 900)


def take(queue, size, fields=("x",), task="t", **sampling):
    """A batch that must be there already."""
    return queue.take(task, fields, size=size, timeout=0, sampler=Sampler(**sampling))


def depth_and_in_flight(queue, task="t"):
    stats = queue.stats()["tasks"][task]
    return stats["depth"], stats["in_flight"]


def in_background(call, *args, **options):
    future = Future()

    def run():
        try:
            future.set_result(call(*args, **options))
        except Exception as error:  # noqa: BLE001 - The test looks at it.
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def waiting_take(queue, task, fields, **options):
    before = queue.stats()["tasks"][task]["waiting_takes"]
    future = in_background(queue.take, task, fields, timeout=60, **options)
    eventually(lambda: queue.stats()["tasks"][task]["waiting_takes"] > before, 30)
    return future


def row_of(number, turn):
    """8 KiB that no other row or turn has."""
    return np.arange(1024) + (number << 32 | turn << 16)


class Rollouts:
    """512 rows, of which some have their field `x` replaced in each round."""

    def __init__(self, queue):
        self.queue, self.turns = queue, np.zeros(512, int)
        self.rows = np.array(queue.put({"x": [row_of(n, 0) for n in range(512)], "n": range(512)}))

    def rewrite(self, pattern, rounds=48):
        """Returns the most bytes that the queue held."""
        chance, peak = np.random.default_rng(13), 0
        ends = chance.permutation(512) % rounds + 1  # The last turn in which each is rewritten.
        for turn in range(1, rounds + 1):
            chosen = ends >= turn if pattern == "shrinking" else chance.random(512) < 0.5
            column = [row_of(n, turn) for n in np.flatnonzero(chosen)]
            self.queue.put({"x": column}, rows=self.rows[chosen], timeout=30)
            self.turns[chosen] = turn
            peak = max(peak, self.queue.stats()["bytes"])
        return peak

    def check(self):
        got = self.queue.get(self.rows, ["x", "n"])
        assert got["n"] == list(range(512))
        assert np.array_equal(got["x"], list(map(row_of, range(512), self.turns)))


class Worker:
    def __init__(self, address, name, transport=None):
        self.queue = Queue(Store(address, transport=transport), name)
        self.held = []

    def hold(self, task, fields, size, **sampling):
        sampler = Sampler(**sampling)
        self.held.append(self.queue.take(task, fields, size=size, timeout=30, sampler=sampler))
        return self.held[-1].rows

    def fork_and_exit(self):
        """A child that uses the queue, and leaves a block with its parent's batch."""
        if not (pid := os.fork()):
            try:
                with self.held[-1]:
                    self.queue.put({"x": ["child"]})
                self.queue.close()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)

    def ack(self):
        self.held.pop().ack()


class Crew(Worker):
    """Each job appends to a log, in single writes, so that a kill leaves whole lines."""

    def __init__(self, address, name, transport, log):
        super().__init__(address, name, transport)
        self.log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(self, what, numbers):
        os.write(self.log, "".join(f"{what} {number}\n" for number in numbers).encode())

    def produce(self, first):
        for start in range(first, first + 40_000, 4):
            numbers = list(range(start, start + 4))
            self.note("offered", numbers)
            columns = {"number": numbers, "prompt": list(map(payload, numbers))}
            self.queue.put(columns, groups=[start] * 4, timeout=60)
            self.note("put", numbers)

    def reward(self):
        for batch in self.queue.batches("reward", ["number"], size=6, timeout=60):
            time.sleep(0.002)
            self.queue.put({"reward": [-number for number in batch["number"]]}, rows=batch.rows)

    def update(self):
        fields, sampler = ["number", "prompt", "reward"], Sampler(groups=True)
        for batch in self.queue.batches("update", fields, size=8, timeout=60, sampler=sampler):
            is_right = all(
                np.array_equal(prompt, payload(number)) and reward == -number
                for number, prompt, reward in zip(*(batch[f] for f in fields), strict=True)
            )
            time.sleep(0.002)
            self.note("trained" if is_right else "wrong", batch["number"])
