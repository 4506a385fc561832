"""Peers that die, restart, fork, fall silent, or live on another host."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from tensorferry import KVEndpoint, LayoutMismatch, PagedCache, PeerLost, Unavailable, make_ticket
from tests.handoff.sides import LARGE, LAYOUT, Side, Spec, hand_over, join
from tests.hosts import ADDRESSES, NEW_HOST, Cable, needs_hosts
from tests.support import ROOT, dev_shm_files, eventually, run_python, stop

WHOLE = list(range(16)), 16 * LARGE.block_size


def kill(worker):
    worker.process.kill()
    worker.process.wait(10)


@pytest.mark.host_only("a GPU announces a write only later; tests/cuda kills senders")
@pytest.mark.parametrize("moment", ["before expect", "between layers", "during", "after"])
def test_a_killed_sender_gives_the_result_or_peer_lost(here, there, transport, moment):
    prefill, decode = join(there(transport, LARGE), here(transport, LARGE))
    prefill.call("compute", "r", *WHOLE)
    prefill.call("write", "r", *WHOLE, layer=0 if moment == "between layers" else None)
    if moment != "before expect":
        decode.expect("r", *WHOLE)
    if moment in ("between layers", "after"):
        prefill.call("wait", "r")
    kill(prefill)
    if moment == "before expect":
        decode.expect("r", *WHOLE)
    try:
        decode.wait("r", 1)
    except PeerLost:
        assert moment != "after"
    else:
        assert moment != "between layers"
        assert decode.holds(("r", *WHOLE))


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_killed_receiver_gives_the_result_or_peer_lost(here, there, transport, moment):
    prefill, decode = join(here(transport, LARGE), there(transport, LARGE))
    prefill.write("r", *WHOLE)
    if moment == "during":
        decode.call("expect", "r", *WHOLE)
    kill(decode)
    with contextlib.suppress(PeerLost):
        assert prefill.wait("r", 1)[0].nbytes == 16 << 20
        assert moment == "during"
    prefill.write("next", *WHOLE)
    with pytest.raises(PeerLost):
        prefill.wait("next", 1)


def test_a_kill_ends_the_other_side_of_a_fetch(here, there, transport):
    prefill, decode = there(transport), here(transport)
    decode.fetch("r", [make_ticket(prefill.call("issuers")[0], "r")])
    kill(prefill)
    with pytest.raises(PeerLost):
        decode.wait("r", 1)

    prefill, decode = decode, there(transport)
    tickets = [make_ticket(prefill.endpoint.issuer, "s")]
    decode.call("fetch", "s", tickets)
    decode.call("fetch", "later", prefill.offer("later"), [12], 1)
    decode.call("wait", "later")
    stop(decode)
    prefill.offer("s", tickets=tickets)
    kill(decode)
    with pytest.raises(PeerLost):
        prefill.wait("s", 1)


def test_a_rank_that_has_delivered_its_share_may_leave(here, transport):
    prefill, decode = join(here(transport, tp=2), here(transport))
    prefill.compute("r")
    decode.expect("r")
    for link, endpoint in zip(prefill.links, prefill.endpoints, strict=True):
        link.write_cache("r", [7, 2, 3, 9, 0], 18).result(10)
        endpoint.close()
        time.sleep(0.05)
    decode.wait("r")
    assert decode.has("r")


@pytest.mark.parametrize("kind", ["port", "path"])
def test_a_restart_at_the_same_address_is_a_new_peer(here, there, transport, tmp_path, kind):
    shm_before = dev_shm_files()
    first = there(transport, endpoint={"listen": str(tmp_path / "s")} if kind == "path" else {})
    local, _ = join(here(transport), first)
    [address], old_tickets = first.call("addresses"), first.call("offer", "r")
    local.write("pending")
    kill(first)
    with pytest.raises(PeerLost):
        local.wait("pending")
    second = there(transport, endpoint={"listen": address})
    hand_over(local, second, "r")
    second.call("offer", "r")
    local.fetch("r", old_tickets)
    with pytest.raises(PeerLost, match="has restarted"):
        local.wait("r")
    assert dev_shm_files() <= shm_before


def test_a_peer_that_restarts_as_another_rank_is_refused(here):
    prefill, decode = join(here(), here())
    [address] = decode.addresses()
    prefill.write("pending")
    decode.endpoint.close()
    with pytest.raises(PeerLost):
        prefill.wait("pending")
    with KVEndpoint(PagedCache.allocate(dataclasses.replace(LAYOUT, tp_size=2), 4), listen=address):
        prefill.write("r")
        with pytest.raises(LayoutMismatch, match="another rank"):
            prefill.wait("r")


def test_an_address_in_use_or_unanswered_is_a_clear_error(here, tmp_path):
    side = here()
    with pytest.raises(Unavailable, match="Address already in use"):
        here(endpoint={"listen": side.endpoint.address})
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(Unavailable, match="notes"):
        here(endpoint={"listen": tmp_path / "notes"})
    assert (tmp_path / "notes").read_text() == "mine"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(PeerLost, match="Connection refused"):
            side.connect([f"127.0.0.1:{unused.getsockname()[1]}"])


def test_a_forked_child_does_not_hide_its_parents_death(pair):
    prefill, decode = pair
    decode.expect("r")
    prefill.call("write", "r", layer=0)
    child = prefill.call("fork_and_idle", 20)
    try:
        kill(prefill)
        with pytest.raises(PeerLost):
            decode.wait("r", 1)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.host_only("a forked child cannot use CUDA")
def test_a_forked_child_reconnects_and_leaves_its_parents_holds_alone(here, transport):
    code = """
import os, sys, warnings
from tests.handoff.sides import *
warnings.simplefilter("ignore", DeprecationWarning)
with Side(Spec(sys.argv[1])) as prefill:
    prefill.connect([sys.argv[2]])
    address = prefill.endpoint.address
    prefill.send("parent")
    if not os.fork():
        prefill.cancel("parent")
        prefill.compute("child", [12], 4)
        prefill.write("child", [12], 4)
        prefill.wait("child")
        sys.exit(prefill.endpoint.address == address)
    assert os.wait()[1] == 0
    print(flush=True)
    prefill.wait("parent")
"""
    decode = here(transport)
    decode.expect("child", [13], 4)
    command = [sys.executable, "-c", code, transport, decode.endpoint.address]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as parent:
        decode.wait("child")
        parent.stdout.readline()
        decode.expect("parent")
        decode.wait("parent")
        assert parent.wait(10) == 0
    assert decode.holds(("child", [13], 4), ("parent", [4, 11, 1, 5, 6], 18))


def test_a_process_may_exit_in_the_middle_of_transfers_without_closing(transport):
    code = """
import sys
from tests.handoff.sides import *
prefill, decode = join(Side(Spec(sys.argv[1], LARGE)), Side(Spec(sys.argv[1], LARGE)))
for n in range(200):
    decode.expect(str(n), range(16), 1024)
    prefill.write(str(n), range(16), 1024)
print(decode.wait("0")[0].nbytes)
"""
    assert run_python(code, transport, cwd=ROOT) == f"{16 << 20}\n"


def test_the_fastest_transport_is_chosen_and_the_others_are_explained(here, there):
    decode = here()
    assert hand_over(*join(there(), decode), "r").skipped == {}
    report = hand_over(*join(there(shared=False), decode), "r")
    assert (report.transport, list(report.skipped)) == ("process", ["shm"])
    with pytest.raises(Unavailable, match="not in shared memory"):
        join(there("shm", shared=False), decode)
    with pytest.raises(Unavailable, match="demands transport 'tcp'"):
        join(there("tcp"), here("shm"))


def test_where_the_kernel_denies_process_reads_tcp_takes_over(there, spawn):
    no_ptrace = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    prefill = there(shared=False)
    prefill.call("forbid_tracing")
    decode = spawn(Side, Spec(), python=[*no_ptrace, sys.executable])
    report = hand_over(*join(prefill, decode), "r")
    assert report.transport == "tcp"
    assert "ptrace_scope" in report.skipped["process"]


def test_one_core_is_enough(spawn, transport):
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable]
    sides = [spawn(Side, Spec(transport, LARGE), python=one_core) for _ in range(2)]
    assert hand_over(*join(*sides), "r").transport == transport


@needs_hosts
def test_hosts_use_tcp_and_notice_dropped_packets_within_ten_seconds(spawn):
    sides = prefill, decode = [
        spawn(
            Side,
            Spec(endpoint={"listen": "0.0.0.0:0", "advertise": ip}),
            python=[*NEW_HOST, sys.executable],
        )
        for ip in ADDRESSES
    ]
    cable = Cable(prefill.process, decode.process)
    report = hand_over(*join(prefill, decode), "r")
    assert report.transport == "tcp"
    assert "another host" in report.skipped["shm"]

    decode.call("expect", "cut")
    prefill.call("write", "cut", layer=0)
    prefill.call("wait", "cut")
    cable.drop_all_packets()
    prefill.call("write", "cut", layer=1)
    eventually(lambda: all(side.call("done", "cut") for side in sides), 10)
    for side in sides:
        with pytest.raises(PeerLost, match="timed out"):
            side.call("wait", "cut")
