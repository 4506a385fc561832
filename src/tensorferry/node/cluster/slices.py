"""Pulls a strided part of another node's value, for a new value on this one."""

import numpy as np

from tensorferry import _native
from tensorferry.errors import Corrupt
from tensorferry.node.cluster.directory import Entry, Holder
from tensorferry.node.cluster.exchange import ExchangeSteps
from tensorferry.node.cluster.pull import Pull
from tensorferry.store import protocol
from tensorferry.store.requests import next_id
from tensorferry.store.streams import Gather, gather_locally
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Pieces, runs
from tensorferry.transfer.regions import region_table


def pieces_of(request: protocol.Slice) -> tuple[Pieces, int]:
    """The part, within its value, and its size."""
    pieces = runs(request.run, request.rows)._replace(loops=tuple(request.loops))
    try:
        nbytes = _native.Walk(region_table([(0, request.source_bytes)]), [pieces]).nbytes
    except ValueError as error:
        raise Corrupt(f"A slice does not fit its value: {error}.") from None
    if not 0 < nbytes <= request.source_bytes:
        raise Corrupt("A slice must have some of its value's bytes, and no more than all.")
    return pieces, nbytes


def value_bytes(request: protocol.Slice, nbytes: int) -> int:
    total = len(request.header) + nbytes
    return total + -total % ALIGNMENT


class SlicePull(Pull):
    """`gone` has the source's key if its node does not have that version in memory."""

    def __init__(
        self,
        source: Holder,
        request: protocol.Slice,
        entry: Entry,
        reservation: _native.Reservation,
        memory: Array,
    ) -> None:
        super().__init__(source, {request.source: entry}, reservation, memory)
        self._request = request

    def _read(self) -> ExchangeSteps:
        request, [entry], [start] = self._request, self.wanted.values(), self.offsets
        pieces, nbytes = pieces_of(request)
        reply = yield protocol.Borrow(next_id(), [request.source], [entry.version])
        self.loan = None if reply.data else reply.id
        theirs, size, version = reply.numbers
        if not version or theirs < 0:
            self.gone.add(request.source)
            return
        if (size, version) != (request.source_bytes, entry.version):
            raise Corrupt(f"The node at {self.source.address} has another {request.source!r}.")
        ours, end = start + len(request.header), start + value_bytes(request, nbytes)
        self.memory.data[start:ours] = request.header
        self.memory[ours + nbytes : end] = 0
        if reply.data:
            into = self.memory[ours : ours + nbytes]
            gather_locally(np.frombuffer(reply.data, np.uint8), pieces, into)
        elif request.run == nbytes:
            yield [(nbytes, theirs + request.rows[0], ours)]
        else:
            yield [Gather(nbytes, pieces._replace(offsets=pieces.offsets + theirs), ours)]
