"""What a queue costs a long RL run: a million rows through it, a long backlog, and checkpoints."""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
from pathlib import Path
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


class Tenth(NamedTuple):
    rows_per_second: float
    memory: int  # The node's private memory.
    arena: int
    descriptors: int
    threads: int
    disk: int  # The most that the folder took.


def folder_bytes(folder):
    total = 0
    for path in Path(folder).rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def pass_rows(count):
    """Each step rewrites half of its rows. The trainer falls behind, so a fifth go stale."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(capacity="256MiB", dir=Path(folder, "store")) as store,
    ):
        queue = Queue(store, "train", tasks=["reward", "update"], group_size=GROUP)
        tokens, steps, trained = ragged(STEP, 64, 448), count // STEP // 10, 0
        sampler = Sampler(groups=True, balance_by="tokens", budget=256 * 400)

        def step(version):
            rows = queue.put(
                {"tokens": tokens}, groups=labels(version * STEP, STEP), version=version
            )
            with queue.take("reward", ["tokens"], size=STEP, timeout=0):
                queue.put({"reward": np.ones(STEP, "f4")}, rows=rows)
                queue.put({"tokens": tokens[::2]}, rows=rows[::2])
            queue.drop(rows[:GROUP])
            queue.drop_older(version - STALENESS)
            for _ in range(2):
                with queue.take(
                    "update", ["tokens", "reward"], size=STEP, sampler=sampler
                ) as batch:
                    check(min(batch.versions) >= version - STALENESS)
                    yield len(batch)
            if version % 10 == 0:  # By steps and not by the clock, so that tenths do equal work.
                queue.flush()
            if version % 50 == 0:
                queue.save(Path(folder, "checkpoint"))

        for tenth in range(10):
            seconds = disk = 0
            for version in range(tenth * steps, (tenth + 1) * steps):
                took, taken = timed(sum, step(version))
                seconds, trained = seconds + took, trained + taken
                disk = max(disk, folder_bytes(Path(folder, "store")))
            descriptors, threads, memory = usage(store._sessions.node.process.pid)
            arena = store.stats()["allocated"]
            yield Tenth(steps * STEP / seconds, memory, arena, descriptors, threads, disk)
        stats = queue.stats()
        check(stats["dropped_stale"] > count // 10)
        check(trained + stats["dropped"] + stats["dropped_stale"] + stats["rows"] == count)


def million():
    print("tenth     rows/s  node MiB  arena MiB  descriptors  threads  disk MiB")
    for number, each in enumerate(tenths := list(pass_rows(1_000_000)), 1):
        print(
            f"{number:>5}{each.rows_per_second:>11,.0f}{each.memory / 2**20:>10.1f}"
            f"{each.arena >> 20:>11}{each.descriptors:>13}{each.threads:>9}"
            f"{each.disk / 2**20:>10.1f}"
        )
    ratio = tenths[-1].rows_per_second / tenths[0].rows_per_second
    print(f"The last runs at {ratio:.2f}x the first.")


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
