"""Tensor parallelism, MLA and refusals, on small models with random weights."""

import pytest
import torch

from tensorferry import Store
from tests.engines.servers import connector, vllm

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "initializer_range": 0.2, "max_position_embeddings": 2048}
TOKENS = [7 * number % 509 for number in range(150)]


def build(folder, kind, **more):
    """Saves the model, and returns how transformers continues TOKENS with it."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | more)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    return model.generate(torch.tensor([TOKENS]), **options)[0, -8:].tolist()


def serve(model, *options):
    return vllm(model, "--skip-tokenizer-init", *options)


def continuation(server, **more):
    reply = server.complete(TOKENS, return_token_ids=True, ignore_eos=True, **more)
    return reply["choices"][0]["token_ids"]


def check_both_jobs(prefill, decode, expected):
    params = prefill.ready().offer(TOKENS)
    assert continuation(decode.ready(), kv_transfer_params=params) == expected
    assert decode.figure("fetches") > 0 == decode.figure("failed_fetches")
    decode.forget()
    assert continuation(decode) == expected
    assert decode.figure("loaded_tokens") > 0 == decode.figure("failed_loads")


def test_one_prefill_rank_serves_two_decode_ranks(closing, tmp_path):
    expected = build(tmp_path, "llama", num_key_value_heads=2)
    options = connector(store=closing(Store(capacity="64MiB")).address)
    prefill, decode = (closing(serve(tmp_path, *options, "-tp", size)) for size in "12")
    check_both_jobs(prefill, decode, expected)


def test_a_model_with_latent_attention(closing, tmp_path):
    expected = build(tmp_path, "deepseek_v2", num_key_value_heads=4, first_k_dense_replace=2)
    options = connector(store=closing(Store(capacity="64MiB")).address)
    # With its custom CPU operations, vLLM runs this model wrongly even without a connector.
    options += "--compilation-config", '{"custom_ops": ["none"]}'
    check_both_jobs(*(closing(serve(tmp_path, *options)) for _ in range(2)), expected)


def test_a_model_that_forgets_tokens_is_refused_at_the_start(closing, tmp_path):
    build(tmp_path, "mistral", num_key_value_heads=2, sliding_window=64)
    with pytest.raises(RuntimeError, match="SlidingWindowManager does not keep keys and values"):
        closing(serve(tmp_path, *connector())).ready()
