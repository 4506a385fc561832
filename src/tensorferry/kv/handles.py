"""What callers hold while a transfer is under way."""

import asyncio
import concurrent.futures
import os
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from tensorferry.arguments import integer, seconds
from tensorferry.errors import Aborted, TensorferryError, Timeout
from tensorferry.kv.job import Job, Report
from tensorferry.kv.mirror import Arrival
from tensorferry.kv.receive import Receive
from tensorferry.lifetime import Closing

_J = TypeVar("_J", bound=Job)


class _Handle(Closing, Generic[_J]):
    def __init__(self, job: _J, endpoint: object) -> None:
        self._job = job
        self._endpoint = endpoint  # An endpoint closes when nothing refers to it.
        self._pid = os.getpid()
        job.future.set_running_or_notify_cancel()  # Only the job may complete it.

    def done(self) -> bool:
        """Whether it has ended, in success or failure. Never waits."""
        return self._job.future.done()

    def cancel(self) -> None:
        """End it now, if it has not ended. Afterwards its blocks are free for other use."""
        self._end(Aborted(f"Request {self._job.request!r} was cancelled."))

    def close(self) -> None:
        self.cancel()

    def __await__(self) -> Generator[Any, None, Report]:
        self._check_process()
        try:
            return (yield from asyncio.wrap_future(self._job.future).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _end(self, error: TensorferryError) -> None:
        if self._pid == os.getpid():  # A forked child leaves its parent's transfers alone.
            with self._job.reactor.lock:
                self._job.end(error)
            self._job.settle()  # Whoever ended it first may not have got that far.

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise Aborted(f"Request {self._job.request!r} belongs to the parent process.")

    def _wait_for(self, future: Future[Any], timeout: float | None) -> None:
        """Wait until `future` is done, or else end the job."""
        limit = seconds("timeout", timeout)
        self._check_process()
        try:
            future.exception(limit)
        except concurrent.futures.TimeoutError:
            request = self._job.request
            self._end(Timeout(f"Request {request!r} was cancelled after waiting {timeout} s."))
        except BaseException:  # KeyboardInterrupt, for one.
            self.cancel()
            raise


class Incoming(_Handle[Receive]):
    """A cache on its way into this process's blocks. It is awaitable."""

    def __init__(self, job: Receive, endpoint: object, arrival: Arrival | None) -> None:
        super().__init__(job, endpoint)
        self._arrival = arrival  # For a mirrored cache. Whatever reveals success calls it first.

    def done(self) -> bool:
        """Whether it has ended, in success or failure. Never waits for a peer."""
        if done := super().done():
            self._pass_on()
        return done

    def _end(self, error: TensorferryError) -> None:
        super()._end(error)
        self._pass_on()

    def __await__(self) -> Generator[Any, None, Report]:
        report = yield from super().__await__()
        self._pass_on()
        return report

    def _pass_on(self, layer: int | None = None) -> None:
        if self._arrival and self._pid == os.getpid():
            self._arrival(layer, lambda: self._job.refusal)

    def wait(self, *, timeout: float | None = 30) -> Report:
        """Returns once every byte is in place. However it ends, nothing writes the blocks again."""
        self._wait_for(self._job.future, timeout)
        self._pass_on()
        return self._job.future.result()

    def wait_layer(self, layer: int, *, timeout: float | None = 30) -> None:
        """Returns once one layer is in place. If it raises, the whole request has ended."""
        layer = integer("layer", layer, 0, self._job.layers - 1)
        self._check_process()
        with self._job.reactor.lock:
            arrival = self._job.layer_arrival(layer)
        self._wait_for(arrival, timeout)
        self._pass_on(layer)
        if not arrival.result() or (self._arrival and self._job.refusal):
            self._job.future.result()


class Offer(_Handle[Job]):
    """Blocks that decode workers may fetch with `ticket`. It is awaitable."""

    def __init__(self, job: Job, endpoint: object, ticket: str) -> None:
        super().__init__(job, endpoint)
        self.ticket = ticket

    def wait(self, *, timeout: float | None = None) -> Report:
        """Returns once every decode rank has fetched or released it; Timeout if it expired.

        However it ends, the blocks may be reused.
        """
        self._wait_for(self._job.future, timeout)
        return self._job.future.result()
