"""What the two sides say. The sender dials, and a connection carries one `Pull` at a time."""

from tensorferry.net.wire import Message, Refusal
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.transports.base import PeerRegion


class Registered(Message, frozen=True):
    """The receiver's first word. `generation` changes with its regions, which are sorted."""

    generation: bytes
    regions: list[PeerRegion]
    clock: float  # Its `time.monotonic()`.


class Route(Message, frozen=True):
    """Which memory the connection joins. The choice of a transport follows."""

    from_gpu: bool
    to_gpu: bool


class Pull(Message, frozen=True):
    """The plan's regions are numbered among those of the route. `deadline` is the receiver's."""

    request: str
    model: str
    source: list[Pieces]
    destination: list[Pieces]
    hold: int
    deadline: float


class Pulled(Message, frozen=True):
    """Nothing more is written. With no refusal, all the bytes are in place."""

    clock: float
    refusal: Refusal | None = None
