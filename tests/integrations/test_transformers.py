import numpy as np
import pytest
import torch
import transformers

from tensorferry import KVEndpoint, LayoutMismatch, PagedCache, PrefixCache, Store
from tensorferry.integrations.transformers import (
    SendingCache,
    layout_of,
    received_cache,
    save_cache,
    stored_cache,
)

SMALL = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "grouped heads": transformers.LlamaConfig(**SMALL, **HEADS),
    "bfloat16": transformers.LlamaConfig(**SMALL, **HEADS, dtype="bfloat16"),
    "sliding window": transformers.MistralConfig(**SMALL, **HEADS, sliding_window=8),
    "gpt2": transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=4),
}
SOURCE, DESTINATION = [5, 0, 3, 1, 7, 2], [2, 6, 1, 4]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def build(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def endpoints(model, closing):
    pools = [PagedCache.allocate(layout_of(model, block_size=size), 8) for size in (4, 7)]
    prefill, decode = (closing(KVEndpoint(pool)) for pool in pools)
    return prefill, decode, prefill.connect([decode.address])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_continues_exactly_from_a_cache_sent_in_chunks(closing, name):
    model = build(CONFIGS[name])
    prefill, decode, link = endpoints(model, closing)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(0, 99, (1, 24)))
    incoming = decode.expect("r", DESTINATION, 23)
    sending = SendingCache(model, prefill.cache, link, "r", SOURCE)
    local = transformers.DynamicCache(config=model.config)
    for cache in (sending, local):
        for chunk in (tokens[:, :10], tokens[:, 10:23]):
            model(chunk, cache=cache)
    sending.wait()
    incoming.wait()
    received = received_cache(model, decode.cache, DESTINATION, 23)
    zeroed = received_cache(model, PagedCache.allocate(decode.cache.layout, 8), DESTINATION, 23)
    for tensor in decode.cache.keys:
        tensor[...] = 0  # The blocks are free by now.
    right, ours, wrong = (model(tokens[:, 23:], cache=c).logits for c in (local, received, zeroed))
    assert torch.equal(ours, right)
    assert not torch.equal(wrong, right)


def test_a_layer_arrives_while_later_ones_have_yet_to_run(closing):
    model = build(CONFIGS["grouped heads"])
    prefill, decode, link = endpoints(model, closing)
    incoming, seen = decode.expect("r", DESTINATION, 5), []
    model.model.layers[1].register_forward_pre_hook(
        lambda *_: seen.append((incoming.wait_layer(0, timeout=10), incoming.done()))
    )
    model(
        torch.ones(1, 5, dtype=torch.long),
        cache=SendingCache(model, prefill.cache, link, "r", SOURCE),
    )
    assert seen == [(None, False)]
    assert incoming.wait().nbytes == 2 * 2 * 5 * 2 * 8 * 4


def test_a_write_into_a_torch_pool_increments_its_version_counters(closing):
    model = build(CONFIGS["grouped heads"])
    layout = layout_of(model, block_size=4)
    keys, values = ([torch.zeros(8, 4, 2, 8) for _ in range(2)] for _ in range(2))
    prefixes = PrefixCache(closing(Store()), PagedCache(layout, keys, values), model="m")
    tokens = torch.arange(8)
    cache, _ = stored_cache(model, prefixes, tokens, SOURCE)
    model(tokens[None], cache=cache)
    before = [tensor._version for tensor in keys + values]
    save_cache(cache, prefixes, tokens, SOURCE)
    assert all(t._version > was for t, was in zip(keys + values, before, strict=True))


def test_what_a_paged_cache_cannot_carry_is_refused(closing):
    model = build(CONFIGS["grouped heads"])
    prefill, _, link = endpoints(model, closing)
    with pytest.raises(ValueError, match="not a batch of 2"):
        model(
            torch.ones(2, 5, dtype=torch.long),
            cache=SendingCache(model, prefill.cache, link, "r", SOURCE),
        )
    other = build(CONFIGS["gpt2"])
    with pytest.raises(LayoutMismatch, match="layout_of"):
        other(
            torch.ones(1, 5, dtype=torch.long),
            cache=SendingCache(other, prefill.cache, link, "r", SOURCE),
        )
    with pytest.raises(LayoutMismatch, match="state other than keys and values"):
        layout_of(build(transformers.MambaConfig(**SMALL)))


@pytest.mark.parametrize("name", ["grouped heads", "gpt2"])
def test_a_model_continues_from_a_stored_prefix(closing, name):
    model, store = build(CONFIGS[name]), closing(Store())
    layout, table = layout_of(model, block_size=4), SOURCE
    first, second = (
        PrefixCache(store, PagedCache.allocate(layout, 8), model=name) for _ in range(2)
    )
    tokens = torch.from_numpy(np.random.default_rng(0).integers(0, 99, 24))
    for stop, stored, new in ((10, 0, 8), (24, 8, 16)):
        cache, count = stored_cache(model, first, tokens[:stop], table)
        model(tokens[None, count:stop], cache=cache)
        assert (count, save_cache(cache, first, tokens, table)) == (stored, new)
    cache, count = stored_cache(model, second, tokens, table[::-1])
    assert count == 20
    ours = model(tokens[None, count:], cache=cache).logits
    assert torch.allclose(ours, model(tokens[None]).logits[:, count:], atol=1e-5)
    assert stored_cache(model, second, tokens, table, salt="another tenant")[1] == 0


def test_a_window_that_has_slid_cannot_be_saved(closing):
    model = build(CONFIGS["sliding window"])
    pool = PagedCache.allocate(layout_of(model, block_size=4), 8)
    prefixes, tokens = PrefixCache(closing(Store()), pool, model="m"), torch.arange(12)
    cache, _ = stored_cache(model, prefixes, tokens, SOURCE)
    model(tokens[None], cache=cache)
    with pytest.raises(LayoutMismatch, match="sliding window"):
        save_cache(cache, prefixes, tokens, SOURCE)


def test_a_cache_with_room_to_spare_cannot_be_saved(closing):
    model = build(CONFIGS["grouped heads"])
    pool = PagedCache.allocate(layout_of(model, block_size=4), 8)
    cache, tokens = transformers.StaticCache(model.config, 16), torch.arange(8)
    model(tokens[None], cache=cache)
    with pytest.raises(LayoutMismatch):
        save_cache(cache, PrefixCache(closing(Store()), pool, model="m"), tokens, SOURCE)
