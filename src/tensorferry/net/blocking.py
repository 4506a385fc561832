"""Drives a Connection on its callers' threads. One of those that wait reads for all of them."""

import collections
import contextlib
import math
import queue
import select
import socket
import threading
import time
from typing import Any

from tensorferry._native import receive_soon
from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.net.connection import MAX_SLEEP, Connection, OnUnsent, P, Request
from tensorferry.net.wire import Message, Wire

_SPIN_SECONDS = 250e-6
_MAX_PAUSE = 1024  # In calls.


class BlockingConnection(Connection[P]):
    """Thread-safe. A signal handler must not ask on the connection whose `ask` it interrupted."""

    def __init__(self, wire: Wire, replies: Any, payloads: P | None, on_unsent: OnUnsent) -> None:
        super().__init__(wire, replies, payloads, on_unsent)
        self._outbox: collections.deque[Message] = collections.deque()
        self._sending, self._reading = threading.Lock(), threading.Lock()
        self._arrivals = select.poll()
        self._arrivals.register(wire.socket, select.POLLIN)
        self._pause = self._next_pause = 0

    def ask(self, request: Request, timeout: float | None = None) -> Any:
        """The reply. Timeout if it takes that long, and PeerLost if the peer is gone or silent."""
        outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()  # None means: take over the reading.
        try:
            self._expect(request, outcomes.put)
            self.tell(request)
            deadline = math.inf if timeout is None else time.monotonic() + timeout
            while (outcome := self._wait(outcomes, deadline)) is None:
                pass
        except BaseException:  # It may have come between a system call and the use of its result.
            self._abort()
            raise
        finally:
            if self._waiting:
                self._leave(request)
            if self.error:
                self._close_if_unused()
        if isinstance(outcome, BaseException):
            try:
                raise outcome
            finally:
                del outcome  # A cycle would keep the caller's values.
        return outcome

    def tell(self, message: Message) -> None:
        """Safe in a finalizer: a call that finds another sending leaves its message to that one."""
        self._outbox.append(message)
        try:
            while self._outbox and self._sending.acquire(False):
                try:
                    while self._outbox:
                        message = self._outbox.popleft()
                        if not (self.error or self._stream.send(message)):
                            self._send_backlog()
                        self._recent.append(message)
                finally:
                    self._sending.release()
        except BaseException:  # It may have come as `acquire` returned, and left the lock held.
            self._abort()
            raise
        if self.error or self._stream.send_failed:
            self._report_unsent()
        if self.error:
            self._close_if_unused()

    def hang_up(self, timeout: float) -> None:
        """Returns once the peer has noticed, and so has ended what the connection held."""
        with contextlib.suppress(OSError):
            with self.wire.closing:
                self.wire.socket.shutdown(socket.SHUT_WR)
            self.has_hung_up(min(timeout, self.wire.io_timeout or timeout))

    def close(self, error: TensorferryError | None = None) -> None:
        super().close(error)
        self._fail_waiting(self.error or PeerLost())
        self._close_if_unused()

    def _leave(self, request: Request) -> None:
        """Stop waiting, and wake another caller to read if none is reading."""
        self._waiting.pop(request.id, None)
        if not self._reading.locked():
            for deliver in list(self._waiting.values())[:1]:
                deliver(None)

    def _abort(self) -> None:
        self.interrupted = True
        self.close(PeerLost(f"A call to {self.wire.peer} was interrupted."))

    def _close_if_unused(self) -> None:
        """A descriptor that is closed under another thread may be given to another socket."""
        # Looks again after a failure, since the other thread may have given way to this one.
        while not (self._sending.locked() or self._reading.locked()):
            with contextlib.ExitStack() as locks:
                for lock in (self._sending, self._reading):
                    if not lock.acquire(False):
                        break
                    locks.callback(lock.release)
                else:
                    return self.wire.close()

    def _send_backlog(self) -> None:
        while not (self.error or self._stream.flush()):
            if self._poll(select.POLLOUT, self.wire.io_timeout):
                self._next_check = None  # The peer is reading.
            else:
                self._on_silence()

    def _wait(self, outcomes: "queue.SimpleQueue[Any]", deadline: float) -> Any:
        """A reply, an error to raise, or None to go on waiting."""
        if not self._reading.acquire(False):
            try:
                return outcomes.get(timeout=min(max(deadline - time.monotonic(), 0), MAX_SLEEP))
            except queue.Empty:
                return None if time.monotonic() < deadline else self._too_late()
        try:
            if self.wire.is_local and outcomes.empty() and not self.error:
                self._spin()
                if not outcomes.empty():
                    return outcomes.get()
            while outcomes.empty() and not self.error:
                if (left := deadline - time.monotonic()) <= 0:
                    return self._too_late()
                seconds = min(left, self._check_silence())
                try:
                    self._arrivals.poll(seconds * 1000)
                except BaseException as error:  # noqa: BLE001 - A signal's, which leaves it sound.
                    return error
                self._receive()
        finally:
            self._reading.release()
        if outcomes.empty() and self.error:
            self._fail_waiting(self.error)
        return outcomes.get()

    def _spin(self) -> None:
        """Waking a core that has gone to sleep can take longer than a local peer takes to answer.

        After a miss it pauses from spinning, for longer each time: the peer is busy, or needs this
        very core. Hits shorten the next pause more slowly than misses lengthen it.
        """
        if self._pause:
            self._pause -= 1
        elif data := receive_soon(self.wire.socket.fileno(), _SPIN_SECONDS):
            self._next_pause -= self._next_pause > 0
            self._deliver(self._stream.inbox.add(data))
        else:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _MAX_PAUSE)
