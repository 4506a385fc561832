"""Every call, from any node of a cluster that is whole."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import prometheus_client
import pytest

from tensorferry import KVBuffer, KVLayout, Missing, PagedCache, PrefixCache, Store, StoreFull
from tensorferry.cli.metrics import _StatsCollector
from tests.cluster.rig import Cluster
from tests.kv.hybrids import HALVES, Engine
from tests.net import certificates
from tests.support import eventually, random_bits, run_cli


def test_values_set_on_one_node_are_read_on_the_others(cluster):
    a, b, c = cluster.stores
    big, odd = random_bits((3, 1 << 20), "u1"), "we*ird [key]\n\0 é"
    a.mset(["big", odd], [big, {"n": (1, None)}])
    with b.mcreate(["made"], [((2, 3), "float32")]) as [made]:
        made[:] = 7
    with Store(cluster.nodes[2].socket, transport="tcp") as remote:
        for store in (a, b, c, remote):
            found = store.mget(["big", "absent", odd, "made", "big"], default=0)
            assert np.array_equal(found[0], big)
            assert np.array_equal(found[4], big)
            assert found[1:3] == [0, {"n": (1, None)}]
            assert found[3].tolist() == [[7] * 3] * 2
            assert store.keys() == ["big", "made", odd]
            assert store.keys("we*ird [") == [odd]
            assert store.keys("*") == []
            assert "made" in store
            assert "absent" not in store
    with pytest.raises(Missing, match="absent"):
        c.mget(["big", "absent"])
    assert c.mget([]) == []


def test_no_node_serves_the_older_value_after_a_set_or_a_delete(cluster):
    for turn in range(30):
        cluster.stores[turn % 3].set("key", turn)
        assert [store.get("key") for store in cluster.stores] == [turn] * 3
        if turn % 4 == 0:
            assert cluster.stores[turn // 4 % 3].delete("key", "absent") == 1
            assert [store.mget(["key"], default=None) for store in cluster.stores] == [[None]] * 3


def test_a_remote_value_is_fetched_once_for_a_host_and_not_through_the_directory(cluster):
    a, b, _ = cluster.nodes
    value = random_bits((8 << 20,), "u1")
    fetches, traffic = (
        b.counter("fetches"),
        cluster.directory.client.info()["total_net_input_bytes"],
    )
    a.store.set("weights", value)
    with ThreadPoolExecutor(6) as threads:
        found = list(threads.map(b.store.get, ["weights"] * 12))
    assert all(np.array_equal(each, value) for each in found)
    assert b.counter("fetches") == fetches + 1
    metrics = prometheus_client.generate_latest(_StatsCollector(b.store.stats)).decode()
    assert f"tensorferry_cluster_fetches_total {fetches + 1}.0" in metrics
    assert cluster.directory.client.info()["total_net_input_bytes"] - traffic < 1 << 20


def test_a_batch_takes_one_round_trip_whatever_its_size(cluster):
    a, b, _ = cluster.nodes

    def trips(node, call):
        before = node.counter("round_trips")
        call()
        return node.counter("round_trips") - before - 1  # Asking for the figure takes one.

    for count in (1, 3000):
        keys = [f"{count}-{n}" for n in range(count)]
        assert trips(a, lambda keys=keys: a.store.mset(keys, keys)) == 1
        assert trips(b, lambda keys=keys: b.store.mget(keys)) == 1
        assert b.store.mget(keys) == keys
        assert trips(b, lambda keys=keys: b.store.delete(*keys)) == 1


def test_space_returns_on_every_node_and_in_the_directory(cluster):
    a, b, c = cluster.stores
    value = np.ones(1 << 20, "u1")
    a.mset(["replaced", "deleted", "popped"], [value] * 3)
    a.set("cached", value, cache=True)
    b.mget(["replaced", "deleted", "cached"])
    c.set("replaced", value, ttl=0.2)
    c.delete("deleted", "cached")
    b.pop("popped")
    eventually(lambda: all(store.stats()["used"] == 0 for store in cluster.stores))
    directory = cluster.directory.client
    eventually(lambda: not directory.keys("*:entries") + directory.keys("*:held:*"))
    assert a.keys() == []


def test_a_wait_ends_with_a_set_on_another_node(cluster):
    a, b, c = cluster.stores
    with pytest.raises(Missing):
        b.get("late", timeout=0.05)

    async def wait():
        calls = b.aio.mget(["late", "later"], timeout=30), c.aio.pop("mail", timeout=30)
        waits = asyncio.gather(*calls)
        for store, key in ((a, "later"), (c, "late"), (a, "mail")):
            await asyncio.sleep(0.02)
            await store.aio.set(key, key)
        return await waits

    assert asyncio.run(wait()) == [["late", "later"], "mail"]


def test_pop_has_one_winner(cluster):
    keys = [f"prize-{n}" for n in range(60)]
    cluster.stores[0].mset(keys[:40], keys[:40])
    cluster.stores[1].mset(keys[40:], keys[40:], cache=True)

    def grab(store):
        won = []
        for key in keys:
            try:
                won.append(store.pop(key))
            except Missing:
                continue
        return won

    with ThreadPoolExecutor(6) as threads:
        won = [key for some in threads.map(grab, cluster.stores * 2) for key in some]
    assert sorted(won) == sorted(keys)


def test_racing_writers_leave_whole_batches(cluster):
    keys = ["left", "right"]

    def race(number):
        store = cluster.stores[number]
        for turn in range(40):
            store.mset(keys, [np.full(20_000, 3 * turn + number)] * 2)
            assert len(np.unique(store.mget(keys))) == 1

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(race, range(3)))
    assert len(np.unique([store.mget(keys) for store in cluster.stores])) == 1


def test_a_writer_in_a_loop_starves_no_reader(cluster):
    a, b, _ = cluster.stores
    a.set("step", 0)
    over = threading.Event()

    def write():
        for step in range(1, 1_000_000):
            a.set("step", step)
            if over.is_set():
                break

    with ThreadPoolExecutor(1) as threads:
        writer = threads.submit(write)
        try:
            steps = [b.get("step") for _ in range(100)]
        finally:
            over.set()
        writer.result(30)
    assert steps == sorted(steps)


def test_a_full_node_still_reads_and_spilled_values_are_still_served(cluster):
    a, b, c = cluster.stores
    values = [random_bits((10 << 20,), "u1", seed) for seed in range(4)]
    keys = [f"spilled-{n}" for n in range(4)]
    for key, value in zip(keys, values, strict=True):
        a.set(key, value)
    c.set("ballast", np.ones(28 << 20, "u1"))
    with pytest.raises(StoreFull):
        c.set(keys[0], values[1])
    for store in (b, c):
        assert all(map(np.array_equal, store.mget(keys), values))
        assert all(map(np.array_equal, map(store.get, keys), values))


def test_an_evicted_cache_value_is_a_hit_while_any_node_has_it(cluster):
    a, b, c = cluster.stores
    value = random_bits((1 << 20,), "u1")
    c.mset(["copied", "lone"], [value] * 2, cache=True)
    b.get("copied")
    assert "lone" in b  # The directory hears of the copy ahead of this question.
    for n in range(4):
        c.set(f"later-{n}", np.ones(10 << 20, "u1"), cache=True)
    eventually(lambda: "lone" not in a and "copied" in a)
    assert np.array_equal(a.get("copied"), value)


def test_a_full_directory_refuses_writes_and_can_be_emptied(cluster):
    a, b, _ = cluster.stores
    a.set("kept", 1)
    cluster.directory.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(StoreFull, match="maxmemory"):
            a.set("kept", 2)
        with pytest.raises(Missing):
            b.get("absent", timeout=0.1)
        assert b.pop("kept") == 1
    finally:
        cluster.directory.client.config_set("maxmemory", 0)


@pytest.mark.slow
def test_values_go_between_nodes_under_tls(shared, tmp_path, monkeypatch, closing):
    certificates.use(monkeypatch, *certificates.make(tmp_path, "node"))
    a, b = closing(contextlib.closing(Cluster(2, disks=0))).nodes
    value = random_bits((6 << 20,), "u1")
    a.store.set("secret", value)
    assert np.array_equal(b.store.get("secret"), value)
    certificates.use(monkeypatch)
    assert "TLS" in run_cli("ls", a.address, prefix=b.host.enter).stderr


def test_kv_buffer_hands_over_between_nodes(cluster):
    a, b, c = map(KVBuffer, cluster.stores)
    key = random_bits((2, 3, 4, 8), "u2")
    a.insert([5, 6, 7], None, key, key + 1, np.ones(3), "request")
    found = b.drop_select([5, 6, 7], None, "request", timeout=10)
    assert np.array_equal(found[1], key + 1)
    with pytest.raises(Missing):
        c.drop_select([5, 6, 7], None, "request")


def test_a_prefix_saved_on_one_node_is_a_hit_on_all(cluster):
    layout, tokens = KVLayout(2, 2, 64, 16, "uint8"), list(range(70))
    caches = [PagedCache.allocate(layout, blocks=8) for _ in cluster.stores]
    first, *others = (
        PrefixCache(store, cache, model="m")
        for store, cache in zip(cluster.stores, caches, strict=True)
    )
    for seed, tensor in enumerate([*caches[0].keys, *caches[0].values]):
        tensor[:] = random_bits(tensor.shape, "u1", seed)
    assert first.save(tokens, [0, 1, 2, 3]) == 64
    for prefixes in others:
        assert prefixes.match(tokens) == 64
        assert prefixes.save(tokens, [0, 1, 2, 3]) == 0
        assert prefixes.load(tokens, [7, 6, 5, 4]) == 64
        for layer in range(2):
            assert np.array_equal(prefixes.cache.keys[layer][:3:-1], caches[0].keys[layer][:4])
            assert np.array_equal(prefixes.cache.values[layer][:3:-1], caches[0].values[layer][:4])
    assert others[0].clear() == 4
    eventually(lambda: first.match(tokens) == 0)


def test_groups_saved_in_stages_on_one_node_load_whole_on_another(cluster):
    Engine(cluster.stores[0], tp=2, stages=HALVES).save(12)
    reader = Engine(cluster.stores[2], tp=2)
    assert reader.load(reader.match()) == 12


@pytest.mark.slow
def test_a_wait_outlasts_its_watch(cluster):
    a, b, _ = cluster.stores
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(b.get, "late", timeout=60)
        time.sleep(17)
        a.set("late", 1)
        assert waiting.result(30) == 1
