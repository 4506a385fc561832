"""What sends and receives have in common: each ends once, with a report or an error."""

import contextlib
import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from tensorferry.errors import LayoutMismatch, TensorferryError
from tensorferry.net.reactor import Reactor
from tensorferry.transfer.ends import Choice


@dataclass(frozen=True)
class Report:
    """How a transfer went.

    `transport` is "none" if nothing had to move, and names joined by "+" if peers differed.
    `skipped` says why each faster transport was not used. `seconds` runs from when this side knew
    of the sender's first bytes.
    """

    transport: str
    skipped: dict[str, str]
    nbytes: int
    seconds: float


class Job:
    """Used under the reactor's lock. It must have its `future` before the lock is released."""

    future: Future[Report]

    def __init__(self, reactor: Reactor, request: str) -> None:
        self.reactor = reactor
        self.request = request
        self.ended = False
        self.started: float | None = None
        self._choices: dict[str, dict[str, str]] = {}
        self._nbytes = 0
        self._outcome: Report | TensorferryError | None = None

    def begin(self) -> None:
        if self.started is None:
            self.started = time.perf_counter()

    def count(self, choice: Choice, nbytes: int) -> None:
        self._choices[choice.transport] = choice.skipped
        self._nbytes += nbytes

    def end(self, error: TensorferryError | None = None) -> None:
        """Does nothing the second time. The future completes once the lock is released."""
        if not self.ended:
            self._outcome = error or self._report()  # First, so that an interrupt leaves one.
            try:
                self.end_without_outcome(error)
            finally:
                self._complete_soon()

    def _complete_soon(self) -> None:
        self.reactor.lock.defer(self.complete_future)

    def complete_future(self) -> None:
        """Call it without the lock. Any thread may, once the job has ended."""
        with contextlib.suppress(InvalidStateError):
            if isinstance(self._outcome, Report):
                self.future.set_result(self._outcome)
            elif self._outcome:
                self.future.set_exception(self._outcome)

    def end_without_outcome(self, error: TensorferryError | None) -> bool:
        """The future is left to the caller. False if it had already ended."""
        if self.ended:
            return False
        self.ended = True
        self._clean_up(error)
        return True

    def _report(self) -> Report:
        return Report(
            "+".join(sorted(self._choices)) or "none",
            {name: why for skipped in self._choices.values() for name, why in skipped.items()},
            self._nbytes,
            0.0 if self.started is None else time.perf_counter() - self.started,
        )

    def _clean_up(self, error: TensorferryError | None) -> None:
        """Give up all that the job holds. Its blocks are free once its future is complete."""
        raise NotImplementedError


def uncancellable_future() -> Future[Report]:
    future: Future[Report] = Future()
    future.set_running_or_notify_cancel()
    return future


def digest_mismatch(request: str) -> LayoutMismatch:
    return LayoutMismatch(
        f"The two sides' digests of request {request!r} differ, so the cache is for another "
        "prompt, adapter or weight version."
    )
