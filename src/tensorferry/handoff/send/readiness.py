"""Holds a sender's announcements back until the GPU has written the blocks that they name."""

import collections
import functools

from tensorferry.cuda.streams import Event
from tensorferry.errors import TensorferryError
from tensorferry.handoff.send.job import Send
from tensorferry.net.reactor import Reactor

_Waiting = collections.deque[tuple[Event, Send]]


class Readiness:
    """Used under the reactor's lock. A stream has a thread only while jobs wait for it."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._streams: dict[int, _Waiting] = {}

    def watch(self, job: Send, event: Event) -> None:
        """Call `job.set_ready` once the event is done."""
        if event.stream not in self._streams:
            try:
                self._reactor.spawn("ready", functools.partial(self._follow, event.stream))
            except TensorferryError as error:
                return job.end(error)
            self._streams[event.stream] = collections.deque()
        self._streams[event.stream].append((event, job))

    def _follow(self, stream: int) -> None:
        while waiting := self._next(stream):
            event, job = waiting
            failure = None
            try:
                event.synchronize()
            except TensorferryError as error:
                failure = error.with_traceback(None)
            with self._reactor.lock:
                job.end(failure) if failure else job.set_ready()

    def _next(self, stream: int) -> tuple[Event, Send] | None:
        with self._reactor.lock:
            while self._streams[stream]:
                if not (waiting := self._streams[stream].popleft())[1].ended:
                    return waiting
            del self._streams[stream]
            return None
