"""Looks for NICs that have come back, on a thread, so that no transfer waits for that."""

import math
import threading
import time
from collections.abc import Callable

from tensorferry.errors import Exhausted
from tensorferry.limits import start_thread
from tensorferry.transfer.rdma.rails import Rails

FIRST_DELAY, MAX_DELAY = 1.0, 30.0


class Recovery:
    """Only transfers start attempts, so an idle connection does nothing.

    The delay doubles with each attempt, whatever its outcome: a NIC that keeps failing and
    returning costs a transfer seconds each time. It starts again after a minute with no failure.
    """

    def __init__(self) -> None:
        self.running = threading.Lock()  # Held during an attempt.
        self._outcome: Rails | None = None
        self._delay, self._failed_at = FIRST_DELAY, -math.inf
        self._due = time.monotonic() + self._delay

    def note_failure(self) -> None:
        now = time.monotonic()
        if now - self._failed_at > 2 * MAX_DELAY:
            self._delay = FIRST_DELAY
        self._failed_at, self._due = now, now + self._delay

    def take_outcome(self) -> Rails | None:
        if (outcome := self._outcome) is not None:
            self._outcome = None
        return outcome

    def start_if_due(self, attempt: Callable[[], Rails | None], then: Callable[[], None]) -> None:
        """`then` is called on the attempt's thread, once `running` has been released."""

        def run() -> None:
            try:
                self._outcome = attempt()
            finally:
                self._end_attempt()
                then()

        if time.monotonic() < self._due or not self.running.acquire(False):
            return
        if self._outcome is not None:  # The last attempt has ended since the caller looked.
            return self.running.release()
        try:
            start_thread("rdma-recovery", run)
        except (Exhausted, RuntimeError):
            self._end_attempt()

    def _end_attempt(self) -> None:
        self._delay = min(2 * self._delay, MAX_DELAY)
        self._due = time.monotonic() + self._delay
        self.running.release()
