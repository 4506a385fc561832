"""A model's loader gets a published tensor's values, and a rank reads only its share."""

import pytest
import torch

from tensorferry import load, save
from tensorferry.files.weights import Weights
from tensorferry.integrations.sglang import lazy

WHOLE = torch.arange(6 * 8 * 2, dtype=torch.bfloat16).reshape(6, 8, 2)


@pytest.fixture
def tensor(tmp_path, closing):
    save({"w": WHOLE}, tmp_path / "model.safetensors")
    [(_, tensor)] = lazy.named_tensors(closing(load(tmp_path, framework="torch")))
    return tensor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "share",
    [
        lambda w: w,
        lambda w: w.narrow(0, w.size(0) // 2, 3).narrow(1, -5, 2),
        lambda w: torch.narrow(w[1:, 2:-1], -1, 1, w.shape[-1] // 2)[:2],
    ],
)
def test_a_narrowed_tensor_is_copied_without_reading_the_whole(tensor, monkeypatch, share, dtype):
    monkeypatch.delattr(Weights, "__getitem__")
    expected = share(WHOLE).to(dtype)
    fused = torch.nn.Parameter(torch.full((2, *expected.shape), -1, dtype=dtype).mT.contiguous().mT)
    fused.data[1].copy_(share(tensor))
    assert torch.equal(fused[1], expected)
    assert (fused[0] == -1).all()


def scaled_in_place(w):
    first = w.narrow(0, 0, 4)
    w[:2].mul_(2)
    return torch.empty(first.shape, dtype=w.dtype).copy_(first)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.narrow(1, 2, 4).transpose(0, 1).contiguous(),
        lambda w: torch.cat([w[:2], w[4:]]) + 1,
        lambda w: w[::2, 3].float(),
        lambda w: torch.empty(3, 8, 2).copy_(w[:1]),
        lambda w: torch.tensor([w.device.type == "cpu", w.data_ptr() > 0, w.is_contiguous()]),
        scaled_in_place,
    ],
)
def test_any_other_use_gets_the_real_tensor(tensor, use):
    assert type(found := use(tensor)) is torch.Tensor
    assert torch.equal(found, use(WHOLE.clone()))
