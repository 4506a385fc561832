"""One connection to the node, for a thread at a time or for all the coroutines of one loop."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Iterator

from tensorferry._native import receive_soon
from tensorferry.errors import TensorferryError, Timeout
from tensorferry.store.protocol import Delete, Release, Reply, Request
from tensorferry.store.streams import Streams
from tensorferry.transfer.wire import RECV_BYTES, Inbox, Wire, frame

_SPIN_SECONDS = 250e-6
_MAX_REST = 1024  # In calls.


class Line:
    """Blocking. After an interrupted `ask` it is `broken`, and only good for `tell` and `close`."""

    def __init__(self, wire: Wire, streams: Streams | None) -> None:
        self.wire = wire
        self.streams = streams
        self.broken = False
        self._inbox = Inbox(Reply)
        self._rest = self._next_rest = 0
        wire.socket.settimeout(None)

    def ask(self, request: Request, patience: float | None = None) -> Reply:
        self.broken = True
        connection = self.wire.socket
        try:
            if patience is not None:
                connection.settimeout(patience)
            connection.sendall(frame(request), socket.MSG_NOSIGNAL)
            replies = self._spin() if self.wire.is_local else []
            while not replies:
                replies = self.read()
            if patience is not None:
                connection.settimeout(None)
        except OSError as error:
            if isinstance(error, TimeoutError) and not error.errno:
                raise _silent(self.wire) from None
            raise self.wire.lost(error) from error
        self.broken = False
        return replies[0]

    def _spin(self) -> list[Reply]:
        """Waking a core that has gone to sleep can take longer than the node takes to answer.

        After a miss the line rests from spinning, for longer each time: the node is busy, or needs
        this very core. Hits shorten the next rest more slowly than misses lengthen it.
        """
        if self._rest:
            self._rest -= 1
            return []
        if data := receive_soon(self.wire.socket.fileno(), _SPIN_SECONDS):
            self._next_rest = max(self._next_rest - 1, 0)
            return self._inbox.add(data)
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest + 1, _MAX_REST)
        return []

    def tell(self, request: Release) -> None:
        try:
            self.wire.socket.sendall(frame(request), socket.MSG_NOSIGNAL)
        except OSError:
            self.broken = True

    def read(self) -> list[Reply]:
        data = self.wire.socket.recv(RECV_BYTES)
        if not data:
            raise ConnectionError("it closed the connection")
        return self._inbox.add(data)

    def is_stale(self) -> bool:
        """Whether the node has hung up while the line was idle."""
        try:
            self.wire.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def hang_up(self, patience: float) -> None:
        """Returns once the node has noticed, and so has ended what the line held."""
        self.wire.socket.shutdown(socket.SHUT_WR)
        self.wire.socket.settimeout(patience)
        self.wire.socket.recv(1)

    def interrupt(self) -> None:
        self.wire.interrupt()
        if self.streams:
            self.streams.interrupt()

    def close(self) -> None:
        self.wire.close()
        if self.streams:
            self.streams.close()


def _silent(wire: Wire) -> Timeout:
    return Timeout(f"The node at {wire.peer} is not answering.")


def _cancellations(task: asyncio.Task[object]) -> int:
    return task.cancelling() if sys.version_info >= (3, 11) else 0


def _cancel_again(task: asyncio.Task[object], before: int) -> None:
    if sys.version_info >= (3, 11):
        if task.cancelling() <= before:  # It was that of an `asyncio.timeout` block, now ended.
            return
        task.uncancel()  # Such blocks count on each request being counted once.
    task.cancel()


class AsyncLine:
    """Carries any number of requests at once. It belongs to the running loop."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.streams = line.streams
        self.error: TensorferryError | None = None
        self._loop = asyncio.get_running_loop()
        self._fd = line.wire.socket.fileno()
        self._backlog = bytearray()
        self._asked: dict[int, asyncio.Future[Reply]] = {}
        line.wire.socket.setblocking(False)
        self._loop.add_reader(self._fd, self._read)

    async def ask(self, request: Request, patience: float | None = None) -> Reply:
        with self._asking(request) as reply:
            try:
                return await asyncio.wait_for(reply, patience)
            except asyncio.TimeoutError:
                raise _silent(self.line.wire) from None

    async def claim(self, request: Delete, patience: float) -> Reply:
        """Ask for a pop's Delete, after which the caller may have the only copy of the value.

        A cancellation waits up to `patience` for the answer. If the value was won, the answer is
        returned, and the task is cancelled when it next waits.
        """
        await asyncio.sleep(0)  # A cancellation that an earlier pop has put off lands here.
        task = asyncio.current_task()
        assert task
        before = _cancellations(task)
        with self._asking(request) as reply:
            try:
                await asyncio.wait([reply])
            except asyncio.CancelledError:
                deadline = self._loop.time() + patience
                while not reply.done() and (left := deadline - self._loop.time()) > 0:
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([reply], timeout=left)
                if not reply.done() or reply.exception() or reply.result().numbers != [1]:
                    raise
                self._loop.call_soon(_cancel_again, task, before)
            return reply.result()

    @contextlib.contextmanager
    def _asking(self, request: Request) -> Iterator[asyncio.Future[Reply]]:
        if self.error:
            raise self.error
        reply = self._asked[request.id] = self._loop.create_future()
        self.tell(request)
        try:
            yield reply
        except GeneratorExit:  # The loop was closed under it, so no step will release it.
            self.line.tell(Release(request.id))
            raise
        finally:
            del self._asked[request.id]

    def tell(self, request: Request) -> None:
        if not self.error:
            was_waiting = bool(self._backlog)
            self._backlog += frame(request)
            if not was_waiting and not self._write():
                self._loop.add_writer(self._fd, self._write_more)

    def _write(self) -> bool:
        try:
            del self._backlog[: self.line.wire.socket.send(self._backlog, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # The reading side reports it.
            self._backlog.clear()
            self.line.interrupt()
        return not self._backlog

    def _write_more(self) -> None:
        if self._write():
            self._loop.remove_writer(self._fd)

    def _read(self) -> None:
        try:
            replies = self.line.read()
        except BlockingIOError:
            return
        except (OSError, TensorferryError) as error:
            return self._fail(self.line.wire.lost(error) if isinstance(error, OSError) else error)
        for reply in replies:
            if (future := self._asked.get(reply.id)) and not future.done():
                future.set_result(reply)

    def _fail(self, error: TensorferryError) -> None:
        self.error = error
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)
        self.line.close()
        for future in self._asked.values():
            if not future.done():
                future.set_exception(error)
