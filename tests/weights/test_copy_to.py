"""Slices of a version or of a checkpoint, copied into the caller's tensors."""

import itertools
import os
import socket
import struct

import hypothesis.strategies as st
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings

from tensorferry import LayoutMismatch, Missing, Shard, Store, WeightSync, load, save
from tensorferry.tensors.dtypes import DTYPES
from tensorferry.weights import packing, reading
from tests.cuda.test_frameworks import OnNpu
from tests.support import facts, random_bits
from tests.weights.models import blank, contents, loads_right, model, publish

_versions = itertools.count(1)


@pytest.fixture(scope="module", params=["shm", "tcp"])
def shared(request):
    with Store(capacity="128MiB", transport=request.param) as store:
        yield WeightSync(store, "shared", keep=1)


@pytest.fixture(params=["version", "checkpoint"])
def opened(request, shared, tmp_path):
    def open_(tensors, **options):
        if request.param == "checkpoint":
            save(tensors, tmp_path / "model.safetensors")
            return load(tmp_path, **options)
        shared.publish(next(_versions), tensors)
        return shared.open(**options)

    return open_


@st.composite
def tilings(draw, shape):
    """Boxes that make up the shape, some of them empty."""
    cuts = [sorted([0, n, *draw(st.lists(st.integers(0, n), max_size=2))]) for n in shape]
    return list(itertools.product(*([slice(*p) for p in itertools.pairwise(c)] for c in cuts)))


def _shard(array, box):
    return Shard(array[(*box, ...)], array.shape, [axis.start for axis in box])


@settings(max_examples=40)
@given(st.data())
def test_any_split_loads_into_any_other_and_writes_nothing_else(shared, data):
    shape = data.draw(st.lists(st.integers(1, 7), max_size=3).map(tuple))
    dtype, ranks = data.draw(st.sampled_from(["u1", "u2", "f8"])), data.draw(st.integers(1, 3))
    tensors = {f"t.{n}": random_bits(shape, dtype, n) for n in range(data.draw(st.integers(1, 5)))}
    boxes, version = data.draw(tilings(shape)), next(_versions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "PACK_BYTES", data.draw(st.sampled_from([1, 40, 1000])))
        cell_bytes = data.draw(st.integers(8, 200))
        patch.setattr(reading, "cell_bytes", lambda _: cell_bytes)
        for rank in range(ranks):
            own = {n: [_shard(a, box) for box in boxes[rank::ranks]] for n, a in tensors.items()}
            shared.publish(version, own, rank, ranks)
        wanted = data.draw(st.lists(st.sampled_from(list(tensors)), unique=True))
        chosen = data.draw(tilings(shape))[::2]
        outs, expected = (blank({n: a.T for n, a in tensors.items()}) for _ in range(2))
        for name, box in itertools.product(wanted, chosen):
            expected[name].T[(*box, ...)] = tensors[name][box]
        with shared.open() as weights:
            if data.draw(st.booleans()):
                weights.fetch()
            weights.copy_to({n: [_shard(outs[n].T, box) for box in chosen] for n in wanted})
            assert contents(dict(weights)) == contents(tensors)
    assert contents(outs) == contents(expected)


def test_later_versions_load_into_the_same_or_other_tensors(shared):
    parameter = torch.nn.Parameter(torch.zeros(4, 3))
    destinations = {"a": parameter, "b": torch.zeros(4, 3)}
    for change in range(4):
        tensors = {"a": torch.rand(4, 3), "b": torch.rand(4, 3)}
        shared.publish(next(_versions), tensors)
        if change == 2:
            parameter.data = torch.zeros(3, 4).T
        elif change == 3:
            destinations = dict(zip("ba", destinations.values(), strict=True))
        shared.open().copy_to(destinations)
        assert all(torch.equal(destinations[name], tensors[name]) for name in tensors)
    destinations["a"].data = destinations["b"].data
    with pytest.raises(ValueError, match="overlap"):
        shared.open().copy_to(destinations)


def test_parts_of_fused_parameters_are_destinations(opened):
    tensors = {name: torch.rand(8, 6).bfloat16() for name in "qkv"}
    rows, columns = torch.zeros(12, 6).bfloat16(), torch.zeros(8, 9).bfloat16()
    weights = opened(tensors)
    weights.copy_to(
        {n: Shard(v, (8, 6), (4, 0)) for n, v in zip("qkv", rows.split(4), strict=True)}
    )
    views = zip("qkv", columns.split(3, 1), strict=True)
    weights.copy_to({n: Shard(v, (8, 6), (0, 3)) for n, v in views})
    assert torch.equal(rows, torch.cat([t[4:] for t in tensors.values()]))
    assert torch.equal(columns, torch.cat([t[:, 3:] for t in tensors.values()], 1))


def _wrong_destinations():
    pool, fixed = np.zeros((4, 10), "f4"), np.zeros((4, 6), "f4")
    fixed.flags.writeable = False
    return [
        ({"c": pool, "d": pool}, Missing, "has no tensor 'c', nor 1 more"),
        ({"b": pool}, LayoutMismatch, r"'b' as float32 of shape \(4, 6\), .* shape \(4, 10\)"),
        ({"b": np.zeros((4, 6), "i4")}, LayoutMismatch, "'b' as float32 .* is int32"),
        ({"b": Shard(pool[:, :2], (4, 7), (0, 0))}, LayoutMismatch, r"'b' .* shape \(4, 7\)"),
        ({"a": pool[:, :6], "b": pool[:, 4:]}, ValueError, "of 'a' and 'b' overlap"),
        ({"a": pool[:, :6], "b": pool[:, :6]}, ValueError, "of 'a' and 'b' overlap"),
        ({"b": torch.zeros(6).expand(4, 6)}, ValueError, "tensor 'b': its elements overlap"),
        ({"b": fixed}, ValueError, "tensor 'b': it is read-only"),
        ({"b": torch.zeros(4, 6, device="meta")}, TypeError, "tensor 'b': it is a meta"),
    ]


def test_wrong_destinations_are_named_and_nothing_is_written(opened):
    weights = opened({name: np.ones((4, 6), "f4") for name in ("a", "b", "first")})
    for wrong, kind, text in _wrong_destinations():
        for call in weights.fetch, weights.copy_to:
            first = np.zeros((4, 6), "f4")
            with pytest.raises(kind, match=text):
                call({"first": first} | wrong)
            assert not first.any()


def test_a_model_with_tied_weights_loads_into_another(shared):
    def make():
        net = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4))
        net.append(torch.nn.Linear(4, 9))[2].weight = net[0].weight
        return net

    trainer, engine = make(), make()
    loss = (engine[2].weight ** 2).sum()
    shared.publish(next(_versions), trainer.state_dict())
    shared.open().copy_to(engine.state_dict())
    assert list(map(facts, engine.state_dict().values())) == list(
        map(facts, trainer.state_dict().values())
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_every_dtype_keeps_its_bits(shared):
    tensors = {
        name: torch.from_numpy(random_bits((3, 32), "u1") & (1 if name == "bool" else 255)).view(
            getattr(torch, name)
        )
        for name in DTYPES
        if hasattr(torch, name)
    }
    shared.publish(next(_versions), tensors)
    weights = shared.open(framework="torch")
    outs = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    weights.copy_to(outs)
    for name, tensor in tensors.items():
        assert facts(weights[name]) == facts(outs[name]) == facts(tensor)


@pytest.mark.parametrize(
    "convert", [torch.clone, torch.Tensor.numpy, lambda t: t.as_subclass(OnNpu)]
)
def test_floating_tensors_are_cast_as_torch_casts_them(shared, convert):
    tensors = {"a.0": torch.randn(5, 7).T, "a.1": torch.randn(7, 5), "b": torch.randn(3).half()}
    tensors["steps"] = torch.arange(3)
    shared.publish(
        next(_versions), {n: convert(t) for n, t in tensors.items()}, dtype=torch.bfloat16
    )
    for name, found in shared.open(framework="torch").items():
        assert facts(found) == facts(tensors[name] if name == "steps" else tensors[name].bfloat16())


def test_another_accelerators_tensors_are_written_by_their_framework(shared):
    whole, version = torch.rand(6, 4), next(_versions)
    for rank, half in enumerate(whole.as_subclass(OnNpu).split(3)):
        shared.publish(version, {"w": Shard(half, (6, 4), (3 * rank, 0))}, rank, 2)
    out = torch.zeros(6, 2).as_subclass(OnNpu)
    shared.open().copy_to({"w": Shard(out, (6, 4), (0, 1))})
    assert torch.equal(out.cpu(), whole[:, 1:3])


def test_a_tensor_outlives_its_version_and_cannot_change_it(shared):
    tensors = {"large": torch.rand(1 << 20), "small": torch.rand(4)}
    shared.publish(next(_versions), tensors)
    with shared.open(framework="torch") as weights:
        held = dict(weights)
        for name in tensors:
            weights[name].zero_()
            assert torch.equal(weights[name], tensors[name])
    for _ in range(3):
        shared.publish(next(_versions), {n: torch.zeros_like(t) for n, t in tensors.items()})
    assert all(torch.equal(held[name], tensors[name]) for name in tensors)


def test_a_remote_client_reads_only_its_slices(embedded):
    store = embedded(capacity="64MiB", transport="tcp")
    sync, options = WeightSync(store, "policy"), {"width": 512}
    publish(sync, 1, **options)
    before = _received()
    assert loads_right(sync.open(), 1, 4, **options)
    assert (
        1 / 4 < (_received() - before) / sum(a.nbytes for a in model(1, **options).values()) < 0.3
    )


def _received():
    """Bytes that this process's open TCP sockets have received."""
    total = 0
    for each in psutil.Process().net_connections("tcp"):
        with socket.socket(fileno=os.dup(each.fd)) as copy:
            total += struct.unpack_from("Q", copy.getsockopt(6, socket.TCP_INFO, 256), 128)[0]
    return total
