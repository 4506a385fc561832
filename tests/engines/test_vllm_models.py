"""Each family of models through the hand-off and the prefix cache, on real servers."""

import pytest

from tensorferry import Store
from tests.engines.families import FAMILIES, TOKENS
from tests.engines.servers import connector, free_port, vllm
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PROMPT = TOKENS[:299]  # After all 300, two of Qwen3-Next's tokens tie within bfloat16's rounding.
TP2, PP2 = ("-tp", "2"), ("--pipeline-parallel-size", "2")
# The family, how many KV groups it has, and the options of prefill and of decode.
CASES = {
    "gemma3": ("gemma3", 2, (), ()),
    "gpt_oss": ("gpt_oss", 2, (), ()),
    "qwen3_next": ("qwen3_next", 2, (), ()),
    "nemotron_h": ("nemotron_h", 2, (), ()),
    "deepseek_mla": ("deepseek_mla", 1, (), ()),
    "mistral": ("mistral", 1, (), ()),
    "llama4": ("llama4", 2, (), ()),
    "mamba2": ("mamba2", 1, (), ()),
    "llama, two stages": ("llama", 1, PP2, PP2),
    "llama, one rank to two": ("llama", 1, (), TP2),
    "llama, small blocks to large": ("llama", 1, (), ("--block-size", "64")),
    "gemma3, two stages to two ranks": ("gemma3", 2, PP2, TP2),
    "nemotron_h, two ranks to two stages": ("nemotron_h", 2, TP2, PP2),
    "qwen3_next, one rank to two": ("qwen3_next", 2, (), TP2),
    "mamba2, one rank to two": ("mamba2", 1, (), TP2),
}


def serve(folder, family, *options, **environment):
    return vllm(folder, "--skip-tokenizer-init", *FAMILIES[family].options, *options, **environment)


def answer(server, prompt=PROMPT, count=8, *, own_cache=False, **more):
    """From an idle server: tokens, and log-probabilities."""
    eventually(server.is_idle, 60)
    if not own_cache:
        server.forget()
    options = {"return_token_ids": True, "ignore_eos": True, "logprobs": 0}
    options["return_tokens_as_token_ids"] = True
    [choice] = server.complete(prompt, count, **options, **more)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def agree(found, expected, tolerance):
    return found[0] == expected[0] and found[1] == pytest.approx(expected[1], abs=tolerance)


def counted(server, name, call):
    """What the call returns, and how much it adds to a counter."""
    before = server.counter(name)
    result = call()
    eventually(server.is_idle, 60)
    return result, server.counter(name) - before


@pytest.mark.parametrize("case", CASES)
def test_both_jobs_give_a_single_servers_answer(closing, tmp_path, case):
    family, groups, *options = CASES[case]
    FAMILIES[family].build(tmp_path)
    is_bfloat16 = "bfloat16" in FAMILIES[family].options
    tolerance = 0.1 if is_bfloat16 else 1e-3
    store = closing(Store(capacity="256MiB"))
    (spoiled := tmp_path / "spoiled").write_text("")
    listen = f"127.0.0.1:{free_port()}"  # Further ranks take the next ports.
    prefill = closing(serve(tmp_path, family, *options[0], *connector(listen=listen)))
    settings = connector("tests.engines.sabotage", store=store.address)
    decode = serve(tmp_path, family, *options[1], *settings, SPOILED_GROUP_FILE=str(spoiled))
    closing(decode).ready()

    def handed_off():
        return answer(decode, kv_transfer_params=prefill.offer(PROMPT))

    # With no tickets and no store, the connector does nothing.
    expected = answer(prefill.ready())
    found, fetched = counted(decode, "fetched_bytes", handed_off)
    assert agree(found, expected, tolerance)
    assert fetched > 0 == decode.counter("failed_fetches")
    eventually(lambda: prefill.counter("sent_bytes") == fetched)

    def empty_store():
        eventually(decode.is_idle, 60)
        store.delete(*store.keys())

    # What the next turn gives when it hits in vLLM's own cache.
    empty_store()
    reply, _ = answer(decode, count=100)
    next_turn = [*PROMPT, *reply, *PROMPT[:20]]
    empty_store()
    expected_next = answer(decode, next_turn, own_cache=True)

    empty_store()
    assert answer(decode, count=100)[0] == reply
    found, loaded = counted(decode, "loaded_tokens", lambda: answer(decode))
    assert agree(found, expected, tolerance)
    assert loaded >= 256

    found, loaded_later = counted(decode, "loaded_tokens", lambda: answer(decode, next_turn))
    assert agree(found, expected_next, 1e-3)
    if not is_bfloat16:  # There, even vLLM's own hit is up to 0.13 from recomputing.
        assert agree(found, answer(prefill, next_turn), tolerance)
    assert loaded_later / loaded >= 384 / 288
    assert decode.counter("failed_loads") == decode.counter("failed_saves") == 0

    for group in range(groups):
        spoiled.write_text(str(group))
        assert not agree(handed_off(), expected, tolerance)
        assert not agree(answer(decode), expected, tolerance)
