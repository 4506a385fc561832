"""The prefix cache of groups, windows, states and pipeline stages."""

import contextlib
import dataclasses
import math
import random

import pytest

from tensorferry import PrefixCache, StateLayout, StateTensor, Store
from tensorferry.kv.prefix import block_keys, guarded
from tests.kv import hybrids
from tests.kv.hybrids import (
    FULL,
    HALVES,
    HYBRID,
    MAX_TOKENS,
    STATE,
    TOKENS,
    WINDOW,
    Engine,
    first_token,
    is_state,
)


@pytest.fixture(scope="module")
def node():
    with Store(capacity="64MiB") as store:
        yield store


@pytest.fixture
def store(node):
    node.delete(*node.keys())
    return node


def can_continue(layout, saved, end):
    """After `end` tokens, from what was saved after each of the `saved` lengths."""
    if is_state(layout):
        return end == 0 or end in saved
    size, first = layout.block_size, first_token(layout, end)

    def has(block):
        """Whole, or from the very token at which this window begins."""
        begins = [first_token(layout, length) for length in saved if length >= (block + 1) * size]
        return any(begin <= block * size or begin == first for begin in begins)

    return all(map(has, range(first // size, end // size)))


def is_stored(layout, saved, end):
    """`saved` has the lengths of each stage. One stage must have all that a layer needs."""
    stages = [stage for stage, lengths in saved.items() if can_continue(layout, lengths, end)]
    return can_continue(layout, [], end) or set().union(*stages) == set(range(layout.layers))


def save_and_load(store, seed, memory):
    draw = random.Random(seed)
    model, tp = hybrids.random_model(draw), draw.choice([1, 2, 4])
    step = math.lcm(*(layout.block_size for layout in model.values()))
    ends, saved = range(0, MAX_TOKENS + 1, step), {name: {} for name in model}
    for end in draw.choices(ends[1:], k=3):
        groups = [name for name in model if draw.random() < 0.9] or list(model)
        writer = hybrids.random_worker(model, draw, memory, tp)
        Engine(store, writer).save(end, groups)
        for group in writer.groups:
            if group.name in groups:
                saved[group.name].setdefault(group.layers, []).append(end)
    for length in MAX_TOKENS, draw.randint(0, MAX_TOKENS):
        reader = Engine(store, hybrids.random_worker(model, draw, memory, tp))
        possible = (n for n in ends if all(is_stored(model[g], saved[g], n) for g in model))
        longest = max(end for end in possible if end <= length)
        assert reader.match(length) == reader.ranks[-1].match(TOKENS[:length]) == longest
        assert reader.load(longest, hybrids.random_start(model, draw, longest)) == longest
    reader.scheduler.clear()
    assert store.keys() == []


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 120), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize(
    ("transport", "memory"),
    [
        ("shm", "host"),
        ("tcp", "host"),
        ("shm", "mirror"),
        pytest.param("shm", "gpu", marks=pytest.mark.slow),
    ],
)
def test_any_worker_loads_the_longest_prefix_that_others_saved(
    request, store, closing, transport, memory, seeds
):
    if memory == "gpu":
        request.getfixturevalue("double_gpu")
    client = closing(Store(store.address, transport=transport))
    for seed in seeds:
        save_and_load(client, f"{transport} {memory} {seed}", memory)


def test_match_waits_for_every_rank_of_every_stage(store):
    engine = Engine(store, tp=2, stages=HALVES)
    engine.worker.compute(8)
    for rank in engine.ranks:
        assert engine.match() == 0
        assert rank.save(TOKENS[:8], engine.worker.tables(8)) == 8
    assert engine.match() == 8
    assert Engine(store).match() == 0  # Its rank has other heads.


def test_a_window_is_found_under_another_split_than_a_longer_one(store):
    Engine(store).save(24, ["full", "window"])
    Engine(store, stages=[{"window": range(1)}, {"window": range(1, 2)}]).save(8)
    assert Engine(store).match() == 8


def test_a_block_in_which_a_window_began_is_not_served_whole(store):
    model = {"g": WINDOW}
    Engine(store, model=model).save(8)  # It has tokens 2 to 7.
    assert [Engine(store, model=model).match(end) for end in (4, 8)] == [0, 8]
    assert Engine(store, model=model).load(4) == 0


def test_a_whole_block_serves_a_window_that_begins_in_it(store):
    engine = Engine(store, model={"g": WINDOW})
    assert [engine.save(end) for end in (4, 8, 16)] == [[4], [4], [8]]
    assert Engine(store, model={"g": WINDOW}).match(12) == 8  # Block 2 is there from token 10.
    engine.save(12)
    store.delete(*(key for key in store.keys("prefix/") if "+" in key))
    assert Engine(store, model={"g": WINDOW}).load(12) == 12


def test_a_load_that_stops_early_writes_no_block_before_the_window(store):
    Engine(store, model={"g": WINDOW}).save(8)
    reader = Engine(store, model={"g": WINDOW})
    assert reader.ranks[0].load(TOKENS[:12], {"g": [7, 1, 2]}) == 0  # Block 7 is another's by now.
    reader.worker.check(0, 0)


@pytest.mark.parametrize("layout", [WINDOW, STATE], ids=["window", "state"])
def test_what_follows_part_of_a_block_is_not_stored(store, layout):
    with pytest.raises(ValueError, match="Pass the first 8 tokens"):
        Engine(store, model={"g": layout}).save(10)
    assert store.keys() == []


def test_a_state_serves_only_its_own_length(store):
    Engine(store).save(8)
    Engine(store).save(16, ["full", "window"])
    assert [Engine(store).match(end) for end in (7, 8, 16)] == [0, 8, 8]
    assert Engine(store, model={"state": STATE}).load(4) == 0


def test_ranks_that_hold_other_parts_of_a_state_do_not_share_it(store):
    segments = [(1, 4), (4, 1), (1, 2)]  # Half of the second is as long as the third.
    model = {"g": StateLayout(1, {"s": StateTensor((10,), "int8", segments=segments)})}
    for tp in 1, 2:
        assert Engine(store, model=model, tp=tp).save(3) == [1] * tp
        assert Engine(store, model=model, tp=tp).load(3) == 3


def test_any_one_eviction_after_match_gives_a_right_prefix(store):
    Engine(store, stages=HALVES).save(12)
    for key in store.keys("prefix/"):
        value, reader = store.pop(key), Engine(store)
        assert reader.load(12) == reader.match() == 0
        store.set(key, value, cache=True)
    assert Engine(store).load(12) == 12


class Evicting(contextlib.nullcontext):
    """Deletes some keys once the first copy of a load has begun."""

    def __init__(self, store, keys):
        self.store, self.keys = store, keys

    def __enter__(self):
        self.store.delete(*self.keys)


@pytest.mark.parametrize("memory", ["host", "mirror"])
def test_any_one_eviction_during_a_load_gives_a_right_prefix(store, closing, memory):
    stages = [{name: range(1) for name in HYBRID}]
    stages += [{name: range(1, layout.layers) for name, layout in HYBRID.items()}]
    writer, other, counts = Engine(store, stages=stages), closing(Store(store.address)), set()
    writer.save(4)
    earlier = set(store.keys())
    writer.save(8)
    for key in set(store.keys()) - earlier:
        writer.save(8)
        reader = Engine(store, memory=memory)
        reader.worker.compute(4)
        tables = reader.worker.tables(8) | {"state": reader.worker.tables(4)["state"]}
        prefixes = guarded(reader.ranks[0], Evicting(other, [key]))
        counts.add(count := prefixes.load(TOKENS[:8], tables, start=4))
        for group in reader.worker.groups:
            assert group.has(tables[group.name], count)
    assert counts == {0, 4, 8}  # 0 where half of the state had been replaced.


def test_loads_keep_a_stages_marker_from_eviction(closing):
    store = closing(Store(capacity="1MiB"))
    engine = Engine(store, model={"g": FULL}, stages=[{"g": range(1)}, {"g": range(1, 3)}])
    engine.save(8)
    for filler in range(40):
        store.set(str(filler), bytes(100_000), cache=True)
        assert [rank.load(TOKENS[:8], engine.worker.tables(8)) for rank in engine.ranks] == [8, 8]
    assert engine.match() == 8


def test_groups_survive_a_restart(tmp_path):
    with Store(dir=tmp_path) as store:
        Engine(store, tp=2, stages=HALVES).save(12)
    with Store(dir=tmp_path) as store:
        reader = Engine(store, tp=2)
        assert reader.load(reader.match()) == 12


def test_clear_counts_blocks_and_states_and_leaves_other_models(store):
    engine = Engine(store, stages=HALVES)
    engine.save(8)
    assert PrefixCache(store, HYBRID, model="other").clear() == 0
    assert engine.ranks[0].clear() == 2 * 2 + 2 + 1
    assert store.keys() == []


def test_block_keys_are_those_of_each_steps_last_block(store):
    model = {"full": dataclasses.replace(FULL, block_size=2), "state": STATE}
    engine = Engine(store, model=model)
    engine.ranks[0].save(None, {"full": [0, 1, 2, 3]}, hashes=["a", "b"])
    keys = block_keys(engine.ranks[0], "full", ["a", "b"])
    assert sorted(keys) == sorted(key for key in store.keys("prefix/") if ".1/" in key)
    assert len(keys) == 2
