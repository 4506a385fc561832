"""The node's life: serve, kills and restarts, strangers, and the commands that watch it."""

import contextlib
import json
import os
import pathlib
import pty
import select
import signal
import subprocess
import sys
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tensorferry import PeerLost, Store, Timeout, Unauthorized, Unavailable
from tensorferry.net import address
from tensorferry.net.wire import frame
from tensorferry.store import protocol, steps
from tests.handoff.test_access import JUNK, assert_hung_up
from tests.hosts import ADDRESSES, NEW_HOST, Cable, needs_hosts
from tests.store.clients import MIB, Client, is_patterned, patterned
from tests.support import dev_shm_files, eventually, run_cli, usage


def test_sigterm_flushes_and_leaves_no_socket(serve, tmp_path):
    path = tmp_path / "node.sock"
    node = serve("--dir", tmp_path / "data", "--listen", path)
    with Store(node.address) as by_port, Store(path) as by_path:
        by_port.set("k", patterned(1))
        assert is_patterned(by_path.get("k"), 1)
        assert (by_port.stats()["allocated"], by_port.stats()["transport"]) == (16 * MIB, "shm")
        node.terminate()
        assert (node.wait(10), node.stderr.read(), path.exists()) == (0, "", False)
    with Store(dir=tmp_path / "data") as store:
        assert is_patterned(store.get("k"), 1)


@pytest.mark.parametrize("kind", ["port", "path"])
def test_a_killed_nodes_views_still_read_and_its_successor_is_found(
    serve, closing, tmp_path, transport, kind
):
    shm_before = dev_shm_files()
    node = serve(listen=str(tmp_path / "s") if kind == "path" else "127.0.0.1:0")
    store = closing(Store(node.address, transport=transport))
    store.set("k", patterned(1))
    view = store.get("k")
    node.kill()
    node.wait(10)
    for call in (store.get, store.__contains__, store.delete):
        with pytest.raises(PeerLost):
            call("k")
    serve(listen=node.address)
    assert "k" not in store
    store.set("k", patterned(2))
    assert is_patterned(view, 1)
    assert is_patterned(store.get("k"), 2)
    assert dev_shm_files() <= shm_before


def test_a_wait_ends_when_the_node_dies_or_stays_silent(serve, spawn, transport, monkeypatch):
    node = serve()
    with Store(node.address, transport=transport) as store:
        waiter = spawn(Client, store)
        waiter.start("get", "never", timeout=None)
        node.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(steps, "_GRACE_SECONDS", 0.1)
        with pytest.raises(Timeout, match="not answering"):
            store.get("never", timeout=0.1)
    node.kill()
    with pytest.raises(PeerLost):
        waiter.result(1)


@needs_hosts
def test_another_host_uses_tcp_and_notices_dropped_packets_within_ten_seconds(serve, spawn):
    node = serve("--advertise", ADDRESSES[0], listen="0.0.0.0:0", prefix=NEW_HOST)
    client = spawn(Client, None, python=[*NEW_HOST, sys.executable])
    cable = Cable(node, client.process)
    with pytest.raises(Unavailable, match="another host"):
        client.call("open", node.address, transport="shm")
    client.call("open", node.address)
    client.call("set", "k", patterned(1))
    assert is_patterned(client.call("get", "k"), 1)
    assert client.call("stats")["transport"] == "tcp"
    client.start("get", "never", timeout=None)
    cable.drop_all_packets()
    with pytest.raises(PeerLost, match="timed out"):
        client.result(10)


class Owner(Client):
    def __init__(self, folder):
        super().__init__(Store(dir=folder))

    def describe(self):
        return self.store.address


def test_an_embedded_node_flushes_and_ends_with_its_killed_owner(spawn, tmp_path):
    owner = spawn(Owner, tmp_path)
    with Store(owner.call("describe")) as guest:
        guest.set("k", 1)
        owner.close()
        with pytest.raises(PeerLost):
            guest.get("never", timeout=10)
    with Store(dir=tmp_path) as store:
        assert store.get("k") == 1


def test_a_view_outlives_an_embedded_store_that_is_dropped():
    descriptors = usage()[0]
    store = Store()
    store.set("k", patterned(1))
    view, where = store.get("k"), store.address
    del store
    with pytest.raises(PeerLost):
        Store(where)
    assert is_patterned(view, 1)
    del view
    assert usage()[0] == descriptors


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capacity": "15TiB"}, "Cannot allocate"),
        ({"capacity": "x"}, "such as"),
        ({"listen": "x"}, "host"),
    ],
)
def test_serve_says_why_it_cannot_start(serve, options, cause):
    node = serve(**options)
    assert (node.address, node.wait(10)) == ("", 1)
    assert cause in node.stderr.readline()


def test_strangers_and_broken_clients_are_refused_and_the_node_serves_on(serve, closing, transport):
    node = serve()
    store = closing(Store(node.address, transport=transport))
    with pytest.raises(Unauthorized):
        Store(node.address, token="wrong")
    for junk in JUNK:
        with address.connect(node.address, 5) as stranger:
            stranger.sendall(junk)
            assert_hung_up(stranger)
    session = store._sessions.own.get()
    for junk in [*JUNK[1:6], frame(protocol.Reserve(1, ["k"], [-1]))]:
        with contextlib.closing(session.connect()) as connection:
            connection.wire.socket.sendall(junk)
            assert_hung_up(connection.wire.socket)
    connection = session.connect()
    for request in (protocol.Reserve(1, ["k"], []), protocol.Commit(9, None, False)):
        assert connection.ask(request).refusal
    connection.close()
    store.set("k", 1)
    assert (store.get("k"), store.stats()["used"]) == (1, 128)


def test_clients_that_come_and_go_leave_the_node_flat_and_idle(serve, transport):
    node = serve()
    for _ in range(2):
        eventually(lambda: usage(node.pid)[1] <= 4)
        before = usage(node.pid)
        for n in range(40):
            with Store(node.address, transport=transport) as store:
                for _ in range(50):
                    store.set("k", patterned(n, 1024))
                    store.pop("k")
    eventually(lambda: all(map(int.__le__, usage(node.pid)[:2], before[:2])))
    assert usage(node.pid)[2] < before[2] + 2 * MIB

    def switches():
        tasks = pathlib.Path(f"/proc/{node.pid}/task").iterdir()
        return [(task / "status").read_text().split("voluntary")[1:] for task in tasks]

    time.sleep(0.3)
    idle = switches()
    time.sleep(0.7)
    assert switches() == idle


def test_metrics_health_ls_and_top(serve, closing):
    node = serve("--metrics", "127.0.0.1:0")
    url, store = node.stderr.readline().split()[-1], closing(Store(node.address))
    store.mset(["a/[red]\x1b[2J", "b"], [patterned(0), 1])
    held = store.get("a/[red]\x1b[2J")

    def fetch(url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            url, timeout=10
        ) as r:
            return r.read().decode()

    figures = {m.name: m.samples[0].value for m in text_string_to_metric_families(fetch(url))}
    assert (figures["tensorferry_keys"], figures["tensorferry_reads"]) == (2, 1)
    assert figures["tensorferry_pinned_bytes"] == held.nbytes + 64
    assert fetch(url.replace("/metrics", "/healthz")) == "ok\n"

    assert run_cli("ls", node.address).stdout.split() == ["1,048,640", r"a/[red]\x1b[2J", "64", "b"]
    listed = json.loads(run_cli("ls", node.address, "--prefix", "b", "--json").stdout)
    assert listed == {"keys": [{"key": "b", "nbytes": 64}]}
    sample = json.loads(run_cli("top", node.address, "--interval", 0.05, "--json").stdout)
    assert sample["clients"] == [{"pid": os.getpid(), "pins": 1, "pinned": MIB + 64}]
    assert sample["writes_per_s"] == 0


def test_top_is_live_on_a_terminal_until_interrupted(embedded):
    store, (screen, terminal) = embedded(), pty.openpty()
    command = [sys.executable, "-m", "tensorferry", "top", store.address, "--interval", "0.1"]
    command = ["env", "--default-signal=INT", *command]  # A shell's background jobs ignore it.

    def shows(text, seen=b""):
        while text not in seen:
            assert select.select([screen], [], [], 10)[0]
            seen += os.read(screen, 4096)
        return True

    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as top:
        try:
            assert shows(b"keys    0")
            store.set("k", 1)
            assert shows(b"keys    1")
        finally:
            top.send_signal(signal.SIGINT)
        assert top.wait(10) == 0
    os.close(screen)
    os.close(terminal)
