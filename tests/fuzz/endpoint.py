"""A KV endpoint, and a peer that has the token. Only the blocks that were asked for may change."""

import dataclasses

import numpy as np

from tensorferry import KVEndpoint, KVLayout, PagedCache, StateCache, StateLayout, StateTensor
from tensorferry.handoff import messages
from tensorferry.handoff.messages import Selection, Span
from tensorferry.handoff.receive.producer import Producer
from tensorferry.handoff.tickets import Ticket
from tensorferry.kv.cache import grouped, memory_of
from tensorferry.kv.compatibility import encode
from tensorferry.net.wire import Refusal
from tensorferry.transfer.ends import Choice, Exposed
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.transports.base import PeerRegion
from tensorferry.transfer.transports.tcp import Read
from tests.fuzz.conversation import Conversation, script

LAYOUT = KVLayout(layers=2, kv_heads=2, head_dim=4, block_size=4, dtype="float16")
TABLE = np.array([0, 1], np.int64).tobytes()
_HOLD = 1  # The payload connection carries nothing but this number, so such a hold stands.


def _pool():
    return np.zeros((2, 2, 8, 4, 2, 4), np.float16)


GEOMETRY = memory_of(PagedCache(LAYOUT, *_pool())).geometry


def hello(sends, geometry=GEOMETRY):
    return messages.Hello(sends, "peer", None, encode({"": geometry}))


def selection(request, table=TABLE):
    return Selection(request, (Span(table, 0, 7),), b"")


WINDOW = dataclasses.replace(LAYOUT, window=2)
STATE = StateLayout(2, {"s": StateTensor((2, 3), "uint8", axis=1, segments=[(1, 1), (2, 1)])})


def _groups(pool, states):
    return {
        "state": StateCache(STATE, {"s": states}),
        "window": PagedCache(WINDOW, *pool),
    }


def _states():
    return np.zeros((2, 8, 2, 3), np.uint8)


def _group_hello(sends, stage=None):
    geometries = grouped(_groups(_pool(), _states())).groups.geometries
    if stage is not None:
        layout = dataclasses.replace(STATE, stage=stage)
        staged = StateCache(layout, {"s": list(_states()[: len(stage)])})
        geometries["state"] = memory_of(staged).geometry
    return messages.Hello(sends, "peer", None, encode(geometries))


def _group_selection(request, table=TABLE):
    return Selection(request, (Span(table[:8], 6, 7), Span(table, 5, 7)), b"")


EXPOSED = Exposed([PeerRegion(0, 1024, False)] * 5, None)
CHOSEN = Choice("tcp", {}, final=False), Choice("tcp", {}, final=True)


def seeds():
    refusal, zero = Refusal("Aborted", "No."), np.zeros(1, np.int64)
    sender, receiver = [hello(True), EXPOSED], [hello(False), *CHOSEN]
    write = messages.Announce(_HOLD, selection("expected"), 0)
    early = messages.Announce(2, selection("later"), None)
    fetch = messages.Fetch(0, b"offer", False, [(0, 7)], b"")
    settled = messages.Done([(_HOLD, 5)]), messages.Done([(_HOLD, 0)], refusal)
    ahead = messages.Fetch(1, b"next", True, [(0, 7)], b""), messages.Release(b"next", True, None)
    return [
        script([*sender, write, messages.Announce(_HOLD, None, 1)]),
        script([*sender, early, messages.Revoke(2, "later"), early, messages.Abort("expected")]),
        script([*sender, messages.Announce(_HOLD, selection("r"), None, 0)]),
        script([*sender, messages.Abort(0, refusal)]),
        script([*receiver, fetch, *settled], [Read([Pieces(zero, zero, zero, ((2, 8),), 4)])]),
        script([*receiver, messages.Renew(b"offer"), messages.Release(b"offer", False, b"")]),
        script([*receiver, *ahead]),
        *_group_seeds(),
    ]


def _group_seeds():
    whole, by_layer = (messages.Announce(_HOLD, _group_selection("expected"), n) for n in (None, 2))
    fetch = messages.Fetch(0, b"offer", False, [(6, 7), (5, 7)], b"")
    return [
        script([_group_hello(True), EXPOSED, whole]),
        script(
            [_group_hello(True, range(1)), EXPOSED, by_layer, messages.Announce(_HOLD, None, 0)]
        ),
        script([_group_hello(True, range(0)), EXPOSED, whole]),
        script([_group_hello(False), *CHOSEN, fetch, messages.Done([(_HOLD, 5)])]),
    ]


def check(data):
    pool, states = _pool(), _states()
    has_groups = b"\xa6window\x84" in data  # The peer's greeting has a group of that name.
    cache = _groups(pool, states) if has_groups else PagedCache(LAYOUT, *pool)
    select = _group_selection if has_groups else selection

    def tables(*blocks):
        return {"state": blocks[:1], "window": blocks} if has_groups else blocks

    with (
        Conversation(data, np.full(4096, _HOLD, np.int64).tobytes()) as conversation,
        KVEndpoint(cache, transport="tcp") as endpoint,
    ):
        running, fetched = endpoint._endpoint, np.array([2, 3], np.int64).tobytes()
        connections, reactor = running._connections, running._reactor
        connections.reach = lambda *_: None  # Nothing is ever dialled.
        endpoint.expect("expected", tables(0, 1), 7)
        running.offer(b"offer", select("offered"), None, None)
        running.fetch([Ticket("a:1", b"", 1, 0)], [], select("r", fetched), None)

        def is_copying():
            receiver = running._receiver
            receiver.dispatcher.catch_up()
            if any(receive.unreported() for receive in receiver._numbered.values()):
                return True
            return any(p.unfinished() for p in connections._peers if isinstance(p, Producer))

        if conversation.begin(connections._answer):
            conversation.settle(reactor, is_copying)
            endpoint.expect("later", tables(4, 5), 7)
            conversation.settle(reactor, is_copying)
    bits = pool.view(np.uint16)
    assert not bits[:, :, 6:].any()
    assert not bits[:, :, 1:6:2, 3].any()
    assert not states[:, [1, 3, 5, 6, 7]].any()
    assert not (has_groups and bits[:, :, ::2].any())
