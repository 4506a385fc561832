import concurrent.futures

import pytest

from tensorferry import Missing, Unavailable, WeightSync
from tensorferry.store.locks import Locks
from tensorferry.weights import distribution
from tests.cluster.rig import soon
from tests.store.test_locks import check_locks
from tests.support import eventually
from tests.weights.models import (
    blank,
    contents,
    loads_right,
    model,
    nbytes,
    publish,
    tensor_parallel,
)

SIZE = {"width": 400}
BYTES = nbytes(model(0, **SIZE))  # 4.5 MB.


@pytest.fixture
def syncs(cluster):
    return [WeightSync(store, "policy") for store in cluster.stores]


def fetched(node):
    return node.counter("fetched_bytes") / BYTES


def test_a_host_fetches_only_its_ranks_slices_and_only_once(cluster, syncs):
    for rank in 0, 1:
        publish(syncs[rank], 1, only=[rank], **SIZE)
    engine = cluster.nodes[2]
    before = fetched(engine)
    for ranks, share in ([0], 1 / 4), ([0, 3], 1 / 2), (range(4), 1):
        for rank in ranks:
            assert loads_right(syncs[2].open(), rank, 4, **SIZE)
        assert fetched(engine) - before == pytest.approx(share, abs=0.01)
    assert loads_right(syncs[0].open(), 1, 3, **SIZE)
    assert contents(dict(syncs[1].open())) == contents(model(1, **SIZE))


def test_engines_have_each_others_slices_and_need_no_trainer(cluster, syncs):
    publish(syncs[0], 1, **SIZE)
    trainer, before = cluster.nodes[0], cluster.nodes[0].store.stats()["read_bytes"]
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert all(threads.map(lambda sync: loads_right(sync.open(), **SIZE), syncs[1:]))
    assert (trainer.store.stats()["read_bytes"] - before) / BYTES == pytest.approx(1, abs=0.02)


def test_after_a_fetch_the_copy_needs_no_other_host(cluster, syncs):
    publish(syncs[0], 1, **SIZE)
    expected = tensor_parallel(model(1, **SIZE), 1, 2)
    outs, engine = blank(expected), cluster.nodes[2]
    with syncs[2].open() as slices, syncs[2].open() as whole:
        slices.fetch(outs)
        whole.fetch()
        assert contents(outs) == contents(blank(expected))
        engine.host.block(cluster.nodes[0].host, cluster.directory.host)
        slices.copy_to(outs)
        assert loads_right(whole, 2, 3, **SIZE)
        engine.host.unblock()
    assert contents(outs) == contents(expected)


def test_an_open_version_outlasts_newer_ones_and_the_directorys_restart(cluster, syncs):
    publish(syncs[0], 1, **SIZE)
    with syncs[2].open() as weights:
        cluster.directory.kill()
        cluster.mend()
        for version in 2, 3:
            publish(syncs[1], version)
        assert syncs[0].versions() == [2, 3]
        assert loads_right(weights, **SIZE)
    eventually(lambda: sum(store.stats()["used"] for store in cluster.stores) < BYTES / 10)
    assert not list(cluster.directory.client.scan_iter("*:shared:*"))


def test_a_wait_ends_on_every_host(syncs):
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        waits = [threads.submit(sync.open, after=0, timeout=30) for sync in syncs[1:]]
        publish(syncs[0], 1)
        assert all(loads_right(wait.result(30)) for wait in waits)


def test_a_version_that_has_lost_a_part_is_not_listed_and_can_be_mended(cluster, syncs):
    publish(syncs[0], 1)
    for rank in 1, 0:
        publish(syncs[rank], 2, only=[rank])
    cluster.stores[0].flush()
    cluster.nodes[1].kill()
    with pytest.raises(Unavailable):
        loads_right(syncs[2].open())
    cluster.mend()
    assert (syncs[2].versions(), syncs[2].open().version) == ([1], 1)
    with pytest.raises(Missing):
        syncs[2].open(2)
    soon(lambda: publish(syncs[1], 2, only=[1]))
    assert loads_right(syncs[2].open(2))


def test_a_stopped_readers_lock_is_passed_over(cluster, syncs, monkeypatch):
    publish(syncs[0], 1)
    assert loads_right(syncs[1].open())
    keys = cluster.stores[1].keys(".weights/policy/slices/")
    cluster.stores[1].delete(*keys)
    monkeypatch.setattr(distribution, "_STALL_SECONDS", 0.1)
    with Locks(cluster.stores[1]._own.get()) as locks:
        assert len(locks.take(keys).places) == len(keys) > 0
        assert loads_right(syncs[2].open())


def test_a_host_with_no_room_for_slices_still_loads(cluster, syncs):
    publish(syncs[0], 1, **SIZE)
    cluster.stores[2].set("ballast", bytes((32 << 20) - BYTES // 4))
    assert loads_right(syncs[2].open(), **SIZE)


def test_locks_hold_across_nodes_and_end_with_their_node(cluster):
    check_locks(*cluster.stores[:2])
    with Locks(cluster.stores[2]._own.get()) as lost, Locks(cluster.stores[0]._own.get()) as locks:
        assert lost.take_one("a", timeout=10)
        cluster.nodes[2].kill()
        cluster.mend()
        assert locks.take_one("a")
