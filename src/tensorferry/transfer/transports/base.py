"""What a transport provides: a way for a reader to copy from a source's regions into its own."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, NamedTuple, Protocol

import msgspec

from tensorferry._native import Gate, Reader, Walk, fence
from tensorferry.net.wire import Wire
from tensorferry.transfer.plan import Pieces, runs
from tensorferry.transfer.regions import Place, Regions

OTHER_HOST = (
    "the peer is on another host or in another network namespace; "
    "containers on one host can meet at a socket path that they share"
)

_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]  # So that the sum of two fits in 64 bits.


class PeerRegion(NamedTuple):
    """A region as its source describes it."""

    address: _Size
    nbytes: _Size
    shared: bool
    on_gpu: bool = False


def host_memory_obstacle(wire: Wire, regions: list[PeerRegion]) -> str | None:
    """Why the reader cannot reach the source's memory through the kernel that they share."""
    if not wire.is_local:
        return OTHER_HOST
    return "the source is on a GPU" if any(region.on_gpu for region in regions) else None


class Words(NamedTuple):
    """A few 8-byte words of a region in host memory."""

    region: int
    offsets: list[int]

    def pieces(self) -> Pieces:
        return runs(8, self.offsets, self.region)


class End:
    """What a transport keeps for one connection. One thread owns it; any may `interrupt` it."""

    notes: Mapping[str, str] = MappingProxyType({})  # Parts of its transport that it cannot use.
    outage: str | None = None  # Why its bytes go by `tcp` for now.

    def interrupt(self) -> None:
        """Make a call that is waiting for the peer return."""

    def close(self) -> None:
        pass


class Server(End):
    """A source's end, for a transport in which the source has work to do."""

    def serve(self) -> None:
        """Serve reads until the peer goes or `interrupt` is called, and then close."""
        raise NotImplementedError


class Puller(End):
    """A reader's end."""

    stages = True  # Whether GPU memory, if there is any, passes through the host.

    def native(self) -> Reader | None:
        """All that it does for a destination in host memory, if that needs no Python."""
        return None

    def pull(self, source: list[Pieces], destination: Place, gate: Gate) -> None:
        """Copy the pieces, writing only through the gate. A later pull sees memory no older.

        A transport that moves only host memory reaches the destination through `windows.fill`.
        ValueError if they lie outside the source's regions; OSError or PeerLost if it has gone.
        """
        raise NotImplementedError

    def pull_then(
        self, source: list[Pieces], destination: Place, gate: Gate, words: Words
    ) -> list[bytearray]:
        """`pull`, and return the words as they were after each part. Junk if the gate closed."""
        self.pull(source, destination, gate)
        fence()
        seen = bytearray(8 * len(words.offsets))
        self.pull([words.pieces()], Place(Walk.over([seen])), gate)
        return [seen]


class Transport(Protocol):
    def obstacle(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> str | None:
        """Why this cannot work, and the remedy, if the reader can tell without trying.

        `device` is the GPU that the reader will copy to, or None for host memory.
        """

    def serve(self, wire: Wire, regions: Regions) -> Server | None:
        """The source's half of the set-up."""

    def attach(self, wire: Wire, regions: list[PeerRegion], device: int | None) -> Puller:
        """The reader's half. It raises Unavailable only after reading all that `serve` sent."""
