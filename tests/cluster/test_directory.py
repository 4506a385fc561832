"""The directory's server: its URL and certificate, its replicas, and its memory."""

import contextlib
import os

import pytest

from tensorferry import StoreFull, Unavailable
from tensorferry.node.cluster.directory import Server
from tensorferry.store.client import run_on
from tensorferry.store.maintenance import drain_state
from tests.cluster.loopback import NODE, LocalDirectory, LocalNode, connected
from tests.cluster.rig import PASSWORD, SERVER, soon
from tests.net import certificates
from tests.support import eventually, resume, stop

pytestmark = pytest.mark.skipif(
    not SERVER and not os.environ.get("CI"),
    reason="needs valkey-server or redis-server: run tools/install-directory",
)


@pytest.fixture
def primary(closing):
    return closing(LocalDirectory())


@pytest.fixture
def other(closing):
    return closing(LocalDirectory())


@pytest.fixture
def start_node(closing, primary):
    def start(folder=None):
        node = closing(contextlib.closing(LocalNode(primary.url, folder)))
        node.start()
        return node

    return start


def join(url):
    """Whether the directory takes a node for "known", or for "new" and so in need of its keys."""
    with connected(url) as directory:
        state, _ = directory.ask("join", "127.0.0.1:1", directory.run, [])
        directory.ask("settle", directory.run, [])
    return state


def fork_from(primary, other):
    """`other` has what the primary has now, and nothing later."""
    other.follow(primary)
    other.promote()


def fail_back(primary, other):
    primary.follow(other)
    primary.promote()


@pytest.mark.parametrize(
    "meanwhile",
    ["connected", *(pytest.param(how, marks=pytest.mark.slow) for how in ("disconnected", "down"))],
)
def test_writes_that_a_demoted_directory_lost_are_kept(
    primary, other, start_node, tmp_path, meanwhile
):
    node = start_node(tmp_path)
    node.store.mset(["kept", "replaced", "deleted"], ["old"] * 3)
    fork_from(primary, other)
    node.store.mset(["replaced", "added"], ["new"] * 2)
    node.store.delete("deleted")
    node.stop() if meanwhile == "down" else stop(node)
    fail_back(primary, other)
    if meanwhile == "disconnected":
        primary.client.client_kill_filter(_type="normal")
    node.start() if meanwhile == "down" else resume(node)
    keys = ["kept", "replaced", "added", "deleted"]
    assert soon(lambda: node.store.mget(keys, default=None)) == ["old", "new", "new", None]


@pytest.mark.slow
def test_another_node_never_reads_what_a_demoted_directory_went_back_to(primary, other, start_node):
    writer, reader = start_node(), start_node()
    reader.store.set("key", "old")
    fork_from(primary, other)
    writer.store.mset(["key", "added"], ["new", "new"])
    eventually(lambda: reader.store.stats()["cluster"]["live_nodes"] == 2)
    stop(writer)
    stop(reader)
    fail_back(primary, other)
    resume(reader)
    with pytest.raises(Unavailable):
        reader.store.mget(["added"], default=None)
    resume(writer)
    assert soon(lambda: reader.store.mget(["key", "added"], default=None)) == ["new", "new"]


def test_a_replica_answers_nothing(primary, other):
    with connected(primary.url) as directory:
        directory.ask("join", "127.0.0.1:1", directory.run, [])
        fork_from(primary, other)
        primary.follow(other)
        with pytest.raises(Unavailable, match="it is a replica"):
            directory.ask("look", ["key"])


def test_a_replica_that_comes_or_goes_disturbs_no_node(primary, other):
    def history():
        return primary.client.info("replication")["master_replid"]

    join(primary.url)
    with connected(primary.url) as directory:

        def beat():
            return directory.ask("beat", "0 0 0", "")

        directory.ask("join", "127.0.0.1:1", directory.run, [])
        first = history()
        other.follow(primary)
        second = history()
        assert second != first
        other.promote()
        primary.client.config_set("repl-backlog-ttl", 1)
        eventually(lambda: beat() and history() != second)
        beat()
    assert join(primary.url) == "known"


@pytest.mark.slow
def test_a_promotion_is_noticed_after_the_server_has_forgotten_it(primary, other):
    join(primary.url)
    fork_from(primary, other)
    fail_back(primary, other)
    primary.client.config_set("repl-backlog-ttl", 1)
    eventually(lambda: not primary.client.info("replication")["repl_backlog_active"])
    primary.client.zincrby("tensorferry:1:leases", -3_600_000, NODE)  # The usual ttl.
    assert join(primary.url) == "new"


@pytest.mark.parametrize(("promoted", "state"), [(False, "known"), (True, "new")])
def test_a_directory_with_no_replication_id_on_record_is_believed_unless_promoted(
    primary, other, promoted, state
):
    join(primary.url)
    primary.client.zadd("tensorferry:1:leases", {NODE: 1})
    assert primary.client.delete("tensorferry:1:replication")
    if promoted:
        fork_from(primary, other)
        fail_back(primary, other)
    assert [join(primary.url), join(primary.url)] == [state, "known"]


def test_a_full_directory_refuses_writes_and_goes_on_with_the_rest(primary, start_node):
    store = start_node().store
    store.mset(["kept", "deleted"], [1, 2])
    primary.client.config_set("maxmemory", 1)
    with pytest.raises(StoreFull, match="maxmemory"):
        store.set("kept", 3)
    primary.client.delete("tensorferry:1:replication")  # It must be able to record that again.
    assert (store.get("kept"), store.delete("deleted")) == (1, 1)
    assert primary.client.get("tensorferry:1:joins") == b"1"


@pytest.mark.parametrize("scheme", ["valkeys", "rediss", "VALKEYS"])
def test_tls_needs_a_trusted_certificate_for_the_urls_host(closing, tmp_path, monkeypatch, scheme):
    certificate = certificates.make(tmp_path, "localhost")
    port = closing(LocalDirectory(certificate)).port
    named, unnamed = (f"{scheme}://{host}:{port}" for host in ("localhost", "127.0.0.1"))
    with pytest.raises(Unavailable, match="certificate verify failed"):
        join(named)
    monkeypatch.setenv("HOME", str(tmp_path))
    trust = "?ssl_ca_certs=~/localhost.pem"
    assert join(named + trust) == "new"
    for more in ("", "&ssl_cert_reqs=required", "&ssl_cert_reqs=optional", "&ssl_check_hostname="):
        with pytest.raises(Unavailable, match="mismatch"):
            join(unnamed + trust + more)
    with pytest.raises(Unavailable, match=r"ssl_ca_certs, .*/absent.pem, does not exist"):
        join(f"{named}?ssl_ca_certs=~/absent.pem")
    assert join(f"{unnamed}{trust}&ssl_check_hostname=false") == "known"
    assert join(f"{unnamed}?ssl_cert_reqs=none") == "known"
    monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
    assert join(named) == "known"
    with pytest.raises(Unavailable, match="mismatch"):
        join(unnamed)


def test_a_url_may_be_padded(primary):
    assert Server(f" {primary.url}/2 \n").name == f"{primary.url}/2"
    assert join(f" {primary.url}/2 \n") == "new"
    assert list(primary.client.info("keyspace")) == ["db2"]


@pytest.mark.parametrize(
    "url",
    [
        *("", "host:6379", "valkey://host:0", "valkey://host:70000", "valkey://a,b:6379", None),
        *("valkey://a b:6379", "valkey://host/one", "valkey://host?ssl=true", b"valkey://host"),
        *(f"valkey://me:1{mark}{PASSWORD}@host" for mark in "#?/"),
    ],
    ids=repr,
)
def test_a_wrong_url_is_refused_without_its_password(url):
    with pytest.raises(ValueError, match="A directory is valkey://") as refusal:
        Server(url)
    assert PASSWORD not in str(refusal.value)


@pytest.mark.parametrize("deleted", [False, True])
def test_a_value_is_kept_whose_move_the_directory_lost(
    primary, other, start_node, tmp_path, deleted
):
    source, target = start_node(tmp_path / "source"), start_node(tmp_path / "target")
    source.store.set("key", "moved")
    fork_from(primary, other)
    run_on(source.store, drain_state, True)
    eventually(lambda: not source.store.stats()["keys"], 30)
    source.stop()
    target.stop()
    fail_back(primary, other)
    source.start()
    if deleted:
        source.store.delete("key")
    target.start()
    assert source.store.mget(["key"], default=None) == [None if deleted else "moved"]
    assert not primary.client.exists("tensorferry:1:orphans")


def test_a_keeper_that_is_yet_to_announce_does_not_make_another_one_too_many(primary):
    with connected(primary.url) as source, connected(primary.url, "b" * 16) as target:
        source.ask("join", "127.0.0.1:1", source.run, [])
        version = source.ask("write", ["key"], [1], "0", False, 0, "name", [])
        target.ask("join", "127.0.0.1:2", target.run, [])
        assert target.ask("hold", [["key", str(version), "1 0", True, False]]) == []


def test_a_drain_moves_nothing_to_a_disk_that_fails(start_node, tmp_path):
    source, target = start_node(tmp_path / "source"), start_node(tmp_path / "target")
    source.store.set("key", bytes(100_000))
    (tmp_path / "target/values").rmdir()
    run_on(source.store, drain_state, True)
    eventually(lambda: target.store.stats()["cluster"]["repaired_bytes"], 30)
    eventually(lambda: not target.store.stats()["keys"])
    assert source.store.stats()["keys"] == 1
