"""Strangers and broken peers are refused, and the endpoint keeps serving."""

import contextlib
import random
import socket
import struct
import threading
import time

import numpy as np
import pytest

from tensorferry import Corrupt, PeerLost, Unauthorized, Unavailable
from tensorferry.handoff import messages
from tensorferry.handoff.ring import share_ring
from tensorferry.kv.cache import memory_of
from tensorferry.kv.compatibility import encode
from tensorferry.net import address, auth, listener
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import frame
from tensorferry.transfer.ends import Reader, Source
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.transports.tcp import Read
from tests.handoff.sides import hand_over, join
from tests.support import eventually, usage

JUNK = [
    b"GET / HTTP/1.1\r\n\r\n",
    struct.pack("<I", 2**32 - 1) + b"x" * 5000,
    struct.pack("<I", 0),
    struct.pack("<I", 900) + b"\x91" * 900,
    struct.pack("<I", 5) + b"\xdd\xff\xff\xff\xff",
    *(struct.pack("<I", 40) + random.Random(seed).randbytes(40) for seed in range(20)),
]


def assert_hung_up(connection):
    connection.settimeout(5)
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass


@pytest.fixture
def impostor(here):
    """Dials with the right token and a true layout, and leaves the rest to the test."""
    reactor, memory = Reactor(), memory_of(here().endpoint.cache)
    with reactor.lock:
        own = listener.Listener(
            reactor, auth.Token(), ["127.0.0.1:0"], None, lambda wire: wire.close()
        )

    @contextlib.contextmanager
    def dial(target, transport, sends):
        with own.dial(target, transport != "tcp", None) as wire, contextlib.closing(wire):
            wire.send(messages.Hello(sends, own.address, None, encode({"": memory.geometry})))
            wire.receive(messages.Hello)
            how = transport, Rdma()
            end = Source(wire, memory.regions, *how) if sends else Reader(wire, *how)
            share_ring(wire, end)
            yield wire, end
            if closable := end.server if sends else end:
                closable.close()

    yield dial
    with reactor.lock:
        own.close()
        reactor.stop()
    reactor.join(5)


def test_the_default_listener_is_on_loopback(here):
    assert here().endpoint.address.startswith("127.0.0.1:")


def test_a_wrong_token_is_refused(here, there, transport):
    decode = there(transport)
    with pytest.raises(Unauthorized, match="TENSORFERRY_TOKEN"):
        join(here(transport, endpoint={"token": "wrong"}), decode)
    hand_over(*join(here(transport), decode), "r")


@pytest.mark.parametrize(
    ("greeting", "error"),
    [
        (b"SSH-2.0-server\r\n", Corrupt),
        (frame(auth.Challenge(99, b"n")), Unavailable),
        (
            frame(auth.Challenge(auth.PROTOCOL, b"n")) + frame(auth.Welcome(b"i", b"guess")),
            Unauthorized,
        ),
    ],
)
def test_a_listener_must_prove_itself_and_never_sees_the_token(here, greeting, error):
    heard = []

    def serve():
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            connection.settimeout(5)
            connection.sendall(greeting)
            heard.extend(iter(lambda: connection.recv(1000), b""))

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(5)
        thread = threading.Thread(target=serve)
        thread.start()
        with pytest.raises(error):
            here().connect([f"127.0.0.1:{server.getsockname()[1]}"])
        thread.join(10)
    assert b"the tests' token" not in b"".join(heard)


def test_junk_from_strangers_leaves_memory_flat(here, there):
    decode = there()
    [target], pid = decode.call("addresses"), decode.process.pid
    for _ in range(2):
        before = usage(pid)
        for junk in JUNK * 8:
            with address.connect(target, 5) as connection:
                connection.sendall(junk)
                assert_hung_up(connection)
            with address.connect(target, 5) as truncated:
                truncated.sendall(struct.pack("<I", 100) + b"short")
    eventually(lambda: usage(pid)[0] <= before[0])
    assert usage(pid)[2] < before[2] + (2 << 20)
    hand_over(*join(here(), decode), "r")


def test_silent_strangers_are_limited_and_cannot_lock_peers_out(here, there, closing):
    decode = there()
    [target], pid = decode.call("addresses"), decode.process.pid
    before = usage(pid)[0]
    strangers = [
        closing(address.connect(target, 5)) for _ in range(listener.MAX_UNAUTHENTICATED * 2)
    ]
    assert_hung_up(strangers[listener.MAX_UNAUTHENTICATED - 1])
    eventually(lambda: usage(pid)[0] <= before + listener.MAX_UNAUTHENTICATED)
    hand_over(*join(here(), decode), "r")


def write(table, start=0, end=4, layer=None):
    selection = messages.Selection(
        "r", (messages.Span(np.array(table, np.int64).tobytes(), start, end),), b""
    )
    return frame(messages.Announce(1, selection, layer))


def test_a_sender_that_announces_impossible_blocks_is_dropped(transport, here, there, impostor):
    decode = there(transport)
    decode.call("expect", "r")
    wrong = [write([16]), write([-1]), write([0], end=5), write([0], start=-1), write([0], layer=4)]
    wrong.append(frame(messages.Announce(1, None, 0)))  # There is no selection to repeat.
    for data in [*wrong, *JUNK[1:8]]:
        with impostor(decode.call("addresses")[0], transport, sends=True) as (wire, _):
            wire.socket.sendall(data)
            assert_hung_up(wire.socket)
    assert decode.call("holds")
    prefill, _ = join(here(transport), decode)
    prefill.send("r")
    decode.call("wait", "r")
    assert decode.call("has", "r")


@pytest.mark.parametrize(("region", "offset"), [(0, -1), (0, 1 << 40), (99, 0)])
def test_a_read_outside_a_region_gets_no_byte(here, there, impostor, region, offset):
    prefill = there("tcp")
    with impostor(prefill.call("addresses")[0], "tcp", sends=False) as (_, reader):
        lane = reader._puller._wires[0]
        lane.deadline = time.monotonic() + 5
        lane.send(Read([Pieces(*np.array([[region], [offset], [0]]), (), 64)]))
        with pytest.raises(PeerLost, match="closed the connection"):
            lane.receive(Read)
    hand_over(*join(prefill, here("tcp")), "r")
