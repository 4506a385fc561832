"""The thread that copies from one sender into this process's blocks."""

import collections
import queue
from typing import NamedTuple

import numpy as np

from tensorferry.errors import Aborted, Corrupt, CudaError, PeerLost, TensorferryError
from tensorferry.kv.coverage import Box
from tensorferry.kv.messages import Decline, Done
from tensorferry.kv.receive import Receive
from tensorferry.kv.reshard import Route
from tensorferry.transfer.channel import Channel
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.session import Reader

# Waiting writes of one request are copied together, so that a layer-wise sender costs little more
# than a single write. For a caller of `wait_layer`, who wants progress, only up to about this much.
_BATCH_BYTES = 16 << 20


class Move(NamedTuple):
    """The parts of one hold that a receive has claimed."""

    receive: Receive
    hold: int
    table: bytes
    claims: dict[Box, list[int]]


class Mover:
    """`run` is the thread. The other methods are called under the reactor's lock."""

    def __init__(
        self,
        reactor: Reactor,
        channel: Channel,
        reader: Reader,
        route: Route,
        regions: Regions,
        address: str,
    ) -> None:
        self.choice = reader.choice
        self._lock = reactor.lock
        self._channel = channel
        self._reader = reader
        self._route = route
        self._regions = regions
        self._address = address
        self._moves: collections.deque[Move] = collections.deque()  # Includes the running batch.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def submit(self, move: Move) -> None:
        if not self._moves:
            # Once the lock is free: a thread woken sooner would only go back to sleep on it.
            self._lock.defer(lambda: self._bell.put(None))
        self._moves.append(move)

    def receives(self) -> set[Receive]:
        """Those with bytes still to be copied."""
        return {move.receive for move in self._moves}

    def interrupt(self) -> None:
        self._reader.interrupt()
        self._bell.put(None)

    def run(self) -> None:
        error: TensorferryError = PeerLost(f"Stopped reading from {self._address}.")
        try:
            while not self._channel.closed:
                self._bell.get()
                self._drain()
        except (PeerLost, CudaError) as cause:
            error = cause.with_traceback(None)
        except OSError as cause:
            error = PeerLost(f"Lost the peer at {self._address}: {cause.strerror or cause}.")
        except (TensorferryError, ValueError) as cause:
            error = Corrupt(f"The peer at {self._address} described its blocks wrongly: {cause}.")
        finally:
            with self._lock:
                self._channel.close(error)
                self._moves.clear()
            self._reader.close()

    def _drain(self) -> None:
        with self._lock:
            batch = self._next_batch()
        while batch:
            whole = self._copy(batch)
            with self._lock:
                self._finish(batch, whole)
                batch = self._next_batch()

    def _next_batch(self) -> list[Move]:
        batch: list[Move] = []
        nbytes = 0
        for move in () if self._channel.closed else self._moves:
            if nbytes >= _BATCH_BYTES or move.receive is not self._moves[0].receive:
                break
            batch.append(move)
            if move.receive.wanted_by_layer:
                nbytes += self._route.nbytes(move.claims)
        return batch

    def _copy(self, batch: list[Move]) -> bool:
        receive = batch[0].receive
        if receive.after and not receive.gate.closed:
            receive.after.synchronize()
        if receive.gate.closed:
            return False
        merged: dict[tuple[bytes, Box], list[int]] = {}
        for move in batch:
            for box, layers in move.claims.items():
                merged.setdefault((move.table, box), []).extend(layers)
        plan = Plan([], [])
        for (table, box), layers in merged.items():
            self._route.extend(plan, np.frombuffer(table, np.int64), receive.blocks, box, layers)
        return self._reader.read(plan, self._regions, receive.gate, [move.hold for move in batch])

    def _finish(self, batch: list[Move], whole: bool) -> None:
        receive = batch[0].receive
        for _ in batch:
            self._moves.popleft()
        if not whole:
            # The hold table may tell us before the message that gives the reason does.
            receive.end(
                Aborted(
                    f"The sender at {self._address} aborted request {receive.request!r}, cancelled "
                    "it or ran out of time, and took back the blocks before they were read."
                )
            )
        if receive.refusal:
            for move in batch:
                self._channel.send(Decline(move.hold, receive.refusal))
            return
        moved = [(move.hold, self._route.nbytes(move.claims)) for move in batch]
        # Before the receive completes, since its process may exit at once.
        self._channel.send(Done(moved))
        receive.count(self.choice, sum(nbytes for _, nbytes in moved))
        receive.arrive([claim for move in batch for claim in move.claims.items()])
