import concurrent.futures
import contextlib
import signal

import pytest

from tensorferry import Unavailable
from tensorferry.node.cluster.directory import Server
from tests.cluster.conftest import require_hosts
from tests.cluster.rig import PASSWORD, Cluster, soon
from tests.cluster.sentinel import Sentinels
from tests.support import eventually


@pytest.fixture
def fleet(closing):
    require_hosts()
    cluster = closing(contextlib.closing(Cluster(directory=Sentinels)))
    eventually(cluster.directory.is_whole, 60)
    return cluster


def test_a_failover_keeps_every_write_and_delete_even_for_a_node_that_was_down(fleet):
    (a, b, c), directory = fleet.nodes, fleet.directory
    b.store.mset(["kept", "replaced", "deleted"], ["old"] * 3, copies=2)
    b.stop()
    a.store.set("replaced", "new", copies=2)
    a.store.delete("deleted")
    directory.sentinels[0].process.send_signal(signal.SIGSTOP)
    (old := directory.primary).kill()
    directory.await_successor(old)
    soon(lambda: c.store.set("added", "new", copies=2), 60)
    b.start()
    for store in fleet.stores:
        keys = ["kept", "replaced", "added", "deleted"]
        assert soon(lambda s=store, k=keys: s.mget(k, default=None)) == ["old", "new", "new", None]
    assert PASSWORD not in a.counter("directory")


@pytest.mark.slow
def test_a_primary_that_is_cut_off_acknowledges_nothing_and_loses_nothing(fleet):
    (a, b, _), directory = fleet.nodes, fleet.directory
    b.store.set("key", "old", copies=2)
    old = directory.primary
    # Its replicas and the Sentinels are on its own host, and the nodes are not.
    rule = f"type filter hook input priority 0; iif lo tcp dport {old.port} drop;"
    back = f"iif lo tcp sport {old.port} drop;"
    directory.host.run("nft", "-f", "-", lines=[f"table ip cut {{ chain c {{ {rule} {back} }}; }}"])
    with concurrent.futures.ThreadPoolExecutor(1) as thread, pytest.raises(Unavailable):
        thread.submit(a.store.set, "key", "new", copies=2).result(60)
    directory.await_successor(old)
    assert soon(lambda: b.store.get("key"), 60) in ("old", "new")


def test_a_sentinel_url_has_hosts_a_service_and_no_password_in_its_name():
    url = f"redis+sentinel://me:{PASSWORD}@a:1,[::1],b/my%20service/3?sentinel_password={PASSWORD}"
    assert Server(url).name == "redis+sentinel://a:1,[::1]:26379,b:26379/my service/3"
    for wrong in "a:1", "a:1/", "a:1,/s", "a:0/s", "a/s/one", f"me:1/{PASSWORD}@a/s", "a/s?x=1":
        with pytest.raises(ValueError, match=r"valkey\+sentinel://") as refusal:
            Server(f"valkey+sentinel://{wrong}")
        assert PASSWORD not in str(refusal.value)
