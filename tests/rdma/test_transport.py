import dataclasses
import os
import re
import sys
import threading
import time

import numpy as np
import pytest

from tensorferry import Aborted, KVLayout, PeerLost, Unavailable, _native
from tensorferry.transfer.rdma import memlock, nics, pairing
from tensorferry.transfer.rdma.registry import Registry, verbs
from tensorferry.transfer.regions import region_of
from tests.handoff.sides import DESTINATION, LAYOUT, TOKENS, Side, Spec, hand_over, join
from tests.rdma.conftest import await_state, ip, packets
from tests.rdma.sides import Big, Counting, on
from tests.support import eventually, stop

pytestmark = [pytest.mark.rdma, pytest.mark.usefixtures("soft_roce")]


def test_layers_are_resharded_over_the_link(here):
    other = dataclasses.replace(LAYOUT, block_size=5)
    prefill = here("rdma", tp=2, scales="float32", **on("rxe0"))
    decode = here("rdma", other, tp=4, scales="float32", order=(0, 1, 2, 3), **on("rxe1"))
    join(prefill, decode)
    prefill.compute("r")
    decode.expect("r")
    with Counting("rxe0", "rxe1") as sent:
        for layer in range(LAYOUT.layers):
            prefill.write("r", layer=layer)
            decode.wait_layer("r", layer)
        reports = decode.wait("r")
    assert [report.transport for report in reports] == ["rdma"] * 4
    assert decode.has("r")
    assert min(sent.values()) >= 4 * LAYOUT.layers * 4  # Each rank reads each part of each layer.


def test_more_pieces_than_the_queues_are_deep_are_striped_over_both_devices(here, monkeypatch):
    monkeypatch.setattr(pairing, "pair", lambda *_: [("rxe1:1", "rxe0:1"), ("rxe0:1", "rxe1:1")])
    layout, table = KVLayout(8, 1, 8, 1, "int32"), list(range(0, 256, 2))
    pieces = 2 * layout.layers * len(table)
    prefill = here("rdma", layout, blocks=256, **on("rxe0", "rxe1"))
    decode = here("rdma", layout, blocks=256, **on("rxe1", "rxe0"))
    join(prefill, decode)
    prefill.compute("r", table, len(table))
    decode.expect("r", table[::-1], len(table))
    with Counting("rxe0", "rxe1") as sent:
        prefill.write("r", table, len(table))
        decode.wait("r", 60)
    assert decode.holds(("r", table[::-1], len(table)))
    assert pieces >= 2 * 2 * 4 * 128  # Twice what two rails of four queues hold.
    assert min(sent.values()) >= pieces  # Each asks for some pieces, and serves the others.


def test_each_of_two_links_carries_a_share(here, second_link):
    layout = KVLayout(4, 1, 4096, 16, "int32")
    prefill = here("rdma", layout, blocks=2, **on("rxe0", "rxe2"))
    decode = here("rdma", layout, blocks=2, **on("rxe3", "rxe1"))
    join(prefill, decode)
    prefill.compute("r", [1, 0], 32)
    decode.expect("r", [0, 1], 32)
    with Counting("rxe0", "rxe2") as sent:
        prefill.write("r", [1, 0], 32)
        [report] = decode.wait("r", 60)
    assert decode.holds(("r", [0, 1], 32))
    assert sum(sent.values()) >= report.nbytes / 4096
    assert min(sent.values()) >= report.nbytes / 4096 / 4


def test_a_cancel_drains_the_reads_that_are_outstanding(closing):
    source, reader = closing(Big(1, ["rxe0"])), closing(Big(0, ["rxe1"]))
    incoming = reader.begin(source.offer("r"))
    incoming.cancel()
    landed, sent = reader.words[..., 0, 0].sum(), packets("rxe0")
    time.sleep(0.5)
    assert 0 < reader.words[..., 0, 0].sum() == landed < reader.words[..., 0, 0].size
    assert packets("rxe0") - sent < 64  # Only the hold is read afterwards.
    with pytest.raises(Aborted):
        incoming.wait()
    assert reader.fetch_one(source.offer("next", 1)).transport == "rdma"


def test_a_cancel_on_a_dead_link_holds_up_no_other_thread(closing):
    source, reader = closing(Big(1, ["rxe0"])), closing(Big(0, ["rxe1"]))
    incoming = reader.begin(source.offer("r"))
    cancel = threading.Thread(target=incoming.cancel)
    try:
        ip("link set veth0 down")
        cancel.start()
        eventually(lambda: incoming._job.ended)
        reader.endpoint.expect("empty", [], 0).wait()  # It needs the GIL and the endpoint's lock.
        assert not incoming.done()
        cancel.join(30)
        assert incoming.done()
        reader.words[...] = 0
    finally:
        ip("link set veth0 up")
        await_state("ACTIVE", "rxe0", "rxe1")
    time.sleep(1)  # Longer than a queue pair takes to send a read again.
    assert not reader.words.any()
    with pytest.raises(Aborted):
        incoming.wait()


def test_other_threads_run_while_memory_is_deregistered():
    device, memory = verbs().Device("rxe0"), np.ones(16 << 20, np.uint8)
    dropping, seen, finished = threading.Event(), threading.Event(), threading.Event()

    def watch():
        while not finished.wait(0.001):
            if dropping.is_set():
                seen.set()

    def register_and_drop():
        held = verbs().Registration(
            device, memory.ctypes.data, memory.nbytes, True, False, -1, True
        )
        dropping.set()
        del held
        dropping.clear()
        return seen.is_set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # So the other thread runs only when this one releases the GIL.
    try:
        threading.Thread(target=watch).start()
        eventually(register_and_drop, 30)
    finally:
        finished.set()
        sys.setswitchinterval(interval)


def test_a_stopped_peer_still_serves_and_a_killed_one_is_lost(closing, spawn):
    source, reader = spawn(Big, 1, ["rxe0"]), closing(Big(0, ["rxe1"]))
    incoming = reader.begin(source.call("offer", "r"))
    stop(source)
    sent = packets("rxe0")
    eventually(lambda: packets("rxe0") > sent + 100)
    source.process.kill()
    with pytest.raises(PeerLost):
        incoming.wait(timeout=30)


def test_ports_that_cannot_reach_each_other_give_way_to_tcp(here, second_link, hosts):
    prefill, decode = join(here(**on("rxe0")), here(**on("rxe3")))
    report = hand_over(prefill, decode, "r")
    assert report.transport == "tcp"
    assert "rxe3:1" in report.skipped["rdma"]


@pytest.mark.parametrize("key", ["stale", "of memory that is not exposed"])
def test_a_wrong_key_reads_nothing(key):
    ours, theirs = (nics.select(nics.NicOptions((name,))).nics[0] for name in ("rxe1", "rxe0"))
    registry, secret, landing = Registry(), np.ones(64, np.uint8), np.zeros(64, np.uint8)
    reader, server = registry.rail(ours, serves=False), registry.rail(theirs, serves=True)
    reader.connect(server.terminal, (True, 0, 0))
    server.connect(reader.terminal, (True, 0, 0))
    local = registry.keys(ours, [region_of(landing)], exposed=False, keep=True)
    remote = registry.keys(theirs, [region_of(secret)], exposed=True, keep=False)

    def read(table):
        walks = map(_native.Walk.over, ([secret], [landing]))
        verbs().read([(reader, table, local.table)], *walks, _native.Gate(), -1)

    read(remote.table)
    assert landing.all()
    landing[:], table = 0, remote.table
    if key == "stale":
        del remote
    else:
        table = registry.keys(theirs, [region_of(secret)], exposed=False, keep=True).table
    with pytest.raises(OSError, match="a read on rxe1"):
        read(table)
    assert not landing.any()


def pinned():
    with open("/proc/self/status") as status:
        return int(status.read().partition("VmPin:")[2].split()[0]) << 10


def test_memory_is_registered_once_and_let_go_at_the_end(here):
    before, nbytes = pinned(), 16 * 2**20
    layout = KVLayout(1, 1, 4096, 32, "int32")
    prefill = here("rdma", layout, **on("rxe0"))
    decodes = [here("rdma", layout, blocks=1, **on("rxe1")) for _ in range(3)]
    for decode in decodes:
        join(prefill, decode)
    assert nbytes <= pinned() - before < 3 * nbytes
    for side in (prefill, *decodes):
        side.__exit__()
    eventually(lambda: pinned() - before < nbytes / 4)


def test_an_idle_link_sends_nothing_and_a_forked_child_leaves_it_alone(here):
    prefill, decode = join(here("rdma", **on("rxe0")), here("rdma", **on("rxe1")))
    hand_over(prefill, decode, "r")
    with Counting("rxe0", "rxe1") as sent:
        started = time.process_time()
        time.sleep(1)
        assert time.process_time() - started < 0.5
    assert sent == {"rxe0": 0, "rxe1": 0}
    if not (child := os.fork()):
        prefill.__exit__()
        decode.__exit__()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert hand_over(prefill, decode, "after").transport == "rdma"


def test_the_kernel_locks_no_more_than_is_said_to_be_needed(here, second_link):
    before, layout, nbytes = pinned(), KVLayout(1, 1, 4096, 32, "int32"), 16 * 2**20
    first, second = (here("rdma", layout, **on(f"rxe{n}", f"rxe{n + 2}")) for n in (0, 1))
    join(first, second)
    join(second, first)
    said = 2 * 2 * memlock.needed(nbytes, 2)  # Two caches, which both send and receive.
    assert 0.85 * said < pinned() - before <= said


@pytest.mark.slow
def test_too_little_locked_memory_is_named_with_a_limit_that_is_enough(spawn):
    def fetch(request, limit):
        user = ["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock", "prlimit"]
        python = [*user, f"--memlock={limit}", sys.executable]
        side = spawn(Side, Spec("rdma", **on("rxe1")), python=python)
        side.call("fetch", request, prefill.offer(request), DESTINATION, TOKENS)
        return side.call("wait", request, 60)

    with Side(Spec("rdma", **on("rxe0"))) as prefill:
        with pytest.raises(Unavailable, match="locked-memory limit is 1,048,576 bytes") as refused:
            fetch("first", 1 << 20)
        enough = re.search(r"on 1 NIC need ([\d,]+), twice", str(refused.value))[1]
        assert fetch("second", enough.replace(",", ""))[0].transport == "rdma"
