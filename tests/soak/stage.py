"""Starts the soak's processes, strikes them, and watches that they live, work and do not grow."""

import collections
import contextlib
import itertools
import json
import os
import pathlib
import random
import signal
import subprocess
import sys
import time

from tests.soak.actor import PATIENCE, Board, group_of
from tests.support import ROOT, usage

# How far a process may grow. Connections to peers that have been restarted come and go.
SLACK = {"descriptors": 6, "threads": 4, "memory": 16 << 20, "shared mappings": 6}


class Process:
    leeway = 1  # Times the slack.

    def __init__(self, folder, name, command, env):
        # It would run for ever, if the test itself were killed.
        self.name, self._command = name, ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
        self._env = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | env
        self.log, self._output = folder / f"{name}.log", folder / f"{name}.out"
        self.start()

    def start(self):
        self._resume_at = None
        with self._output.open("w") as output, self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=ROOT, env=self._env, stdout=output, stderr=log
            )

    def close(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def kill(self):
        self.tend()
        self.close()
        self.start()

    def pause(self, seconds):
        self.process.send_signal(signal.SIGSTOP)
        self._resume_at = time.monotonic() + seconds

    def tend(self, *, resume=False):
        if (status := self.process.poll()) is not None:
            assert self._may_end(status), (
                f"{self.name} ended with status {status}:\n{self.log.read_text()[-5000:]}"
            )
            self.start()
        if self._resume_at and (resume or time.monotonic() > self._resume_at):
            self.process.send_signal(signal.SIGCONT)
            self._resume_at = None

    def _may_end(self, status):
        return False

    def size(self):
        maps = pathlib.Path(f"/proc/{self.process.pid}/maps").read_text()
        return dict(zip(SLACK, (*usage(self.process.pid), maps.count("/memfd:")), strict=True))


class Server(Process):
    """A node or a directory. `on_kill` is called between a kill and the next start."""

    def __init__(self, *arguments, on_kill, is_member=False):
        self._on_kill, self._is_member = on_kill, is_member
        self.leeway = 3 if is_member else 1  # Clients move about, and lines to peers open late.
        super().__init__(*arguments)

    def start(self):
        self._stop_by = None
        super().start()

    def is_ready(self):
        return bool(self._output.read_text()) and not self._stop_by

    def kill(self):
        self.tend()
        self.close()
        self._on_kill()
        self.start()

    def stop(self):
        """A clean stop, which must lose nothing. `tend` starts it again."""
        if self.is_ready():
            self.process.terminate()
            self._stop_by = time.monotonic() + PATIENCE

    def tend(self, *, resume=False):
        super().tend(resume=resume)
        assert time.monotonic() < (self._stop_by or float("inf")), f"{self.name} does not stop"

    def _may_end(self, status):
        if not self._output.read_text():
            return self._is_member and status == 1  # The directory was down, so it could not join.
        return self._stop_by and status == 0


class Stage(Board):
    """The seed fixes who is struck, how and when. What each is doing just then is chance."""

    def __init__(self, folder, seed, *, rest, pace, pauses):
        """Seconds: an actor's longest rest, the mean time between blows, and limits of pauses."""
        super().__init__(folder, "stage")
        self.draw, self.blows = random.Random(seed), collections.Counter()
        self.actors, self.survivors, self.nodes, self.directories = [], [], [], []
        self._rest, self._pace, self._pauses = rest, pace, pauses
        self.stack = contextlib.ExitStack()
        # Fixed ports, below those that the kernel hands out, at an address that is this run's own.
        self._host, self._ports = "127.{}.{}.2".format(*os.urandom(2)), itertools.count(21000)

    @property
    def everyone(self):
        return [*self.directories, *self.nodes, *self.actors]

    def address(self):
        return f"{self._host}:{next(self._ports)}"

    def own(self, process):
        return self.stack.enter_context(contextlib.closing(process))

    def add(self, kind, group, *, survives=False, env=None, **options):
        """One that `survives` is never killed, so that a leak in it has the whole run to show."""
        name = f"{group}-{kind.__name__.lower()}{len(self.actors)}"
        options |= {"folder": str(self.folder), "name": name, "seed": self.draw.random()}
        command = [sys.executable, "-m", "tests.soak", f"{kind.__module__}:{kind.__name__}"]
        command += [self._rest, json.dumps(options)]
        self.actors.append(actor := self.own(Process(self.folder, name, command, env or {})))
        if survives:
            self.survivors.append(actor)

    def wait_until(self, trouble, seconds=PATIENCE):
        """Leave all in peace until `trouble` returns nothing."""
        deadline = time.monotonic() + seconds
        while True:
            for each in self.everyone:
                each.tend(resume=True)
            if not (found := trouble()):
                return
            assert time.monotonic() < deadline, found
            time.sleep(0.05)

    def steps(self, actor):
        return collections.Counter(self.notes("steps", actor.name))

    def await_progress(self):
        goals = {actor: self.steps(actor)["done"] + 3 for actor in self.actors}

        def stuck():
            for actor in [actor for actor in goals if self.steps(actor)["done"] >= goals[actor]]:
                del goals[actor]
            return {actor.name: self.notes("steps", actor.name)[-5:] for actor in goals}

        self.wait_until(lambda: [node.name for node in self.nodes if not node.is_ready()])
        self.wait_until(stuck)

    def shake(self, seconds, *, kill_nodes):
        """Blows are dealt from a shuffled deck, so that even a short run spares nobody."""
        deck = [(each, "pause") for each in self.everyone]
        deck += [(each, "kill") for each in self.actors if each not in self.survivors]
        deck += [(each, "kill") for each in self.directories]
        deck += itertools.product(self.nodes, ["kill", "kill", "stop"] if kill_nodes else [])
        hand, moment = [], time.monotonic()
        for _ in range(round(seconds / self._pace)):
            hand = hand or self.draw.sample(deck, len(deck))
            (victim, blow), moment = hand.pop(), moment + self.draw.uniform(0, 2 * self._pace)
            self.post("next blow", (group_of(victim.name), moment))
            while time.monotonic() < moment:
                time.sleep(0.02)
                for each in self.everyone:
                    each.tend()
            length = (
                [self.draw.random() * self.draw.choice(self._pauses)] if blow == "pause" else []
            )
            getattr(victim, blow)(*length)
            self.blows[blow] += 1
            self.note("blows", f"{time.monotonic():.3f} {blow} {victim.name} {length or ''}")
        self.take("next blow")

    def sizes(self, processes):
        """The most of several looks, since calls under way hold a little of everything."""
        self.await_progress()
        looks = collections.defaultdict(list)
        for _ in range(10):
            time.sleep(0.03)
            for each in processes:
                looks[each].append(each.size())
        return {p: {k: max(look[k] for look in seen) for k in SLACK} for p, seen in looks.items()}

    def run(self, seconds):
        """Nodes are only paused towards the end, so that they too have time to show a leak."""
        self.await_progress()
        self.shake(0.15 * seconds, kill_nodes=True)
        before = self.sizes(self.survivors)
        self.shake(0.45 * seconds, kill_nodes=True)
        self.shake(0.1 * seconds, kill_nodes=False)
        before |= self.sizes(self.nodes)
        self.shake(0.3 * seconds, kill_nodes=False)
        self.await_progress()
        after = {}

        def grown():
            for each, old in before.items():
                if each not in after or excess(each, old):
                    after[each] = each.size()
            return [line for each, old in before.items() for line in excess(each, old)]

        def excess(each, old):
            new = after[each]
            return [
                f"{each.name}'s {what} grew from {old[what]:,} to {new[what]:,}"
                for what, slack in SLACK.items()
                if new[what] > old[what] + slack * each.leeway
            ]

        self.wait_until(grown, PATIENCE / 3)
        print(f"\n{dict(self.blows)}")
        for actor in self.actors:
            print(actor.name, dict(self.steps(actor).most_common()))
        for each, old in before.items():
            print(each.name, *(f"{k} {old[k]:,} to {after[each][k]:,};" for k in SLACK))

    def check_logs(self):
        """An error that the library caught and logged is a fault all the same."""
        for each in self.everyone:
            assert "Traceback" not in (log := each.log.read_text()), f"{each.name}:\n{log[-5000:]}"
