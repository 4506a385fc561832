"""When a version appears, what is refused, and when its space returns."""

import concurrent.futures
import pickle
import time

import numpy as np
import pytest

from tensorferry import Corrupt, LayoutMismatch, Missing, Shard, StoreFull, WeightSync
from tensorferry.weights.versions import Versions
from tests.support import eventually
from tests.weights.models import contents, fully_sharded, loads_right, model, nbytes, publish

LARGE = {"width": 256}  # 1.8 MB.


def stored(store):
    return store.stats()["used"] / nbytes(model(0, **LARGE))


def test_a_version_appears_with_its_last_rank_in_any_order(sync):
    for rank in 2, 0:
        publish(sync, 41, 3, [rank])
        assert sync.versions() == []
    with pytest.raises(Missing, match=r"'policy' has no version\. Version 41 lacks rank 1 of 3"):
        sync.open()
    tensors = publish(sync, 41, 3, [1])
    assert sync.versions() == [41]
    with sync.open() as weights:
        assert (weights.version, contents(dict(weights))) == (41, contents(tensors))
        info = weights.info("embed.weight")
        assert (info.dtype, info.shape, info.nbytes) == ("uint16", (49, 24), 49 * 48)
        assert "41" in repr(weights)
    with pytest.raises(ValueError, match="closed"):
        weights.copy_to({})


def test_the_trainer_may_change_its_tensors_at_once(sync):
    sync.publish(1, tensors := model(1))
    for array in tensors.values():
        array[...] = 0
    assert loads_right(sync.open())


def test_the_newest_remain_and_an_open_one_stays_whole(store, sync):
    publish(sync, 1, **LARGE)
    with sync.open(1) as first:
        for version in range(2, 7):
            publish(sync, version, **LARGE)
        assert sync.versions() == [5, 6]
        assert 3 < stored(store) < 3.1
        assert loads_right(first, 1, 2, **LARGE)
        with pytest.raises(Missing, match=r"no version 1\. It has 5, 6\."):
            sync.open(1, timeout=None)
    eventually(lambda: 2 < stored(store) < 2.1)
    assert loads_right(sync.open(5), **LARGE)


def test_open_waits_for_a_newer_version(sync):
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        first = threads.submit(sync.open, timeout=30)
        newer = threads.submit(sync.open, after=3, timeout=30)
        named = threads.submit(sync.open, 7, timeout=30)
        time.sleep(0.05)
        publish(sync, 3)
        assert first.result(30).version == 3
        with pytest.raises(Missing, match="no version after 3"):
            sync.open(after=3, timeout=0.05)
        assert (newer.done(), named.done()) == (False, False)
        publish(sync, 7)
        assert (newer.result(30).version, named.result(30).version) == (7, 7)


def test_versions_that_stay_incomplete_are_freed(store, sync):
    for version in range(1, 9):
        publish(sync, version, only=[0], **LARGE)
    assert 1 < stored(store) < 1.1
    publish(sync, 7, only=[1], **LARGE)
    publish(sync, 9, 5, only=[4], **LARGE)
    publish(sync, 10, 3, **LARGE)
    assert sync.versions() == [7, 10]
    assert 2 < stored(store) < 2.1


def test_a_rank_that_publishes_again_replaces_its_part(store, sync):
    for seed in 7, 8, 1:
        WeightSync(store, "policy").publish(1, fully_sharded(model(seed, **LARGE), 0, 2), 0, 2)
    assert stored(store) < 0.6
    publish(sync, 1, only=[1], **LARGE)
    assert loads_right(sync.open(), **LARGE)


def test_a_complete_version_never_changes(sync):
    publish(sync, 5)
    label = sync.open().metadata["label"]
    publish(sync, 5, only=[1])
    changed = model(5)
    changed["layers.2.down.weight"][-1, -1] ^= 1
    for arguments in (fully_sharded(changed, 1, 2), 1, 2), (model(5),), ({}, 0, 2):
        with pytest.raises(ValueError, match="Version 5 of 'policy' is complete, with other"):
            sync.publish(5, *arguments)
    with pytest.raises(ValueError, match="older than version 5"):
        publish(sync, 4)
    assert sync.open().metadata["label"] == label
    assert loads_right(sync.open())


def test_after_delete_the_numbers_start_again_under_other_labels(store, sync):
    publish(sync, 1, **LARGE)
    publish(sync, 2, only=[0], **LARGE)
    with sync.open() as old:
        sync.delete()
        assert sync.versions() == []
        assert loads_right(old, **LARGE)
    assert store.keys(".weights/") == []
    publish(sync, 1)
    assert sync.open().metadata["label"] != old.metadata["label"]


def _rows(start, stop, shape=(6, 2), dtype="f4"):
    return {"fine": np.ones(3), "w": Shard(np.ones((stop - start, 2), dtype), shape, (start, 0))}


@pytest.mark.parametrize(
    ("second", "text"),
    [
        (_rows(4, 6), r"'w' of shape \(6, 2\) has a gap.* 10 of 12 elements: \[0:3, 0:2\], \[4:6"),
        ({"fine": np.ones(3)}, "'w' of shape .* has a gap"),
        (_rows(2, 6), r"'w' has shards that overlap: \[0:3, 0:2\] and \[2:6, 0:2\]"),
        (_rows(2, 5), "'w' has shards that overlap"),
        (_rows(3, 7, (7, 2)), r"'w' was published as float32 of shape \(6, 2\) and .* \(7, 2\)"),
        (_rows(3, 6, dtype="i4"), "'w' was published as float32 .* and as int32"),
        (_rows(3, 6) | {"fine": np.ones(0)}, "'fine' was published as"),
    ],
)
def test_a_gap_or_a_disagreement_names_its_tensor(store, sync, second, text):
    publish(sync, 1)
    before = store.keys(".weights/")
    sync.publish(2, _rows(0, 3), 0, 2)
    with pytest.raises(LayoutMismatch, match=f"Version 2 of 'policy' is not whole: tensor {text}"):
        sync.publish(2, second, 1, 2)
    assert (sync.versions(), store.keys(".weights/")) == ([1], before)
    publish(sync, 2)
    assert loads_right(sync.open(2))


def test_a_version_that_does_not_fit_leaves_the_last_good_one(embedded, transport):
    store = embedded(capacity="6MB", transport=transport)
    sync = WeightSync(store, "policy")
    publish(sync, 1, **LARGE)
    with pytest.raises(StoreFull, match=r"Version 2 of 'policy' does not fit.* room for 3"):
        publish(sync, 2, width=450)
    assert sync.versions() == [1]
    for version in 3, 4, 5:  # The part of version 2 that did fit gives way.
        publish(sync, version, **LARGE)
    assert loads_right(sync.open(), **LARGE)


def test_replicas_and_tied_tensors_are_stored_once(store, sync):
    tensors = model(1, **LARGE)
    tied = tensors | {"head.weight": tensors["embed.weight"]}
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda r: sync.publish(1, fully_sharded(tied, r % 2, 2), r, 4), range(4)))
    assert 1 < stored(store) < 1.05
    assert contents(dict(sync.open())) == contents(tied)


def test_stages_publish_different_tensors_and_names_are_apart(store):
    tensors, names = model(1), ["a", "a/index", "a%2Findex", "*", "模型 1"]
    for version, name in enumerate(names):
        for rank in range(3):
            own = {n: a for k, (n, a) in enumerate(tensors.items()) if k % 2 == rank}
            WeightSync(store, name).publish(version, own, rank, 3)
    assert store.keys() == []
    for version, name in enumerate(names):
        sync = pickle.loads(pickle.dumps(WeightSync(store, name)))
        assert (sync.versions(), contents(dict(sync.open()))) == ([version], contents(tensors))


def test_a_replaced_pack_is_noticed(store, sync):
    publish(sync, 1)
    store.set(next(key for key in store.keys(".weights/") if "/packs/" in key), b"x" * 9000)
    with pytest.raises(Corrupt, match="Another value"):
        loads_right(sync.open())


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda s: s.publish(-1, {}), ValueError, "version must be from 0"),
        (lambda s: s.publish("1", {}), TypeError, "version must be an integer"),
        (lambda s: s.publish(1, {}, 2, 2), ValueError, "rank must be from 0 to 1"),
        (lambda s: s.publish(1, [np.ones(1)]), TypeError, "dict of names to tensors, not a list"),
        (lambda s: s.publish(1, {3: np.ones(1)}), TypeError, "name must be a str"),
        (lambda s: s.publish(1, {"a": None}), TypeError, "tensor 'a'.* not NoneType"),
        (lambda s: s.publish(1, {}, dtype="int8"), ValueError, "floating type"),
        (lambda s: s.open(1, 0), ValueError, "version or after"),
        (lambda s: s.open(framework="tf"), ValueError, "Unknown framework"),
        (lambda s: WeightSync("127.0.0.1:1", "a"), TypeError, "must be a Store"),
        (lambda s: WeightSync(s._store, ""), ValueError, "1 to 256 bytes"),
        (lambda s: WeightSync(s._store, "a", 0), ValueError, "keep must be at least 1"),
        (lambda s: Shard(np.ones(3), (4,), (2,)), ValueError, r"\(3,\) at \(2,\) does not lie"),
        (lambda s: Shard(np.ones(3), (4, 1), (0, 0)), ValueError, "does not lie"),
        (lambda s: Shard(np.ones(3), 4, 0), TypeError, "an integer for each axis"),
    ],
)
@pytest.mark.parametrize("transport", ["shm"], scope="module")
def test_wrong_arguments(sync, call, kind, text):
    with pytest.raises(kind, match=text):
        call(sync)
    assert sync.versions() == []


def test_a_part_that_is_lost_while_its_rank_publishes_again_is_stored_again(
    store, sync, monkeypatch
):
    def lose_a_part_afterwards(*arguments):
        monkeypatch.undo()
        is_whole = Versions.has_all_parts(*arguments)
        assert store.delete(sync._versions.keys.part(1, 2, 0))
        return is_whole

    publish(sync, 1)
    monkeypatch.setattr(Versions, "has_all_parts", lose_a_part_afterwards)
    publish(sync, 1, only=[0])
    assert loads_right(sync.open(1))
