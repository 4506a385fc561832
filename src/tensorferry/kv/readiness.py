"""Holds a sender's announcements back until the GPU has written the blocks that they name."""

import collections
import functools

from tensorferry.cuda.streams import Event
from tensorferry.errors import TensorferryError
from tensorferry.kv.peer import Holder
from tensorferry.transfer.reactor import Reactor

_Waiting = collections.deque[tuple[Event, Holder]]


class Readiness:
    """Used under the reactor's lock. A stream has a thread only while jobs wait for it."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._streams: dict[int, _Waiting] = {}

    def hold_back(self, job: Holder, event: Event) -> None:
        job.hold_back()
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
                job.end(failure) if failure else job.go_ahead()

    def _next(self, stream: int) -> tuple[Event, Holder] | None:
        with self._reactor.lock:
            while self._streams[stream]:
                if not (waiting := self._streams[stream].popleft())[1].ended:
                    return waiting
            del self._streams[stream]
            return None
