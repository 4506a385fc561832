"""What a queue costs a long RL run: a million rows through it, a long backlog, and checkpoints."""

import argparse
import contextlib
import itertools
import os
import random
import statistics
from typing import NamedTuple

import numpy as np

from benchmarks.contender import Contender
from benchmarks.sides import check, noise, timed
from tensorferry import Queue, Sampler, Store
from tests.support import usage

GROUP, STEP = 8, 1000  # Rows. Each step's rows have a version of their own.
STALENESS = 16
GIB = 1 << 30


def ragged(count, shortest, longest):
    source, chance = np.arange(longest + count, dtype="i4"), np.random.default_rng(0)
    return [
        source[n : n + size] for n, size in enumerate(chance.integers(shortest, longest, count))
    ]


def labels(first, count):
    return np.arange(first, first + count) // GROUP


class Usage(NamedTuple):
    """A node's, at the end of some steps. `disk` is the most that its folder took during them."""

    memory: int  # Private, so without the arena.
    arena: int
    descriptors: int
    threads: int
    disk: int


class Run(Contender):
    """Each step rewrites half of its rows. The trainer is too slow, so a fifth of them go stale."""

    def __init__(self):
        super().__init__()
        self.path = self.folder()
        self.store = self.enter_context(Store(capacity="256MiB", dir=self.path / "store"))
        self.queue = Queue(self.store, "train", tasks=["reward", "update"], group_size=GROUP)
        self.tokens = ragged(STEP, 64, 448)
        self.steps = self.trained = self.disk = 0

    def step(self):
        """Returns its seconds."""
        seconds, _ = timed(self.work, self.queue, self.steps)
        self.steps, disk = self.steps + 1, 0
        for path in (self.path / "store").rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                disk += path.stat().st_blocks * 512
        self.disk = max(self.disk, disk)
        return seconds

    def work(self, queue, version):
        groups = labels(version * STEP, STEP)
        rows = queue.put({"tokens": self.tokens}, groups=groups, version=version)
        with queue.take("reward", ["tokens"], size=STEP, timeout=0):
            queue.put({"reward": np.ones(STEP, "f4")}, rows=rows)
            queue.put({"tokens": self.tokens[::2]}, rows=rows[::2])
        queue.drop(rows[:GROUP])
        queue.drop_older(version - STALENESS)
        sampler = Sampler(groups=True, balance_by="tokens", budget=256 * 400)
        for _ in range(2):
            with queue.take("update", ["tokens", "reward"], size=STEP, sampler=sampler) as batch:
                check(min(batch.versions) >= version - STALENESS)
                self.trained += len(batch)
        if version % 10 == 0:  # By steps and not by the clock, so that tenths do equal work.
            queue.flush()
        if version % 50 == 0:
            queue.save(self.path / "checkpoint")

    def usage(self):
        stats = self.queue.stats()
        gone = self.trained + stats["dropped"] + stats["dropped_stale"]
        check(gone + stats["rows"] == self.steps * STEP)
        descriptors, threads, memory = usage(self.store._sessions.node.process.pid)
        disk, self.disk = self.disk, 0
        return Usage(memory, self.store.stats()["allocated"], descriptors, threads, disk)


def million():
    """The last tenth takes turns with the first of another run, so that noise falls on both."""
    steps, chance = 1_000_000 // STEP // 10, random.Random(0)
    with Run() as old, Run() as new:
        for run, _ in itertools.product((old, new), range(steps)):
            run.step()  # Until rows go stale, the backlog grows and a step has less to do.
        print("tenth  node MiB  arena MiB  descriptors  threads  disk MiB")
        for tenth in range(1, 11):
            runs = (old, new) if tenth == 10 else (old,)
            seconds = dict.fromkeys(runs, 0)
            for _ in range(steps):
                for run in chance.sample(runs, len(runs)):
                    seconds[run] += run.step()
            memory, arena, descriptors, threads, disk = old.usage()
            print(
                f"{tenth:>5}{memory / 2**20:>10.1f}{arena >> 20:>11}{descriptors:>13}{threads:>9}"
                f"{disk / 2**20:>10.1f}"
            )
    last, first = (steps * STEP / seconds[run] for run in (old, new))
    print(f"Rows a second: {first:,.0f} in the first, {last:,.0f} in the last: {last / first:.2f}x")


class Backlog:
    """A queue that is refilled to the same length after each measurement."""

    def __init__(self, store, count):
        self.queue = Queue(store, "train", tasks=["update"], group_size=GROUP)
        self.tokens, self.count = ragged(STEP, 16, 112), count
        self.versions, self.oldest = itertools.count(), 0
        self.refill()

    def refill(self):
        for _ in range((self.count - self.queue.stats()["rows"]) // STEP):
            version = next(self.versions)
            groups = labels(version * STEP, STEP)
            self.queue.put({"tokens": self.tokens}, groups=groups, version=version)

    def take(self):
        sampler, times = Sampler(groups=True, balance_by="tokens", budget=4096), []
        for _ in range(16):
            took, batch = timed(self.queue.take, "update", ["tokens"], size=1024, sampler=sampler)
            times.append(took + timed(batch.ack)[0])
        self.oldest = batch.versions[-1]
        return statistics.mean(times)

    def drop_older(self):
        took, count = timed(self.queue.drop_older, self.oldest + 2)
        check(count >= STEP)
        return took / count


def backlog(rounds=100):
    with Store(capacity="2GiB") as first, Store(capacity="2GiB") as second:
        queues = Backlog(first, 10_000), Backlog(second, 1_000_000)
        times = {job: ([], []) for job in (Backlog.take, Backlog.drop_older)}
        for _, at, job in itertools.product(range(rounds), range(2), times):
            times[job][at].append(job(queues[at]))
            queues[at].refill()
    for name, found in zip(("take and ack", "drop_older, a row"), times.values(), strict=True):
        short, long = (statistics.median(each) * 1e6 for each in found)
        print(
            f"{name}: {short:.2f} us at 10,000 rows, {long:.2f} at a million: {long / short:.2f}x"
        )


def write_plainly(path, data, nbytes):
    with open(path, "wb", buffering=0) as file:
        for start in range(0, nbytes, 1 << 20):
            file.write(data[start % len(data) :][: min(1 << 20, nbytes - start)])
        os.fsync(file.fileno())


def save(row_bytes, fields, rounds=5):
    with Contender() as stack:
        store, folder, data = (
            stack.enter_context(Store(capacity="3GiB")),
            stack.folder(),
            noise(GIB),
        )
        queue = Queue(store, "train", tasks=["update"])
        for version, step in enumerate(data.reshape(-1, fields, 1024, row_bytes // fields)):
            columns = {f"field {number}": column for number, column in enumerate(step)}
            queue.put(columns, groups=labels(version * 1024, 1024), version=version)
        [probe] = stack.workers(("queue:Probe", store.address))
        queue.save(saved := folder / "saved")
        nbytes, times, stalls = saved.stat().st_size, ([], []), ([], [])
        jobs = (lambda: queue.save(saved)), (lambda: write_plainly(folder / "plain", data, nbytes))
        for _, at in itertools.product(range(rounds), range(2)):
            (folder / ("saved", "plain")[at]).unlink(missing_ok=True)
            os.sync()
            probe.call("begin")
            times[at].append(timed(jobs[at])[0])
            stalls[at].append(probe.call("end"))
        queue.delete()
        took, restored = timed(Queue.restore, store, "train", saved)
        last = restored.get([GIB // row_bytes - 1], [f"field {fields - 1}"]).popitem()[1][0]
        check(np.array_equal(last, data[-len(last) :]))
    ours, plain = (nbytes / statistics.median(each) / 1e9 for each in times)
    print(
        f"{GIB // row_bytes:,} rows of {row_bytes >> 10} KiB: saved at {ours:.2f} GB/s, plain "
        f"writes at {plain:.2f}: {ours / plain:.0%}. Another client's longest call: "
        f"{max(stalls[0]) * 1e3:.0f} ms, or {max(stalls[1]) * 1e3:.0f} beside plain writes. "
        f"Restored in {took:.1f} s."
    )


def checkpoints():
    save(64 << 10, fields=4)
    save(1 << 10, fields=1)


def main():
    parts = {each.__name__: each for each in (million, backlog, checkpoints)}
    parser = argparse.ArgumentParser("python -m benchmarks.long_run", description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    part = parser.parse_args().part
    for name in [part] if part else parts:
        parts[name]()


if __name__ == "__main__":
    main()
