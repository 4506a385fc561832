import json
import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

from tensorferry import Corrupt, Missing, StoreFull, TensorInfo, Unavailable, load
from tests.files.crafted import crafted, entry
from tests.support import FRAMEWORKS, facts, pointer, usage

SHARDS = {"model-00001-of-00002.safetensors": "ab", "model-00002-of-00002.safetensors": "c"}
INDEX = "model.safetensors.index.json"


@pytest.fixture(params=[True, False], ids=["mapped", "read"])
def mmap(request):
    return request.param


@pytest.fixture
def sharded(tmp_path):
    """As in a Hugging Face cache: every name is a link to a blob in another folder."""
    (blobs := tmp_path / "blobs").mkdir()
    (folder := tmp_path / "my model [v2]").mkdir()
    for number, (shard, names) in enumerate(SHARDS.items()):
        tensors = {name: np.full(3, ord(name)) for name in names}
        safetensors.numpy.save_file(tensors, blobs / str(number), {"format": "pt"})
        (folder / shard).symlink_to(f"../blobs/{number}")
    weight_map = {name: shard for shard, names in SHARDS.items() for name in names}
    index = json.dumps({"metadata": {"total_size": 72}, "weight_map": weight_map})
    (blobs / "index").write_text(index, "utf-8-sig")
    (folder / INDEX).symlink_to("../blobs/index")
    return folder


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("model", ["distilgpt2", "distilgpt2_bfloat16"])
def test_the_real_checkpoint_is_bit_for_bit(request, model, framework, mmap):
    folder = request.getfixturevalue(model)
    expected = safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
    with load(folder, framework=framework, mmap=mmap) as weights:
        assert weights.keys() == expected.keys()
        for name, tensor in expected.items():
            assert facts(weights[name]) == facts(tensor)


def test_the_mapping_describes_tensors_and_they_outlive_it(tmp_path, mmap):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"w": np.arange(6.0).reshape(2, 3)}, path, {"step": "4"})
    descriptors = usage()[0]
    with load(path, framework="torch", device="cpu", mmap=mmap) as weights:
        assert usage()[0] == descriptors
        assert (list(weights), len(weights), weights.metadata) == (["w"], 1, {"step": "4"})
        assert weights.info("w") == TensorInfo("float64", (2, 3), 48)
        assert weights.get("x") is None
        with pytest.raises(Missing, match="no tensor 'x'"):
            weights["x"]
        tensor = weights["w"]
        assert pointer(tensor) == pointer(weights["w"])
    with pytest.raises(ValueError, match="closed"):
        weights["w"]
    assert tensor.add_(1).sum() == 21
    assert load(path)["w"].sum() == 15
    with pytest.raises(Unavailable):
        load(path, device="cuda:99")


@pytest.mark.parametrize("named", ["folder", "index", "folder without an index"])
def test_a_sharded_checkpoint_of_links_opens(sharded, mmap, named):
    metadata = {"format": "pt", "total_size": "72"}
    if named == "folder without an index":
        (sharded / INDEX).unlink()
        del metadata["total_size"]
    weights = load(sharded / INDEX if named == "index" else sharded, mmap=mmap)
    assert {name: tensor[0] for name, tensor in weights.items()} == {"a": 97, "b": 98, "c": 99}
    assert weights.metadata == metadata


@pytest.mark.parametrize("gone", [["../blobs/1"], [INDEX, "model-00002-of-00002.safetensors"]])
def test_a_missing_shard_is_named(sharded, gone):
    for name in gone:
        (sharded / name).unlink()
    with pytest.raises(Corrupt, match=r"'model-00002-of-00002.safetensors' is missing"):
        load(sharded)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ({"weight_map": {"a": "../blobs/0"}}, "outside its folder"),
        ({"weight_map": {"a": "/etc/passwd"}}, "outside its folder"),
        ({"weight_map": {"a": "nul\0"}}, "is missing"),
        ({"weight_map": {"c": next(iter(SHARDS))}}, "tensor 'c' is not in"),
        ({"weight_map": {"a": 1}}, "not an index"),
        ({"hidden_size": 576}, "not an index"),
        ([], "not an object"),
    ],
)
def test_a_wrong_index_is_refused(sharded, index, cause):
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(Corrupt, match=cause):
        load(sharded)


def test_a_folder_that_is_not_one_checkpoint_says_what_it_holds(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        load(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(Corrupt, match=r"pickle checkpoint \(pytorch_model.bin\)"):
        load(tmp_path)
    for name in ("one", "two"):
        (tmp_path / f"{name}.safetensors").write_bytes(crafted({"w": entry(0, 1)}, b"1"))
    with pytest.raises(Corrupt, match=r"'w' is a duplicate, in both .*one.* and .*two"):
        load(tmp_path)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("padding", range(4))
def test_data_that_is_not_aligned_loads_correctly(tmp_path, framework, mmap, padding):
    values = np.array([1.5, -2.25, 1e300])
    header = json.dumps({"byte": entry(0, 1), "wide": entry(1, 25, "F64", [3])}) + " " * padding
    (tmp_path / "w").write_bytes(crafted(header.encode(), b"\7" + values.tobytes()))
    tensor = load(tmp_path / "w", framework=framework, mmap=mmap)["wide"]
    assert facts(tensor) == facts(values)
    assert pointer(tensor) % 8 == 0


def test_a_dtype_that_the_framework_lacks_fails_that_tensor_alone(tmp_path):
    header = {"u": entry(0, 2, "U16", [1]), "packed": entry(2, 5, "F6_E2M3", [4])}
    header |= {"odd": entry(5, 6, "F4", [2, 1]), "pair": entry(6, 7, "F4", [2]), "ok": entry(7, 8)}
    (tmp_path / "w").write_bytes(crafted(header, bytes(7) + b"\4"))
    weights = load(tmp_path / "w", framework="paddle")
    for name, cause in (
        ("u", "Paddle has no uint16"),
        ("packed", "float6_e2m3fn is packed"),
        ("odd", r"last axis of \(2, 1\) is odd"),
        ("pair", "Paddle has no float4_e2m1fn_x2. Use framework='torch'"),
    ):
        assert name in weights
        with pytest.raises(TypeError, match=f"tensor '{name}' of .*{cause}"):
            weights[name]
    assert weights["ok"].tolist() == [4]


def test_a_file_with_no_tensors_opens(tmp_path, mmap):
    safetensors.numpy.save_file({}, tmp_path / "w")
    assert dict(load(tmp_path / "w", mmap=mmap)) == {}


@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="needs THP")
def test_a_mapped_file_asks_to_be_read_in_huge_pages(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(8)}, tmp_path / "w")
    with load(tmp_path / "w"), open("/proc/self/smaps") as mappings:
        details = mappings.read().partition(f"{tmp_path}/w\n")[2]
    assert "hg" in details.partition("VmFlags:")[2].splitlines()[0].split()


def test_a_sparse_file_larger_than_memory_costs_only_its_header(tmp_path):
    nbytes = 1 << 40
    with open(tmp_path / "w", "wb") as file:
        file.write(crafted({"huge": entry(0, nbytes)}))
        file.seek(nbytes - 1, os.SEEK_CUR)
        file.write(b"\7")
    before = usage()[2]
    tensor = load(tmp_path / "w")["huge"]
    assert (tensor[0], tensor[-1], len(tensor)) == (0, 7, nbytes)
    assert usage()[2] - before < 1 << 20
    with pytest.raises(StoreFull, match="mmap=False"):
        load(tmp_path / "w", mmap=False)
    (tmp_path / "w").unlink()
