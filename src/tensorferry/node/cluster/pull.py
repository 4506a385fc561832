"""One transfer of values from another node, straight into their places on this one."""

import itertools

from tensorferry import _native
from tensorferry.errors import Corrupt
from tensorferry.node.arena import Record
from tensorferry.node.cluster.directory import Entry, Holder
from tensorferry.node.cluster.exchange import Exchange, ExchangeSteps
from tensorferry.node.cluster.stripes import Stripe
from tensorferry.node.tier import OffArena, Stored
from tensorferry.store import protocol
from tensorferry.store.requests import next_id
from tensorferry.tensors.dtypes import Array


class Pull(Exchange):
    """Some values from one node, for every call that wants any of them meanwhile.

    Once it is `done` it has an `error`, or else has copied those that are not `gone`.
    """

    def __init__(
        self,
        source: Holder,
        wanted: dict[str, Entry],
        reservation: _native.Reservation | None,
        memory: Array,
    ) -> None:
        super().__init__(source, self._read(), memory)
        self.wanted, self.reservation = wanted, reservation
        ends = itertools.accumulate((entry.nbytes for entry in wanted.values()), initial=0)
        self.offsets = reservation.offsets if reservation else list(ends)[:-1]
        self.gone: set[str] = set()
        self.found: dict[str, Record | Stored] = {}
        self.off_arena: OffArena = {}

    def _read(self) -> ExchangeSteps:
        versions = [entry.version for entry in self.wanted.values()]
        reply = yield protocol.Borrow(next_id(), list(self.wanted), versions)
        offsets, sizes, lent = (reply.numbers[column::3] for column in range(3))
        data, address = memoryview(reply.data), self.source.address
        if not data:
            self.loan = reply.id
        elif len(data) != sum(sizes):
            raise Corrupt(f"The node at {address} sent values of another size.")
        moves: Stripe = []
        for (key, entry), ours, theirs, nbytes, version in zip(
            self.wanted.items(), self.offsets, offsets, sizes, lent, strict=True
        ):
            if not version:
                self.gone.add(key)
            elif version != entry.version or nbytes != entry.nbytes:
                raise Corrupt(f"The node at {address} has another value of {key!r}.")
            elif reply.data:
                self.memory.data[ours : ours + nbytes], data = data[:nbytes], data[nbytes:]
            elif theirs < 0:
                yield from self._read_excerpts(reply.id, key, self.memory.data[ours:][:nbytes])
            else:
                moves.append((nbytes, theirs, ours))
        if moves:
            yield moves

    def _read_excerpts(self, loan: int, key: str, into: memoryview) -> ExchangeSteps:
        done = 0
        while done < len(into):
            data = (yield protocol.Excerpt(next_id(), loan, key, done)).data
            if not 0 < len(data) <= len(into) - done:
                raise Corrupt(f"The node at {self.source.address} has another value of {key!r}.")
            into[done : done + len(data)] = data
            done += len(data)
