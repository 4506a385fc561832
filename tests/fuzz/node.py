"""A node's store and queues, and a remote client that has the token."""

from unittest import mock

import msgspec
import numpy as np

from tensorferry.net.reactor import Reactor
from tensorferry.node.daemon import assemble
from tensorferry.queue import protocol as queues
from tensorferry.store import protocol as store
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.transports.tcp import Read
from tests.fuzz.conversation import Conversation, script
from tests.fuzz.endpoint import CHOSEN

ATTACH = [store.Attach(False, None, 1), *CHOSEN]
QUEUE = "q", "uid"


def seeds():
    zero, keys = np.zeros(1, np.int64), ["a", "b"]
    values = [store.Put(1, keys, [b"x", b"y"], 5.0, True), store.Get(2, keys, 0.0, False)]
    looks = [store.Has(3, keys, True), store.List(4, "", "a"), store.Excerpt(5, 2, "a", 0)]
    looks.append(store.Has(9, [*keys, "c"], True, store.Chain("saved", True)))
    ends = [store.Release(2), store.Delete(6, keys, None), store.Flush(7), store.Stats(8)]
    reserved = [store.Get(1, ["a"], None, True), store.Reserve(2, keys, [64, 40_000])]
    rows = [
        queues.Open(1, "q", queues.Settings(("t", "u"), 2, None, 1)),
        queues.Join(2),
        queues.Admit(3, *QUEUE, 1, 64, 2, True, 0.0),
        store.Put(4, [queues.pack_key("uid", 0)], [b"x" * 64], None, False),
        queues.Append(3, *QUEUE, [queues.Column("f", [2], [64], [1, 1])], None, [7, 7]),
        queues.Take(5, *QUEUE, queues.BatchSpec("t", ("f",), 2), queues.Requester(0, 1), 0.0),
    ]
    balanced = queues.BatchSpec("u", ("f", "g"), 2, True, 1, 1, "f")
    more = [
        queues.Take(6, *QUEUE, balanced, queues.Requester(0, 1, 0, ("loader", 0)), None),
        queues.Admit(7, *QUEUE, 1, 64, None, False, 0.0),
        store.Put(8, [queues.pack_key("uid", 1)], [b"x" * 64], None, False),
        queues.Append(7, *QUEUE, [queues.Column("g", [2], [64], [1, 1])], [0, 1], None),
        queues.Settle(9, 0, 5, True),
        queues.Finish(10, *QUEUE),
    ]
    failed = [queues.Settle(6, 0, 5, False, [0]), queues.ListFailed(7, *QUEUE, -1)]
    failed += [queues.Retry(8, *QUEUE, [0]), queues.Locate(9, *QUEUE, [0], ("f",))]
    failed += [queues.Drop(10, *QUEUE, [1]), queues.Describe(11, *QUEUE), store.Stats(12)]
    moved = [queues.Claim(6, 0, 5, 0), queues.Abandon(6, 0), queues.Destroy(7, *QUEUE)]
    state = msgspec.msgpack.encode(["r", ["t"], 2, None, None, 2, 1, False, 3, 5, 0, 0, [[8, 1]]])
    runs = msgspec.msgpack.encode([[0, [{"f": [0, 0, 1]}, 1, 0, None, [0, 7, 2], False, 4], [[1]]]])
    saved = [queues.Save(6, *QUEUE), queues.DropOlder(7, *QUEUE, 4), queues.ReadRows(8, *QUEUE, 6)]
    saved += [queues.Restore(9, "r", state), queues.RestoreRows(10, 9, runs, {0: 64})]
    saved += [queues.Open(11, "r", queues.Settings(("t",)), 9), queues.Abandon(6)]
    budgeted = queues.BatchSpec("t", ("f",), 2, False, 2, 1, "f", False, 1, 3)
    saved.append(queues.Take(12, "r", "uid", budgeted, queues.Requester(0, 1), 0.0))
    return [
        script([*ATTACH, *values, *looks, *ends], [Read([Pieces(zero, zero, zero, (), 64)])]),
        script([*ATTACH, *reserved, store.Commit(2, None, False)], [], [store.Upload(2)]),
        *(script([*ATTACH, *rows, *rest]) for rest in (more, failed, moved, saved)),
    ]


def check(data):
    # An input cannot know a queue's uid or a holder's number unless they are fixed.
    known = mock.patch.multiple("secrets", token_hex=lambda _: "uid", randbits=lambda _: 0)
    with known, Conversation(data) as conversation:
        reactor = Reactor()
        conversation.callback(reactor.join, 15)
        conversation.callback(reactor.stop)
        with reactor.lock:
            gateway, _, stats, _ = assemble(reactor, 1 << 16, None, None)
        try:
            if conversation.begin(lambda wire: gateway.welcome(wire, b"incarnation")):
                conversation.settle(reactor)
        finally:
            with reactor.lock:
                gateway.disconnect_all()
        with reactor.lock:
            assert 0 <= stats.collect()["used"] <= 1 << 16
