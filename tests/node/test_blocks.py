"""The order of eviction, without a node."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import traffic
from benchmarks.eviction import lru_hits, uses
from tensorferry.node.eviction import Blocks, history


class Cache:
    """Drives `Blocks` as a node with room for so many would."""

    def __init__(self, room, **options):
        self.blocks, self.room, self.times = Blocks(**options), room, itertools.count(1)

    def use(self, keys, step, written=()):
        chain = [key if key in self.blocks or key in written else None for key in reversed(keys)]
        self.blocks.use(chain, next(self.times), step, has_head=True)

    def load(self, keys):
        found = list(itertools.takewhile(self.blocks.__contains__, keys))
        self.use(found, "load")
        return len(found)

    def save(self, keys, first=0):
        self.use(keys, "saving")
        if absent := {key for key in keys[first:] if key not in self.blocks}:
            if (excess := len(self.blocks) + len(absent) - self.room) > 0:
                self.evict(excess)
            self.use(keys, "saved", absent)

    def evict(self, count):
        victims = list(itertools.islice(self.blocks.in_order(), count))
        return victims + self.blocks.evict(victims)


def gain(prompts, room, *, decode=0, loads=True):
    cache, hits = Cache(room), 0
    for prompt, is_new in uses(prompts, decode):
        keys = list(map(str, prompt))
        found = len(list(itertools.takewhile(cache.blocks.__contains__, keys)))
        hits += is_new * found
        if is_new and loads:
            cache.load(keys)
        cache.save(keys, found if is_new else len(keys))
    return hits / lru_hits(prompts, room, decode)


@pytest.mark.parametrize("engine", [{}, {"decode": 40}, {"loads": False}], ids=str)
def test_chats_beat_lru_however_an_engine_uses_its_chains(engine):
    assert gain(traffic.chats(4000, seed=2), 1500, **engine) > 1.2


@pytest.mark.parametrize("room", [500, 2000])
@pytest.mark.parametrize("kind", [traffic.recency, traffic.shifting, traffic.twice])
def test_traffic_where_reuse_predicts_nothing_does_not_lose_to_lru(kind, room):
    assert gain(kind(3000, seed=2), room) >= 0.998


paths = st.text("ab", min_size=1, max_size=6)
actions = st.tuples(
    st.sampled_from(["save", "save", "load", "delete", "evict"]), paths, st.integers(0, 3)
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(actions, min_size=10, max_size=60))
def test_no_block_lacks_its_parent_after_an_eviction(script):
    cache = Cache(room=1000)
    for action, path, number in script:
        keys = [path[: n + 1] for n in range(len(path))]
        if action == "save":
            cache.save(keys, number)
        elif action == "load":
            cache.load(keys)
        elif action == "delete":
            cache.blocks.forget([path[: number + 1]])
        else:  # A pin, or a child that is not on the disk, makes a node pass over some blocks.
            cache.blocks.evict(list(cache.blocks.in_order())[number : number + 1])
            assert all(key[:-1] in cache.blocks for key in cache.blocks.in_order() if key[1:])


def test_a_parent_comes_after_its_children_at_every_level():
    cache = Cache(room=1000)
    for prompt in traffic.chats(2000, seed=2):
        keys = list(map(str, prompt))
        cache.save(keys, cache.load(keys))
    while cache.blocks:
        assert len(cache.evict(1)) == 1


def test_a_window_outlasts_the_earlier_one_that_it_overlaps():
    cache = Cache(room=10)
    cache.save([*"abcd"])
    cache.save([*"cdef"])
    assert [cache.evict(1) for _ in range(6)] == [[key] for key in "bafedc"]


def test_in_a_cluster_a_block_stays_without_a_parent_on_this_node():
    cache = Cache(room=10, clustered=True)
    cache.save(["x"])
    cache.save([*"abc"], first=1)
    assert cache.evict(1) == ["x"]


@pytest.mark.parametrize(("limit", "remembered"), [(1 << 21, 600), (250, 250)])
def test_remembered_keys_are_bounded(monkeypatch, limit, remembered):
    monkeypatch.setattr(history, "MAX_KEYS", limit)
    cache = Cache(room=100)
    for number in range(2000):
        cache.save([str(number)])
    assert len(cache.blocks.history) == remembered
