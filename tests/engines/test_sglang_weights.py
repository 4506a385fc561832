"""SGLang's real server loads versions of a WeightSync."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensorferry import Shard, Store, TensorferryError, WeightSync, load, save
from tests.engines.checkpoints import negated
from tests.engines.families import FAMILIES, TOKENS, greedy
from tests.engines.servers import prompt
from tests.engines.sglang_servers import Answer, SGLang, storage
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PROMPT = prompt(1, 60)


def trained(model, folder):
    """Its text differs, and the KV of `model` would garble it."""
    weights = dict(load(negated(model, folder), framework="torch", mmap=False))
    weights["model.norm.weight"] = weights["model.norm.weight"].flip(0)
    save(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return weights


def ask(server, prompt=PROMPT):
    """The answer, and whether any of the prompt came from storage."""
    server.flush()
    reply = server.reply(prompt)
    return Answer.of(reply), reply["meta_info"]["cached_tokens"] > 0


def gives(server, expected, prompt=PROMPT):
    answer, is_hit = ask(server, prompt)
    assert answer.matches(expected), (answer, expected)
    return "hit" if is_hit else "miss"


def test_a_server_that_loads_a_version_answers_as_a_fresh_one_and_shares_its_kv(
    closing, smollm, tmp_path
):
    sync = WeightSync(store := closing(Store(capacity="1GiB")), "policy")
    weights = trained(smollm, tmp_path)
    server = closing(SGLang(smollm, *storage(store)))
    fresh = closing(SGLang(tmp_path, *storage(store), "--weight-version", "41")).ready()
    (before, _), (after, _) = ask(server.ready()), ask(fresh)
    assert before.text != after.text
    assert gives(server, before) == "hit"

    sync.publish(41, weights)
    server.load(sync, store, 41)
    assert [gives(server, after) for _ in range(3)] == ["miss", "hit", "hit"]
    assert server.reply("Hello")["meta_info"]["weight_version"] == "41"
    fresh.load(sync, store, 41)
    assert gives(fresh, after) == "hit"
    server.load(sync, store, 41)
    assert gives(server, after) == "hit"

    # A later run gives the number to other weights.
    sync.delete()
    sync.publish(41, dict(load(smollm)))
    server.load(sync, store, 41)
    assert [gives(server, before) for _ in range(2)] == ["miss", "hit"]


def test_shards_load_into_two_ranks_and_a_version_that_does_not_fit_changes_nothing(
    closing, tmp_path
):
    model = FAMILIES["llama"].build(tmp_path)
    sync = WeightSync(store := closing(Store(capacity="256MiB")), "policy", keep=9)
    options = "--skip-tokenizer-init", "--tp-size", "2"
    server = closing(SGLang(tmp_path, *storage(store), *options))
    before = Answer(*greedy(model))
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.05)
    weights, after = model.state_dict(), Answer(*greedy(model))
    for rank in range(3):
        shards = {}
        for name, whole in weights.items():
            parts = whole.tensor_split(3)
            offset = (sum(map(len, parts[:rank])), *[0] * (whole.ndim - 1))
            shards[name] = Shard(parts[rank], whole.shape, offset)
        sync.publish(1, shards, rank, 3)

    assert gives(server.ready(), before, TOKENS) == "miss"
    server.load(sync, store, 1)
    assert after.tokens != before.tokens
    assert gives(server, after, TOKENS) == "miss"

    zeros = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    last = "model.layers.3.self_attn.k_proj.weight"
    wrong = {
        "has no tensor 'module.lm_head.weight'": {f"module.{n}": w for n, w in zeros.items()},
        f"lacks tensor '{last}'": {n: w for n, w in zeros.items() if n != last},
        f"'{last}' is float32 .256, 256.": zeros | {last: torch.zeros(256, 256)},
        f"'{last}' is int8": zeros | {last: zeros[last].to(torch.int8)},
        "has no version 6": None,
    }
    for version, (problem, tensors) in enumerate(wrong.items(), 2):
        if tensors:
            sync.publish(version, tensors)
        with pytest.raises(TensorferryError, match=f"{problem}.*keeps the weights"):
            server.load(sync, store, version)
        assert gives(server, after, TOKENS) == "hit"
    assert server.reply(TOKENS[:3])["meta_info"]["weight_version"] == "1"

    # With no checkpoint to check against, a load can fail part-way. Then the server stays paused.
    shutil.move(tmp_path / "model.safetensors", tmp_path / "gone")
    sync.publish(7, zeros | {last: torch.zeros(3, 3)})
    with pytest.raises(TensorferryError, match="now mixed"):
        server.load(sync, store, 7)
    with pytest.raises(TimeoutError):
        server.reply(TOKENS[:3], timeout=2)
    server.load(sync, store, 1)
    assert gives(server, after, TOKENS) == "hit"


def test_a_busy_server_loads_a_version(closing, tmp_path):
    model = FAMILIES["llama"].build(tmp_path)
    sync = WeightSync(store := closing(Store(capacity="256MiB")), "policy")
    options = "--skip-tokenizer-init", "--max-total-tokens", "8192"
    server = closing(SGLang(tmp_path, *storage(store), *options)).ready()
    for version, (pause, ending) in enumerate([("retract", "length"), ("abort", "abort")]):
        model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)
        sync.publish(version, model.state_dict())
        with ThreadPoolExecutor(8) as threads:
            steps = server.log().count("Decode batch")
            long = [threads.submit(server.reply, TOKENS[n:], 600) for n in range(3)]
            eventually(lambda steps=steps: server.log().count("Decode batch") > steps, 60)
            for n in range(3, 30):  # Their pages are on their way to storage.
                threads.submit(server.reply, TOKENS[n:], 1)
            server.load(sync, store, version, pause=pause)
            facts = [reply.result()["meta_info"] for reply in long]
        assert {each["finish_reason"]["type"] for each in facts} == {ending}
        assert pause == "abort" or {each["weight_version"] for each in facts} == {str(version)}
        gives(server, Answer(*greedy(model)), TOKENS)
