"""The stored format of prefixes, as docs/formats.md gives it. The fixture never changes."""

import dataclasses
import hashlib
import json
import pathlib

import msgspec
import numpy as np
import pytest

from tensorferry import (
    KVLayout,
    PagedCache,
    PrefixCache,
    StateCache,
    StateLayout,
    StateTensor,
    Store,
)

# For each case, each key's description and bytes.
FIXTURE = pathlib.Path(__file__).with_name("fixtures") / "prefix-1.json"
TOKENS = list(range(8))
FULL = KVLayout(2, 2, 1, 2, "uint8")
STATE = StateLayout(
    2,
    {
        "conv": StateTensor((2, 5), "uint8", axis=1, segments=[(2, 2), (1, 1)]),
        "ssm": StateTensor((2, 3), "uint16"),
    },
    block_size=4,
)
replace = dataclasses.replace
GROUPS = {
    "full": FULL,
    "window": replace(FULL, block_size=4, window=5),
    "chunk": replace(FULL, block_size=4, chunk=6),
    "state": STATE,
}
CASES = {
    "lone": FULL,
    "lone stage": replace(FULL, stage=range(1, 2)),
    "lone window": replace(FULL, window=3),
    "lone state": STATE,
    "groups": GROUPS,
    "groups in a stage": {
        name: replace(layout, tp_size=2, tp_rank=1, stage=range(1))
        for name, layout in GROUPS.items()
    },
}


class Rank:
    def __init__(self, store, layouts):
        self.tensors = []
        is_lone = not isinstance(layouts, dict)
        made = {n: self._make(each) for n, each in ({"": layouts} if is_lone else layouts).items()}
        caches, tables = ({name: pair[n] for name, pair in made.items()} for n in range(2))
        self.table = tables[""] if is_lone else tables
        self.prefixes = PrefixCache(
            store, caches[""] if is_lone else caches, model="m", version="v"
        )

    def _make(self, layout):
        if isinstance(layout, KVLayout):
            cache = PagedCache.allocate(layout, 4)
            self.tensors += [*cache.keys, *cache.values]
            return cache, [3, 1, 0, 2]
        cache = StateCache.allocate(layout, 2)
        self.tensors += [layer for layers in cache.tensors.values() for layer in layers]
        return cache, [1]

    def count_up(self):
        for number, tensor in enumerate(self.tensors):
            tensor[...] = 1 + (17 * number + np.arange(tensor.size).reshape(tensor.shape)) % 255
        return self

    def save(self):
        self.prefixes.save(TOKENS, self.table, salt="s")


def contents(store):
    keys = sorted(store.keys())
    return {
        key: [description.decode(), data.tobytes().hex()]
        for key, (description, data) in zip(keys, store.mget(keys), strict=True)
    }


@pytest.fixture(scope="module")
def node():
    with Store(capacity="8MiB") as store:
        yield store


@pytest.fixture
def store(node):
    node.delete(*node.keys())
    return node


@pytest.mark.parametrize("case", CASES)
def test_keys_and_values_are_written_as_ever(store, case):
    Rank(store, CASES[case]).count_up().save()
    assert contents(store) == json.loads(FIXTURE.read_text())[case]


@pytest.mark.parametrize("case", CASES)
def test_stored_prefixes_keep_loading(store, case):
    for key, (description, data) in json.loads(FIXTURE.read_text())[case].items():
        store.set(key, (description.encode(), np.frombuffer(bytes.fromhex(data), np.uint8)))
    reader, right = Rank(store, CASES[case]), Rank(store, CASES[case]).count_up()
    assert reader.prefixes.load(TOKENS, reader.table, salt="s") == 8
    for ours, theirs in zip(reader.tensors, right.tensors, strict=True):
        assert ours.any()
        assert np.array_equal(ours[ours > 0], theirs[ours > 0])


def test_the_keys_are_those_of_the_docs():
    def digest(*facts):
        return hashlib.sha256(msgspec.msgpack.encode(facts)).digest()

    def family(*facts):
        return f"prefix/1/{digest('m', 'v', *facts)[:16].hex()}"

    state, names = digest("tokens", "s"), []
    for block in np.array(TOKENS, "<i8").reshape(2, 4):
        state = hashlib.sha256(state + block.tobytes()).digest()
        names.append(state[:20].hex())
    full = family([2, 2, 1, 1, 2], "uint8", None, None, None, "full", 4)
    window = family([2, 2, 1, 1, 4], "uint8", None, 5, None, "window", 4)
    tensors = ["conv", [2, 5], "uint8", 1, [[2, 2], [1, 1]]], ["ssm", [2, 3], "uint16", 0, [[2, 1]]]
    assert json.loads(FIXTURE.read_text())["groups in a stage"].keys() > {
        f"{full}/{names[0]}.1/1-2/0-1",
        f"{full}/stage/0-1",
        f"{window}/{names[0]}+3/1-2/0-1",
        f"{window}/{names[1]}/1-2/0-1",
        f"{family(2, tensors, 'state', 4)}/{names[1]}/2-4,0-1,1-2/0-1",
    }
