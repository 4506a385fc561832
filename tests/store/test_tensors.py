import numpy as np
import pytest
import torch

from tensorferry import Corrupt, Missing, _native
from tensorferry.store import calls
from tensorferry.store.client import run_on
from tensorferry.tensors.codec import Encoded, encode
from tensorferry.tensors.dtypes import DTYPES
from tensorferry.tensors.frameworks import from_numpy
from tests.store.clients import MIB, is_patterned, patterned
from tests.support import FRAMEWORKS, eventually, facts, pointer
from tests.tensors.test_frameworks import LACKS, SHAPED, sample


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_dtype_and_shape_comes_back_equal_and_aligned(store, framework):
    arrays = {name: sample(name) for name in DTYPES.keys() - LACKS[framework] - LACKS["numpy"]}
    arrays |= {name: shape(sample("int32", (30, 40, 50))) for name, shape in SHAPED.items()}
    tensors = {name: from_numpy(array, framework) for name, array in arrays.items()}
    store.mset([*tensors, "all"], [*tensors.values(), tensors])
    together = store.get("all")
    for name, array in arrays.items():
        for got in (store.get(name), together[name], store.get(name, framework="numpy")):
            assert facts(got) == facts(array), name
            assert not array.size or pointer(got) % 64 == 0
        assert type(store.get(name)) is type(tensors[name])


def test_a_tensor_with_gradients_is_stored_as_its_values(store):
    store.set("p", [torch.nn.Parameter(torch.ones(2)) * 2, torch.tensor([1j]).conj()])
    assert [tensor.tolist() for tensor in store.get("p")] == [[2, 2], [-1j]]


def test_numpy_gets_read_only_views_of_the_stores_own_memory(embedded):
    store = embedded()
    store.set("k", patterned(0))
    first, second = store.get("k"), store.get("k")
    assert pointer(first) == pointer(second)
    for attempt in (lambda: first.fill(0), lambda: first.setflags(write=True)):
        with pytest.raises(ValueError, match=r"read-only|WRITEABLE"):
            attempt()
    store.get("k", copy=True).fill(0)
    assert is_patterned(store.get("k"), 0)


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize("nbytes", [64, 8 * MIB])
@pytest.mark.parametrize("copy", [None, False, True])
def test_an_in_place_operation_never_changes_the_store(embedded, framework, nbytes, copy):
    store = embedded()
    store.set("k", patterned(0, nbytes))
    tensor = store.get("k", framework=framework, copy=copy)
    mapped = copy is False or (copy is None and nbytes > 4 * MIB)
    assert bool(store.stats()["pinned"]) == mapped
    tensor.add_(tensor)
    assert int(tensor[3]) == 6
    assert is_patterned(store.get("k"), 0)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_truncated_tensor_is_corrupt(embedded, framework):
    store, data = embedded(), _native.join(encode(np.ones(100)).parts)[:128]
    run_on(store, calls.write, ["k"], [Encoded([data], len(data))], None, False)
    with pytest.raises(Corrupt, match="malformed"):
        store.get("k", framework=framework)


def test_a_state_dict_goes_in_and_out(store):
    source, target = (
        torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200)) for _ in "ab"
    )
    source(torch.randn(4, 300))
    store.set("weights", source.state_dict())
    store.get("weights", out=target.state_dict())
    for expected in (target.state_dict(), store.get("weights")):
        assert list(expected) == list(source.state_dict())
        assert all(map(torch.equal, expected.values(), source.state_dict().values()))


def test_out_may_be_strided_and_of_another_framework(store):
    store.mset(["a", "b"], [{"t": np.arange(6).reshape(2, 3), "step": 4}, torch.ones(2)])
    first, second = torch.zeros(3, 2, dtype=torch.int64), np.zeros(4, "f4")
    outs = [{"t": first.T, "step": None}, second[::-2], None]
    got = store.mget(["a", "b", "c"], out=outs, default="absent")
    assert (got[0]["step"], got[0]["t"] is outs[0]["t"], got[2]) == (4, True, "absent")
    assert (first.tolist(), second.tolist()) == ([[0, 3], [1, 4], [2, 5]], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"b": np.zeros(3)}, r"\['b'\] is float64 of shape \(3,\)"),
        ({"b": np.zeros(2, "i8")}, "is int64"),
        ({"b": np.frombuffer(bytes(16))}, "read-only"),
        ({"b": torch.zeros(1, dtype=torch.float64).expand(2)}, "overlap"),
        ({"b": [0, 0]}, "not list"),
        ({}, "lacks key 'b'"),
        ({"b": np.zeros(2), "c": np.zeros(2)}, "extra key 'c'"),
    ],
)
def test_out_is_checked_whole_before_any_is_written(embedded, last, cause):
    store, first = embedded(), np.zeros(2)
    store.set("k", {"a": np.ones(2), "b": np.ones(2)})
    with pytest.raises((ValueError, TypeError), match=cause):
        store.get("k", out={"a": first} | last)
    assert not first.any()


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
def test_mcreate_commits_on_exit_and_a_kept_tensor_cannot_change_it(store, framework):
    specs = [((300, 1000), "float32"), (1, np.int64), ((0, 2), "bool")]
    with store.mcreate(["a", "b", "c"], specs, framework=framework) as (a, b, _):
        a[...], b[...] = 1, 2
        assert "a" not in store
    a[0, 0] = 9
    got = store.mget(["a", "b", "c"])
    assert [float(got[0].sum()), int(got[1][0]), tuple(got[2].shape)] == [300_000, 2, (0, 2)]
    assert type(got[0]) is type(a)
    del got
    store.delete("a", "b", "c")
    for n in range(40):
        store.set("other", patterned(n))
    assert float(a.sum()) == 300_008


def test_an_error_in_mcreate_discards_it(store):
    store.set("k", "old")

    def fail():
        with store.mcreate(["k", "new"], [(MIB, "uint8")] * 2):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    assert store.get("k") == "old"
    with pytest.raises(Missing):
        store.get("new")
    eventually(lambda: store.stats()["used"] < 1000)


@pytest.mark.slow
def test_a_value_over_4_gib_is_whole(embedded):
    store, rows = embedded(capacity="5GiB"), 4100
    source = np.lib.stride_tricks.sliding_window_view(np.arange(rows - 1 + (1 << 17)), 1 << 17)
    store.set("huge", (source, "after"))
    got, after = store.get("huge")
    assert (got.nbytes, after) == (rows << 20, "after")
    assert all(map(np.array_equal, got, source))
