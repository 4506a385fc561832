"""A rank whose process is busy with Python, as an engine's always is."""

import contextlib
import os
import threading
import time

from tensorferry.cli.local_bench import Rank

TIMEOUT = 60


def work():
    """A few microseconds of Python, which never gives up the GIL of its own accord."""
    for _ in range(200):
        pass


class BusyRank(Rank):
    """`load` is None, "polls" or "thread". With `cores`, it may use only that many."""

    def __init__(self, workload, transport, load, cores):
        if cores:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        super().__init__(workload, workload.layout, transport, None)
        self.load = load

    def receive(self, seed):
        self.expect(seed)
        with self.other_thread():
            self.finish(self._incoming)
            return self.wait()

    def send(self, seed, layerwise, at):
        self.draw(seed)
        with self.other_thread():
            self.finish_when(lambda: time.monotonic() >= at)
            if (left := at - time.monotonic()) > 0:
                time.sleep(left)
            started, futures = self.start_writes(layerwise)
            for future in futures:
                self.finish(future)
                future.result(TIMEOUT)
        return started

    def finish(self, handle):
        self.finish_when(handle.done)

    def finish_when(self, is_done):
        deadline = time.monotonic() + TIMEOUT
        while self.load == "polls" and not is_done() and time.monotonic() < deadline:
            work()

    @contextlib.contextmanager
    def other_thread(self):
        def keep_busy():
            while is_wanted:
                work()

        is_wanted = self.load == "thread"
        thread = threading.Thread(target=keep_busy)
        thread.start()
        try:
            yield
        finally:
            is_wanted = False
            thread.join()
