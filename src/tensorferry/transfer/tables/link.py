"""A sender's connection to a receiver, for one route."""

import select
import time
from typing import NamedTuple

from tensorferry.errors import Aborted, LayoutMismatch, TensorferryError, Timeout
from tensorferry.limits import start_thread
from tensorferry.net.connection import MAX_SLEEP
from tensorferry.net.stream import MessageStream
from tensorferry.net.wire import Wire
from tensorferry.transfer.ends import Choice, Source
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.tables.messages import Pull, Pulled

_SLOWEST_CLOCK = 0.999  # Of the receiver, against ours. NTP slews each by at most 0.05%.
_LAST_WRITE_SECONDS = 0.25  # For a write that began just before the deadline, and for the reply.


class Clocks(NamedTuple):
    """What the receiver's clock showed, and what ours did when we heard of that."""

    theirs: float
    ours: float

    def theirs_at(self, ours: float) -> float:
        """No more than what its clock will show then."""
        return self.theirs + (ours - self.ours) * _SLOWEST_CLOCK


class Link:
    """One thread at a time uses it."""

    def __init__(self, wire: Wire, source: Source, clocks: Clocks) -> None:
        self.is_sound = True
        self._wire, self._source = wire, source
        self._stream = MessageStream(wire, Pulled)
        self._clocks = clocks
        self._server = source.server and start_thread("serve", source.server.serve)

    @property
    def choice(self) -> Choice:
        return self._source.choice

    def has_hung_up(self) -> bool:
        return bool(self._poll(select.POLLIN, 0))

    def send(self, plan: Plan, request: str, model: str, deadline: float) -> None:
        """However it ends, the receiver has stopped writing. That may take until the deadline."""
        hold = self._source.holds.take()
        try:
            while True:
                pull = Pull(request, model, *plan, hold, self._clocks.theirs_at(deadline))
                if (refusal := self._ask(pull, deadline).refusal) is None:
                    return
                error = refusal.error()
                # A reply that we read late, or a long idle time, makes its deadline too early.
                if not isinstance(error, Timeout) or time.monotonic() > deadline - 1:
                    self.is_sound = isinstance(error, Aborted | LayoutMismatch)
                    raise error
        finally:
            self._source.holds.revoke(hold)

    def close(self) -> None:
        """Once this returns, no thread of ours reads the regions."""
        self._wire.close()
        if self._source.server and self._server:
            self._source.server.interrupt()
            self._server.join()

    def _ask(self, pull: Pull, deadline: float) -> Pulled:
        self.is_sound = False
        end, stream = deadline + _LAST_WRITE_SECONDS, self._stream
        try:
            stream.send(pull)
            while not (replies := self._receive(end - time.monotonic())):
                if time.monotonic() >= end:
                    raise Timeout(f"The receiver at {self._wire.peer} did not answer in time.")
        except TensorferryError as error:
            # A receiver hangs up only after its last write. One that is cut off may go on.
            if not isinstance(error.__cause__, ConnectionError):
                time.sleep(max(0, end - time.monotonic()))
            raise
        reply: Pulled = replies[0]
        self._clocks = Clocks(reply.clock, time.monotonic())
        self.is_sound = True
        return reply

    def _receive(self, seconds: float) -> list[Pulled] | None:
        if self._stream.backlog:
            self._poll(select.POLLIN | select.POLLOUT, seconds)
            self._stream.flush()
        else:
            self._poll(select.POLLIN, seconds)
        return self._stream.receive()

    def _poll(self, events: int, seconds: float) -> list[tuple[int, int]]:
        watcher = select.poll()
        watcher.register(self._wire.socket, events)
        return watcher.poll(min(max(seconds, 0), MAX_SLEEP) * 1000)
