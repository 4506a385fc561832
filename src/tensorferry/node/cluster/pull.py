"""One transfer of values from another node, straight into their places on this one."""

import bisect
import itertools
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from tensorferry import _native
from tensorferry.errors import Corrupt, TensorferryError
from tensorferry.node.arena import Record
from tensorferry.node.cluster.directory import Entry, Holder
from tensorferry.node.tier import OffArena, Stored
from tensorferry.store import calls, protocol
from tensorferry.store.requests import next_id, releasing
from tensorferry.store.steps import Steps, Stream
from tensorferry.tensors.dtypes import Array

_SPLIT_BYTES = 4 << 20


class Piece(msgspec.Struct, gc=False):
    """Bytes from `start` to `stop` of a value, all of which is to lie at `offset`."""

    key: str
    entry: Entry
    start: int
    stop: int
    offset: int


class Pull:
    """Some values from one node, for every call that wants any of them meanwhile.

    Once it is `done` it has an `error`, or else `found` has those that the node still had.
    """

    def __init__(
        self,
        source: Holder,
        wanted: dict[str, Entry],
        reservation: _native.Reservation | None,
        memory: Array,
    ) -> None:
        self.source, self.wanted = source, wanted
        self.reservation, self.memory = reservation, memory
        ends = itertools.accumulate((entry.nbytes for entry in wanted.values()), initial=0)
        self.offsets = reservation.offsets if reservation else list(ends)[:-1]
        self.users: set[Callable[[], None]] = set()  # Each is called when it is done.
        self.running = 0  # Threads that may write to its memory.
        self.gone: set[str] = set()
        self.done = False
        self.doubtful_until = 0.0  # Until then, a PeerLost may be just an old connection's.
        self.error: TensorferryError | None = None
        self.found: dict[str, Record | Stored] = {}
        self.off_arena: OffArena = {}

    def halves(self) -> list[list[Piece]]:
        """A large pull takes two connections, since one stream is bound by one core at each end."""
        pieces = [
            Piece(key, entry, 0, entry.nbytes, offset)
            for (key, entry), offset in zip(self.wanted.items(), self.offsets, strict=True)
        ]
        ends = list(itertools.accumulate(piece.stop for piece in pieces))
        if ends[-1] < _SPLIT_BYTES:
            return [pieces]
        place = bisect.bisect(ends, ends[-1] // 2)
        middle = pieces[place]
        if not (cut := middle.stop - ends[place] + ends[-1] // 2):
            return [pieces[:place], pieces[place:]]
        return [
            [*pieces[:place], replace(middle, stop=cut)],
            [replace(middle, start=cut), *pieces[place + 1 :]],
        ]

    def read(self, pieces: list[Piece]) -> Steps[list[str]]:
        """Returns the keys of those that the node no longer has."""
        number = next_id()
        return releasing(number, self._read(number, pieces))

    def _read(self, number: int, pieces: list[Piece]) -> Steps[list[str]]:
        keys, versions = [p.key for p in pieces], [p.entry.version for p in pieces]
        reply = yield protocol.Borrow(number, keys, versions)
        offsets, sizes, lent = (reply.numbers[column::3] for column in range(3))
        if reply.data:  # Then offsets are within that.
            if len(reply.data) != sum(sizes):
                raise Corrupt(f"The node at {self.source.address} sent values of another size.")
            offsets = list(itertools.accumulate(sizes[:-1], initial=0))
        moves, gone = [], []
        for piece, theirs, nbytes, version in zip(pieces, offsets, sizes, lent, strict=True):
            key, start, stop, ours = piece.key, piece.start, piece.stop, piece.offset
            if not version:
                gone.append(key)
            elif version != piece.entry.version or nbytes != piece.entry.nbytes:
                raise Corrupt(f"The node at {self.source.address} has another value of {key!r}.")
            elif reply.data:
                part = reply.data[theirs + start : theirs + stop]
                self.memory.data[ours + start : ours + stop] = part
            elif theirs < 0:
                data = yield from calls.excerpts(number, key, stop, start)
                self.memory[ours + start : ours + stop] = data
            else:
                moves.append((stop - start, theirs + start, ours + start))
        if moves:
            yield Stream(lambda streams: streams.download_into(self.memory, moves))
        return gone
