"""Weights from and to a GPU."""

import numpy as np
import pytest

from tensorferry import Shard, Store, WeightSync, load, save
from tests.cuda.machine import Mirrored, on_gpu
from tests.support import facts, random_bits


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_shards_go_from_a_gpu_to_strided_views_on_one(gpu, closing, transport, tmp_path):
    sync = WeightSync(closing(Store(capacity="64MiB", transport=transport)), "policy")
    tensors = {f"w.{n}": random_bits((600, 700), "i4", n) for n in range(3)}
    for rank in 0, 1:
        halves = {name: on_gpu(a[300 * rank :][:300].copy()) for name, a in tensors.items()}
        sync.publish(
            1, {n: Shard(a, (600, 700), (300 * rank, 0)) for n, a in halves.items()}, rank, 2
        )
    save(tensors, tmp_path / "model.safetensors")
    for weights in sync.open(), load(tmp_path):
        fused = Mirrored(blank := np.zeros((600, 1000), "i4"))
        views = {name: fused.like(blank[:, 300 * n :][:, :300]) for n, name in enumerate(tensors)}
        weights.copy_to({name: Shard(v, (600, 700), (0, 100)) for name, v in views.items()})
        expected = [*(a[:, 100:400] for a in tensors.values()), np.zeros((600, 100), "i4")]
        assert fused.pull().tobytes() == np.hstack(expected).tobytes()


def test_a_gpus_tensors_are_cast(gpu, closing):
    sync, values = WeightSync(closing(Store()), "policy"), np.random.default_rng(0).random(99, "f4")
    sync.publish(1, {"w": on_gpu(values)}, dtype="float16")
    assert facts(sync.open()["w"]) == facts(values.astype("f2"))
