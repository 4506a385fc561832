"""Through the real TransferQueue, on a real Ray. Run `make test-transfer-queue`."""

import contextlib
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest

from tensorferry import Corrupt, Store, StoreFull
from tensorferry.store.client import run_on
from tests.support import ROOT

FIXTURE = pathlib.Path(__file__).parent / "fixtures/cells-1.values"
pytestmark = [pytest.mark.engines, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def ray():
    pytest.importorskip("transfer_queue", reason="`make test-transfer-queue` installs it")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray probes outside addresses, so this runs only under tools/loopback-only")
    import ray

    ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
    yield ray
    ray.shutdown()


@contextlib.contextmanager
def started(**options):
    import transfer_queue as tq
    from omegaconf import OmegaConf

    from tensorferry.integrations.transfer_queue import BACKEND

    backend = {"storage_backend": BACKEND} | ({BACKEND: options} if options else {})
    try:
        tq.init(OmegaConf.create({"controller": {"polling_mode": True}, "backend": backend}))
        yield tq
    finally:
        tq.close()


def rollouts():
    import torch
    from tensordict import NonTensorStack, TensorDict

    tokens = [torch.arange(length) for length in (3, 1, 70_000)]
    fields = {
        "tokens": torch.nested.as_nested_tensor(tokens, layout=torch.jagged),
        "logits": torch.arange(12, dtype=torch.bfloat16).reshape(3, 4),
        "score": torch.tensor([0.5, 1.5, 2.5]),
        "text": NonTensorStack("é", "", np.str_("c")),
        "extra": NonTensorStack({"turns": [1, (2,)]}, None, {"image": torch.ones(2)}),
        "arrays": NonTensorStack(np.array([{"a": 1}, [2]], object), np.array([["x"]]), np.ones(2)),
    }
    return TensorDict(fields, batch_size=3)


def assert_same(got, expected):
    import torch

    for field in ("tokens", "logits", "score"):
        for ours, theirs in zip(got[field].unbind(), expected[field].unbind(), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for field in ("text", "extra", "arrays"):
        assert repr(list(got[field])) == repr(list(expected[field]))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_its_kv_calls_use_a_running_node_and_leave_nothing(ray, transport):
    keys = ["a", "b", "c"]
    with Store(capacity="64MiB") as store:
        store.set("another's", 1)
        with started(address=store.address, transport=transport) as tq:
            tq.kv_batch_put(keys, "train", rollouts())
            assert len(store.keys("transfer_queue/")) == 18
            got = tq.kv_batch_get(keys, "train")
            assert_same(got, rollouts())
            got["tokens"].values().add_(1)
            assert_same(tq.kv_batch_get(keys, "train"), rollouts())
            tq.kv_clear(keys[:2], "train")
            assert len(store.keys("transfer_queue/")) == 6
        assert store.keys() == ["another's"]


def test_a_worker_that_never_imports_the_backend_adds_a_field(ray):
    @ray.remote(max_calls=1)  # A reused worker would keep an earlier test's controller.
    def reward():
        import torch
        import transfer_queue as tq
        from tensordict import TensorDict

        tq.init()
        client = tq.get_client()
        meta = client.get_meta(["tokens"], 3, "train", task_name="reward")
        lengths = [len(row) for row in client.get_data(meta)["tokens"].unbind()]
        client.put(TensorDict({"reward": torch.tensor(lengths)}, batch_size=3), meta)

    with started() as tq:
        client = tq.get_client()
        client.put(rollouts(), partition_id="train")
        ray.get(reward.remote(), timeout=200)
        meta = client.get_meta([*rollouts().keys(), "reward"], 3, "train", task_name="update")
        got = client.get_data(meta)
        assert_same(got, rollouts())
        assert got["reward"].tolist() == [3, 1, 70_000]


def test_large_rows_are_private_and_other_objects_are_refused(ray):
    import torch
    from tensordict import NonTensorStack, TensorDict

    with started(capacity="64MiB") as tq:
        value = torch.rand(2048, 1024)
        tq.kv_put("k", "train", {"x": value})
        tq.kv_batch_get("k", "train")["x"].values().zero_()
        assert torch.equal(tq.kv_batch_get("k", "train")["x"][0], value)
        with pytest.raises(TypeError, match="it is a set"):
            tq.kv_batch_put(["j"], "train", TensorDict({"y": NonTensorStack({1})}, batch_size=1))


def from_verl():
    """Each kind of cell that verl's rollouts, datasets and processors make."""
    import torch
    from PIL import Image
    from tensordict import NonTensorStack, TensorDict

    images = [Image.new("RGB", (4, 3), (n, 2, 3)) for n in range(2)]
    positions = torch.arange(20).reshape(4, 5), torch.tensor([0, 2, 5])
    chat = [{"role": "user", "content": [{"type": "image", "image": images[0]}, {"text": "é"}]}]
    inputs = {"pixel_values": torch.ones(6, 8), "image_grid_thw": torch.tensor([[1, 2, 3]])}
    fields = {
        "position_ids": torch.nested.nested_tensor_from_jagged(*positions, jagged_dim=2),
        "uid": NonTensorStack(*np.array(["a", "bc"])),
        "raw_prompt": NonTensorStack(chat, np.array(chat, object)),
        "multi_modal_data": NonTensorStack({"image": images}, {"video": [np.ones((2, 3), "u1")]}),
        "multi_modal_inputs": NonTensorStack(inputs, {}),
        "extra_info": NonTensorStack({"index": np.int64(3), "tags": np.array(["x"])}, None),
        "tools": NonTensorStack({"state": TensorDict(mask=torch.eye(2))}, {}),
    }
    return TensorDict(fields, batch_size=2)


def test_it_gives_back_what_its_own_backend_does_for_verls_cells(ray):
    import transfer_queue as tq
    from tensordict import NonTensorData, TensorDict

    from tensorferry.queue.columns import as_columns
    from tests.tensors.test_classes import described

    def round_trip():
        tq.kv_batch_put(["a", "b"], "train", from_verl())
        got = tq.kv_batch_get(["a", "b"], "train")
        got["multi_modal_data"][1]["video"][0][0] = 1  # It is writable.
        return {field: described(list(cells)) for field, cells in as_columns(got).items()}

    tq.init()
    try:
        theirs = round_trip()
    finally:
        tq.close()
    with started(capacity="64MiB"):
        assert round_trip() == theirs
        shared = TensorDict({"source": NonTensorData("ab", batch_size=[2])}, batch_size=2)
        tq.kv_batch_put(["c", "d"], "train", shared)
        assert list(tq.kv_batch_get(["c", "d"], "train")["source"]) == ["ab", "ab"]


RUN = """
import sys
import ray
from tests.engines.test_transfer_queue import rollouts, started

ray.init("local", num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
with started(capacity="64MiB") as tq:
    tq.kv_batch_put(["a", "b", "c"], "train", rollouts(), tags=[{"n": n} for n in range(3)])
    tq.get_client().get_meta(["score"], 1, "train", task_name="update")
    tq.save_checkpoint(sys.argv[1])
ray.shutdown()
"""


def test_a_checkpoint_loads_after_a_restart_of_everything(ray, tmp_path):
    import torch

    @ray.remote(max_calls=1)  # A reused worker would keep an earlier test's controller.
    def load_in_a_worker(path):
        import transfer_queue as tq

        tq.init()
        tq.load_checkpoint(path)

    command = [sys.executable, "-c", RUN, tmp_path / "saved"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=200)
    with Store(capacity="64MiB") as store, started(address=store.address) as tq:
        tq.kv_put("other", "train", {"x": torch.ones(3)})  # It takes the index that "a" had.
        ray.get(load_in_a_worker.remote(tmp_path / "saved"), timeout=200)
        assert tq.kv_list("train")["train"] == {key: {"n": n} for n, key in enumerate("abc")}
        assert_same(tq.kv_batch_get(["a", "b", "c"], "train"), rollouts())
        meta = tq.get_client().get_meta(["score"], 2, "train", task_name="update")
        assert tq.get_client().get_data(meta)["score"].tolist() == [1.5, 2.5]
        assert len(store.keys("transfer_queue/")) == 18


def test_format_1_still_loads_and_a_store_too_small_for_it_keeps_no_cell(ray):
    from tensorferry.integrations.transfer_queue import _load

    with Store(capacity="4MiB") as store:
        run_on(store, _load, "job/", str(FIXTURE))
        assert (store["job/0@text"], store["job/1@x"].tolist()) == ("é", list(range(1000)))
    with Store(capacity="4KiB") as store:
        store["job/0@old"] = 1
        with pytest.raises(StoreFull):
            run_on(store, _load, "job/", str(FIXTURE))
        assert store.keys() == []


def test_a_checkpoint_without_sound_values_is_refused_and_changes_nothing(ray, tmp_path):
    import torch

    @ray.remote(max_calls=1)  # A reused worker would keep an earlier test's controller.
    def load_in_a_worker(path):
        import transfer_queue as tq

        tq.init()
        tq.load_checkpoint(path)

    def refused():
        return pytest.raises(NotImplementedError, match="Tensorferry backend cannot load")

    with started(capacity="64MiB") as tq:
        tq.kv_put("a", "train", {"x": torch.zeros(3)})
        tq.save_checkpoint(tmp_path / "whole")
        tq.save_checkpoint(tmp_path / "controller", include_storage=False)
        tq.kv_clear("a", "train")
        tq.kv_put("b", "train", {"x": torch.ones(3)})  # It takes the index that "a" had.
        with refused():
            tq.load_checkpoint(tmp_path / "controller")
        with refused():
            ray.get(load_in_a_worker.remote(tmp_path / "controller"), timeout=200)
        values = tmp_path / "whole/tensorferry.values"
        values.write_bytes(values.read_bytes()[:-1])
        with pytest.raises(Corrupt, match="cut short"):
            tq.load_checkpoint(tmp_path / "whole")
        values.unlink()
        with refused():  # As one that another backend saved.
            tq.load_checkpoint(tmp_path / "whole")
        assert list(tq.kv_list("train")["train"]) == ["b"]
        assert tq.kv_batch_get("b", "train")["x"][0].tolist() == [1, 1, 1]


def test_another_backend_still_loads_its_checkpoints(ray, tmp_path):
    import torch
    import transfer_queue as tq

    import tensorferry.integrations.transfer_queue  # noqa: F401

    tq.init()
    try:
        tq.kv_put("a", "train", {"x": torch.zeros(3)})
        tq.save_checkpoint(tmp_path / "saved")
        tq.kv_clear("a", "train")
        tq.load_checkpoint(tmp_path / "saved")
        assert tq.kv_batch_get("a", "train")["x"][0].tolist() == [0, 0, 0]
    finally:
        tq.close()


def test_an_unknown_option_is_named(ray):
    with pytest.raises(ValueError, match="no option 'adress'"), started(adress="127.0.0.1:1"):
        pass
