"""Values on several nodes: their writes, their repair, and an operator's commands."""

import asyncio
import concurrent.futures
import contextlib
import json
import shutil

import numpy as np
import pytest

from tensorferry import Missing, Queue, Store, Unavailable, WeightSync
from tensorferry.store.client import run_on
from tensorferry.store.maintenance import drain_state
from tests.cluster.loopback import LocalDirectory, LocalNode
from tests.cluster.rig import soon
from tests.support import ROOT, eventually, random_bits, resume, run_cli, stop
from tests.weights.models import loads_right, publish

LARGE = random_bits(3 << 20, "u1")


def counts(cluster):
    """The keys on each running node."""
    return [node.store.stats()["keys"] for node in cluster.nodes if node.process]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_kind_of_write_outlasts_its_node_and_is_made_whole(cluster, closing, transport):
    a, b, c = cluster.nodes
    store = closing(Store(a.socket, transport=transport))
    store.set("small", 1, copies=2, ttl=600)
    asyncio.run(store.aio.mset(["large", "other"], [LARGE, "text"], copies=2))
    with store.mcreate(["made"], [((9000,), "int64")], copies=2) as [made]:
        made[:] = 7
    store.set("single", 1)
    assert sum(counts(cluster)) == 9
    a.kill()
    small, large, other, made = c.store.mget(["small", "large", "other", "made"])
    assert (small, large.tobytes(), other, made.sum()) == (1, LARGE.tobytes(), "text", 63_000)
    a.start()  # With an empty folder, since it never flushed.
    assert "single" not in b.store
    eventually(lambda: sum(node.counter("repaired_bytes") for node in cluster.nodes) > LARGE.nbytes)


def test_a_dead_keepers_copies_are_made_up_and_it_drops_its_own_on_return(cluster):
    a, b, c = cluster.nodes
    run_on(c.store, drain_state, True)  # So that the second copies go to a.
    b.store.mset(["kept", "replaced", "deleted"], [LARGE, "old", "old"], copies=2)
    run_on(c.store, drain_state, False)
    assert counts(cluster) == [3, 3, 0]
    b.stop()
    a.store.set("replaced", "new", copies=2)
    a.store.delete("deleted")
    eventually(lambda: counts(cluster) == [2, 2])
    eventually(lambda: not cluster.directory.client.exists("tensorferry:1:short"))
    b.start()
    assert counts(cluster) == [2, 0, 2]
    a.kill()
    kept, replaced, deleted = b.store.mget(["kept", "replaced", "deleted"], default=None)
    assert (kept.tobytes(), replaced, deleted) == (LARGE.tobytes(), "new", None)


def test_too_few_nodes_or_too_little_room_writes_nothing(cluster):
    a, b, c = cluster.stores
    a.set("key", "old", copies=3)
    with pytest.raises(Unavailable, match="4 copies need as many nodes, but only 3"):
        a.set("key", "new", copies=4)
    c.set("ballast", bytes(30 << 20))
    with pytest.raises(
        Unavailable, match=r"only 2 can .* 192\.0\.2\.3:7460: The store has no room"
    ):
        a.set("key", LARGE, copies=3)
    assert b.get("key") == "old"
    eventually(lambda: b.stats()["used"] < 4096)
    a.set("key", LARGE, copies=2)
    eventually(lambda: counts(cluster) == [1, 1, 1])


def test_copies_need_a_cluster_and_a_plain_value(closing):
    store = closing(Store(capacity="16MiB"))
    for value in 1, 1, LARGE:  # A second small write would otherwise be served natively.
        store.set("other", 1)
        with pytest.raises(Unavailable, match="2 copies need a cluster"):
            store.set("key", value, copies=2)
    with pytest.raises(ValueError, match="cache value"):
        store.set("key", 1, cache=True, copies=2)
    with pytest.raises(ValueError, match="copies must be from 1 to 8"):
        store.mset(["key"], [1], copies=0)
    assert (store.keys(), store.stats()["used"] < 4096) == (["other"], True)


def test_a_writer_that_dies_before_its_copy_is_made_leaves_the_old_value(cluster):
    a, b, c = cluster.nodes
    a.store.set("key", "old", copies=3)
    stop(c)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        write = thread.submit(a.store.set, "key", LARGE, copies=3)
        eventually(lambda: b.store.stats()["used"] > LARGE.nbytes)
        a.kill()
        resume(c)
        assert write.exception(30)
    assert b.store.get("key") == "old"
    a.start()
    eventually(lambda: b.store.stats()["used"] < 4096)


def test_a_writer_that_dies_as_the_directory_takes_its_write_leaves_the_new_value(cluster):
    (a, b, c), directory = cluster.nodes, cluster.directory
    a.store.set("key", "old", copies=2)
    before = directory.client.hget("tensorferry:1:entries", "key")
    a.host.block(directory.host, arrivals_only=True)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        write = thread.submit(a.store.set, "key", LARGE, copies=2)
        eventually(
            lambda: write.done() or directory.client.hget("tensorferry:1:entries", "key") != before
        )
        a.kill()
        assert write.exception(30)
    took_effect = directory.client.hget("tensorferry:1:entries", "key") != before
    for node in b, c:
        assert np.array_equal(node.store.get("key"), LARGE if took_effect else "old")


@pytest.mark.slow
def test_a_keeper_that_is_cut_off_never_serves_the_old_value(cluster):
    (a, b, c), directory = cluster.nodes, cluster.directory
    b.store.mset(["replaced", "deleted"], ["old"] * 2, copies=3)
    b.host.block(a.host, c.host, directory.host)
    eventually(lambda: a.counter("short") == 2, 30)
    assert "2 values are short" in run_cli("top", a.socket, "--interval", 0.05).stdout
    a.store.set("replaced", "new", copies=2)
    a.store.delete("deleted")
    with pytest.raises(Unavailable):
        b.store.get("replaced")
    b.host.unblock()
    assert soon(lambda: b.store.mget(["replaced", "deleted"], default=None)) == ["new", None]


def test_the_number_of_copies_outlasts_the_directory_and_every_node(cluster):
    a, b, c = cluster.nodes
    a.store.set("key", LARGE, copies=3)
    for node in a, b, c:
        node.stop()
    cluster.directory.kill()
    cluster.mend()
    eventually(lambda: counts(cluster) == [1, 1, 1])
    assert c.counter("repaired_bytes") > LARGE.nbytes


def test_weights_outlast_the_trainers_host(cluster):
    publish(WeightSync(cluster.stores[0], "policy", copies=2), 1, width=200)
    cluster.nodes[0].kill()
    for store in cluster.stores[1:]:
        assert loads_right(WeightSync(store, "policy").open(), 1, 2, width=200)


def test_a_drained_node_can_go_with_nothing_lost(cluster):
    a, b, c = cluster.nodes
    c.store.mset(["one", "large"], [1, LARGE])
    c.store.set("two", 2, copies=2)
    c.store.set("cached", 0, cache=True)
    with Queue(c.store, "rows", tasks=["train"]) as queue:
        queue.put({"x": [1]})
        done = run_cli("drain", c.socket)
        assert (done.returncode, "Save 'rows'" in done.stderr) == (1, True)
        assert queue.take("train", ["x"], size=1)["x"] == [1]
        queue.delete()
    c.store.set("later", 3)
    with pytest.raises(Unavailable, match="only 2"):
        a.store.set("key", 1, copies=3)
    done = run_cli("drain", c.socket, "--json")
    assert json.loads(done.stdout) == {"draining": True, "values": 0, "queues": []}
    for node in a, c:  # What a has taken over is on its disk.
        node.kill()
    a.start()
    assert b.store.mget(["one", "two", "later"]) == [1, 2, 3]
    assert b.store.get("large").tobytes() == LARGE.tobytes()
    c.start()
    soon(lambda: a.store.set("key", 1, copies=3))


def test_a_drain_that_cannot_finish_says_so_and_can_be_undone(cluster):
    a = cluster.nodes[0]
    a.store.set("key", 1, copies=3)
    done = run_cli("drain", a.socket, "--timeout", 0)
    assert (done.returncode, "still keeps 1 values" in done.stderr) == (1, True)
    eventually(lambda: (a.counter("draining"), a.counter("short")) == (True, 1))
    assert run_cli("drain", a.socket, "--undo").returncode == 0
    eventually(lambda: (a.counter("draining"), a.counter("short")) == (False, 0))


def test_a_forgotten_node_brings_back_no_value_that_had_copies(cluster):
    a, b, _ = cluster.nodes
    b.store.set("only here", 1)
    b.store.set("deleted", 1, copies=2)
    for name, text in (b.address, "is up"), ("nowhere", "has no node 'nowhere'"):
        assert text in run_cli("forget", a.socket, name).stderr
    b.stop()
    a.store.delete("deleted")
    assert run_cli("forget", a.socket, b.address).returncode == 0
    with pytest.raises(Missing):
        a.store.get("only here")
    assert len(a.counter("nodes")) == 2
    b.start()
    assert a.store.mget(["only here", "deleted"], default=None) == [1, None]


@pytest.mark.parametrize("name", ["directory-1", "directory-2"])
def test_a_stored_cluster_opens_whole(closing, tmp_path, name):
    """Two nodes' folders, and the directory as they left it. The second has a value with copies."""
    fixture = shutil.copytree(ROOT / "tests/cluster/fixtures" / name, tmp_path / name)
    directory = closing(LocalDirectory())
    for command in json.loads((fixture / "directory.json").read_text()):
        directory.client.execute_command(*command)
    for node in directory.client.zrange(leases := "tensorferry:1:leases", 0, -1):
        directory.client.zadd(
            leases, {node: 1000 * directory.client.time()[0] - 1}
        )  # Just stopped.
    nodes = [closing(contextlib.closing(LocalNode(directory.url, fixture / n))) for n in "ab"]
    for node in nodes:
        node.start()
    nodes[0].store.set("new", 3, copies=2)
    assert nodes[1].store.mget(["on a", "on b", "new"]) == [1, 2, 3]
    nodes[1].kill()
    assert nodes[0].store.mget(["new", "on both"], default=None) == [3, 4 if "2" in name else None]


def test_a_delete_that_is_answered_late_spares_a_newer_copy(cluster):
    (a, b, _), directory = cluster.nodes, cluster.directory

    def delete_unanswered():
        """It fails to if a heartbeat's answer is the first that goes missing."""
        a.store.set("key", "old", copies=3)
        b.host.block(directory.host, arrivals_only=True)
        deletion = thread.submit(b.store.delete, "key")
        concurrent.futures.wait([deletion], 0.1)
        if not directory.client.hexists("tensorferry:1:entries", "key"):
            return deletion
        b.host.unblock()
        deletion.result(30)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        deletion = next(filter(None, (delete_unanswered() for _ in range(20))))
        a.store.set("key", "new", copies=3)
        b.host.unblock()
        assert deletion.result(30) == 1
    assert counts(cluster) == [1, 1, 1]


def test_a_write_whose_node_joins_again_meanwhile_leaves_the_old_value(cluster):
    (a, b, c), directory = cluster.nodes, cluster.directory
    a.store.set("key", "old", copies=3)
    stop(c)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        write = thread.submit(a.store.set, "key", LARGE, copies=3)
        eventually(lambda: b.store.stats()["used"] > LARGE.nbytes)
        for port in directory.ports_of(a):
            directory.client.client_kill_filter(addr=f"{a.host.address}:{port}")
        eventually(lambda: b.store.stats()["used"] < 4096)
        soon(lambda: a.store.get("key"))
        resume(c)
        assert isinstance(write.exception(30), Unavailable)
    assert b.store.get("key") == "old"


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["the node is forgotten", "the directory restarts"])
def test_a_write_whose_receipt_is_lost_does_not_replace_a_later_one(cluster, loss):
    (a, b, _), directory = cluster.nodes, cluster.directory

    def write_unanswered():
        a.host.unblock()
        soon(lambda: a.store.set("key", "old", copies=2))
        a.host.block(directory.host, arrivals_only=True)
        with pytest.raises(Unavailable):
            a.store.set("key", "in doubt", copies=2)
        return b.store.get("key") == "in doubt"

    assert any(write_unanswered() for _ in range(5))
    b.store.set("key", "later")
    if "forgotten" in loss:
        b.store.delete("key")
        eventually(lambda: run_cli("forget", b.socket, a.address).returncode == 0, 30)
    else:
        directory.kill()
        directory.start()
        soon(lambda: b.store.get("key"))
    cluster.mend()
    assert a.store.mget(["key"], default=None) == [None if "forgotten" in loss else "later"]
