"""What the two ends say to each other beside their rails. These need no verbs device."""

import concurrent.futures
import contextlib
import socket
from types import SimpleNamespace

import numpy as np
import pytest

from tensorferry import PeerLost
from tensorferry.net.wire import Wire
from tensorferry.transfer.rdma import messages, source
from tensorferry.transfer.rdma.nics import Selection
from tensorferry.transfer.rdma.rails import RailMaker, Requests
from tensorferry.transfer.rdma.registry import Keys, Registry
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.transports.tcp import Read


@pytest.fixture
def wires(closing):
    return [closing(contextlib.closing(Wire(each, "peer"))) for each in socket.socketpair()]


def test_a_source_may_take_longer_to_register_than_a_connection_may_be_silent(wires):
    reader, theirs = wires
    reader.io_timeout, theirs.io_timeout, selection = 0.01, 30, Selection([], "none", {})
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        maker = RailMaker(Regions([]), Registry(), 0, 0)
        made = thread.submit(maker.make, Requests(reader), selection, [])
        theirs.receive(messages.Ports)
        assert not concurrent.futures.wait([made], 0.1).done
        theirs.send(messages.Proposals([], [], selection.fabric.priority, False, {}, True, True))
        assert made.result(30).source_has_ports
    assert reader.deadline is None


def test_a_slot_is_not_reused_while_a_lost_reader_can_still_read_it(wires, monkeypatch):
    reader, ours = wires
    events = []

    def download(device, walk, expose):
        try:
            expose(np.zeros(8, "u1"), 0)
        finally:
            events.append("slot freed")

    monkeypatch.setattr(source.staging, "download", download)
    regions = SimpleNamespace(resolve=lambda pieces: (None, 0))
    registry = SimpleNamespace(slot_keys=lambda *_, **__: Keys(np.zeros((1, 3), "i8"), None))
    reader.send(messages.Joined(stays=False, has_fallback=False))
    end = source.SourceEnd(ours, regions, registry, None, None)
    queues = SimpleNamespace(close=lambda: events.append("rail closed"))
    end._rails[0] = SimpleNamespace(nic=None, queues=queues)
    reader.close()
    with pytest.raises(PeerLost):
        end._stage(ours, Read([]))
    assert events == ["rail closed", "slot freed"]
