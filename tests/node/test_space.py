"""Capacity, eviction and pins, with clients that stop, fork and die."""

import os
import random

import numpy as np
import pytest

from tensorferry import Store, StoreFull
from tests.store.clients import MIB, Client, is_patterned, patterned
from tests.support import eventually, resume, stop, usage


def churn(store, rounds=40):
    for n in range(rounds):
        store.set(f"churn-{n % 2}", patterned(1000 + n))
    store.delete("churn-0", "churn-1")


def test_a_plain_value_is_never_dropped_and_a_batch_that_does_not_fit_sets_nothing(store):
    for n in range(60):
        store.set(str(n), patterned(n))
    with pytest.raises(StoreFull, match="are in use"):
        store.mset(["0", "x", "y", "z"], [patterned(99)] * 4)
    with pytest.raises(StoreFull, match="its capacity is 67,108,864"):
        store.set("x", np.broadcast_to(np.uint8(0), 1 << 40))
    assert len(store.keys()) == 60
    assert all(is_patterned(store.get(str(n)), n) for n in range(60))


def test_an_embedded_arena_grows_in_chunks_and_reuses_warm_space(embedded):
    store = embedded(capacity="8GiB")
    assert store.stats()["allocated"] == 0
    churn(store, 200)
    assert store.stats()["allocated"] == 32 * MIB


def test_cache_values_go_least_recently_read_first_and_a_look_up_is_no_use(embedded, transport):
    store = embedded(capacity=int(8.5 * MIB), transport=transport)
    store.set("plain", patterned(0))
    for n in range(7):
        store.set(str(n), patterned(n), cache=True)
    store.get("0")
    assert "1" in store
    for n in (7, 8):
        store.set(str(n), patterned(n), cache=True)
    assert store.keys() == [*"0345678", "plain"]
    assert store.stats()["evictions"] == 2


def test_a_held_cache_value_is_not_evicted(embedded):
    store = embedded(capacity="4MiB")
    store.set("held", patterned(1), cache=True)
    held = store.get("held")
    for n in range(20):
        store.set(str(n), patterned(n), cache=True)
    assert "held" in store
    assert is_patterned(held, 1)


def test_a_fragmented_store_still_takes_a_large_value(embedded, transport):
    store, keys = embedded(capacity="8MiB", transport=transport), list(map(str, range(120)))
    for key in keys:
        store.set(key, patterned(int(key), 64 << 10))
    held = store.get("1")
    store.delete(*keys[::2])
    store.set("large", patterned(7, 4 * MIB))
    assert all(is_patterned(store.get(key), int(key)) for key in keys[1::2])
    assert is_patterned(held, 1)
    assert is_patterned(store.get("large"), 7)


def test_a_cache_of_mixed_sizes_never_fills_up(embedded):
    store, size = embedded(capacity="8MiB"), random.Random(0).randrange
    for n in range(1500):
        store.set(str(n), patterned(n, size(8, 1 << size(4, 22))), cache=True)
    assert all(is_patterned(store.get(key), int(key)) for key in store.keys())  # noqa: SIM118
    assert store.stats()["used"] > 4 * MIB


def test_a_stopped_readers_view_survives_overwrite_delete_and_refill(embedded, spawn):
    store = embedded(capacity="5MiB")
    store.set("k", patterned(1))
    reader, other = spawn(Client, store), store.get("k")
    reader.call("hold", "k")
    stop(reader)
    del other  # Another's release must not end this reader's pin.
    store.set("k", patterned(2))
    store.delete("k")
    churn(store)
    resume(reader)
    assert reader.call("holds", "k", 1)
    assert {"pid": reader.process.pid, "pins": 1, "pinned": MIB + 64} in store.stats()["clients"]
    reader.process.kill()
    eventually(lambda: store.stats()["used"] == store.stats()["pinned"] == 0)


def test_a_view_outlives_its_closed_client_and_then_frees_everything(embedded):
    store = embedded(capacity="5MiB")
    store.set("k", patterned(1))
    descriptors = usage()[0]
    with Store(store.address) as client:
        view = client.pop("k")[1:]
    churn(store)
    assert is_patterned(view, 2)
    del view
    assert usage()[0] == descriptors
    eventually(lambda: store.stats()["used"] == 0)


def test_many_pins_are_held_at_once(embedded):
    store, keys = embedded(), list(map(str, range(100_000)))
    store.mset(keys, list(np.arange(100_000)[:, None]))
    views = store.mget(keys)
    store.mset(keys, [np.array([-1])] * len(keys))
    store.mset(keys, [np.array([-2])] * len(keys))
    assert np.array_equal(np.concatenate(views), np.arange(100_000))
    assert store.stats()["pinned"] == 128 * len(keys)


def test_a_forked_childs_view_outlives_its_parent(embedded, spawn):
    store = embedded(capacity="5MiB")
    store.set("k", patterned(1))
    parent = spawn(Client, store)
    parent.call("fork_holding", "k", 1, "go")
    parent.process.kill()
    store.delete("k")
    churn(store)
    store.set("go", True)
    assert store.pop("child's verdict", timeout=10) is True
    eventually(lambda: store.stats()["used"] < 1000)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_childs_exit_leaves_its_parents_pins_and_drafts_alone(embedded):
    store = embedded(capacity="5MiB")
    store.set("k", patterned(1))
    view = store.pop("k")
    with store.mcreate(["draft"], [(4, "int8")]) as [draft]:
        draft[:] = 1
        if not (pid := os.fork()):
            try:
                del view
                draft[:] = 2
                store.close()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
    churn(store)
    assert is_patterned(view, 1)
    assert store.get("draft").tolist() == [1] * 4


def test_writers_killed_before_their_commit_leave_nothing(embedded, spawn):
    store = embedded(capacity="8MiB")
    for _ in range(4):
        writer = spawn(Client, store)
        writer.call("reserve", "k", 5 * MIB)
        writer.close()
        assert "k" not in store
    store.set("k", patterned(1, 7 * MIB))
    assert is_patterned(store.get("k"), 1)


def test_a_remote_writer_killed_in_its_upload_leaves_a_whole_value(embedded, spawn):
    store = embedded(capacity="8MiB", transport="tcp")
    for _ in range(3):
        writer = spawn(Client, store)
        writer.start("overwrite", ["k", "l"], 0, 100_000)
        store.get("k", timeout=10)
        writer.close()
        assert all(map(is_patterned, store.mget(["k", "l"])))
        eventually(lambda: store.stats()["connections"] == 1)
        store.delete("k", "l")
        assert store.stats()["used"] == 0
