"""One thread for an endpoint's sockets and timers, and one lock for all of its state."""

import contextlib
import heapq
import itertools
import logging
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from tensorferry._native import send_now
from tensorferry.errors import Unavailable
from tensorferry.limits import naming_limits, start_thread
from tensorferry.net.spare_descriptors import SpareDescriptors
from tensorferry.net.wire import close_on_fork

log = logging.getLogger("tensorferry")
_NEVER = float("inf")


class Monitor:
    """A lock that runs deferred calls after its release, so users' callbacks never run under it."""

    def __init__(self) -> None:
        self.raw: Any = threading.RLock()  # Never re-entered, but it knows its owner.
        self._deferred: list[Callable[[], object]] = []

    def held(self) -> bool:
        """Whether the calling thread holds it."""
        return bool(self.raw._is_owned())

    def __enter__(self) -> None:
        if self.raw._is_owned():
            raise RuntimeError("A signal handler or finalizer cannot make this call.")
        self.raw.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not self._deferred:
            self.raw.release()
            return
        deferred, self._deferred = self._deferred, []
        self.raw.release()
        failure = None
        for call in deferred:
            try:
                call()
            except BaseException as error:  # noqa: BLE001 - Other threads wait for the later calls.
                failure = error
        if failure:
            raise failure

    def defer(self, call: Callable[[], object]) -> None:
        self._deferred.append(call)


class Reactor:
    """Handlers and timers run under `lock`, and methods need it held, unless they say otherwise."""

    @naming_limits
    def __init__(self) -> None:
        self.lock = Monitor()
        self.stopped = False
        self.spares = SpareDescriptors()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self._timers: dict[int, Callable[[], None]] = {}
        self._schedule: list[tuple[float, int]] = []  # A heap, which may name cancelled timers.
        self._posted: list[Callable[[], None]] = []
        self._numbers = itertools.count()
        self._wakes_at = _NEVER
        self._threads: set[threading.Thread] = set()
        with contextlib.ExitStack() as on_failure:
            self.epoll = on_failure.enter_context(select.epoll())
            # It waits, without the lock. A replacement may serve some events itself.
            self.poll: Callable[[float | None, int], list[tuple[int, int]]] = self.epoll.poll
            pair = map(close_on_fork, socket.socketpair())
            self._wakeup, self._wakeup_reader = map(on_failure.enter_context, pair)
            self._wakeup.setblocking(False)
            self.watch(self._wakeup_reader, lambda _: self._run_posted())
            with self.lock:
                self.spawn("reactor", self._run)
            on_failure.pop_all()

    def watch(
        self,
        connection: socket.socket,
        handler: Callable[[int], None],
        events: int = select.EPOLLIN,
    ) -> None:
        """Call `handler(events)` whenever the socket may be readable, or ready for `events`."""
        connection.setblocking(False)
        self._handlers[connection.fileno()] = handler
        self.epoll.register(connection, events)

    def watch_writes(self, connection: socket.socket, wanted: bool) -> None:
        self.epoll.modify(connection, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, connection: socket.socket) -> None:
        if self._handlers.pop(connection.fileno(), None):
            self.epoll.unregister(connection)

    def call_later(self, seconds: float | None, call: Callable[[], None]) -> int:
        """Returns a number for `cancel`. With None, the time never comes."""
        timer = next(self._numbers)
        if seconds is not None:
            when = time.monotonic() + seconds
            self._timers[timer] = call
            heapq.heappush(self._schedule, (when, timer))
            if when < self._wakes_at:
                self._wakes_at = when
                self._wake()
        return timer

    def post(self, call: Callable[[], None]) -> None:
        """Run it soon. Safe with or without the lock, and from a finalizer."""
        self._posted.append(call)
        self._wake()

    def cancel(self, timer: int) -> None:
        self._timers.pop(timer, None)
        if len(self._schedule) > 2 * len(self._timers) + 256:
            self._schedule = sorted(item for item in self._schedule if item[1] in self._timers)

    def spawn(self, name: str, work: Callable[[], None]) -> None:
        """Run blocking work on a thread of its own, without the lock. `join` waits for it."""
        try:
            thread = start_thread(name, work)
        except RuntimeError as error:  # The interpreter is shutting down.
            raise Unavailable(f"Cannot start a thread: {error}.") from error
        self._threads = {other for other in self._threads if other.is_alive()} | {thread}

    def stop(self) -> None:
        self.stopped = True
        self._wake()

    def join(self, timeout: float) -> None:
        """Wait for the threads to end after `stop`. Call it without the lock."""
        deadline = time.monotonic() + timeout
        for thread in self._threads - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # It is already awake, or has stopped.
            send_now(self._wakeup.fileno(), b"\0")

    def _run_posted(self) -> None:
        self._wakeup_reader.recv(4096)
        while self._posted:
            self._posted.pop(0)()

    def _run(self) -> None:
        with self.epoll, self._wakeup, self._wakeup_reader:
            ready: list[tuple[int, int]] = []
            while not self.stopped:
                try:
                    with self.lock:
                        self._dispatch(ready)
                except BaseException:  # Every other transfer depends on this thread.
                    log.exception("An error reached tensorferry's event thread.")
                    self._wakes_at = 0
                wait = None
                if self._wakes_at != _NEVER:
                    wait = min(max(0, self._wakes_at - time.monotonic()), 86_400)
                ready = [] if self.stopped else self.poll(wait, 64)
            with self.lock:
                self._handlers.clear()
                self._timers.clear()
                self.spares.release()

    def _dispatch(self, ready: list[tuple[int, int]]) -> None:
        for fd, events in ready:
            if handler := self._handlers.get(fd):
                handler(events)
        while self._schedule and self._schedule[0][0] <= time.monotonic():
            if call := self._timers.pop(heapq.heappop(self._schedule)[1], None):
                call()
        self._wakes_at = self._schedule[0][0] if self._schedule else _NEVER
