"""What the harness asks of a contender."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tensorferry.cli.worker import Worker
from tests.environment import python_path

ROOT = Path(__file__).parent.parent
QUIET = dict.fromkeys(["NIXL_LOG_LEVEL", "MC_LOG_LEVEL", "TQ_LOGGING_LEVEL"], "ERROR")
QUIET["GLOG_minloglevel"] = "2"


class Contender(contextlib.ExitStack):
    """A turn is `prepare`, `run`, `verify` and `tidy`, of which only `run` is measured.

    The processes that `start` makes, and their descendants, are the contender's own.
    """

    in_harness = False  # If it works in this process, its costs are not its own, and are left out.

    def __init__(self, *jobs):
        super().__init__()
        self.jobs = jobs

    def start(self):
        pass

    def prepare(self, job):
        pass

    def run(self, job):
        """The seconds of each call that it made."""
        raise NotImplementedError

    def verify(self, job):
        """Raise unless the last run delivered its source's bytes."""
        raise NotImplementedError

    def tidy(self, job):
        pass

    def folder(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory()))

    def workers(self, *sides, python=(sys.executable,), env=None):
        """Each side is "module:Class", within `sides`, and its arguments. They start together."""
        own = {"PYTHONPATH": python_path(), "RAY_TMPDIR": str(self.folder())}
        options = {"python": python, "env": os.environ | QUIET | own | (env or {})}
        workers = [
            self.enter_context(Worker(f"benchmarks.sides.{target}", *arguments, **options))
            for target, *arguments in sides
        ]
        for worker in workers:
            worker.result(timeout=600)
        return workers

    def daemon(self, *command, listens, prefix=()):
        """Returns once that socket path or ":port" listens, on the host that `prefix` enters."""
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = self.enter_context(subprocess.Popen([*prefix, *command], **quiet))
        self.callback(process.kill)
        deadline = time.monotonic() + 60
        while f"{listens} " not in subprocess.check_output([*prefix, "ss", "-lntx"], text=True):
            if process.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"A daemon did not listen on {listens}.")
            time.sleep(0.01)


class OneProcess(Contender):
    """One whose turns are all taken by one side, in a process of its own."""

    def __init__(self, jobs, *side):
        super().__init__(*jobs)
        self.side = side

    def start(self):
        [self.worker] = self.workers(self.side)

    def prepare(self, job):
        self.worker.call("prepare", job)

    def run(self, job):
        return self.worker.call("run", job)

    def verify(self, job):
        self.worker.call("verify", job)

    def tidy(self, job):
        self.worker.call("tidy", job)
