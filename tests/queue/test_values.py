import ml_dtypes
import numpy as np
import pytest
import torch

from tensorferry import Queue, _native
from tensorferry.queue import unpacking
from tensorferry.tensors.codec import encode
from tensorferry.tensors.frameworks import from_numpy
from tests.queue.workers import take
from tests.store.clients import private_mappings
from tests.support import FRAMEWORKS, facts, pointer, random_bits


def through(queue, column, **options):
    queue.put({"x": column})
    with queue.take("t", ["x"], size=len(column), timeout=0, **options) as batch:
        return batch


def assert_same(got, column):
    assert type(got) is list
    assert [(type(x), facts(x)) for x in got] == [(type(x), facts(x)) for x in column]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_ragged_tensors_keep_their_form(queue, framework):
    for dtype, shapes in [
        ("int32", [(3,), (0,), (17,), (16,)]),
        ("int32", [(5,)]),
        ("int32", [(0,), (0,)]),
        ("complex64", [(), (3, 1)]),
        ("bool", [(4,)] * 3),
        (ml_dtypes.bfloat16, [(2, 3), (), (1, 0, 2), (70,)]),
        ("float32", [(n * 37 % 9000,) for n in range(300)]),
        ("uint8", [(700_000,), (3,), (2_000_000,)]),
    ]:
        column = [from_numpy(random_bits(s, dtype, n), framework) for n, s in enumerate(shapes)]
        got = through(queue, column)["x"]
        assert_same(got, column)
        assert not any(pointer(x) % 64 for x in got if 0 not in x.shape)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_stacked_tensor_is_a_column(queue, framework):
    for shape in [(130,), (1, 5), (3, 2, 7), (2, 100_000)]:
        stacked = from_numpy(np.arange(np.prod(shape), dtype="f4").reshape(shape), framework)
        assert_same(through(queue, stacked)["x"], list(stacked))


def test_strided_swapped_and_differentiable_tensors(queue):
    grid = torch.arange(12.0, requires_grad=True).reshape(3, 4)
    column = [grid.T, grid[:, 1], grid[0, 0].expand(5)]
    assert_same(through(queue, column)["x"], column)
    column = [each.detach() for each in column]
    assert_same(through(queue, column)["x"], column)
    swapped = [np.arange(6, dtype=">i4").reshape(2, 3).T, np.arange(4, dtype=">i4")[::-1]]
    assert [x.tolist() for x in through(queue, swapped)["x"]] == [x.tolist() for x in swapped]
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    queue.put({"x": nested})
    assert_same(take(queue, 2)["x"], nested.unbind())


def test_rows_that_only_torch_can_join(queue):
    values = torch.tensor([1 + 2j, 3 - 4j, 5j])
    for column in ([values[1:], values.conj(), values[0]], [values.real, values.conj().imag]):
        assert [x.tolist() for x in through(queue, column)["x"]] == [x.tolist() for x in column]
    with pytest.raises(TypeError, match="entry 1"):
        queue.put({"x": [torch.ones(2), torch.ones(2).to_sparse()]})


def test_a_put_leaves_its_tensors_resizable(queue):
    column = [torch.ones(2), torch.ones(3)]
    queue.put({"x": column})
    assert len(column[0].resize_(1000)) == 1000


def test_a_torch_row_cannot_reach_its_neighbours(queue):
    first, second = through(queue, [torch.ones(3), torch.ones(40)])["x"]
    with pytest.raises(RuntimeError, match="not resizable"):
        second.resize_(50)
    assert first.untyped_storage().nbytes() == 12


def test_torch_rows_of_several_dtypes_keep_them(queue):
    column = [torch.ones(3), torch.ones(3, dtype=torch.int32), torch.ones(3)]
    assert_same(through(queue, column)["x"], column)


def test_the_packs_of_a_batch_share_a_mapping(embedded, closing):
    queue = closing(Queue(embedded(capacity="64MiB"), "shared", tasks=["t"]))
    columns, before = {f: list(torch.rand(4, 20_000)) for f in "abc"}, private_mappings()
    queue.put(columns)
    with queue.take("t", list(columns), size=4, timeout=0) as batch:
        assert private_mappings() == before + 1
        for row in batch["b"]:
            row.zero_()
        assert_same(batch["a"] + batch["c"], columns["a"] + columns["c"])
        assert_same(queue.get(batch.rows, ["b"])["b"], columns["b"])


def test_a_torch_with_no_exchange_api_gets_the_same_rows(queue, monkeypatch):
    monkeypatch.setattr("tensorferry.tensors.frameworks.torch_exchange", lambda: None)
    monkeypatch.setattr(unpacking, "exchange_for", lambda _: None)
    column = [torch.rand(shape) for shape in [(2, 3), (), (1, 0, 2), (70,)]]
    assert_same(through(queue, column)["x"], column)


@pytest.mark.parametrize("axes", [[1, 33], [1, 17, 1, 1], [2, 1], [-1], [1, -1], [2, 1 << 62, 4]])
def test_shapes_that_do_not_fit_their_pack_are_refused(axes):
    data = _native.join(encode((torch.ones(32), np.array(axes, "<i8").tobytes())).parts)
    with pytest.raises(ValueError, match="do not fit"):
        unpacking.read_rows(np.frombuffer(bytearray(data), np.uint8), [0], None)


def test_a_field_holds_any_store_value(queue):
    plain = [None, "é", b"\0", 1 << 80, (1, [2.5]), {"a": {}}, [], np.float32(3), True]
    got = through(queue, plain)["x"]
    assert (got, list(map(type, got))) == (plain, list(map(type, plain)))
    mixed = [np.ones(2, "i1"), np.ones(2, "f8"), torch.ones(2)]
    assert_same(through(queue, mixed)["x"], mixed)
    nested = through(queue, [{"image": np.full(100_000, n)} for n in range(5)])["x"]
    assert [x["image"][-1] for x in nested] == list(range(5))


@pytest.mark.parametrize("count", [4, 100_000])
def test_views_cannot_change_the_queue(queue, transport, count):
    rows = queue.put({"x": [np.ones(3), np.ones(4)], "y": [torch.ones(3), torch.ones(count)]})
    batch = take(queue, 2, ["x", "y"])
    batch["y"][0].add_(1)
    again = queue.get(rows, ["x", "y"])
    assert (again["y"][0].sum(), batch["x"][0].flags.writeable) == (3, False)
    assert np.shares_memory(batch["x"][1], again["x"][1]) == (transport == "shm")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_padding_in_the_framework_that_is_asked_for(queue, framework):
    batch = through(queue, [np.array([1, 2, 3], "i4"), np.array([4], "i4")], framework=framework)
    padded, lengths = batch.pad("x")
    assert type(padded) is type(lengths) is type(from_numpy(np.ones(1), framework))
    assert (padded.tolist(), lengths.tolist()) == ([[1, 2, 3], [4, 0, 0]], [3, 1])
    assert batch.pad("x", value=-1, left=True)[0].tolist() == [[1, 2, 3], [-1, -1, 4]]


def test_only_alike_tensors_are_padded(queue):
    assert through(queue, [np.ones((1, 2)), np.ones((3, 2))]).pad("x")[0].shape == (2, 3, 2)
    for column in (["a"], [np.ones((1, 2)), np.ones((1, 1))], [np.ones(1), np.ones(1, "i4")]):
        with pytest.raises(ValueError, match="first axis"):
            through(queue, column).pad("x")
