"""Nodes and the directory die, restart and are cut off."""

import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import msgpack
from valkey import Valkey

from tensorferry import Missing, Store, Unavailable
from tensorferry.node.cluster.directory import script as directory_script
from tests.cluster.rig import PASSWORD, soon
from tests.support import ROOT, eventually


def is_down(store, node):
    nodes = store.stats()["cluster"]["nodes"]
    return any(each["address"] == node.address and not each["alive"] for each in nodes)


def test_a_killed_nodes_values_return_with_its_disk_and_no_older_ones(cluster):
    a, b, c = cluster.nodes
    a.store.mset(["plain", "replaced", "deleted", "unflushed"], [1, 1, 1, 1])
    a.store.set("cached", 2, cache=True)
    a.store.flush()
    a.store.set("unflushed", 2)
    a.kill()
    with pytest.raises(Unavailable, match=f"'plain' is on the node at {a.address}"):
        b.store.get("plain")
    with pytest.raises(Missing):
        b.store.get("cached")
    c.store.set("replaced", 3)
    assert c.store.delete("deleted") == 1
    a.start()
    keys = ["plain", "cached", "replaced", "deleted", "unflushed"]
    for store in cluster.stores:
        assert store.mget(keys, default=None) == [1, 2, 3, None, None]
        assert store.keys() == ["cached", "plain", "replaced"]


def test_a_node_restarted_at_its_address_without_a_disk_has_lost_its_keys(cluster):
    a, b, c = cluster.nodes
    c.store.mset(["copied", "unread"], [1, 1])
    view = a.store.get("copied")
    c.kill()
    c.start()
    c.store.set("new", 2)
    for store in (a.store, b.store):
        assert store.mget(["copied", "unread", "new"], default=None) == [None, None, 2]
    assert view == 1
    assert len(a.counter("nodes")) == 3


def test_a_clean_stop_is_known_at_once(cluster):
    a, b, c = cluster.nodes
    b.store.set("on disk", 1)
    c.store.set("in memory", 2)
    assert a.store.mget(["on disk", "in memory"]) == [1, 2]
    b.stop()
    c.stop()
    with pytest.raises(Unavailable, match="which is down"):
        a.store.get("on disk")
    assert a.store.keys() == ["on disk"]
    b.start()
    assert a.store.get("on disk") == 1


def test_calls_fail_while_the_directory_is_down_and_an_empty_one_is_refilled(cluster):
    a, b, c = cluster.stores
    a.set("plain", 1)
    b.set("other", 2)
    c.set("cached", 3, cache=True)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(b.get, "never", timeout=60)
        cluster.directory.kill()
        assert isinstance(waiting.exception(30), Unavailable)
    for call in (a.get, a.pop, a.delete, a.keys, a.__contains__, lambda key: a.set(key, 9)):
        with pytest.raises(Unavailable, match=r"directory at valkey://192\.0\.2\.100") as failure:
            call("plain")
        assert PASSWORD not in str(failure.value)
    assert c.get("cached") == 3
    assert "directory" in c.stats()["cluster"]["problem"]
    cluster.directory.start()
    cluster.settle()
    for store in cluster.stores:
        assert store.mget(["plain", "other", "cached"]) == [1, 2, 3]


def test_the_newest_version_wins_in_an_empty_directory_and_a_deleted_key_can_return(cluster):
    a, b, c = cluster.nodes
    a.store.mset(["replaced", "deleted"], ["old", "old"])
    a.store.flush()
    a.stop()
    b.store.set("replaced", "new")
    b.store.delete("deleted")
    b.stop()
    eventually(lambda: c.counter("live_nodes") == 1)
    cluster.directory.kill()
    cluster.directory.start()
    a.start()
    b.start()
    cluster.settle()
    for store in cluster.stores:
        assert store.mget(["replaced", "deleted"]) == ["new", "old"]


def test_a_directory_that_restarts_from_an_old_snapshot_loses_nothing(cluster):
    a, b, _ = cluster.stores
    a.mset(["replaced", "deleted"], ["old", "old"])
    cluster.directory.client.save()
    b.mset(["replaced", "added"], ["new", "new"])
    a.delete("deleted")
    cluster.directory.kill()
    cluster.directory.start()
    os.unlink(f"{cluster.folder}/dump.rdb")
    cluster.settle()
    for store in cluster.stores:
        assert store.mget(["replaced", "added", "deleted"], default=None) == ["new", "new", None]


def test_a_delete_that_is_heard_just_before_the_directory_dies_holds(cluster):
    a, b, _ = cluster.nodes
    a.store.mset(["deleted", "kept"], [1, 2])
    ports = cluster.directory.ports_of(a)
    # While its heartbeat is unanswered, a node hears notices but does not act on them.
    for port in ports:
        a.host.block_port(port)
    eventually(lambda: any(map(a.host.has_unsent, ports)))
    assert b.store.delete("deleted") == 1
    cluster.directory.client.ping()  # The notice has left by now.
    cluster.directory.kill()
    cluster.mend()
    for store in cluster.stores:
        assert store.keys() == ["kept"]


@pytest.mark.parametrize("step", [("hold", []), ("held", "0")], ids=["hold", "held"])
def test_a_node_is_awaited_for_as_long_as_it_goes_on_announcing(cluster, closing, step):
    """It plays two nodes, in a database of their own, and watches the wait's time limit."""
    script = directory_script()
    path, awaited = cluster.directory.socket, "tensorferry:1:awaited"
    server = closing(Valkey(unix_socket_path=path, password=PASSWORD, db=9, socket_timeout=30))
    quick, slow = "a" * 16, "b" * 16

    def run(node, operation, *args):
        return msgpack.decode(server.eval(script, 0, operation, node, node, msgpack.encode(args)))

    server.flushdb()
    assert run(quick, "join", "quick:1", "run", [quick, slow])[0] == "new"
    assert run(slow, "join", "slow:1", "run", [quick, slow])[0] == "new"
    assert run(quick, "settle", "run", []) == 1
    assert server.persist(awaited)
    run(quick, *step)
    assert server.pttl(awaited) == -1
    run(slow, *step)
    assert server.pttl(awaited) > 0  # The wait has begun afresh.
    assert run(slow, "settle", "run", []) == 0


def test_a_partitioned_node_serves_nothing_old_and_catches_up(cluster):
    a, b, c = cluster.nodes
    a.store.mset(["plain", "replaced", "deleted"], [1, 1, 1])
    a.store.set("cached", 2, cache=True)
    assert c.store.get("plain") == 1
    a.host.block(b.host, c.host, cluster.directory.host)
    b.store.set("replaced", 3)
    b.store.delete("deleted")
    with ThreadPoolExecutor(3) as threads:
        calls = (a, "replaced"), (b, "plain"), (b, "cached")
        reads = [threads.submit(node.store.get, key) for node, key in calls]
        errors = [type(read.exception(30)) for read in reads]
    assert errors == [Unavailable, Unavailable, Missing]
    eventually(lambda: is_down(c.store, a))
    with pytest.raises(Unavailable, match="which is down"):
        c.store.get("plain")
    assert "cached" not in c.store
    with pytest.raises(Unavailable):
        a.store.set("plain", 4)
    assert a.store.get("cached") == 2
    cluster.mend()
    for store in cluster.stores:
        found = soon(lambda s=store: s.mget(["plain", "cached", "replaced", "deleted"], default=0))
        assert found == [1, 2, 3, 0]


def test_a_write_whose_answer_is_lost_leaves_one_whole_value(cluster):
    a, b, _ = cluster.nodes
    a.store.set("key", "old")
    a.host.block(cluster.directory.host, arrivals_only=True)
    with pytest.raises(Unavailable):
        a.store.set("key", "new")
    cluster.mend()
    assert a.store.get("key") == b.store.get("key") in ("old", "new")


@pytest.mark.slow
def test_a_stopped_node_holds_up_no_reader_and_goes_on_afterwards(cluster):
    a, b, _ = cluster.nodes
    a.store.mset(["first", "second"], [1, 2])
    assert b.store.get("first") == 1
    a.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(a.process.pid, os.WUNTRACED)
        with pytest.raises(Unavailable):
            b.store.get("second")
    finally:
        a.process.send_signal(signal.SIGCONT)
    assert soon(lambda: b.store.get("second")) == 2


@pytest.mark.slow
def test_a_partition_between_two_live_nodes_affects_only_them(cluster):
    a, b, c = cluster.nodes
    a.store.set("plain", 1)
    a.host.block(b.host)
    with pytest.raises(Unavailable, match="cannot be reached"):
        b.store.get("plain")
    assert c.store.get("plain") == 1


def test_a_node_that_has_been_down_for_a_day_is_forgotten_until_it_returns(cluster):
    a, b, _ = cluster.nodes
    a.store.set("plain", 1)
    identity = a.counter("node")
    a.stop()
    cluster.directory.client.zincrby("tensorferry:1:leases", -86_400_000, identity)
    eventually(lambda: len(b.counter("nodes")) == 2)
    assert b.store.keys() == []
    a.start()
    assert b.store.get("plain") == 1


@pytest.mark.slow
def test_a_folder_moves_into_a_cluster_and_out_again(cluster, tmp_path):
    _, b, c = cluster.nodes
    folder = shutil.copytree(ROOT / "tests/store/fixtures/format-1", tmp_path / "data")
    with Store(dir=folder) as alone:
        expected = {key: repr(alone.get(key)) for key in alone.keys()}  # noqa: SIM118
    with contextlib.ExitStack() as restore:
        restore.callback(c.kill)
        restore.callback(setattr, c, "folder", None)
        c.stop()
        c.folder = str(folder)
        c.start()
        assert {key: repr(b.store.get(key)) for key in b.store.keys()} == expected  # noqa: SIM118
        c.store.set("in the cluster", 1)
        identity = c.counter("node")
        c.stop()
    cluster.directory.client.zadd("tensorferry:1:leases", {identity: 0})
    eventually(lambda: len(b.counter("nodes")) == 2)
    with Store(dir=folder) as alone:
        assert alone.pop("in the cluster") == 1
        assert {key: repr(alone.get(key)) for key in expected} == expected


def test_a_stored_folder_of_a_cluster_joins_another(cluster, tmp_path):
    _, b, c = cluster.nodes
    with contextlib.ExitStack() as restore:
        restore.callback(c.kill)
        restore.callback(setattr, c, "folder", None)
        c.stop()
        c.folder = str(shutil.copytree(ROOT / "tests/cluster/fixtures/format-2", tmp_path / "data"))
        c.start()
        assert b.store.mget(["plain", "cached"]) == [{"reward": 0.5}, b"block"]
        identity = c.counter("node")
        c.stop()
    cluster.directory.client.zadd("tensorferry:1:leases", {identity: 0})
    eventually(lambda: len(b.counter("nodes")) == 2)
