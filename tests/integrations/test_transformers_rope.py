"""Rope scaling that depends on the length of the pass. The oracle is a new model's full run."""

import pytest
import torch
import transformers

from tensorferry import LayoutMismatch, PagedCache, PrefixCache, Store
from tensorferry.integrations.transformers import (
    SendingCache,
    layout_of,
    received_cache,
    save_cache,
    stored_cache,
)
from tests.integrations.test_transformers import HEADS, SMALL, build, endpoints

LIMIT, TABLE = 12, list(range(8))
TOKENS = torch.arange(28) * 7 % 99
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
ROPES = {
    "longrope": (LONGROPE | {"original_max_position_embeddings": LIMIT, "factor": 4.0}, 4 * LIMIT),
    "dynamic": ({"rope_type": "dynamic", "factor": 8.0}, LIMIT),
    "linear": ({"rope_type": "linear", "factor": 8.0}, LIMIT),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def scaled(kind):
    rope, longest = ROPES[kind]
    options = {"rope_parameters": dict(rope), "max_position_embeddings": longest}
    return build(transformers.LlamaConfig(**SMALL, **HEADS, **options, initializer_range=0.3))


def is_right(kind, logits, stop):
    whole = scaled(kind)(TOKENS[None, :stop]).logits
    return torch.allclose(logits, whole[:, -logits.shape[1] :], atol=1e-4)


@pytest.fixture
def prefixes(closing):
    pool = PagedCache.allocate(layout_of(scaled("linear"), block_size=4), 8)
    return PrefixCache(closing(Store()), pool, model="m")


def run_prompt(kind, prefixes, stop, **salt):
    """Returns how many tokens were loaded."""
    model = scaled(kind)
    cache, count = stored_cache(model, prefixes, TOKENS[:stop], TABLE, **salt)
    assert is_right(kind, model(TOKENS[None, count:stop], cache=cache).logits, stop)
    save_cache(cache, prefixes, TOKENS, TABLE, **salt)
    return count


@pytest.mark.parametrize(
    ("kind", "loaded"),
    [
        ("longrope", [0, 0, 8, 12, 20, 8, 4]),
        ("dynamic", [0, 0, 0, 0, 0, 8, 4]),
        ("linear", [0, 8, 8, 12, 20, 8, 4]),
    ],
)
def test_prompts_of_any_length_get_the_logits_of_a_full_run(prefixes, kind, loaded):
    assert [run_prompt(kind, prefixes, stop) for stop in (9, 20, 12, 13, 28, 11, 6)] == loaded
    assert run_prompt(kind, prefixes, 9, salt="another tenant") == 0


@pytest.mark.parametrize(("kind", "loaded"), [("longrope", 0), ("dynamic", 0), ("linear", 8)])
def test_blocks_of_unknown_rotation_serve_only_unaffected_models(prefixes, kind, loaded):
    model = scaled(kind)
    model(TOKENS[None], cache=(cache := transformers.DynamicCache(config=model.config)))
    assert save_cache(cache, prefixes, TOKENS, TABLE) == prefixes.match(TOKENS) == 28
    assert run_prompt(kind, prefixes, 9) == loaded


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
@pytest.mark.parametrize("ends", [(9, 20), range(9, 21)], ids=["chunks", "generated"])
def test_only_tokens_before_a_change_of_rotation_are_saved(prefixes, kind, ends):
    model = scaled(kind)
    cache, start = stored_cache(model, prefixes, TOKENS[:9], TABLE)
    for end in ends:
        model(TOKENS[None, start:end], cache=cache)
        start = end
    assert 8 <= save_cache(cache, prefixes, TOKENS, TABLE) <= LIMIT
    assert [run_prompt(kind, prefixes, stop) for stop in (24, 10)] == [0, 8]


@pytest.mark.parametrize(("announced", "stop"), [(10, 20), (20, 10), (20, 9)])
def test_a_loaded_prefix_refuses_a_pass_with_another_rotation(prefixes, announced, stop):
    model = scaled("longrope")
    model(TOKENS[None, :announced], cache=(cache := stored_cache(model, prefixes, [], TABLE)[0]))
    save_cache(cache, prefixes, TOKENS[:8], TABLE)
    cache, count = stored_cache(model, prefixes, TOKENS[:announced], TABLE)
    with pytest.raises(LayoutMismatch, match="in one pass"):
        model(TOKENS[None, count:stop], cache=cache)


def hand_off(closing, kind, ends):
    model, start = scaled(kind), 0
    prefill, decode, link = endpoints(model, closing)
    incoming = decode.expect("r", TABLE, ends[-1])
    cache = SendingCache(model, prefill.cache, link, "r", TABLE)
    for end in ends:
        model(TOKENS[None, start:end], cache=cache)
        start = end
    incoming.wait(timeout=30)
    return received_cache(model, decode.cache, TABLE, ends[-1])


@pytest.mark.parametrize(("kind", "ends"), [("longrope", (14, 20)), ("dynamic", (4, 8))])
def test_chunks_that_rotate_alike_are_handed_off(closing, kind, ends):
    cache, stop = hand_off(closing, kind, ends), ends[-1] + 3
    assert is_right(kind, scaled(kind)(TOKENS[None, ends[-1] : stop], cache=cache).logits, stop)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_hand_off_refuses_a_prompt_split_across_the_limit(closing, kind):
    with pytest.raises(LayoutMismatch, match="in one pass"):
        hand_off(closing, kind, (8, 20))
    with pytest.raises(LayoutMismatch, match="in one pass"):
        scaled(kind)(TOKENS[None, 8:20], cache=hand_off(closing, kind, (8,)))


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
@pytest.mark.parametrize("length", [8, 11, 12, 20])
def test_decode_generates_past_the_limit_as_one_model_would(closing, kind, length):
    options = {"do_sample": False, "eos_token_id": None, "max_length": 26}
    expected = scaled(kind).generate(TOKENS[None, :length], **options)
    cache = hand_off(closing, kind, (length,))
    ours = scaled(kind).generate(expected[:, : length + 1], cache=cache, **options)
    assert torch.equal(ours, expected)
