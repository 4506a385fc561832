"""Spreads the bytes that another node has lent over several streams, and takes turns on them."""

import collections
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tensorferry.errors import Exhausted, PeerLost, TensorferryError
from tensorferry.limits import submit
from tensorferry.net.reactor import Monitor, log
from tensorferry.store.streams import Downloads, Gather, Move
from tensorferry.tensors.dtypes import Array

_LEAST_BYTES = 1 << 20  # Of a stripe. A smaller one saves less than its thread costs.
_MOST_BYTES = 32 << 20  # So that a large copy holds up no other for long.


Stripe = list[Move | Gather]


def cut(moves: Stripe, streams: int) -> list[Stripe]:
    """Stripes of one size: as many for each stream, or fewer than streams if they are small.

    A Gather is not cut, and is a stripe of its own.
    """
    total = sum(move[0] for move in moves)
    turns = -(-total // (streams * _MOST_BYTES))
    size = -(-total // max(1, min(turns * streams, total // _LEAST_BYTES)))
    stripes: list[Stripe] = [[move] for move in moves if isinstance(move, Gather)]
    room = 0
    for nbytes, theirs, ours in (move for move in moves if not isinstance(move, Gather)):
        done = 0
        while done < nbytes:
            if not room:
                stripes.append([])
                room = size
            part = min(nbytes - done, room)
            stripes[-1].append((part, theirs + done, ours + done))
            done, room = done + part, room - part
    return stripes


@dataclass(eq=False)
class _Copy:
    memory: Array
    unstarted: list[Stripe]
    then: Callable[[TensorferryError | None], None]
    running: int = 0  # Streams that may write to its memory.
    error: TensorferryError | None = None


class Stripes:
    """Used under the reactor's lock. Each stream is read by a thread, without that lock."""

    def __init__(self, lock: Monitor, streams: list[Downloads]) -> None:
        self._lock, self._streams, self._idle = lock, streams, list(streams)
        self._threads = ThreadPoolExecutor(len(streams), "tensorferry-pull")
        self._waiting: collections.deque[_Copy] = collections.deque()
        self._error: TensorferryError | None = None

    def copy(
        self, memory: Array, moves: Stripe, then: Callable[[TensorferryError | None], None]
    ) -> None:
        """`then` is called once nothing writes to the memory any more, even after a failure."""
        self._waiting.append(_Copy(memory, cut(moves, len(self._streams)), then))
        self._start()

    def close(self, error: TensorferryError) -> None:
        self._error = error
        self._threads.shutdown(wait=False)
        for stream in self._streams:
            self._lock.defer(stream.close)
        self._start()

    def _start(self) -> None:
        while self._waiting and (self._idle or self._error):
            if self._error:
                self._end(self._waiting[0], self._error)
                continue
            stream, (copies, moves) = self._idle.pop(), self._next_read()
            try:
                submit(self._threads.submit, self._read, stream, copies, moves)
            except Exhausted as error:
                self._finish(stream, copies, error)

    def _next_read(self) -> tuple[list[_Copy], Stripe]:
        """A stripe of the copy whose turn it is. Small copies that have had to wait go together."""
        copies: list[_Copy] = []
        moves: Stripe = []
        memory, room = self._waiting[0].memory, _LEAST_BYTES
        while room > 0 and self._waiting and self._waiting[0].memory is memory:
            copies.append(copy := self._waiting.popleft())
            copy.running += 1
            moves += (stripe := copy.unstarted.pop())
            room -= sum(move[0] for move in stripe)
            if copy.unstarted:
                self._waiting.append(copy)
        return copies, moves

    def _read(self, stream: Downloads, copies: list[_Copy], moves: Stripe) -> None:
        failure = None
        try:
            stream.download_into(copies[0].memory, moves)
        except TensorferryError as error:
            failure = error
        except Exception as error:  # noqa: BLE001 - Calls are waiting for this thread.
            log.exception("A pull hit an unexpected error.")
            failure = PeerLost(f"Cannot read from another node: {error!r}.")
        with self._lock:
            self._finish(stream, copies, failure and (self._error or failure))
            self._start()

    def _finish(
        self, stream: Downloads, copies: list[_Copy], error: TensorferryError | None
    ) -> None:
        self._idle.append(stream)
        for copy in copies:
            copy.running -= 1
            self._end(copy, error)

    def _end(self, copy: _Copy, error: TensorferryError | None) -> None:
        """End the copy, unless some of it is still to be read."""
        copy.error = copy.error or error
        if copy.error and copy.unstarted:
            copy.unstarted = []
            self._waiting.remove(copy)
        if not (copy.running or copy.unstarted):
            copy.then(copy.error)
