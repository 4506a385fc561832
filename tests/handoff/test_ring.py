"""Announcements through shared memory, between the processes of one host."""

import contextlib
import errno
import os
import signal
import socket
import time

import pytest

from tensorferry import KVEndpoint, KVLayout, PagedCache, PeerLost, StoreFull, Unavailable
from tensorferry._native import RING_BYTES, Ring
from tensorferry.errors import Exhausted
from tensorferry.handoff import ring
from tensorferry.handoff.messages import Abort, Announce
from tensorferry.net.wire import Wire, frame
from tensorferry.transfer.shared_memory import Sparse
from tests.handoff.test_dispatcher import DESTINATION, SOURCE, TOKENS, Prefill, assert_has, pool
from tests.native import needs_compiler, run_sanitized
from tests.support import eventually

STATE, TAIL, RECEIVED = range(3)  # The counters of native/wire/ring.h.
ANNOUNCE, ABORT = frame(Announce(1, None, 0)), frame(Abort("r"))


def counters(memory):
    return memory.memory.view("u8")


def test_only_a_lone_announcement_to_a_reader_that_polls_avoids_the_socket(closing):
    memory, (ours, theirs) = Sparse(RING_BYTES, peers_write=True), map(closing, socket.socketpair())
    writer, words = Ring(memory.fd), counters(memory)
    theirs.settimeout(20)

    def uses_the_socket(data):
        before = words[STATE]
        assert writer.send(ours.fileno(), bytearray(data)) == len(data)
        return words[STATE] == before and theirs.recv(1000) == data

    assert uses_the_socket(ANNOUNCE)
    words[STATE] = 1
    assert uses_the_socket(ANNOUNCE)  # It would overtake the first, which is not yet counted.
    words[RECEIVED] = 2 * len(ANNOUNCE)
    assert not uses_the_socket(ANNOUNCE)
    for data in ABORT, ANNOUNCE + ABORT:
        assert uses_the_socket(data)
        words[RECEIVED] += len(data)
    assert not uses_the_socket(ANNOUNCE)


class LatePrefill(Prefill):
    def write_soon(self, request):
        time.sleep(0.05)
        self.link.write_cache(request, SOURCE, TOKENS).result(20)


@pytest.fixture(params=["shm", "process"])
def joined(request, spawn, closing, monkeypatch):
    """A decode rank here, a prefill rank elsewhere, and the counters of their ring."""
    made = []

    def keep(*arguments, **options):
        made.append(Sparse(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(ring, "Sparse", keep)
    decode = closing(KVEndpoint(pool(filled=False), transport=request.param))
    prefill, first = spawn(LatePrefill, request.param), decode.expect("first", DESTINATION, 1)
    prefill.call("connect", decode.address)
    first.wait(timeout=20)
    return decode, prefill, counters(*made)


def test_a_caller_that_spins_hears_of_a_write_through_the_ring(joined):
    decode, prefill, words = joined
    for request in map(str, range(20)):  # On a busy machine, the write may come before the spin.
        incoming = decode.expect(request, DESTINATION, TOKENS)
        prefill.start("write_soon", request)
        incoming._job._dispatcher.native.spin(incoming._job.expectation, None, 20)
        incoming.wait(timeout=20)
        prefill.result()
        assert_has(decode.cache)
        if words[TAIL]:
            break
    assert words[STATE] == 2 * words[TAIL] > 0  # All is read, and nobody polls.


def test_a_ring_with_impossible_counters_ends_the_connection(joined):
    decode, prefill, words = joined
    words[STATE] += 4 * RING_BYTES
    decode.expect("r", DESTINATION, TOKENS)
    with pytest.raises(PeerLost):
        prefill.call("write_soon", "r")
    incoming = decode.expect("s", DESTINATION, TOKENS)
    prefill.call("write_soon", "s")
    incoming.wait(timeout=20)
    assert_has(decode.cache)


LARGE = KVLayout(layers=2, kv_heads=8, head_dim=128, block_size=16, dtype="uint16")
LARGE_BLOCKS = 1024  # 128 MiB, so that its copy lasts.


def large_endpoint():
    cache = PagedCache.allocate(LARGE, LARGE_BLOCKS + 1, framework="numpy")
    return KVEndpoint(cache, transport="process")


class DyingPrefill:
    def __init__(self, address):
        self.endpoint = large_endpoint()
        self.link = self.endpoint.connect([address])
        self.link.write_cache("first", [0], 1).result(20)

    def write_twice_and_die(self):
        self.link.write_cache("large", range(LARGE_BLOCKS), LARGE_BLOCKS * 16)
        time.sleep(0.003)
        self.link.write_cache("small", [LARGE_BLOCKS], 16)
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_write_announced_during_a_copy_that_fails_ends_too(spawn, closing):
    decode = closing(large_endpoint())
    first = decode.expect("first", [0], 1)
    prefill = spawn(DyingPrefill, decode.address)
    first.wait(timeout=20)
    decode.expect("large", range(LARGE_BLOCKS), LARGE_BLOCKS * 16)
    small = decode.expect("small", [LARGE_BLOCKS], 16)
    prefill.start("write_twice_and_die")
    prefill.process.wait(20)
    eventually(lambda: not decode._endpoint._receiver.dispatcher.senders)
    with contextlib.suppress(PeerLost):  # On a busy machine, both copies may end before the death.
        small.wait(timeout=20)
    assert small.done()


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("error", [StoreFull("No memory."), Exhausted(errno.EMFILE, "No files.")])
def test_with_no_memory_for_a_ring_the_socket_carries_everything(closing, monkeypatch, error):
    monkeypatch.setattr(ring, "Sparse", failing(error))
    decode, prefill = closing(KVEndpoint(pool(filled=False))), closing(KVEndpoint(pool()))
    incoming = decode.expect("r", DESTINATION, TOKENS)
    prefill.connect([decode.address]).write_cache("r", SOURCE, TOKENS).result(20)
    incoming.wait(timeout=20)
    assert_has(decode.cache)


def test_the_sender_hears_of_a_limit_that_the_receiver_meets_here(closing, monkeypatch):
    monkeypatch.setattr(ring, "Sparse", failing(OSError(errno.EMFILE, "Too many open files")))
    decode, prefill = closing(KVEndpoint(pool(filled=False))), closing(KVEndpoint(pool()))
    with pytest.raises(Unavailable, match="RLIMIT_NOFILE"):
        prefill.connect([decode.address]).write_cache("r", SOURCE, TOKENS).result(20)


def test_a_descriptor_for_a_peer_that_has_gone_raises_no_signal(closing):
    ours, theirs = socket.socketpair()
    theirs.close()
    signals = []
    before = signal.signal(signal.SIGPIPE, lambda *_: signals.append(1))
    try:
        with pytest.raises(PeerLost):
            Wire(closing(ours), "the peer").send_fds([ours.fileno()])
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals


@needs_compiler
@pytest.mark.slow
def test_the_ring_and_its_socket_are_one_ordered_stream(tmp_path):
    assert min(run_sanitized(tmp_path, "address,undefined", ["tests/handoff/ring_stress.cpp"])) > 0
