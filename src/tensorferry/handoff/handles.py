"""What callers hold while a transfer is under way."""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from tensorferry.arguments import seconds
from tensorferry.errors import Aborted, TensorferryError, Timeout
from tensorferry.handoff.job import Job, Report
from tensorferry.handoff.receive.job import Receive
from tensorferry.handoff.send.job import Send
from tensorferry.lifetime import Closing, Origin

_J = TypeVar("_J", bound=Job)
_T = TypeVar("_T")


class _Handle(Closing, Generic[_J]):
    def __init__(self, job: _J, endpoint: object) -> None:
        self._job = job
        self._endpoint = endpoint  # An endpoint closes when nothing refers to it.
        self._origin = Origin()

    def done(self) -> bool:
        """Whether it has ended, in success or failure. Never waits for a peer."""
        if (done := self._job.future.done()) and self._origin.is_here():
            self._before_reporting()
        return done

    def cancel(self) -> None:
        """End it now, if it has not ended. Afterwards its blocks are free for other use."""
        self._end(Aborted(f"Request {self._job.request!r} was cancelled."))

    def close(self) -> None:
        self.cancel()

    def __repr__(self) -> str:
        state = "ended" if self._job.ended else "under way"
        return f"<{type(self).__name__} {self._job.request!r}: {state}>"

    def __await__(self) -> Generator[Any, None, Report]:
        self._check_process()
        try:
            report = yield from asyncio.wrap_future(self._job.future).__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        self._before_reporting()
        return report

    def _before_reporting(self) -> None:
        """Runs on the caller's thread, each time that the caller is about to learn of the end."""

    def _outcome(self, limit: float | None) -> Future[Report]:
        """It may wait for that long first."""
        return self._job.future

    def _result(self, timeout: float | None) -> Report:
        self._wait_for(timeout, self._outcome)
        self._before_reporting()
        return self._job.future.result()

    def _end(self, error: TensorferryError) -> None:
        if self._origin.is_here():  # A forked child leaves its parent's transfers alone.
            with self._job.reactor.lock:
                self._job.end(error)
            self._job.complete_future()  # Whoever ended it first may not have got that far.
            self._before_reporting()

    def _check_process(self) -> None:
        if not self._origin.is_here():
            raise Aborted(f"Request {self._job.request!r} belongs to the parent process.")

    def _wait_for(
        self, timeout: float | None, begin: Callable[[float | None], Future[_T]]
    ) -> Future[_T]:
        """Wait until the future from `begin` is done, or else end the job. Both share the time."""
        limit, started = seconds("timeout", timeout), time.monotonic()
        self._check_process()
        try:
            future = begin(limit)
            try:
                future.exception(limit and max(0, started + limit - time.monotonic()))
            except concurrent.futures.TimeoutError:
                request = self._job.request
                self._end(Timeout(f"Request {request!r} was cancelled after waiting {timeout} s."))
        except BaseException:  # KeyboardInterrupt, for one.
            self.cancel()
            raise
        return future


class Incoming(_Handle[Receive]):
    """A cache on its way into this process's blocks. It is awaitable."""

    def __init__(self, job: Receive, endpoint: object, layer_number: Callable[[Any], int]) -> None:
        super().__init__(job, endpoint)
        self._layer_number = layer_number

    def done(self) -> bool:
        """Whether it has ended, in success or failure. Never waits for a peer."""
        if self._origin.is_here() and not self._job.reactor.lock.held():
            self._job.advance(None, 0)
        return super().done()

    def wait(self, *, timeout: float | None = 30) -> Report:
        """Returns once every byte is in place. However it ends, nothing writes the blocks again."""
        return self._result(timeout)

    def wait_layer(self, layer: int | tuple[str, int], *, timeout: float | None = 30) -> None:
        """Returns once one layer is in place. If it raises, the whole request has ended."""
        job, number = self._job, self._layer_number(layer)

        def arrival(limit: float | None) -> Future[bool]:
            job.advance(number, limit)
            with job.reactor.lock:
                return job.layer_arrival(number)

        if not (self._wait_for(timeout, arrival).result() and job.flush(number)):
            self._result(None)  # A write may still be running.

    def _outcome(self, limit: float | None) -> Future[Report]:
        self._job.advance(None, limit)
        return self._job.future

    def _before_reporting(self) -> None:
        self._job.flush()


class Offer(_Handle[Send]):
    """Blocks that decode workers may fetch with `ticket`. It is awaitable."""

    def __init__(self, job: Send, endpoint: object, ticket: str) -> None:
        super().__init__(job, endpoint)
        self.ticket = ticket

    def wait(self, *, timeout: float | None = None) -> Report:
        """Returns once every decode rank has fetched or released it; Timeout if it expired.

        However it ends, the blocks may be reused.
        """
        return self._result(timeout)


def renew(offer: Offer) -> None:
    """Start its ttl afresh, from the sender's side."""
    with offer._job.reactor.lock:
        if not offer._job.ended:
            offer._job.renew()
