"""The start of a Get, in orders of events that real nodes reach only by chance."""

import itertools
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tensorferry.net.reactor import Monitor
from tensorferry.node.cluster import lookups
from tensorferry.node.cluster.quick_reads import QuickReads
from tensorferry.node.contents import NeedsSpill
from tensorferry.node.owners import Call, Owner
from tensorferry.store.protocol import Get, Reply


def test_a_look_up_never_ends_before_it_is_reported_as_sent(monkeypatch):
    """Or its read would start a Peek after its end, and all reads of that key would wait for it."""
    reactor, directory, results = Mock(), Mock(), []
    reactor.lock = Monitor()
    reactor.spawn = lambda _, work: work()
    directory.closed = False
    directory.command_head.return_value = b""
    # As if the process were paused for a second between any two statements.
    monkeypatch.setattr(lookups, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        directory.another_connection.return_value = Mock(), ours
        sender = lookups.Lookups(reactor, directory)
        assert not sender.look(["key"], results.append)  # It connects.
        assert sender.look(["key"], results.append)
        assert results == []
        reactor.call_later.call_args.args[1]()
        assert results == [None]


def test_a_read_that_starts_again_after_a_spill_asks_the_directory_again():
    """Or a wait whose key was set in time would raise Missing, if the spill outlasted it."""
    given = []

    def get(call, request, seen=None):
        given.append(seen)
        if len(given) == 1:
            raise NeedsSpill(1, "There is no room.")
        yield from ()
        return Reply(request.id)

    member, contents = Mock(problem=None, round_trips=0), Mock()
    contents.look_up.return_value = [None]
    reads = QuickReads(Mock(), Mock(), contents, Mock(), member, Mock(), SimpleNamespace(get=get))
    owner, request = Owner(), Get(1, ["key"], 5, True)
    call = owner.calls[1] = Call(owner, Mock(), request, reads.get)
    assert call.handler(call, request) is None
    member.lookups.look.call_args.args[1]([[""], []])  # The key is absent.
    with pytest.raises(NeedsSpill):
        call.handler(call, request)
    assert call.handler(call, request) == Reply(1)
    assert given == [[None], None]
