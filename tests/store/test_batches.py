"""Batches of torch tensors, which are imported together and read through shared mappings."""

import errno
import os
import signal

import numpy as np
import pytest
import torch

from tensorferry import Corrupt, Store, _native
from tensorferry.store import batch_mappings, calls
from tensorferry.store.arena_map import ArenaMap
from tensorferry.store.client import run_on
from tensorferry.tensors.codec import Encoded, encode, encode_all
from tensorferry.tensors.frameworks import framework_of
from tests.store.clients import MIB, private_mappings
from tests.support import FRAMEWORKS, eventually, facts

KEYS = [f"k{number}" for number in range(80)]


@pytest.fixture(scope="module")
def node():
    with Store(capacity="64MiB") as store:
        yield store


@pytest.fixture
def store(node):
    yield node
    node.delete(*node.keys())


def batch(first=0, elements=8001):
    """Over 4 MiB by default, and neighbours share pages."""
    return [torch.arange(first + n, first + n + elements) for n in range(len(KEYS))]


def same(got, expected):
    return len(got) == len(expected) and all(map(torch.equal, got, expected))


def test_a_large_batch_shares_mappings_and_each_tensor_pins_only_its_value(store):
    values, before = batch(elements=40_001), private_mappings()  # It crosses a mapping's edge.
    store.mset(KEYS, values)
    got = store.mget(KEYS)
    assert same(got, values)
    assert 2 <= private_mappings() - before <= 4
    kept = got[7]
    del got
    store.delete(*KEYS)
    eventually(lambda: values[7].nbytes < store.stats()["used"] < 2 * values[7].nbytes)
    store.mset(KEYS, batch(1000, 40_001))
    assert torch.equal(kept, values[7])
    del kept
    assert private_mappings() == before


@pytest.mark.parametrize(("elements", "copy"), [(100, None), (8001, True)])
def test_a_small_batch_or_one_with_copy_pins_nothing(store, elements, copy):
    store.mset(KEYS, values := batch(elements=elements))
    got = store.mget(KEYS, copy=copy)
    assert same(got, values)
    assert not store.stats()["pinned"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_write_changes_neither_the_store_nor_any_other_tensor(store, nested):
    values = batch()
    store.mset(KEYS, [[value] for value in values] if nested else values)

    def read(keys):
        return [each[0] if nested else each for each in store.mget(keys)]

    earlier, (*got, twin) = read(KEYS), read([*KEYS, KEYS[0]])
    for tensor in got[::2]:
        tensor.fill_(-1)
    assert same([twin, *got[1::2]], [values[0], *values[1::2]])
    assert same(earlier, values)
    assert same(read(KEYS), values)


def test_written_pages_do_not_hide_later_values(store):
    store.mset(KEYS, batch())
    kept, *others = store.mget(KEYS)
    for tensor in (kept, *others):
        tensor.fill_(-1)
    del others, tensor
    store.delete(*KEYS)
    store.mset(KEYS, later := batch(1000))
    assert same(store.mget(KEYS), later)


def test_a_batch_may_mix_frameworks_sizes_and_absent_keys(store):
    values = [np.arange(5), torch.arange(MIB), torch.ones(0, 2), torch.tensor(1.5).bfloat16()]
    store.mset(list("abcd"), values)
    for keys in ("abcd", "abcdz"):
        got = store.mget(list(keys), default=None)
        assert (got[0].tolist(), got[0].flags.writeable) == ([0, 1, 2, 3, 4], False)
        assert same(got[1:4], values[1:])
        assert (got[3].dtype, got[4:]) == (torch.bfloat16, [None] * (len(keys) - 4))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_framework_reads_a_mapped_batch(store, framework):
    store.mset(["a", "b"], values := [np.arange(6).reshape(2, 3), np.ones(70, "f4")])
    got = store.mget(["a", "b"], framework=framework, copy=False)
    assert list(map(facts, got)) == list(map(facts, values))
    assert list(map(framework_of, got)) == [framework] * 2


@pytest.mark.parametrize("lack", ["quota", "limit"])
def test_a_batch_is_copied_when_mappings_are_short(store, monkeypatch, lack):
    def refuse(*_):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    store.mset(KEYS, values := batch())
    if lack == "quota":
        monkeypatch.setattr(batch_mappings, "_MAX_MAPPINGS", 0)
    else:
        monkeypatch.setattr(ArenaMap, "map_stretch", refuse)
    got = store.mget(KEYS)
    assert same(got, values)
    assert not store.stats()["pinned"]


@pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning")  # Of JAX, which the child never uses.
def test_a_forked_childs_batch_keeps_its_bytes(store):
    store.mset(KEYS, values := batch())
    got, (wait, go) = store.mget(KEYS), os.pipe()
    if not (child := os.fork()):
        whole = False
        try:
            signal.alarm(30)
            os.read(wait, 1)
            whole = all(map(np.array_equal, got, values))
        finally:
            os._exit(not whole)
    del got
    store.delete(*KEYS)
    store.mset(KEYS, batch(1000))
    os.write(go, b"!")
    os.close(go)
    os.close(wait)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("out", [None, [torch.zeros(100), torch.zeros(100)]], ids=["get", "out"])
def test_a_truncated_tensor_in_a_batch_is_corrupt(store, out):
    data = _native.join(encode(torch.ones(100)).parts)
    values = [Encoded([each], len(each)) for each in (data, data[:128])]
    run_on(store, calls.write, ["whole", "cut"], values, None, False)
    with pytest.raises(Corrupt, match="malformed"):
        store.mget(["whole", "cut"], copy=False, out=out)
    assert out is None or not out[0].any()


@pytest.mark.parametrize(
    "last",
    [
        torch.arange(6.0).reshape(3, 2),
        torch.arange(6.0).reshape(2, 3, 1),
        torch.arange(6.0).reshape(3, 2).T,
        torch.arange(6, dtype=torch.int32).reshape(2, 3),
        torch.arange(6.0).reshape(2, 3).double(),
        torch.tensor([1j]).conj().imag,
        np.ones((2, 3), "f4"),
        "text",
    ],
)
def test_a_batch_is_encoded_as_its_values_are_alone(last):
    values = [torch.ones(2, 3), torch.zeros(2, 3), last]
    for together, alone in zip(encode_all(values), map(encode, values), strict=True):
        assert _native.join(together.parts) == _native.join(alone.parts)
        assert together.nbytes == alone.nbytes


@pytest.mark.filterwarnings("ignore::UserWarning")  # complex32 is experimental.
def test_an_odd_tensor_is_refused_in_a_batch_too(store):
    class Scaled(torch.Tensor):
        pass

    scaled, freed = torch.ones(2).as_subclass(Scaled), torch.ones(9)[4:]
    scaled.scale = 2
    freed.untyped_storage().resize_(0)
    for odd in (scaled, freed, torch.ones(2, dtype=torch.complex32), torch.ones(2).to_sparse()):
        with pytest.raises(TypeError, match=r"Cannot store|no memory"):
            store.mset(["a", "b"], [torch.ones(2), odd])
    assert store.keys() == []


@pytest.mark.parametrize("strided", [False, True])
def test_a_batch_fills_out_and_increments_each_version(store, strided):
    store.mset(KEYS, values := batch(elements=50))
    out = [torch.full((50,), -1) for _ in KEYS]
    if strided:
        out[-1] = torch.full((100,), -1)[::2]
    got = store.mget(KEYS, out=out)
    assert got is not out
    assert list(map(id, got)) == list(map(id, out))
    assert same(out, values)
    assert {tensor._version for tensor in out} == {1}


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (torch.zeros(3, 2), r"of shape \(3, 2\)"),
        (torch.zeros(2, 3, dtype=torch.int32), "is int32"),
        (torch.zeros(3).expand(2, 3), "overlap"),
    ],
)
def test_a_batch_of_out_is_checked_whole_before_any_is_written(store, last, cause):
    store.mset(["a", "b"], [torch.ones(2, 3)] * 2)
    first = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=f"out for 'b'.*{cause}"):
        store.mget(["a", "b"], out=[first, last])
    assert (first.any(), first._version) == (False, 0)


@pytest.mark.parametrize(("offset", "nbytes"), [(-1, 1), (0, -1), (9, 0), (4, 5), (4, 2**63 - 1)])
def test_a_slice_outside_its_buffer_is_refused(offset, nbytes):
    with pytest.raises(ValueError, match="outside"):
        _native.Slice(bytes(8), offset, nbytes)
