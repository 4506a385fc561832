"""A process of the soak. It repeats one step for ever, and dies of any wrong byte or hang.

Actors share only a folder, so that one that is stopped or killed holds up no other.
"""

import contextlib
import faulthandler
import json
import pathlib
import random
import time
import zlib

import numpy as np

import tensorferry as tf

PATIENCE = 90  # Seconds for one step, and for all to be working again once they are left in peace.


def payload(name, count):
    """Words that only this name gives, and that differ from place to place."""
    return np.arange(count, dtype=np.int32) * np.int32(zlib.crc32(name.encode()) >> 1 | 1) + 1


def group_of(name):
    """The site or the line that a process belongs to."""
    return name.partition("-")[0]


class Board:
    """Files of JSON, each of which is replaced whole."""

    def __init__(self, folder, name):
        self.folder, self.name = pathlib.Path(folder), name

    def post(self, name, value):
        (draft := self.folder / f"{self.name}.draft").write_text(json.dumps(value))
        draft.replace(self.folder / name)

    def read(self, name, default=None):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / name).read_text())
        return default

    def take(self, name):
        with contextlib.suppress(FileNotFoundError):
            (self.folder / name).replace(self.folder / f"{self.name}.taken")
            return self.read(f"{self.name}.taken")
        return None

    def note(self, topic, *lines):
        with open(self.folder / f"{self.name}.{topic}", "a") as file:
            file.write("".join(f"{line}\n" for line in lines))

    def notes(self, topic, name="*"):
        paths = self.folder.glob(f"{name}.{topic}")
        return [line for path in paths for line in path.read_text().splitlines()]


class Actor(Board):
    # What a peer that is killed, stopped or restarted may cause.
    expected = tf.PeerLost, tf.Timeout, tf.Aborted

    def __init__(self, *, folder, name, seed):
        super().__init__(folder, name)
        self.random = random.Random(seed)
        self.serial = time.monotonic_ns()  # Above that of any earlier life.

    def step(self):
        """Returns whether it got anything done."""
        raise NotImplementedError

    def run(self, rest):
        while True:
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            self.serial += 1
            try:
                outcome = "done" if self.step() else "idle"
            except self.expected as error:
                outcome = type(error).__name__
            self.note("steps", outcome)
            # A blow to a sleeping process would show little, so its group stays busy before one.
            group, moment = self.read("next blow", (None, 0))
            until_busy = (
                moment - rest / 2 - time.monotonic() if group == group_of(self.name) else rest
            )
            time.sleep(max(0, min(self.random.uniform(0, rest), until_busy)))
