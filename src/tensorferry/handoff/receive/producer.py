"""A peer that sends to this endpoint, and the thread that copies from it."""

import collections
import itertools
import queue
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tensorferry._native import Ring
from tensorferry.errors import Aborted, Corrupt, CudaError, PeerLost, TensorferryError
from tensorferry.handoff.messages import Done, FromSender, Span
from tensorferry.handoff.peer import Handler, Peer, PeerInfo
from tensorferry.handoff.receive.coverage import CrossSections, Slices
from tensorferry.handoff.receive.dispatcher import Dispatcher
from tensorferry.handoff.receive.job import Receive
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Wire
from tensorferry.tensors.shard import Box, Shard
from tensorferry.transfer.ends import Reader
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.planner import Form, Planner, Slice
from tensorferry.transfer.regions import Regions

# Waiting copies of one request are made together, so that a layer-wise sender costs little more
# than a single write. For a caller of `wait_layer`, who wants progress, only up to about this much.
_BATCH_BYTES = 16 << 20
_numbers = itertools.count()


class _Copy(NamedTuple):
    """The parts of one hold that a receive has claimed."""

    receive: Receive
    hold: int
    spans: tuple[Span, ...]  # The sender's.
    claims: Slices
    nbytes: int


class Producer(Peer):
    """`reader` is None if it does not serve this endpoint. `shards` and `regions` are ours.

    If its bytes can move without Python, the dispatcher reads its messages and makes most of its
    copies, on the same thread as those that are submitted here.
    """

    def __init__(
        self,
        reactor: Reactor,
        wire: Wire,
        address: str,
        info: PeerInfo,
        on_close: Callable[[Peer], None],
        handler: Handler,
        dispatcher: Dispatcher,
        reader: Reader | None,
        ring: Ring | None,
        shards: list[Shard],
        regions: Regions,
    ) -> None:
        self.number = next(_numbers)
        self.reader = reader
        self._planner = Planner(info.shards, shards)
        by_layer: dict[int, list[tuple[Box, int]]] = {layer: [] for layer in info.layers}
        for box, number in self._planner.overlaps:
            by_layer[shards[number].layer].append((box, number))
        # What it has for us: in each of its layers, and under None in all of them.
        self.supplies: dict[int | None, CrossSections] = {
            None: CrossSections(self._planner.overlaps, shards),
            **{layer: CrossSections(boxes, shards) for layer, boxes in by_layer.items()},
        }
        self._copies: collections.deque[_Copy] = collections.deque()  # With the running batch.
        self._wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        native = reader and regions.device is None and not wire.is_encrypted and reader.native()
        self._dispatcher = dispatcher if native else None
        super().__init__(reactor, wire, address, info, on_close, handler, FromSender, not native)
        if native:
            try:
                route = _route(self._planner, shards, info, dispatcher.tables)
                dispatcher.add(self, wire.socket.fileno(), ring, native, *route)
            except Exception as error:
                self.channel.close(PeerLost(f"Cannot receive from {address}: {error}"))
                raise
        if reader:
            self._spawn("copy", lambda: self._run(reader, regions))

    def submit(self, receive: Receive, hold: int, spans: tuple[Span, ...], claims: Slices) -> None:
        if not self._copies:
            # Once the lock is free: a thread woken sooner would only go back to sleep on it.
            self._reactor.lock.defer(self._wake)
        nbytes = sum(map(self._planner.nbytes, itertools.chain(*claims.values())))
        self._copies.append(_Copy(receive, hold, spans, claims, nbytes))

    def finish(
        self,
        receive: Receive,
        holds: list[tuple[int, int]],
        whole: bool,
        claims: Iterable[Slices] = (),
    ) -> None:
        """A copy of these (hold, bytes) has ended."""
        if not whole:
            # The hold table may tell us before the message that gives the reason does.
            receive.end(
                Aborted(
                    f"The sender at {self.address} aborted request {receive.request!r}, cancelled "
                    "it or ran out of time, and took back the blocks before they were read."
                )
            )
        # Before the receive completes, since its process may exit at once.
        self.channel.send(Done(holds, receive.refusal))
        if self.reader and not receive.refusal and (nbytes := sum([each for _, each in holds])):
            receive.count(self.reader.choice, nbytes)
        receive.arrive(claims)

    def unfinished(self) -> set[Receive]:
        """The receives with submitted copies that have not ended."""
        return {copy.receive for copy in self._copies}

    def _interrupt(self) -> None:
        if self._dispatcher:
            self._dispatcher.native.remove(self.number)
        if self.reader:
            self.reader.interrupt()
            self._wakeup.put(None)

    def _wake(self) -> None:
        if self._dispatcher:
            self._dispatcher.native.interrupt(self.number)
        else:
            self._wakeup.put(None)

    def _run(self, reader: Reader, regions: Regions) -> None:
        error: TensorferryError = PeerLost(f"Stopped reading from {self.address}.")
        try:
            while not self.channel.closed:
                if self._dispatcher:
                    self._dispatcher.native.copy(self.number)
                else:
                    self._wakeup.get()
                self._drain(reader, regions)
        except (PeerLost, CudaError) as cause:
            error = cause.with_traceback(None)
        except OSError as cause:
            error = PeerLost(f"Lost the peer at {self.address}: {cause.strerror or cause}.")
        except (TensorferryError, ValueError) as cause:
            error = Corrupt(f"The peer at {self.address} described its blocks wrongly: {cause}.")
        finally:
            with self._reactor.lock:
                if self._dispatcher:
                    self._dispatcher.catch_up()  # Its earlier copies count.
                self.channel.close(error)
                self._copies.clear()
            reader.close()

    def _drain(self, reader: Reader, regions: Regions) -> None:
        with self._reactor.lock:
            batch = self._next_batch()
        while batch:
            whole = self._copy(batch, reader, regions)
            with self._reactor.lock:
                self._finish(batch, whole)
                batch = self._next_batch()

    def _next_batch(self) -> list[_Copy]:
        batch: list[_Copy] = []
        nbytes = 0
        for copy in () if self.channel.closed else self._copies:
            if nbytes >= _BATCH_BYTES or copy.receive is not self._copies[0].receive:
                break
            batch.append(copy)
            if copy.receive.wanted_by_layer:
                nbytes += copy.nbytes
        if batch:
            batch[0].receive.copies += 1
        return batch

    def _copy(self, batch: list[_Copy], reader: Reader, regions: Regions) -> bool:
        """Runs without the lock. Whether every byte was copied, and its hold still stood."""
        receive = batch[0].receive
        gate, after = receive.writing.gate, receive.writing.after
        if after and not gate.closed:
            after.synchronize()
        if gate.closed:
            return False
        merged: dict[tuple[int, bytes, Box], frozenset[int]] = {}
        for copy in batch:
            for table, slices in copy.claims.items():
                for box, shards in slices:
                    earlier = merged.get(key := (table, copy.spans[table].table, box))
                    merged[key] = earlier | shards if earlier else shards
        plan = Plan([], [])
        for (table, theirs, box), shards in merged.items():
            blocks = np.frombuffer(theirs, np.int64)
            self._planner.extend(plan, Slice(box, shards), blocks, receive.spans[table].blocks)
        return reader.read(plan, regions, gate, [copy.hold for copy in batch])

    def _finish(self, batch: list[_Copy], whole: bool) -> None:
        receive = batch[0].receive
        receive.copies -= 1
        for _ in batch:
            self._copies.popleft()
        holds = [(copy.hold, copy.nbytes) for copy in batch]
        self.finish(receive, holds, whole, [copy.claims for copy in batch])


def _route(
    planner: Planner, shards: list[Shard], info: PeerInfo, tables: int
) -> tuple[list[Form], list[tuple[int, ...]], list[tuple[int, int] | None]]:
    """The forms, pairs and pools that the dispatcher takes."""
    pairs = [
        (form, shards[number].layer, shards[number].table, number, *starts)
        for form, columns in enumerate(planner.pairs.values())
        for number, *starts in columns.T.tolist()
    ]
    pagings = map(info.pagings.get, range(tables))
    return list(planner.pairs), pairs, [each and (each.size, each.blocks) for each in pagings]
