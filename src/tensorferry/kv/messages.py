"""What two endpoints say to each other. A connection carries caches in one direction."""

from tensorferry.kv.geometry import Geometry
from tensorferry.kv.selection import Selection
from tensorferry.transfer.wire import Message, Refusal


class Hello(Message, frozen=True):
    sends: bool
    address: str
    model: str | None
    geometry: Geometry


class Write(Message, frozen=True):
    """These tokens are ready, and will not change while the hold stands."""

    hold: int
    selection: Selection
    layer: int | None


class WriteAgain(Message, frozen=True):
    """A Write with the selection of the one before it, whose block table may be long."""

    hold: int
    layer: int | None


class Grant(Message, frozen=True):
    """Answers a Fetch, as a Write of every layer."""

    fetch: int
    hold: int
    table: bytes


class Deny(Message, frozen=True):
    """A Fetch has failed, before or after its Grant."""

    fetch: int
    refusal: Refusal


class Revoke(Message, frozen=True):
    """Only tidies up. The hold table is what protects the receiver."""

    hold: int
    request: str


class Abort(Message, frozen=True):
    request: str


class Done(Message, frozen=True):
    """The receiver has all that it wants of these holds: (hold, bytes moved)."""

    holds: list[tuple[int, int]]


class Decline(Message, frozen=True):
    hold: int
    refusal: Refusal


class Fetch(Message, frozen=True):
    fetch: int
    offer: bytes
    early: bool  # The ticket was made ahead of its offer, so wait for that.
    start: int
    end: int
    digest: bytes


class Release(Message, frozen=True):
    """With a digest, it counts only if that is the offer's: a wrong fetch cannot end an offer."""

    offer: bytes
    early: bool
    digest: bytes | None


class Renew(Message, frozen=True):
    offer: bytes


FromSender = Write | WriteAgain | Grant | Deny | Revoke | Abort
FromReceiver = Done | Decline | Fetch | Release | Renew
