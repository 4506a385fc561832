"""Text without the signature is never a ticket. With it, any content gets a clear answer."""

import contextlib
import functools

import msgspec

from tensorferry import Corrupt, KVEndpoint, KVLayout, PagedCache, Unauthorized, make_ticket
from tensorferry.handoff import tickets
from tensorferry.net.auth import Token

_TICKET = tickets.Ticket("127.0.0.1:1", b"i" * 16, 1, 0, "request", b"o" * 16)


def seeds():
    """A forgery, and contents which `check` signs."""
    staged = msgspec.structs.replace(_TICKET, absent_layers=b"\x05", layers=3)
    contents = map(msgspec.msgpack.encode, (_TICKET, staged))
    return [tickets.seal(_TICKET, Token("another")).encode(), *contents]


def signed(content):
    content = content if isinstance(content, bytes) else msgspec.msgpack.encode(content)
    return tickets._signed("tf1." + tickets._text(content), Token())


@functools.cache
def _cache():
    return PagedCache.allocate(KVLayout(1, 2, 4, 4, "float16"), 2)


def check(data):
    with contextlib.suppress(Unauthorized):
        tickets.unseal(data.decode(errors="surrogateescape"), Token())
        raise AssertionError("a forgery was accepted")
    text = signed(data)
    try:
        ticket = tickets.unseal(text, Token())
    except (Corrupt, Unauthorized):
        return
    assert 0 <= ticket.tp_rank < ticket.tp_size
    with KVEndpoint(_cache()) as endpoint:
        endpoint._endpoint._connections.reach = lambda *_: None  # Nothing is ever dialled.
        for call in (
            lambda: endpoint.fetch([text], [0], 4).cancel(),
            lambda: endpoint.release([text]),
            lambda: endpoint.offer("request", [0], 4, ticket=text),
            lambda: make_ticket(text, "request"),
        ):
            with contextlib.suppress(ValueError):
                call()
