import dataclasses
import os
import sys
import threading
import time

import numpy as np
import pytest

from tensorferry import Aborted, KVEndpoint, KVLayout, PagedCache, PeerLost, Unavailable, _native
from tensorferry.transfer.rdma import nics
from tensorferry.transfer.rdma.registry import Registry, verbs
from tensorferry.transfer.regions import region_of
from tensorferry.transfer.transports.process import Process
from tensorferry.transfer.transports.shm import Shm
from tests.handoff.sides import DESTINATION, LAYOUT, TOKENS, Side, Spec, hand_over, join
from tests.rdma.conftest import await_state, ip, packets
from tests.support import eventually, stop

pytestmark = [pytest.mark.rdma, pytest.mark.usefixtures("soft_roce")]

BIG = KVLayout(2, 1, 1, 32768, "int32")
TABLE, WHOLE = list(range(12)), 12 * BIG.block_size


def on(*names):
    return {"endpoint": {"nics": names}}


class Counting:
    """The packets that each device sends within a block."""

    def __init__(self, *devices):
        self.sent = {device: -packets(device) for device in devices}

    def __enter__(self):
        return self.sent

    def __exit__(self, *_):
        for device in self.sent:
            self.sent[device] += packets(device)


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


def test_more_pieces_than_the_queues_are_deep_are_striped_over_both_devices(here):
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


class Big:
    """So many pieces that moving them takes a minute. A sender's words are 1, a receiver's 0."""

    def __init__(self, fill, names, transport="rdma"):
        self.words = np.full((2, 2, len(TABLE), BIG.block_size, 1, 2), fill, np.int32)[..., :1]
        cache = PagedCache(BIG, *self.words)
        self.endpoint = KVEndpoint(cache, nics=names, transport=transport)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.endpoint.close()

    def offer(self, request, tokens=WHOLE):
        return self.endpoint.offer(request, TABLE, tokens).ticket

    def begin(self, ticket):
        """Returns once bytes are arriving."""
        incoming = self.endpoint.fetch([ticket], TABLE, WHOLE)
        eventually(lambda: self.words[0, 0, :, 0, 0, 0].any() or incoming.done(), 60)
        return incoming

    def fetch_one(self, ticket):
        self.words[:, :, 0, 0] = 0
        report = self.endpoint.fetch([ticket], TABLE, 1).wait(timeout=60)
        assert self.words[:, :, 0, 0].all()
        return report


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
        held = verbs().Registration(device, memory.ctypes.data, memory.nbytes, True, False, -1)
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


@pytest.fixture
def hosts(monkeypatch):
    """As if each endpoint were on a host of its own."""
    for transport in (Shm, Process):
        monkeypatch.setattr(transport, "obstacle", lambda *_: "another host")


def test_when_links_go_down_transfers_fail_and_later_ones_move_on(closing, second_link, hosts):
    source = closing(Big(1, ["rxe0", "rxe2"], None))
    reader, strict = (closing(Big(0, ["rxe1", "rxe3"], each)) for each in (None, "rdma"))
    try:
        incoming = reader.begin(source.offer("r"))
        ip("link set veth0 down")
        with pytest.raises(PeerLost, match="a read on rxe"):
            incoming.wait(timeout=60)
        await_state("DOWN", "rxe0", "rxe1")
        with Counting("rxe2") as sent:
            report = reader.fetch_one(source.offer("second", 1))
        assert (report.transport, sent["rxe2"] > 0) == ("rdma", True)
        assert report.skipped["rdma on rxe1:1"] == "the port is down"

        ip("link set veth2 down")
        await_state("DOWN", "rxe2", "rxe3")
        with pytest.raises(PeerLost):
            reader.fetch_one(source.offer("third", 1))
        report = reader.fetch_one(source.offer("fourth", 1))
        assert (report.transport, "rxe3:1: the port is down" in report.skipped["rdma"]) == (
            "tcp",
            True,
        )
        with pytest.raises(Unavailable, match="the port is down"):
            strict.fetch_one(source.offer("fifth", 1))
    finally:
        ip("link set veth0 up", "link set veth2 up")
        await_state("ACTIVE", "rxe0", "rxe1", "rxe2", "rxe3")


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
    reader.connect(server.terminal)
    server.connect(reader.terminal)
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


@pytest.mark.slow
def test_too_little_locked_memory_is_named(spawn):
    user = [
        "setpriv",
        "--bounding-set=-ipc_lock",
        "--inh-caps=-ipc_lock",
        "prlimit",
        "--memlock=1048576",
    ]
    side = spawn(Side, Spec("rdma", **on("rxe1")), python=[*user, sys.executable])
    with Side(Spec("rdma", **on("rxe0"))) as prefill:
        side.call("fetch", "r", prefill.offer("r"), DESTINATION, TOKENS)
        with pytest.raises(Unavailable, match="locked-memory limit is 1,048,576 bytes"):
            side.call("wait", "r", 60)
