"""Tensors that are more than their elements are refused by name, on every path that writes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tensorferry import KVBuffer, KVLayout, PagedCache, Queue, Store, load, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Metres(np.ndarray):
    def __array_finalize__(self, _):
        self.unit = "m"


class Slotted(np.ndarray):
    __slots__ = ["offset"]


class OwnMasked(np.ma.MaskedArray):
    pass


class Boxes(torch.Tensor):
    pass


class Params(torch.nn.Parameter):
    pass


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def having(tensor, **attributes):
    for name, value in attributes.items():
        setattr(tensor, name, value)
    return tensor


def dtensor():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    return DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0]), [Shard(0)])


def sharded():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    return sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 2)


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2)


def paddle_distributed():
    import paddle
    import paddle.distributed as across

    mesh = across.ProcessMesh([0], dim_names=["x"])
    return across.shard_tensor(paddle.ones([2]), mesh, [across.Shard(0)])


NOT_STRIDED = {
    "MaskedArray, whose mask.*filled": lambda: np.ma.array([1.0, 2.0], mask=[0, 1]),
    "MaskedArray, whose mask": lambda: np.ma.array([1, 2], ">i4", mask=[0, 1]),
    "OwnMasked, whose mask": lambda: OwnMasked([1.0, 2.0], mask=[0, 1]),
    "np.ma.masked, whose mask": lambda: np.ma.masked,
    "DTensor.*sharded.*WeightSync.*to_local.*full_tensor": dtensor,
    "DTensor": lambda: torch.nn.Parameter(dtensor()),
    "ShardedTensor.*local_shards": sharded,
    "FakeTensor.*no values": fake,
    "MaskedTensor.*get_mask": lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 0),
    "Wrapper, which has no memory": lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)),
    "meta tensor": lambda: torch.ones((), dtype=torch.int64, device="meta"),
    "sparse_coo.*to_dense": lambda: torch.eye(2).to_sparse(),
    "sparse_csr.*to_dense": lambda: torch.eye(2).to_sparse_csr(),
    "mkldnn.*to_dense": lambda: torch.eye(2).to_mkldnn(),
    "quantized.*dequantize": lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
    "distributed Paddle.*unshard": paddle_distributed,
}
WITH_ATTRIBUTES = {
    r"Metres, whose attributes would be lost \(unit\)": lambda: np.ones(2).view(Metres),
    r"Slotted.*\(offset\)": lambda: having(np.ones(2).view(Slotted), offset=3),
    r"Boxes.*\(format\)": lambda: having(torch.ones(2).as_subclass(Boxes), format="xyxy"),
    r"Params.*\(quant_state\)": lambda: having(Params(torch.ones(2)), quant_state=[2.0], other=1),
}
REFUSED = NOT_STRIDED | WITH_ATTRIBUTES


@pytest.fixture(scope="module")
def store():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with Store(capacity="16MiB") as store:
        yield store
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def queue(store):
    with Queue(store, "kinds", tasks=["t"]) as queue:
        yield queue


@pytest.mark.parametrize("cause", REFUSED)
def test_every_write_refuses_it_by_name(store, queue, tmp_path, cause):
    tensor, plain = REFUSED[cause](), np.ones((1, 1, 1, 1))
    for where, write in (
        ("tensor 'w'", lambda: save({"w": tensor}, tmp_path / "w")),
        ("value", lambda: store.set("k", tensor)),
        (r"value\['a'\]\[1\]", lambda: store.mset(["k"], [{"a": [1.0, tensor]}])),
        ("Column 'x'", lambda: queue.put({"x": tensor})),
        ("Column 'x', entry 0", lambda: queue.put({"x": [tensor, tensor]})),
        ("Column 'x', entry 1", lambda: queue.put({"x": [torch.ones(2), tensor]})),
        ("key", lambda: KVBuffer(store).insert([1], None, tensor, plain, None, "r")),
    ):
        with pytest.raises(TypeError, match=f"{where}: .*{cause}"):
            write()
    assert ("k" in store, list(tmp_path.iterdir())) == (False, [])


@pytest.mark.parametrize("cause", NOT_STRIDED)
def test_it_is_no_destination_either(store, cause):
    tensor = NOT_STRIDED[cause]()
    store.set("plain", np.ones(2))
    with pytest.raises(TypeError, match=f"out for 'plain': .*{cause}"):
        store.get("plain", out=tensor)
    with pytest.raises(TypeError, match=cause):
        PagedCache(KVLayout(1, 1, 1, 1, "float32", value_dim=0), [tensor])


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_is_a_column_but_no_value(store, queue, layout):
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=layout)
    for write in (lambda: store.set("k", nested), lambda: queue.put({"x": [nested, nested]})):
        with pytest.raises(TypeError, match=r"[nN]ested.*unbind"):
            write()
    rows = queue.get(queue.put({"x": nested}), ["x"])["x"]
    assert [row.tolist() for row in rows] == [[1], [1, 1]]


def test_masked_tokens_and_roi_are_refused(store):
    masked, plain = np.ma.array([1, 1], mask=[0, 1]), np.ones((1, 2, 1, 1))
    for tokens, roi in ((masked, None), ([1, 2], masked)):
        with pytest.raises(TypeError, match="mask would be lost"):
            KVBuffer(store).insert(tokens, roi, plain, plain, None, "r")


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_that_adds_nothing_is_written_as_its_elements(store, tmp_path):
    np.ones(2).tofile(tmp_path / "raw")
    tensors = {
        "memmap": np.memmap(tmp_path / "raw", float),
        "matrix": np.matrix([[1.0, 1.0]])[0],
        "bare": torch.ones(2).as_subclass(Boxes),
        "buffer": torch.nn.Buffer(torch.ones(2).as_subclass(Boxes)),
        "engine's": having(Params(torch.ones(2)), weight_loader=print, quant_state=None),
    }
    store.set("subclasses", tensors)
    save(tensors | {"nothing masked": np.ma.array([1.0, 1.0], mask=False)}, tmp_path / "w")
    for found in (*store.get("subclasses").values(), *load(tmp_path / "w").values()):
        assert found.reshape(-1).tolist() == [1, 1]
