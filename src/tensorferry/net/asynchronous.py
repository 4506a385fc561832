"""Drives a Connection on an asyncio loop, where a wait takes no thread."""

import asyncio
import functools
from typing import Any

from tensorferry.errors import TensorferryError
from tensorferry.net.connection import Connection, OnUnsent, P, Request
from tensorferry.net.wire import Message, Wire


class AsyncConnection(Connection[P]):
    """Any thread may make or close it. It belongs to the first loop that uses it."""

    def __init__(self, wire: Wire, replies: Any, payloads: P | None, on_unsent: OnUnsent) -> None:
        super().__init__(wire, replies, payloads, on_unsent)
        self._fd = wire.socket.fileno()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_timer = False

    def usable(self) -> bool:
        return self.error is None  # The loop notices a peer that hangs up.

    async def ask(self, request: Request, timeout: float | None = None) -> Any:
        """As `BlockingConnection.ask`."""
        reply, timer = self.start(request), None
        try:
            if timeout is not None:  # A frame of `wait_for` would keep the reply in a traceback.
                timer = reply.get_loop().call_later(timeout, self._on_timeout, request)
            return await reply
        finally:
            if timer:
                timer.cancel()
            self.forget(request)
            del reply  # With an error, a cycle would keep the caller's values.

    def start(self, request: Request) -> asyncio.Future[Any]:
        """Send the request. Call `forget` once its reply is no longer wanted."""
        loop = asyncio.get_running_loop()
        reply = loop.create_future()
        self._expect(request, functools.partial(_complete, reply))
        self.tell(request)
        if not self._has_timer:
            self._on_timer(loop)
        return reply

    def forget(self, request: Request) -> None:
        self._waiting.pop(request.id, None)

    def tell(self, message: Message) -> None:
        if self._loop is None:
            with self.wire.closing:  # Against a `close` on another thread.
                if not self.error:
                    self._loop = asyncio.get_running_loop()
                    self._loop.add_reader(self._fd, self._on_readable)
        if self.error or self._loop is None:
            self._on_unsent(message)
            return self._fail_waiting(self.error or TensorferryError())
        self._recent.append(message)
        was_sent = not self._stream.backlog
        if not self._stream.send(message) and was_sent and not self._loop.is_closed():
            self._loop.add_writer(self._fd, self._on_writable)

    def close(self, error: TensorferryError | None = None) -> None:
        super().close(error)
        if self._loop is None or self._loop.is_closed():  # Otherwise the loop sees the end.
            self.wire.close()

    def _on_readable(self) -> None:
        self._receive()
        if self.error and self._loop:
            self._fail_waiting(self.error)
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self.wire.close()

    def _on_writable(self) -> None:
        self._next_check = None  # The peer is reading.
        if self._stream.flush() and self._loop:
            self._loop.remove_writer(self._fd)

    def _on_timeout(self, request: Request) -> None:
        if deliver := self._waiting.pop(request.id, None):
            deliver(self._too_late())

    def _on_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        """The timer is left to run out, which costs less than setting one for each request."""
        self._has_timer = bool(self._waiting) and not self.error
        if self._has_timer:
            loop.call_later(self._check_silence(), self._on_timer, loop)


def _complete(reply: asyncio.Future[Any], outcome: Any) -> None:
    if reply.done():  # It was cancelled.
        return
    if isinstance(outcome, TensorferryError):
        reply.set_exception(outcome)
    else:
        reply.set_result(outcome)
