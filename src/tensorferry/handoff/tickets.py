"""Tickets: signed text that tells a receiver where an offer is."""

import base64
import contextlib
import functools
import secrets
from collections.abc import Sequence

import msgspec

from tensorferry.errors import Corrupt, Unauthorized
from tensorferry.handoff.messages import check_request_id
from tensorferry.handoff.ranks import Rank, are_one_worker, listed
from tensorferry.net.auth import Token

_PREFIX = "tf1."
_MAX_LENGTH = 4096
_MAX_RANKS = 1 << 16


class Ticket(msgspec.Struct, array_like=True, frozen=True):
    """Without an offer it is an issuer: what `make_ticket` needs to know of an endpoint."""

    address: str
    incarnation: bytes
    tp_size: int
    tp_rank: int
    request: str = ""
    offer: bytes = b""  # Random, so a ticket never matches a later offer with the same request id.
    early: bool = False
    absent_layers: bytes = b""  # That of its Rank, which may be too long for msgpack's integers.
    layers: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.tp_rank < self.tp_size <= _MAX_RANKS:
            raise ValueError(f"there is no {self.rank}, or over 65,536 ranks")

    @classmethod
    def issuer(cls, address: str, incarnation: bytes, rank: Rank) -> "Ticket":
        absent = rank.absent_layers.to_bytes(-(-rank.absent_layers.bit_length() // 8), "little")
        place = rank.tp_size, rank.tp_rank
        return cls(address, incarnation, *place, absent_layers=absent, layers=rank.layers)

    @property
    def rank(self) -> Rank:
        absent = int.from_bytes(self.absent_layers, "little")
        return Rank(self.tp_rank, self.tp_size, absent, self.layers)

    def issue(self, request: str, *, early: bool) -> "Ticket":
        offer = secrets.token_bytes(16)
        return msgspec.structs.replace(self, request=request, offer=offer, early=early)


def _text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _signed(body: str, token: Token) -> str:
    return f"{body}.{_text(token.sign(b'ticket', body.encode()))}"


def seal(ticket: Ticket, token: Token) -> str:
    return _signed(_PREFIX + _text(msgspec.msgpack.encode(ticket)), token)


def unseal(text: str, token: Token) -> Ticket:
    """Nothing in the text is parsed until its signature has been checked."""
    if not isinstance(text, str):
        raise TypeError(f"A ticket is a str, not {type(text).__name__}.")
    if len(text) <= _MAX_LENGTH and text.isascii() and text.startswith(_PREFIX):
        body, _, encoded = text.rpartition(".")
        signature = b""
        with contextlib.suppress(ValueError):
            signature = base64.urlsafe_b64decode(encoded + "==")
        if _text(signature) == encoded and token.verify(b"ticket", body.encode(), signature):
            return _parse(body.removeprefix(_PREFIX))
    raise Unauthorized("This is not a ticket, or it was altered or signed with another token.")


def _parse(text: str) -> Ticket:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(text + "=="), type=Ticket)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Corrupt(f"This ticket is signed, but malformed: {error}.") from error


def unseal_all(texts: Sequence[str] | str, token: Token) -> list[Ticket]:
    tickets = [unseal(text, token) for text in ([texts] if isinstance(texts, str) else texts)]
    if not all(ticket.offer for ticket in tickets):
        raise ValueError("This is an endpoint's issuer. Make a ticket from it with make_ticket.")
    return tickets


def check_one_for_each_rank(tickets: list[Ticket]) -> None:
    if not tickets:
        raise ValueError("fetch needs one ticket from each prefill rank, and got none.")
    first = tickets[0]
    if any((t.request, t.tp_size) != (first.request, first.tp_size) for t in tickets):
        raise ValueError("These tickets are for different requests or different prefill workers.")
    if not are_one_worker(ranks := [ticket.rank for ticket in tickets]):
        raise ValueError(
            f"fetch needs one ticket from each prefill rank, and got those of: {listed(ranks)}."
        )


def accept_issuer(issuer: str, token: Token) -> Ticket:
    """As `unseal`. An issuer lasts as long as its endpoint, and so may outlive a token in a file.

    One that this process has accepted therefore stays accepted.
    """
    if token.path and isinstance(issuer, str):
        return _accepted_issuer(issuer, token.path)
    return unseal(issuer, token)


@functools.lru_cache(maxsize=1 << 16)
def _accepted_issuer(issuer: str, token_path: str) -> Ticket:
    return unseal(issuer, Token())


def make_ticket(issuer: str, request_id: str, *, token: str | bytes | None = None) -> str:
    """A ticket for an offer that is yet to be made, by a process that has no cache.

    `issuer` is the `issuer` of the endpoint that will call `offer(..., ticket=ticket)`. A `fetch`
    that comes before that waits for it.
    """
    key = Token(token)
    return seal(accept_issuer(issuer, key).issue(check_request_id(request_id), early=True), key)
