"""The connections that carry payloads between a node and a client that cannot map its memory."""

import contextlib
import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _native
from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.limits import naming_limits
from tensorferry.net.wire import Wire
from tensorferry.store.protocol import Reply, Upload
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.ends import Choice, Reader
from tensorferry.transfer.plan import Pieces, Plan, runs
from tensorferry.transfer.regions import locate, region_table
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.transports.tcp import tune_for_payload

Move = tuple[int, int, int]  # A size, an offset that the node has lent, and one to copy it to.


class Gather(NamedTuple):
    """As a Move, for bytes that lie apart in the node's memory."""

    nbytes: int
    theirs: Pieces
    ours: int


def gather_locally(value: Any, pieces: Pieces, into: Array) -> None:
    """The same, from a buffer of this process. ValueError if the pieces lie outside it."""
    region = region_table([(_native.address_of(value), value.nbytes)])
    _native.copy(_native.Walk(region, [pieces]), _native.Walk.over([into]), _native.Gate())


class Downloads:
    """One stream that reads what a node has lent to `wire`. Any thread may use it."""

    def __init__(self, wire: Wire, demand: str | None, rdma: Rdma) -> None:
        self.hold = 0
        self._wire = wire
        self._lock = threading.Lock()
        self._closed = False
        self._reader = Reader(wire, demand, rdma)
        self._ends: list[Reader | Wire] = [self._reader]

    @property
    def choice(self) -> Choice:
        return self._reader.choice

    def download(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[Array]:
        """Copy values that the node has lent to this connection."""
        bounds = list(itertools.accumulate(sizes, initial=0))
        with naming_limits:
            memory = aligned_empty((bounds[-1],), np.dtype(np.uint8))
        if sizes:
            self.download_into(memory, list(zip(sizes, offsets, bounds[:-1], strict=True)))
        return [memory[start:stop] for start, stop in itertools.pairwise(bounds)]

    def download_into(self, memory: Array, moves: Sequence[Move | Gather]) -> None:
        regions, [(_, start)] = locate([memory])
        plan = Plan([], [])
        for move in moves:
            if isinstance(move, Gather):
                plan.source.append(move.theirs)
                plan.destination.append(runs(move.nbytes, [move.ours + start]))
        whole = sorted(move for move in moves if not isinstance(move, Gather))
        for size, group in itertools.groupby(whole, key=operator.itemgetter(0)):
            _, theirs, ours = np.array(list(zip(*group, strict=True)), np.int64)
            plan.source.append(runs(size, theirs))
            plan.destination.append(runs(size, ours + start))
        with self._in_use():
            if not self._reader.read(plan, regions, _native.Gate(), [self.hold]):
                raise PeerLost(f"The node at {self._wire.peer} dropped this connection.")

    def close(self) -> None:
        """Never waits. A thread that is using the sockets closes them as it leaves."""
        self._closed = True
        for end in self._ends:
            end.interrupt()
        if self._lock.acquire(False):
            try:
                for end in self._ends:
                    end.close()
            finally:
                self._lock.release()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        try:
            with self._lock:
                try:
                    if self._closed:
                        raise ConnectionError("the connection is closed")
                    yield
                except BaseException as error:
                    self._closed = True  # They are out of step, so the whole connection must go.
                    self._wire.interrupt()
                    if isinstance(error, OSError) and not isinstance(error, TensorferryError):
                        raise self._wire.lost(error) from error
                    raise
        finally:
            if self._closed:
                self.close()


class Streams(Downloads):
    """A remote client's connections for payloads. Any thread may use them."""

    def __init__(self, wire: Wire, demand: str | None, rdma: Rdma) -> None:
        super().__init__(wire, demand, rdma)
        try:
            self._uploads = wire.sibling()
        except BaseException:
            self.close()
            raise
        self._ends.append(self._uploads)
        tune_for_payload(self._uploads)
        self._uploads.watch_liveness()

    def upload(self, reservation: int, source: _native.Walk) -> None:
        with self._in_use():
            self._uploads.send(Upload(reservation))
            self._uploads.send_payload(source)
            self._uploads.receive(Reply)
