"""A KV endpoint, and a peer that has the token. Only the blocks that were asked for may change."""

import numpy as np

from tensorferry import KVEndpoint, KVLayout, PagedCache
from tensorferry.kv import messages
from tensorferry.kv.cache import memory_of
from tensorferry.kv.selection import Selection
from tensorferry.kv.tickets import Ticket
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.session import Choice, Exposed
from tensorferry.transfer.transports.base import PeerRegion
from tensorferry.transfer.transports.tcp import Read
from tensorferry.transfer.wire import Refusal
from tests.fuzz.conversation import Conversation, script

LAYOUT = KVLayout(layers=2, kv_heads=2, head_dim=4, block_size=4, dtype="float16")
TABLE = np.array([0, 1], np.int64).tobytes()
_HOLD = 1  # The payload connection carries nothing but this number, so such a hold stands.


def _pool():
    return np.zeros((2, 2, 8, 4, 2, 4), np.float16)


def hello(sends):
    return messages.Hello(sends, "peer", None, memory_of(PagedCache(LAYOUT, *_pool())).geometry)


EXPOSED = Exposed([PeerRegion(0, 1024, False)] * 5, None)
CHOSEN = Choice("tcp", {}, final=False), Choice("tcp", {}, final=True)


def seeds():
    refusal, zero = Refusal("Aborted", "No."), np.zeros(1, np.int64)
    sender, receiver = [hello(True), EXPOSED], [hello(False), *CHOSEN]
    write = messages.Write(_HOLD, Selection("expected", TABLE, 0, 7, b""), 0)
    early = messages.Write(2, Selection("later", TABLE, 0, 7, b""), None)
    fetch = messages.Fetch(0, b"offer", False, 0, 7, b"")
    settled = messages.Done([(_HOLD, 5)]), messages.Decline(_HOLD, refusal)
    ahead = messages.Fetch(1, b"next", True, 0, 7, b""), messages.Release(b"next", True, None)
    return [
        script([*sender, write, messages.WriteAgain(_HOLD, 1)]),
        script([*sender, early, messages.Revoke(2, "later"), early, messages.Abort("expected")]),
        script([*sender, messages.Grant(0, _HOLD, TABLE)]),
        script([*sender, messages.Deny(0, refusal)]),
        script([*receiver, fetch, *settled], [Read([Pieces(zero, zero, zero, ((2, 8),), 4)])]),
        script([*receiver, messages.Renew(b"offer"), messages.Release(b"offer", False, b"")]),
        script([*receiver, *ahead]),
    ]


def check(data):
    pool = _pool()
    with (
        Conversation(data, np.full(4096, _HOLD, np.int64).tobytes()) as conversation,
        KVEndpoint(PagedCache(LAYOUT, *pool), transport="tcp") as endpoint,
    ):
        board, fetched = endpoint._board, np.array([2, 3], np.int64).tobytes()
        board.receiver._reach = lambda *_: None  # Nothing is ever dialled.
        endpoint.expect("expected", [0, 1], 7)
        with board.reactor.lock:
            board.sender.offers.add(b"offer", Selection("offered", TABLE, 0, 7, b""), None, None)
            board.receiver.fetch(
                [Ticket("a:1", b"", 1, 0)], Selection("r", fetched, 0, 7, b""), None
            )

        def is_copying():
            return any(m.receives() for p in board._peers if (m := getattr(p, "mover", None)))

        if conversation.begin(board._answer):
            conversation.settle(board.reactor, is_copying)
            endpoint.expect("later", [4, 5], 7)
            conversation.settle(board.reactor, is_copying)
    bits = pool.view(np.uint16)
    assert not bits[:, :, 6:].any()
    assert not bits[:, :, 1:6:2, 3].any()
