"""What a node has yet to tell the directory."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorferry.net.reactor import Reactor

_DELAY_SECONDS = 0.005


class Job(NamedTuple):
    """`then` runs under the reactor's lock, with the operation's result or its error."""

    operation: str
    args: Sequence[Any]
    then: Callable[[Any], None]


class Outbox:
    """Used under the reactor's lock. The member's thread empties it, and waits for `wakeup`."""

    def __init__(self, reactor: Reactor) -> None:
        self.jobs: list[Job] = []
        self.changed: dict[str, None] = {}  # Keys that have come or gone here, in order.
        self.wakeup = threading.Event()
        self._reactor = reactor
        self._will_wake = False

    def add_job(self, job: Job) -> None:
        self.jobs.append(job)
        self.wakeup.set()

    def add_changed(self, keys: Iterable[str]) -> None:
        self.changed |= dict.fromkeys(keys)
        self._wake_soon()

    def take_changed(self, count: int) -> list[str]:
        keys = list(itertools.islice(self.changed, count))
        for key in keys:
            del self.changed[key]
        self._wake_soon()
        return keys

    def _wake_soon(self) -> None:
        """Changes wait a moment, so that they go together, and after the answer to their call."""

        def wake() -> None:
            self._will_wake = False
            self.wakeup.set()

        if self.changed and not self._will_wake:
            self._will_wake = True
            self._reactor.call_later(_DELAY_SECONDS, wake)
