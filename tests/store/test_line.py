"""A local line spins for its reply before it sleeps."""

import socket
import threading
import time

import pytest

from tensorferry import PeerLost, Timeout, _native
from tensorferry.store import line as lines
from tensorferry.store.protocol import Reply, Stats
from tensorferry.transfer.wire import Wire, frame


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    far.settimeout(10)
    with near, far:
        yield lines.Line(Wire(near, "the test"), None), far


@pytest.fixture
def spins(monkeypatch):
    """What each spin has read."""
    results = []

    def recording(*arguments):
        results.append(_native.receive_soon(*arguments))
        return results[-1]

    monkeypatch.setattr(lines, "receive_soon", recording)
    return results


@pytest.mark.parametrize("nbytes", [0, 4080, 4096, 50_000])
def test_a_reply_is_whole_however_much_of_it_the_spin_reads(ends, spins, nbytes):
    line, node = ends
    reply = Reply(7, data=bytes(n % 251 for n in range(nbytes)))
    node.sendall(frame(reply))
    assert line.ask(Stats(7), patience=10) == reply
    assert spins == [frame(reply)[:4096]]


def test_a_slow_node_is_seldom_spun_for(ends, spins):
    line, node = ends

    def answer_late():
        for number in range(100):
            node.recv(100)
            time.sleep(0.002)
            node.sendall(frame(Reply(number)))

    thread = threading.Thread(target=answer_late)
    thread.start()
    assert [line.ask(Stats(number), patience=10).id for number in range(100)] == [*range(100)]
    thread.join(10)
    assert spins.count(b"") < 50


def test_a_silent_node_still_times_out(ends):
    with pytest.raises(Timeout, match="not answering"):
        ends[0].ask(Stats(1), patience=0.01)


def test_a_node_that_hangs_up_is_lost(ends):
    line, node = ends
    node.shutdown(socket.SHUT_WR)
    with pytest.raises(PeerLost, match="closed the connection"):
        line.ask(Stats(1), patience=10)
