"""One connection to the node, for a thread at a time or for all the coroutines of one loop."""

import asyncio
import contextlib
import itertools
import socket
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from tensorferry import _native
from tensorferry.errors import PeerLost, TensorferryError, Timeout
from tensorferry.store.protocol import Release, Reply, Request, Upload
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Pieces, Plan
from tensorferry.transfer.regions import Regions, locate
from tensorferry.transfer.session import Reader
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.transports.tcp import tune_for_payload
from tensorferry.transfer.wire import RECV_BYTES, Inbox, Wire, frame

_ZERO = np.zeros(1, np.int64)


class Streams:
    """A remote client's connections for payloads. Any thread may use them."""

    def __init__(self, wire: Wire, demand: str | None, rdma: Rdma) -> None:
        self.hold = 0
        self._wire = wire
        self._lock = threading.Lock()
        self._reader = Reader(wire, demand, rdma)
        self.choice = self._reader.choice
        try:
            self._uploads = wire.lane()
        except BaseException:
            self._reader.close()
            raise
        tune_for_payload(self._uploads)
        self._uploads.watch_liveness()

    def download(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[Array]:
        """Copy values that the node has lent to this connection."""
        by_size: dict[int, list[int]] = {}
        for number, size in enumerate(sizes):
            by_size.setdefault(size, []).append(number)
        memory = aligned_empty((sum(sizes),), np.dtype(np.uint8))
        values, position = [memory] * len(sizes), 0
        plan = Plan([], [Pieces(_ZERO, _ZERO, _ZERO, (), len(memory))])
        for size, numbers in by_size.items():
            rows = np.array([offsets[number] for number in numbers], np.int64)
            plan.source.append(Pieces(_ZERO, _ZERO, rows, (), size))
            for number in numbers:
                values[number] = memory[position : position + size]
                position += size
        if sizes:
            self._read(plan, locate([memory])[0])
        return values

    def download_into(self, memory: Array, moves: list[tuple[int, int, int]]) -> None:
        """Each move is a size, an offset that the node has lent, and an offset in `memory`."""
        regions, [(_, start)] = locate([memory])
        plan = Plan([], [])
        for size, alike in itertools.groupby(sorted(moves), key=lambda move: move[0]):
            _, theirs, ours = np.array(list(alike), np.int64).T.copy()
            plan.source.append(Pieces(_ZERO, _ZERO, theirs, (), size))
            plan.destination.append(Pieces(_ZERO, _ZERO + start, ours, (), size))
        self._read(plan, regions)

    def upload(self, reservation: int, source: _native.Walk) -> None:
        with self._in_use():
            self._uploads.send(Upload(reservation))
            self._uploads.send_payload(source)
            self._uploads.receive(Reply)

    def interrupt(self) -> None:
        self._reader.interrupt()
        self._uploads.interrupt()

    def close(self) -> None:
        self.interrupt()
        with self._lock:
            self._reader.close()
            self._uploads.close()

    def _read(self, plan: Plan, into: Regions) -> None:
        with self._in_use():
            if not self._reader.read(plan, into, _native.Gate(), [self.hold]):
                raise PeerLost(f"The node at {self._wire.peer} dropped this connection.")

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            try:
                if self._uploads.socket.fileno() < 0:
                    raise ConnectionError("the connection is closed")
                yield
            except BaseException as error:
                self._wire.interrupt()  # The streams are out of step, so the whole line must go.
                self.interrupt()
                if isinstance(error, OSError) and not isinstance(error, TensorferryError):
                    raise self._wire.lost(error) from error
                raise


class Line:
    """Blocking. After an interrupted `ask` it is `broken`, and only good for `tell` and `close`."""

    def __init__(self, wire: Wire, streams: Streams | None) -> None:
        self.wire = wire
        self.streams = streams
        self.broken = False
        self._inbox = Inbox(Reply)
        wire.socket.settimeout(None)

    def ask(self, request: Request, patience: float | None = None) -> Reply:
        self.broken = True
        connection = self.wire.socket
        try:
            if patience is not None:
                connection.settimeout(patience)
            connection.sendall(frame(request), socket.MSG_NOSIGNAL)
            while not (replies := self.read()):
                pass
            if patience is not None:
                connection.settimeout(None)
        except OSError as error:
            if isinstance(error, TimeoutError) and not error.errno:
                raise silent(self.wire) from None
            raise self.wire.lost(error) from error
        self.broken = False
        return replies[0]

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


def silent(wire: Wire) -> Timeout:
    return Timeout(f"The node at {wire.peer} is not answering.")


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
        if self.error:
            raise self.error
        reply: asyncio.Future[Reply] = self._loop.create_future()
        self._asked[request.id] = reply
        self.tell(request)
        try:
            return await asyncio.wait_for(reply, patience)
        except GeneratorExit:  # The loop was closed under it, so no step will release it.
            self.line.tell(Release(request.id))
            raise
        except asyncio.TimeoutError:
            raise silent(self.line.wire) from None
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
