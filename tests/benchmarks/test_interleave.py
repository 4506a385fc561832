import contextlib
import math
import subprocess
import sys

import psutil
import pytest

from benchmarks.contender import Contender
from benchmarks.interleave import interleave
from benchmarks.sides import store
from tests.support import eventually


class Scripted(Contender):
    """Its nth call says that it took n ms."""

    def __init__(self, log, calls=1, wrong=False):
        super().__init__("job")
        self.log, self.calls, self.wrong, self.made = log, calls, wrong, 0

    def run(self, job):
        self.log.append(self)
        self.made += self.calls
        return [(self.made - n) / 1000 for n in reversed(range(self.calls))]

    def verify(self, job):
        if self.wrong and self.made > self.calls:
            raise ValueError("Other bytes in /some/where\nand more")


def test_contenders_take_turns_and_the_first_rounds_are_not_counted(monkeypatch):
    monkeypatch.setattr("benchmarks.interleave.PATIENCE", math.inf)
    log = []
    ours, peer = Scripted(log), Scripted(log)
    found, _ = interleave("w", 1, {"tensorferry": ours, "Ray": peer}, 3)
    assert log == [ours, peer] * 5
    assert (found.first, found.median, found.rounds, found.p99) == (0.001, 0.004, 3, None)


def test_a_slow_contender_stops_after_a_third_of_the_rounds(monkeypatch):
    monkeypatch.setattr("benchmarks.interleave.PATIENCE", 0)
    [found] = interleave("w", 1, {"tensorferry": Scripted([])}, 7)
    assert found.rounds == 3


def test_p99_is_of_single_calls():
    [found] = interleave("w", 1, {"tensorferry": Scripted([], calls=1000)}, 1)
    assert (found.calls, found.p99) == (1000, 2.99)


@pytest.mark.parametrize(("calls", "expected"), [(10, 0.1009), (100, 0.001)])
def test_a_stall_counts_only_among_few_calls(calls, expected):
    contender = Scripted([])
    contender.run = lambda job: [1] + [0.001] * (calls - 1)
    [found] = interleave("w", 1, {"tensorferry": contender}, 1)
    assert found.median == expected


def test_a_peers_wrong_bytes_are_recorded_and_ours_are_raised():
    contenders = {"tensorferry": Scripted([]), "Ray": Scripted([], wrong=True)}
    ours, peer = interleave("w", 1, contenders, 1)
    assert ours.median
    assert (peer.median, peer.failure) == (None, "ValueError: Other bytes in PATH")
    with pytest.raises(ValueError, match="Other bytes"):
        interleave("w", 1, {"tensorferry": Scripted([], wrong=True)}, 1)


def test_a_daemon_that_a_child_started_is_counted_and_ended():
    daemon = """
import os, sys, time
if os.fork():
    os.wait()
held = b"x" * (64 << 20)
for _ in sys.stdin:
    until = time.process_time() + 0.02
    while time.process_time() < until:
        pass
    print(os.getpid(), flush=True)
time.sleep(60)
"""

    class Forking(Scripted):
        def start(self):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.child = self.enter_context(
                subprocess.Popen([sys.executable, "-c", daemon], **pipes)
            )
            self.callback(self.child.kill)

        def run(self, job):
            self.child.stdin.write(b"\n")
            self.pid = int(self.child.stdout.readline())
            return super().run(job)

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(contender.pid).status() == psutil.STATUS_ZOMBIE
        return True

    contender = Forking([])
    [found] = interleave("w", 1, {"tensorferry": contender}, 1)
    assert found.cpu >= 0.015
    assert found.memory >= 64 << 20
    eventually(has_ended)


@pytest.mark.parametrize("fault", ["stale", "short"])
def test_a_store_that_reads_wrongly_is_caught(fault):
    client = store.BareCopy(store.Values(4, 1024, 2))

    def turn():
        client.prepare("read")
        client.run("read")
        client.verify("read")

    def read_short(slot):
        client.copy([slot[0].ravel()[:-1]], [*client.outs[:-1], client.outs[-1][:-1]])
        return client.outs

    turn()
    client.read = read_short if fault == "short" else lambda _: client.outs
    with pytest.raises(ValueError, match="not those that were sent"):
        turn()
