import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tensorferry import KVLayout, LayoutMismatch, PagedCache, PrefixCache, Store, StoreFull
from tests.handoff.sides import LAYOUT, Spec, model_cache, place, pool

TOKENS = list(range(100, 122))  # Five whole blocks, and two tokens.
SOURCE, DESTINATION = [7, 2, 3, 9, 0, 1], [4, 11, 1, 5, 6, 8]
BIG = KVLayout(layers=2, kv_heads=4, head_dim=256, block_size=8, dtype="float16")  # 64 KiB a block


class Rank:
    """A cache that starts full of the sentinel, and a second that says what it should hold."""

    def __init__(self, store, spec=None, rank=0, model="m", **options):
        self.spec = spec = spec or Spec()
        self.layout = dataclasses.replace(spec.layout, tp_size=spec.tp, tp_rank=rank)
        self.arrays, self.expected = (pool(spec, self.layout, False) for _ in range(2))
        tensors = {n: a[..., 0] if "scales" in n else a for n, a in self.arrays.items()}
        self.prefixes = PrefixCache(
            store, PagedCache(self.layout, **tensors), model=model, **options
        )

    def save(self, tokens=TOKENS, table=SOURCE, **options):
        computed = model_cache(self.spec, "prompt", 512)
        place(self.arrays, self.layout, computed, table, range(len(tokens)))
        return self.prefixes.save(tokens, table, **options)

    def load(self, tokens=TOKENS, table=DESTINATION, start=0, **options):
        """Also checks that exactly the tokens that it reports were written, and rightly."""
        count = self.prefixes.load(tokens, table, start=start, **options)
        computed = model_cache(self.spec, "prompt", 512)
        place(self.expected, self.layout, computed, table, range(start, count))
        for name, array in self.arrays.items():
            assert array.tobytes() == self.expected[name].tobytes()
        return count


@pytest.fixture(scope="module")
def node():
    with Store(capacity="64MiB") as store:
        yield store


@pytest.fixture(params=["shm", "tcp"])
def store(node, closing, request):
    node.delete(*node.keys())
    return closing(Store(node.address, transport=request.param))


@pytest.mark.parametrize("saved", [(0, 2, 1, 3), (0, 1, 2, 3), (3, 2, 0, 1)])
@pytest.mark.parametrize("loaded", [(0, 2, 1, 3), (1, 0, 2, 3)])
@pytest.mark.parametrize("scales", [None, "float32"])
def test_whole_blocks_come_back_in_any_order_of_axes(store, saved, loaded, scales):
    assert Rank(store, Spec(order=saved, scales=scales)).save() == 20
    reader = Rank(store, Spec(order=loaded, scales=scales))
    assert reader.prefixes.match(TOKENS) == 20
    assert reader.load() == 20


def test_a_prompt_gets_the_blocks_before_it_differs(store):
    Rank(store).save()
    other = [*TOKENS[:9], 0, *TOKENS[10:]]
    assert Rank(store).load(other) == 8
    assert Rank(store).load(TOKENS[4:]) == 0
    assert Rank(store).load([]) == 0
    assert Rank(store).save(other) == 12


@pytest.mark.parametrize(("start", "count"), [(8, 20), (9, 20), (20, 20), (21, 21)])
def test_tokens_before_start_are_left_alone(store, start, count):
    Rank(store).save()
    assert Rank(store).load(start=start) == count


def test_chunks_from_caches_of_different_orders_make_one_prefix(store):
    assert Rank(store).save(TOKENS[:10]) == 8
    assert Rank(store, Spec(order=(0, 1, 2, 3))).save(start=10) == 12
    assert Rank(store).load(start=1) == 20


@pytest.mark.parametrize(
    "other",
    [
        {"model": "n"},
        {"version": "step-2"},
        {"spec": Spec(layout=dataclasses.replace(LAYOUT, dtype="bfloat16"))},
        {"spec": Spec(layout=dataclasses.replace(LAYOUT, encoding="packed"))},
        {"spec": Spec(layout=dataclasses.replace(LAYOUT, layers=2, head_dim=16))},
        {"spec": Spec(layout=dataclasses.replace(LAYOUT, head_dim=4, value_dim=12))},
        {"spec": Spec(tp=2)},
    ],
)
def test_another_model_version_or_layout_misses(store, other):
    Rank(store).save()
    assert Rank(store, **other).prefixes.match(TOKENS) == 0
    assert Rank(store, **other).load() == 0


def test_salts_never_meet(store):
    salts = [None, "", b"", "tenant", b"tenant", "req120", "req201"]
    assert [Rank(store).save(salt=salt) for salt in salts] == [20] * len(salts)
    assert Rank(store).load(salt="tenant") == 20
    assert Rank(store).load(salt="other") == 0


def test_ten_thousand_sequential_prompts_are_distinct(node):
    layout = KVLayout(1, 1, 1, 1, "int32", value_dim=0)
    cache = PagedCache.allocate(layout, 10_000)
    cache.keys[0][:, 0, 0, 0] = table = np.arange(10_000)
    prefixes = PrefixCache(node, cache, model="sequence")
    assert prefixes.save(table, table) == 10_000
    assert prefixes.load(table, table[::-1]) == 10_000
    assert np.array_equal(cache.keys[0].ravel(), table[::-1])


def test_an_engines_hashes_stand_in_for_tokens(store):
    writer, hashes = Rank(store), [b"a", "a", 97, -(2**80), np.int64(5)]
    writer.save()
    assert writer.prefixes.save(block_ids=SOURCE, hashes=hashes) == 20
    assert Rank(store).load(None, hashes=hashes) == 20
    assert writer.prefixes.match(hashes=[b"a", b"a"]) == 4
    assert writer.prefixes.match(hashes=hashes[1:]) == 0


def test_match_counts_what_every_rank_has_stored(store):
    spec = Spec(tp=2)
    scheduler = PrefixCache(store, dataclasses.replace(LAYOUT, tp_size=2), model="m")
    Rank(store, spec, 0).save()
    assert scheduler.match(TOKENS) == 0
    Rank(store, spec, 1).save(TOKENS[:12])
    assert scheduler.match(torch.tensor(TOKENS)) == 12
    assert [Rank(store, spec, rank).load() for rank in (0, 1)] == [20, 12]
    with pytest.raises(ValueError, match="can only match"):
        scheduler.save(TOKENS, SOURCE)
    scheduler.clear()
    assert store.keys() == []


def test_ranks_with_the_same_head_store_it_once(store):
    mla = dataclasses.replace(LAYOUT, kv_heads=1, value_dim=0)
    assert [Rank(store, Spec(layout=mla, tp=4), rank).save() for rank in (3, 0)] == [20, 0]
    assert Rank(store, Spec(layout=mla, tp=2), 1).load() == 20


def test_keys_are_the_same_in_every_process_and_release(store):
    code = (
        "import sys, tensorferry as tf;"
        "cache = tf.PagedCache.allocate(tf.KVLayout(1, 2, 4, 2, 'float16'), 1);"
        "tf.PrefixCache(tf.Store(sys.argv[1]), cache, model='m').save([1, 2], [0], salt='s')"
    )
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", code, store.address], env=env, check=True, timeout=60)
    family, block = "5670b5c5c2583cd95e59116bd180030b", "951be92e9414ab819c270eed28ff6a93a57759d2"
    assert store.keys() == [f"prefix/1/{family}/{block}/0-2"]


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({"scales": "float32"}, {}),
        ({"scales": "float16"}, {"scales": "bfloat16"}),
        ({"order": (0, 2, 1, 3)}, {"order": (0, 2, 3, 1)}),
    ],
)
def test_blocks_that_cannot_be_converted_are_refused(store, saved, loaded):
    layout = dataclasses.replace(LAYOUT, encoding="packed")
    Rank(store, Spec(layout=layout, **saved)).save()
    with pytest.raises(LayoutMismatch, match="stored block"):
        Rank(store, Spec(layout=layout, **loaded)).load()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((TOKENS, SOURCE[:4]), ValueError, "need 5 blocks"),
        ((TOKENS, [1, 2, 3, 4, 99]), ValueError, "outside"),
        ((TOKENS, [1, 2, 3, 4, 1]), ValueError, "repeated"),
        (([TOKENS], SOURCE), TypeError, "flat sequence of integers"),
        (("some text", SOURCE), TypeError, "flat sequence of integers"),
        ((None, SOURCE), TypeError, "either tokens or hashes"),
    ],
)
def test_bad_arguments_are_refused(node, arguments, error, message):
    with pytest.raises(error, match=message):
        Rank(node).prefixes.load(*arguments)


def big_rank(store):
    return Rank(store, Spec(layout=BIG, blocks=48))


@pytest.mark.parametrize("disk", [False, True])
def test_eviction_takes_the_tail_before_the_head(closing, tmp_path, disk):
    sizes = {"capacity": "1MiB", "dir": tmp_path, "disk_capacity": "2MiB"}
    store = closing(Store(**sizes) if disk else Store(capacity="2MiB"))
    rank, tokens, table = big_rank(store), list(range(12 * 8)), list(range(12))
    for start in range(0, len(tokens), 32):
        rank.save(tokens[: start + 32], table, start=start)
        store.flush()
    ours, seen = set(store.keys()), set()
    for filler in range(60):
        rank.save([1000 + filler] * 8, table)
        seen.add(left := len(ours.intersection(store.keys())))
        assert rank.prefixes.match(tokens) == left * 8  # Which would keep them, if it were a use.
    assert min(seen) == 0
    assert len(seen) > 3


def test_of_a_prefix_longer_than_the_store_the_head_stays(closing):
    store, tokens, table = closing(Store(capacity="1MiB")), list(range(40 * 8)), list(range(40))
    big_rank(store).save(tokens, table)
    assert big_rank(store).load(tokens, table) == 8 * len(store.keys()) >= 64
    store.mset(["a", "b"], [bytes(500_000)] * 2)
    with pytest.raises(StoreFull):
        big_rank(store).save(tokens, table)


def test_a_prefix_survives_a_restart_and_a_damaged_block_is_replaced(tmp_path):
    tokens, table = list(range(8 * 8)), list(range(8))
    spec = Spec(layout=dataclasses.replace(BIG, layers=32), blocks=8)
    with Store(dir=tmp_path) as store:
        Rank(store, spec).save(tokens[:16], table)
    with Store(dir=tmp_path) as store:
        assert Rank(store, spec).load(tokens, table) == 16
    with next((tmp_path / "values").iterdir()).open("r+b") as file:
        file.write(b"damage")
    with Store(dir=tmp_path) as store:
        assert Rank(store, spec).load(tokens, table) == 0
        assert Rank(store, spec).save(tokens[:16], table) == 16
