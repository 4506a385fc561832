"""Hand-offs, store calls and queue traffic, while processes are killed and stopped at random."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tensorferry import Queue, Store
from tests.soak.actors import flushed_serials
from tests.support import ROOT, eventually, usage

SECONDS = float(os.environ.get("SOAK_SECONDS", "30"))
SEED = int(os.environ.get("SOAK_SEED", "0"))
PATIENCE = 90  # For all to be working again, once left in peace.

# The first of each kind is only ever stopped, so that a leak in it has the whole run to show.
CAST = [
    *(("Prefill", each) for each in ("tcp", "shm", "process")),
    *(("Decode", each) for each in ("shm", "tcp", "process")),
    *(("Storer", each) for each in ("shm", "tcp", "shm")),
    *(("Producer", each) for each in ("tcp", "shm")),
    *(("Consumer", each) for each in ("shm", "tcp")),
]


class Process:
    def __init__(self, folder, name, command):
        self.name, self._command = name, [sys.executable, "-m", *map(str, command)]
        self._log, self._steps = folder / f"{name}.log", folder / f"{name}.steps"
        self._steps.touch()
        self.resume_at = None
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait(30)

    def start(self):
        with self._log.open("a") as log:
            env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            self.process = subprocess.Popen(
                self._command, cwd=ROOT, env=env, stdout=log, stderr=log
            )

    def restart(self):
        self.check()
        self.__exit__()
        self.resume_at = None
        self.start()

    def pause(self, seconds):
        self.process.send_signal(signal.SIGSTOP)
        self.resume_at = time.monotonic() + seconds

    def check(self, *, resume=False):
        assert self.process.poll() is None, f"{self.name} died:\n{self._log.read_text()[-3000:]}"
        if self.resume_at and (resume or time.monotonic() > self.resume_at):
            self.process.send_signal(signal.SIGCONT)
            self.resume_at = None

    def successes(self):
        return self._steps.read_text().count("+")


def shake(draw, everyone, mortal, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(draw.uniform(0, 0.6))
        if (victim := draw.choice(everyone + everyone[:1])) in mortal and draw.random() < 0.6:
            victim.restart()
        else:
            victim.pause(draw.uniform(0.01, 1.5))
        for each in everyone:
            each.check()


def await_progress(node, actors):
    """Fails if any hangs."""
    before, deadline = {actor: actor.successes() for actor in actors}, time.monotonic() + PATIENCE
    while stuck := [actor.name for actor in actors if actor.successes() < before[actor] + 3]:
        assert time.monotonic() < deadline, f"no progress by {stuck}"
        for each in (node, *actors):
            each.check(resume=True)
        time.sleep(0.1)


def least_usage(processes):
    """The least of several looks, since calls under way hold a little of everything."""
    looks = []
    for _ in range(10):
        looks.append([usage(each.process.pid) for each in processes])
        time.sleep(0.05)
    return {p.name: list(map(min, *seen)) for p, *seen in zip(processes, *looks, strict=True)}


def lines(folder, pattern):
    return {line for path in folder.glob(pattern) for line in path.read_text().splitlines()}


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 6 * PATIENCE)
def test_no_wrong_byte_hang_loss_or_leak(closing, tmp_path):
    draw, address = random.Random(SEED), tmp_path / "node"
    serve = "serve", "--listen", address, "--capacity", "48MiB", "--dir", tmp_path / "disk"
    node = closing(Process(tmp_path, "node", ["tensorferry", *serve]))
    eventually(address.exists, PATIENCE)
    store = closing(Store(address))
    queue = Queue(store, "soak", tasks=["train"], max_bytes="4MiB", max_tries=10_000)
    store.flush()
    actors, survivors = [], {}
    for number, (kind, transport) in enumerate(CAST):
        name = f"{kind.lower()}{number}"
        command = "tests.soak.actors", kind, tmp_path, name, draw.random(), transport
        actors.append(closing(Process(tmp_path, name, command)))
        survivors.setdefault(kind, actors[-1])
    mortal = [actor for actor in actors if actor not in survivors.values()]
    await_progress(node, actors)

    def third(killed, measured):
        shake(draw, [node, *actors], killed, SECONDS / 3)
        await_progress(node, actors)
        return least_usage(measured)

    before = third([node, *mortal], survivors.values())
    before |= third([node, *mortal], [node])
    after = third(mortal, [node, *survivors.values()])
    print({actor.name: actor.successes() for actor in actors}, before, after)
    for name, (descriptors, threads, memory) in before.items():
        limits = descriptors + 8, threads + 4, memory + (16 << 20)
        assert all(now <= limit for now, limit in zip(after[name], limits, strict=True)), name

    (tmp_path / "no more rows").touch()
    await_progress(node, [actor for actor in actors if actor.name.startswith("producer")])
    eventually(lambda: queue.stats()["rows"] == 0, PATIENCE)
    put = lines(tmp_path, "*.put")
    assert put
    assert not put - lines(tmp_path, "*.taken")
    for path in tmp_path.glob("*.flushed"):
        for key, serial in flushed_serials(path).items():
            assert store.get(key)[1] >= serial
    for each in (node, *actors):
        each.check()
