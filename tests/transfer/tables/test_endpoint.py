"""Tables between real processes, over each transport."""

import os
import time

import numpy as np
import pytest

from tensorferry import Aborted, Corrupt, LayoutMismatch, PeerLost, Timeout, Unauthorized
from tensorferry._native import Gate, Walk, copy
from tensorferry.net.tls import CERT, KEY
from tensorferry.transfer.tables import sender
from tests.cuda import machine
from tests.net import certificates
from tests.support import eventually, resume, stop, usage
from tests.transfer.tables.sides import LAYERS, PAGE, TOKEN, Side, after, contents

PAGES = {3: 9, 4: 10, 60: 0, 17: 63}
NBYTES = (LAYERS + 1) * len(PAGES) * PAGE * TOKEN // 2


@pytest.fixture
def pair(spawn):
    def make(transport=None, timeout=10):
        on_gpu = machine.ON_GPU in os.environ
        prefill, decode = (spawn(Side, seed, transport, on_gpu, timeout) for seed in (1, 2))
        decode.call("expect", "r")
        return prefill, decode, decode.call("describe")

    return make


def resources(side):
    """Its descriptors and threads."""
    return usage(side.process.pid)[:2]


def holds(decode, expected):
    return np.array_equal(decode.call("memory"), expected)


def test_only_the_tables_bytes_arrive_and_both_sides_name_the_transport(pair, transport):
    prefill, decode, peer = pair(transport)
    prefill.call("send", peer, "r", PAGES)
    assert holds(decode, after(PAGES))
    counts = prefill.call("get", "counts")
    assert counts == decode.call("get", "counts")
    assert (counts[0][0], sum(nbytes for _, nbytes in counts)) == (transport, NBYTES)
    assert f"{peer[0]} by {transport}." in prefill.call("get", "records")[0]

    # Concurrent calls, on connections that are kept.
    requests = {str(n): {n: 20 + n} for n in range(5, 11)}
    decode.call("expect", *requests)
    prefill.call("send_at_once", peer, requests)
    assert holds(decode, after(PAGES | {n: 20 + n for n in range(5, 11)}))
    before = resources(prefill), resources(decode)
    for _ in range(20):
        prefill.call("send", peer, "r", PAGES)
    assert resources(prefill) <= before[0]
    assert resources(decode) <= before[1]


def test_a_request_that_ends_during_its_transfer_gets_no_byte_and_others_go_on(pair, transport):
    prefill, decode, peer = pair(transport)
    decode.call("pause_reads")
    prefill.start("send", peer, "r", PAGES)
    decode.call("await_read")
    decode.call("end", "r")
    decode.call("resume_reads")
    with pytest.raises(Aborted, match="no longer expects request r"):
        prefill.result()
    for request in "r", "never expected":
        with pytest.raises(Aborted):
            prefill.call("send", peer, request, PAGES)
    assert holds(decode, contents(2))
    decode.call("expect", "s")
    prefill.call("send", peer, "s", PAGES)
    assert holds(decode, after(PAGES))


@pytest.mark.parametrize("transport_name", ["process", pytest.param("tcp", marks=pytest.mark.slow)])
def test_a_stopped_receiver_writes_nothing_after_the_failure(pair, transport_name):
    prefill, decode, peer = pair(transport_name, timeout=0.5)
    decode.call("pause_reads")
    prefill.start("send", peer, "r", PAGES)
    decode.call("await_read")
    stop(decode)
    with pytest.raises(Timeout):
        prefill.result(10)
    resume(decode)
    decode.call("resume_reads")
    assert holds(decode, contents(2))
    prefill.call("probe", peer[0])
    prefill.call("send", peer, "r", PAGES)
    assert holds(decode, after(PAGES))


@pytest.mark.slow
def test_a_sender_that_reads_a_reply_late_can_send_again(pair):
    prefill, decode, peer = pair(timeout=1.2)
    decode.call("pause_reads")
    prefill.start("send", peer, "r", {0: 0})
    decode.call("await_read")
    stop(prefill)
    decode.call("resume_reads")
    time.sleep(1.4)  # So it takes the receiver's clock to be behind, by more than the timeout.
    resume(prefill)
    prefill.result(10)
    prefill.call("send", peer, "r", PAGES)
    assert holds(decode, after({0: 0} | PAGES))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_killed_side_leaves_nothing_behind_in_the_other(pair, spawn, victim):
    prefill, decode, peer = pair("tcp")
    survivor = decode if victim == "prefill" else prefill
    idle = resources(survivor)
    prefill.call("send", peer, "r", PAGES)
    busy = resources(survivor)
    decode.call("pause_reads")
    prefill.start("send", peer, "r", PAGES)
    decode.call("await_read")
    if victim == "prefill":
        prefill.close()
        decode.call("resume_reads")
        eventually(lambda: resources(decode) == idle)
        return
    decode.close()
    with pytest.raises(PeerLost):
        prefill.result(1)
    with pytest.raises(PeerLost):
        prefill.call("probe", peer[0])
    for _ in range(2):  # The first dies while its connection is idle.
        decode.close()
        decode = spawn(Side, 2, "tcp")
        decode.call("expect", "r")
        prefill.call("send", decode.call("describe"), "r", PAGES)
    assert holds(decode, after(PAGES))
    eventually(lambda: resources(prefill) == busy)


def test_only_memory_that_is_registered_now_is_read_or_written(pair):
    prefill, decode, peer = pair()
    prefill.call("send", peer, "r", PAGES, [0])
    for side, name in (decode, "receiver"), (prefill, "sender"):
        side.call("deregister", [1])
        with pytest.raises(ValueError, match=f"the {name} has not registered"):
            prefill.call("send", peer, "r", PAGES, [2, 1])
        side.call("register", [1])
    assert holds(decode, after(PAGES, [0]))
    prefill.call("send", peer, "r", PAGES)
    assert holds(decode, after(PAGES))


class Mistaken(Side):
    def shift_plans(self, nbytes):
        plans_for = sender.plans_for

        def shifted(*arguments):
            for route, plan in plans_for(*arguments):
                last = plan.destination[-1]
                plan.destination[-1] = last._replace(offsets=last.offsets + nbytes)
                yield route, plan

        sender.plans_for = shifted


def test_the_receiver_itself_refuses_a_plan_outside_its_memory_or_of_another_model(spawn):
    prefill, decode = spawn(Mistaken, 1), spawn(Side, 2)
    decode.call("expect", "r")
    peer = decode.call("describe")
    prefill.call("set", "model", "new")
    with pytest.raises(LayoutMismatch, match="new is not"):
        prefill.call("send", peer, "r", PAGES)
    decode.call("set", "model", "new")
    prefill.call("shift_plans", PAGE * TOKEN * 64)
    with pytest.raises(Corrupt, match="outside its region"):
        prefill.call("send", peer, "r", PAGES)
    assert holds(decode, contents(2))


@pytest.mark.slow
def test_tls_carries_a_table_and_another_token_is_refused(pair, spawn, monkeypatch, tmp_path):
    for name, path in zip((CERT, KEY), certificates.make(tmp_path, "tables"), strict=True):
        monkeypatch.setenv(name, str(path))
    prefill, decode, peer = pair("tcp")
    prefill.call("send", peer, "r", PAGES)
    assert holds(decode, after(PAGES))
    monkeypatch.setenv("TENSORFERRY_TOKEN", "another")
    with pytest.raises(Unauthorized):
        spawn(Side, 3).call("send", peer, "r", PAGES)


def test_a_gate_closes_by_itself_at_its_deadline():
    source, destination = np.ones(8, np.uint8), np.zeros(8, np.uint8)
    for seconds in -0.001, 60:
        gate = Gate()
        gate.close_at(time.monotonic() + seconds)
        copy(Walk.over([source]), Walk.over([destination]), gate)
        assert (gate.closed, destination.all()) == (seconds < 0, seconds > 0)


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [(True, False), (False, True)])
def test_one_side_may_have_its_pools_in_host_memory(spawn, double_gpu, on_gpu):
    prefill, decode = spawn(Side, 1, None, on_gpu[0]), spawn(Side, 2, None, on_gpu[1])
    decode.call("expect", "r")
    prefill.call("send", decode.call("describe"), "r", PAGES)
    assert holds(decode, after(PAGES))
    assert "staged through pinned host memory" in prefill.call("get", "records")[0]
