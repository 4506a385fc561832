"""Which prefix blocks a real node keeps."""

import tempfile
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import traffic
from benchmarks.eviction import replay
from tensorferry import Store
from tensorferry.store import chains
from tensorferry.store.client import run_on

BLOCK_BYTES = 40_000


def save(store, keys, first=0, nbytes=BLOCK_BYTES):
    return run_on(store, chains.save, keys, first, chains.Form.of(b"", nbytes), lambda *_: None)


def load(store, keys):
    return run_on(store, chains.load, keys, 0, chains.Form.of(b"", BLOCK_BYTES), lambda *_: None)


def with_room(blocks, folder=None):
    nbytes = blocks * (BLOCK_BYTES + 1000)
    if folder:
        return Store(capacity=nbytes // 2, dir=folder, disk_capacity=nbytes)
    return Store(capacity=nbytes)


@pytest.fixture(params=["memory", "disk"])
def store(request, closing, tmp_path):
    return closing(with_room(20, tmp_path if request.param == "disk" else None))


def test_chats_beat_lru():
    result = replay(traffic.chats(2000, seed=2), 1000)
    assert result.hits > 1.2 * result.lru_hits


def test_recency_traffic_does_not_lose_to_lru():
    result = replay(traffic.recency(1000, seed=2), 1000)
    assert result.hits >= result.lru_hits


@pytest.mark.parametrize("disk", [False, True])
@settings(max_examples=4, derandomize=True, deadline=None, phases=["generate"])
@given(st.randoms(use_true_random=True))
def test_no_stored_block_lacks_its_parent(disk, chance):
    with tempfile.TemporaryDirectory() as folder, with_room(20, disk and folder) as store:
        held = deque(maxlen=3)  # Pinned blocks, which eviction passes over.
        for _ in range(50):
            path = "".join(chance.choices("abc", k=chance.randint(1, 4)))
            keys = [path[: n + 1] for n in range(len(path))]
            save(store, keys, load(store, keys) if chance.random() < 0.5 else 0)
            if chance.random() < 0.1:
                held.append(store.mget([path], default=None))
            if chance.random() < 0.1:
                store.flush()
            stored = {"", *store.keys()}
            assert all(key[:-1] in stored for key in stored)


def test_blocks_saved_without_their_parent_go_at_the_next_eviction(store):
    save(store, ["old"])
    assert save(store, [*"abc"], first=1) == 2
    for number in range(100):
        save(store, [str(number)])
        if "old" not in store:
            break
    assert not {*"bc", "old"} & {*store.keys()}


def test_blocks_and_other_cache_values_go_by_age(store):
    names = [f"{number:02}" for number in range(60)]
    for number, name in enumerate(names):
        if number % 3:
            save(store, [name])
        else:
            store.set(name, np.zeros(BLOCK_BYTES, np.uint8), cache=True)
    kept = store.keys()
    assert 18 <= len(kept) <= 30
    assert kept == names[-len(kept) :]


def test_a_plain_value_under_a_blocks_key_is_never_evicted(store):
    save(store, [*"abc"])
    store.set("b", 1)
    store.set("y", 2)
    save(store, [*"xy"])
    for number in range(60):
        save(store, [str(number)])
    assert store.mget([*"abcxy"], default=None) == [None, 1, None, None, 2]


def test_a_chain_of_several_requests_is_one_chain(closing):
    store, keys = closing(Store(capacity="4MiB")), list(map(str, range(9000)))
    save(store, keys, nbytes=1)
    store.delete("0")
    store.set("large", bytes(3 << 20))
    assert store.keys() == ["large"]
