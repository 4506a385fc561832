"""Weight sync into real servers, of a small Llama whose random weights differ with each seed."""

import json
import shutil
import urllib.error

import pytest
import torch

from tensorferry import Shard, Store, WeightSync, load
from tests.engines.servers import connector, prompt, vllm
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1500)]

PROMPT = prompt(1, 120)
BACKEND = "--weight-transfer-config", '{"backend": "tensorferry"}'
TP_2 = "--tensor-parallel-size", "2"


@pytest.fixture(scope="module")
def checkpoints(smollm, tmp_path_factory):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folders = [tmp_path_factory.mktemp("llama") for _ in range(2)]
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 49152}
    config = LlamaConfig(**sizes, **heads, initializer_range=0.1, tie_word_embeddings=True)
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        LlamaForCausalLM(config).bfloat16().float().save_pretrained(folder)
        AutoTokenizer.from_pretrained(smollm).save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def texts(checkpoints):
    """What a fresh server on the second checkpoint gives."""
    with vllm(checkpoints[1]) as fresh:
        return fresh.ready().text(PROMPT)


def publish(sync, version, folder, change=lambda tensors: tensors, **options):
    """From three ranks, each with a third of every tensor's rows."""
    tensors = change(dict(load(folder, framework="torch")))
    for rank in range(3):
        own = {}
        for name, tensor in tensors.items():
            start, stop = (len(tensor) * n // 3 for n in (rank, rank + 1))
            own[name] = Shard(tensor[start:stop], tensor.shape, (start, 0)[: tensor.ndim])
        sync.publish(version, own, rank, 3, **options)


def update(server, version=None):
    server.call("/start_weight_update", {})
    server.call("/update_weights", {"update_info": {"version": version}})
    server.call("/finish_weight_update", {})


def ask(server):
    """Its text, and whether it loaded a stored prefix."""
    before = server.counter("loaded_tokens")
    text = server.text(PROMPT)
    eventually(server.is_idle)
    return text, server.counter("loaded_tokens") > before


def refusal(server, version):
    with pytest.raises(urllib.error.HTTPError) as raised:
        update(server, version)
    return raised.value.read().decode()


@pytest.mark.parametrize("options", [(), TP_2], ids=["TP 1", "TP 2"])
def test_an_updated_engine_answers_as_a_fresh_one(closing, checkpoints, texts, options, tmp_path):
    store, (old, new), after = closing(Store(capacity="1GiB")), checkpoints, texts
    sync, common = (
        WeightSync(store, "policy"),
        (*connector(store=store.address, model="m"), *BACKEND),
    )
    server = closing(vllm(old, *common, *options)).ready()
    source = {"store": store.address, "name": "policy"}
    assert "First call init" in refusal(server, 1)
    server.call("/init_weight_transfer_engine", {"init_info": source})
    before, _ = ask(server)
    server.forget()
    assert ask(server) == (before, True)
    assert before != after

    publish(sync, 1, new, lambda tensors: tensors | {"model.strange": torch.ones(3)})
    assert "strange" in refusal(server, 1)
    assert ask(server)[0] == before

    publish(sync, 2, new)
    update(server, 2)  # With no pause and no reset, so vLLM's own cache has the old blocks.
    assert ask(server) == (after, False)
    for _ in range(2):
        server.forget(external=True)
        assert ask(server) == (after, True)

    norm = "model.norm.weight"
    publish(sync, 3, old, lambda tensors: {n: t for n, t in tensors.items() if n != norm})
    assert norm in (text := refusal(server, 3))
    assert "has version 2 again" in text
    publish(sync, 4, old, lambda tensors: tensors | {norm: torch.ones(7)})
    assert f"'{norm}' with shape (7,)" in refusal(server, 4)
    assert "no version 9" in refusal(server, 9)
    server.forget()
    assert ask(server) == (after, True)

    publish(sync, 5, old, dtype="bfloat16")  # The engine has float32.
    eventually(lambda: "Version 5 of 'policy' is ready" in server.log(), 30)
    server.call("/pause", {})
    update(server)
    server.forget(external=True)
    server.call("/resume", {})
    assert ask(server) == (before, False)

    shutil.copytree(new, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    extra = "--model-loader-extra-config", json.dumps(source)
    joined = closing(
        vllm(tmp_path / "model", *common, *options, "--load-format", "tensorferry", *extra)
    )
    assert ask(joined.ready()) == (before, True)

    publish(sync, 6, new)
    update(joined, 6)
    for prefill, fetches in (server, 0), (joined, 1):
        if prefill is joined:
            update(server, 6)
        decode = joined if prefill is server else server
        tickets = prefill.offer(PROMPT)
        assert decode.text(PROMPT, kv_transfer_params=tickets) == after
        assert bool(decode.counter("fetches")) == bool(fetches)


def test_an_engine_with_no_load_plan_takes_whole_tensors(closing, checkpoints, texts):
    """LoRA makes vLLM reload layer by layer. There is no connector either."""
    store = closing(Store(capacity="1GiB"))
    server = closing(vllm(checkpoints[0], *BACKEND, "--enable-lora")).ready()
    server.call(
        "/init_weight_transfer_engine", {"init_info": {"store": store.address, "name": "p"}}
    )
    assert server.text(PROMPT) != texts
    publish(WeightSync(store, "p"), 1, checkpoints[1])
    update(server)
    assert server.text(PROMPT) == texts
    assert "as whole tensors" in server.log()
