"""Frameworks' own tensors: torch on a real GPU, and accelerators that only a framework can copy."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tensorferry import (
    Aborted,
    KVEndpoint,
    KVLayout,
    PagedCache,
    PrefixCache,
    Store,
    Unavailable,
    load,
    save,
)
from tensorferry.cuda.streams import handle_of
from tensorferry.tensors.bits import view_bits
from tensorferry.tensors.device import current_stream
from tests.cuda.machine import Stall, on_gpu, read
from tests.support import eventually, run_cli

LAYOUT = KVLayout(layers=2, kv_heads=2, head_dim=8, block_size=4, dtype="bfloat16")


@pytest.fixture
def torch_gpu(real_gpu):
    if not torch.cuda.is_available():
        pytest.skip("this torch is not a CUDA build")
    return real_gpu


class OnNpu(torch.Tensor):
    """Stands in for a tensor on another accelerator: only torch's own copies reach its bytes."""

    def __dlpack_device__(self):
        raise ValueError("Unknown device type npu for Dlpack")

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


def test_another_accelerators_tensors_go_through_their_frameworks_copy(tmp_path):
    values = torch.arange(24.0).reshape(4, 6).bfloat16().T
    tensor, out = values.as_subclass(OnNpu), torch.zeros_like(values).as_subclass(OnNpu)
    with Store() as store:
        store.set("k", {"w": tensor})
        assert torch.equal(store.get("k")["w"], values)
        with pytest.raises(ValueError, match=r"shape \(5, 4\)"):
            store.get("k", out={"w": out[1:]})
        assert store.get("k", out={"w": out})["w"] is out
    assert torch.equal(out.cpu(), values)
    save({"w": tensor}, tmp_path / "w")
    assert torch.equal(load(tmp_path / "w", framework="torch")["w"], values)
    assert load(tmp_path / "w", framework="torch", device="meta")["w"].is_meta
    with pytest.raises(Unavailable, match="torch cannot use device='npu:0'"):
        load(tmp_path / "w", framework="torch", device="npu:0")
    with pytest.raises(ValueError, match="name its framework"):
        load(tmp_path / "w", device="npu:0")


def test_a_cache_on_another_accelerator_sends_and_receives_just_its_tokens(closing):
    source, destination = torch.randn(2, 2, 8, 2, 4, 8).bfloat16(), torch.zeros(2, 2, 8, 4, 2, 8)
    source, destination = source.transpose(3, 4), destination.bfloat16()
    caches = [PagedCache(LAYOUT, *pool.as_subclass(OnNpu)) for pool in (source, destination)]
    prefill, decode = (closing(KVEndpoint(cache, transport="tcp")) for cache in caches)
    expected = destination.clone()

    def expect(there, here, tokens, layers=slice(None)):
        for index, slot in (divmod(token, 4) for token in tokens):
            expected[:, layers, here[index], slot] = source[:, layers, there[index], slot]
        assert torch.equal(destination, expected)

    link, incoming = prefill.connect([decode.address]), decode.expect("r", [5, 2], 7, start=1)
    link.write_cache("r", [1, 3], 7, layer=0)
    incoming.wait_layer(0)
    expect([1, 3], [5, 2], range(1, 7), 0)
    link.write_cache("r", [1, 3], 7, layer=1)
    incoming.wait()
    expect([1, 3], [5, 2], range(1, 7))
    eventually(decode.fetch([prefill.offer("t", [6], 3).ticket], [0], 3).done)
    expect([6], [0], range(3))
    cancelled, waits = decode.expect("half", [4], 4), []
    side = SimpleNamespace(synchronize=lambda: waits.append(1))
    link.write_cache("half", [1], 4, layer=0, stream=side).result(30)
    cancelled.cancel()
    with pytest.raises(Aborted):
        cancelled.wait_layer(0)
    assert waits == [1]
    saver, loader = (
        PrefixCache(store, c, model="m") for store in [closing(Store())] for c in caches
    )
    saver.save(range(5), [7])
    assert loader.load(range(8), [7, 1], start=2) == 4
    expect([7], [7], range(2, 4))
    with pytest.raises(Unavailable, match="torch cannot use device='npu:0'"):
        PagedCache.allocate(LAYOUT, 2, framework="torch", device="npu:0")


def test_a_framework_built_without_cuda_says_so(double_gpu):
    if torch.version.cuda:
        pytest.skip("this torch is a CUDA build")
    with pytest.raises(Unavailable, match="Install its CUDA build"):
        PagedCache.allocate(LAYOUT, 2, framework="torch", device="cuda")


def test_the_torch_calls_for_a_models_pool_on_a_gpu_agree_with_those_for_the_host(monkeypatch):
    from tensorferry.integrations.transformers import blocks

    keys, values = torch.randn(2, 1, 2, 7, 8).bfloat16()
    ours, theirs = (PagedCache.allocate(LAYOUT, 4, framework="torch") for _ in range(2))
    blocks.write_tokens(theirs, 0, [3, 1], 7, keys, values)
    monkeypatch.setattr(blocks, "_on_gpu", lambda paged: paged)
    blocks.write_tokens(ours, 0, [3, 1], 7, keys, values)
    assert torch.equal(ours.keys[0], theirs.keys[0])
    assert all(map(torch.equal, blocks.read_tokens(ours, 0, [3, 1], 7), (keys, values)))


@pytest.mark.gpu
def test_torch_follows_its_current_stream_with_permuted_views(torch_gpu):
    source = torch.zeros(2, 2, 8, 2, 4, 8, dtype=torch.bfloat16, device="cuda").transpose(3, 4)
    values = torch.randn_like(source)
    source.copy_(source.clone())  # Loading a kernel later would wait for the stalled stream.
    torch.cuda.synchronize()
    ours = PagedCache.allocate(LAYOUT, 8, framework="torch", device="cuda")
    with KVEndpoint(PagedCache(LAYOUT, *source)) as prefill, KVEndpoint(ours) as decode:
        link, incoming = prefill.connect([decode.address]), decode.expect("r", [5, 2], 8)
        with Stall() as stall, torch.cuda.stream(torch.cuda.ExternalStream(stall.stream.handle)):
            assert handle_of(torch.cuda.current_stream()) == stall.stream.handle
            assert current_stream(view_bits(source).array) == stall.stream.handle
            source.copy_(values)
            link.write_cache("r", [1, 3], 8)
            assert not incoming.done()
        assert incoming.wait().transport == "cuda-ipc"
    assert torch.equal(ours.values[1][[5, 2]], values[1, 1][[1, 3]])


@pytest.mark.gpu
def test_torch_tensors_pass_through_the_store_files_and_handles(torch_gpu, tmp_path):
    source, target = (torch.nn.Linear(300, 200).cuda() for _ in range(2))
    with Store() as store:
        store.set("weights", dict(source.named_parameters()))
        store.get("weights", out=dict(target.named_parameters()))
    save(target.state_dict(), tmp_path / "w")
    weight = load(tmp_path / "w", framework="torch", device="cuda")["weight"]
    assert weight.is_cuda
    assert torch.equal(weight, source.weight)
    shared = torch.from_dlpack(torch_gpu.ipc_open(torch_gpu.ipc_export(source.weight[7:].T)))
    assert torch.equal(shared, source.weight[7:].T)
    memory = on_gpu(np.zeros(2, "u1"))
    torch.from_dlpack(memory).add_(3)
    assert read(memory) == b"\3\3"


@pytest.mark.gpu
def test_the_demo_runs_on_the_gpu(torch_gpu, tmp_path):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    prompt = " ".join(map(str, range(40)))
    done = run_cli("demo", "--model", tmp_path, "--prompt", prompt, "--device", "cuda", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["transport"], result["matches"]) == ("cuda-ipc", True)
