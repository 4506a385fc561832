"""What a person tries first: a store as a dict, and printing things."""

import importlib.metadata

import numpy as np
import pytest

import tensorferry
from tensorferry import (
    KVBuffer,
    KVEndpoint,
    KVLayout,
    Missing,
    MmapStorage,
    PagedCache,
    PrefixCache,
    Queue,
    StateCache,
    StateLayout,
    StateTensor,
)


def test_a_store_is_used_as_a_dict_but_is_true_when_empty(store):
    assert (bool(store), len(store), list(store)) == (True, 0, [])
    store["b"], store["a"] = 1, np.arange(2)
    assert (len(store), list(store), store["b"], store["a"].tolist()) == (2, ["a", "b"], 1, [0, 1])
    for key in store:
        del store[key]
    for use in (store.__getitem__, store.__delitem__):
        with pytest.raises(Missing, match="no key 'a'"):
            use("a")
    store.close()
    assert store


def test_the_librarys_own_keys_are_listed_only_when_asked_for(store):
    Queue(store, "q", tasks=["t"]).put({"x": [1]})
    store.mset([".weights/policy/1", ".queued", ".mine"], [1, 2, 3])
    assert list(store) == store.keys(".") == [".mine", ".queued"]
    assert (len(store), store.keys(".weights")) == (2, [".weights/policy/1"])
    assert [len(store.keys(prefix)) for prefix in (".q", ".queue", ".queue/")] == [1, 2, 1]


def test_reprs_are_short_and_need_no_node(embedded, closing, tmp_path):
    store = embedded(capacity="16MiB", token="a secret")
    queue = Queue(store, "line\nbreak", tasks=["t"])
    queue.put({"x": [1, 2]})
    cache = PagedCache.allocate(KVLayout(2, 1, 4, 16, "float16"), 8)
    states = StateCache.allocate(StateLayout(1, {"ssm": StateTensor([2], "float32")}), 3)
    endpoint = closing(KVEndpoint(cache))
    (path := tmp_path / "raw").write_bytes(b"1234")
    at, peer = repr(store.address), repr(endpoint.address)
    expected = [
        (store, f"<Store at {at}>"),
        (store.aio, f"<Store at {at}>.aio"),
        (queue, "<Queue 'line\\nbreak' with tasks ['t']>"),
        (queue.aio, "<Queue 'line\\nbreak' with tasks ['t']>.aio"),
        (queue.batches("t", ["x"]), "<Batches of 't' from 'line\\nbreak'>"),
        (queue.take("t", ["x"], size=2, timeout=5), "<Batch of 2 rows: ['x']>"),
        (KVBuffer(store), f"<KVBuffer in {at}>"),
        (
            PrefixCache(store, cache, model="m", version="2"),
            f"<PrefixCache of 'm' at version '2' in {at}>",
        ),
        (cache, "<PagedCache of 8 blocks of 16 tokens, 2 layers, float16>"),
        (states, "<StateCache of 3 slots: ['ssm']>"),
        (endpoint, f"<KVEndpoint at {peer}>"),
        (endpoint.connect([endpoint.address]), f"<Link to {peer}>"),
        (endpoint.expect("r", [0], 16), "<Incoming 'r': under way>"),
        (endpoint.offer("s", [1], 16), "<Offer 's': under way>"),
        (MmapStorage(path), f"<MmapStorage of {str(path)!r}: 4 bytes>"),
    ]
    assert [repr(thing) for thing, _ in expected] == [text for _, text in expected]
    for thing, _ in reversed(expected):
        getattr(thing, "close", int)()
    changed = [repr(thing) for thing, text in expected if repr(thing) != text]
    assert len(changed) == 10
    assert all(text.startswith("<closed ") or text.endswith(": ended>") for text in changed)


def test_reprs_of_cudas_objects(gpu):
    with gpu.stream() as stream, gpu.pin(np.ones(512)) as pinned:
        at = f"{stream.handle:#x} on GPU 0>"
        assert (repr(stream), repr(gpu.record(stream))) == (
            f"<Stream {at}",
            f"<Event of stream {at}",
        )
        assert repr(pinned) == "<Pinned 4,096 bytes>"
    assert (repr(stream), repr(pinned)) == ("<closed Stream on GPU 0>", "<closed Pinned>")
    assert repr(gpu) == f"<CUDA Runtime with {gpu.device_count()} GPUs>"


def test_the_version_is_that_of_the_installed_package():
    assert tensorferry.__version__ == importlib.metadata.version("tensorferry")


def test_no_public_class_has_the_default_repr():
    classes = [each for each in vars(tensorferry).values() if isinstance(each, type)]
    assert len(classes) > 25
    assert [each for each in classes if each.__repr__ is object.__repr__] == []
