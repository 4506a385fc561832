"""What writes, offers and receives have in common: each ends once, with a report or an error."""

import contextlib
import time
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

from tensorferry.errors import TensorferryError
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.session import Choice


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
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor, request: str, future: Future[Report]) -> None:
        self.reactor = reactor
        self.request = request
        self.future = future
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
        if self.stop(error):
            self._outcome = error or self._report()
            self.reactor.lock.defer(self.settle)

    def settle(self) -> None:
        """Complete the future, without the lock. Any thread may, once the job has ended."""
        with contextlib.suppress(InvalidStateError):
            if isinstance(self._outcome, Report):
                self.future.set_result(self._outcome)
            elif self._outcome:
                self.future.set_exception(self._outcome)

    def stop(self, error: TensorferryError | None) -> bool:
        """End without completing the future. False if it had already ended."""
        if self.ended:
            return False
        self.ended = True
        self._let_go(error)
        return True

    def _report(self) -> Report:
        return Report(
            "+".join(sorted(self._choices)) or "none",
            {name: why for skipped in self._choices.values() for name, why in skipped.items()},
            self._nbytes,
            0.0 if self.started is None else time.perf_counter() - self.started,
        )

    def _let_go(self, error: TensorferryError | None) -> None:
        """Give up all that the job holds. Afterwards its blocks are the caller's again."""
        raise NotImplementedError
