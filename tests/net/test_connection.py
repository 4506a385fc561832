"""One connection carries many requests. A local one spins for its reply before it sleeps."""

import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorferry import PeerLost, Timeout, _native
from tensorferry.net import blocking
from tensorferry.net.wire import Wire, frame
from tensorferry.store.protocol import Has, Release, Reply, Stats


@pytest.fixture
def unsent():
    return []


@pytest.fixture
def ends(unsent):
    near, far = socket.socketpair()
    far.settimeout(10)
    with near, far:
        yield blocking.BlockingConnection(Wire(near, "the test"), Reply, None, unsent.append), far


@pytest.fixture
def spins(monkeypatch):
    """What each spin has read."""
    results = []

    def recording(*arguments):
        results.append(_native.receive_soon(*arguments))
        return results[-1]

    monkeypatch.setattr(blocking, "receive_soon", recording)
    return results


@pytest.mark.parametrize("nbytes", [0, 4080, 4096, 50_000])
def test_a_reply_is_whole_however_much_of_it_the_spin_reads(ends, spins, nbytes):
    connection, node = ends
    reply = Reply(7, data=bytes(n % 251 for n in range(nbytes)))
    node.sendall(frame(reply))
    assert connection.ask(Stats(7), timeout=10) == reply
    assert spins == [frame(reply)[:4096]]


def test_a_slow_node_is_seldom_spun_for(ends, spins):
    connection, node = ends

    def answer_late():
        for number in range(100):
            node.recv(100)
            time.sleep(0.002)
            node.sendall(frame(Reply(number)))

    thread = threading.Thread(target=answer_late)
    thread.start()
    assert [connection.ask(Stats(number), timeout=10).id for number in range(100)] == [*range(100)]
    thread.join(10)
    assert spins.count(b"") < 50


def test_a_silent_node_still_times_out(ends):
    with pytest.raises(Timeout, match="not answering"):
        ends[0].ask(Stats(1), timeout=0.01)


def test_a_node_that_hangs_up_is_lost(ends):
    connection, node = ends
    node.shutdown(socket.SHUT_WR)
    with pytest.raises(PeerLost, match="closed the connection"):
        connection.ask(Stats(1), timeout=10)


def test_each_thread_gets_its_own_reply_in_whatever_order_they_come(ends):
    connection, node = ends
    wire, shuffle = Wire(node, "the client"), random.Random(0).shuffle
    with ThreadPoolExecutor(12) as threads:
        for first in range(0, 240, 12):
            numbers = range(first, first + 12)
            calls = [threads.submit(connection.ask, Stats(number), 10) for number in numbers]
            wire.deadline = time.monotonic() + 10
            asked = [wire.receive(Stats).id for _ in numbers]
            shuffle(asked)
            for number in asked:  # One at a time, so that the reading thread often leaves first.
                wire.send(Reply(number, [number]))
                assert calls[number - first].result(10).numbers == [number]


def test_a_late_reply_is_not_taken_for_that_of_the_next_request(ends):
    connection, node = ends
    with pytest.raises(Timeout):
        connection.ask(Stats(1), timeout=0.01)
    node.sendall(frame(Reply(1, [1])) + frame(Reply(2, [2])))
    assert connection.ask(Stats(2), timeout=10).numbers == [2]


def test_a_peer_that_is_still_reading_a_long_request_is_not_silent(ends):
    connection, node = ends
    connection.wire.io_timeout, long = 1, Has(2, ["k" * 4000] * 500, False)
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(connection.ask, Stats(1), 20)]
        node.recv(100)
        calls.append(threads.submit(connection.ask, long, 20))
        left = len(frame(long))
        while left > 0 and (data := node.recv(50_000)):
            left -= len(data)
            time.sleep(0.04)
        node.sendall(frame(Reply(1)) + frame(Reply(2)))
        assert [call.result(10).id for call in calls] == [1, 2]


def test_the_socket_is_closed_when_the_reader_leaves_during_a_close(ends):
    connection, reading = ends[0], ends[0]._reading

    class TakenJustBefore:
        locked, release = reading.locked, reading.release

        def acquire(self, _):
            connection._reading = reading
            connection._close_if_unused()  # The reader's own, as it leaves.
            return False

    connection._reading = TakenJustBefore()
    connection.close()
    assert connection.wire.socket.fileno() == -1


def test_a_close_reports_what_the_peer_may_not_have_read(ends, unsent):
    connection, node = ends
    connection.tell(Release(1))
    node.sendall(frame(Reply(2)))
    connection.ask(Stats(2), timeout=10)
    connection.tell(Release(3))
    connection.close()
    connection.tell(Release(4))
    assert unsent == [Release(3), Release(4)]
