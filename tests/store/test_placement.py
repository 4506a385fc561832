"""Reserve, fill, and commit or abort, for a client that maps the arena and for one that cannot."""

import numpy as np
import pytest

from tensorferry import _native
from tensorferry.store.client import run_on
from tensorferry.store.placement import Placement
from tensorferry.tensors.codec import encode
from tests.support import eventually


def place(session, values, then=lambda: None):
    data = [_native.join(encode(value).parts) for value in values.values()]
    placement = Placement(session.arena_map, list(values), list(map(len, data)), None, False)

    def fill():
        for buffer, each in zip(placement.buffers(), data, strict=True):
            buffer.data[:] = each
        then()

    return placement.write(fill, 0)


@pytest.mark.parametrize("length", [5, 100_000])
def test_values_that_are_filled_in_place_appear_together_at_the_commit(store, length):
    values, seen = {"text": "odd", "tensor": np.arange(length), "more": [1, 2]}, []
    run_on(store, place, values, lambda: seen.append(store.keys()))
    text, tensor, more = store.mget(list(values))
    assert (seen, text, more) == ([[]], "odd", [1, 2])
    assert np.array_equal(tensor, values["tensor"])


def test_a_fill_that_fails_replaces_nothing_and_frees_its_space(store):
    store.set("k", "old")
    before = store.stats()["used"]
    with pytest.raises(ZeroDivisionError):
        run_on(store, place, {"k": np.arange(100_000)}, lambda: 1 / 0)
    eventually(lambda: store.stats()["used"] == before, 10)
    assert store.get("k") == "old"
