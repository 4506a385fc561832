"""Models with windows and recurrent layers, with tiny seeded weights."""

import contextlib
import functools
import itertools

import pytest
import torch
import transformers

from tensorferry import (
    Aborted,
    KVEndpoint,
    KVLayout,
    LayoutMismatch,
    PagedCache,
    PrefixCache,
    StateCache,
    Store,
    TensorferryError,
)
from tensorferry.integrations.transformers import (
    SendingCache,
    layout_of,
    layouts_of,
    received_cache,
    save_cache,
    stored_cache,
)

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
_LINEAR |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_ssm": 32, "mamba_d_state": 4, "mamba_chunk_size": 8}
FAMILIES = {
    "gemma3_text": (_SLIDING, ["full", "sliding"]),
    "gpt_oss": (_SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2}, ["full", "sliding"]),
    "qwen3_next": (
        _LINEAR
        | {"layer_types": ["linear_attention", "full_attention"] * 2}
        | {"mlp_only_layers": [0, 1, 2, 3]},
        ["full", "state"],
    ),
    "nemotron_h": (
        {"layers_block_type": ["mamba", "attention", "mlp", "mamba"], "chunk_size": 8}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2},
        ["full", "state"],
    ),
    "falcon_h1": (_MAMBA | {"num_hidden_layers": 2}, ["full", "state"]),  # Both in each layer.
    "lfm2": ({"layer_types": ["conv", "full_attention"] * 2}, ["full", "state"]),
    "mamba2": ({"num_heads": 8, "state_size": 4, "n_groups": 1, "chunk_size": 8}, ["state"]),
}
TOKENS = torch.tensor([[7 * number % 97 + 2 for number in range(27)]])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def build(family, vocab_size=99):
    torch.manual_seed(0)
    settings = SMALL | FAMILIES[family][0]
    config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weights in model.named_parameters():
        if name.endswith(".A_log"):  # Otherwise a state fades so soon that its loss would not show.
            weights.data.uniform_(-6, -4)
    return model


def allocate(model, block_size, **options):
    """The pools, and a request's tables."""
    pools, tables = {}, {}
    for name, layout in layouts_of(model, block_size=block_size).items():
        is_paged = isinstance(layout, KVLayout)
        pools[name] = (PagedCache if is_paged else StateCache).allocate(layout, 8, **options)
        tables[name] = [5, 0, 3, 1, 7, 2, 6] if is_paged else [block_size]
    return pools, tables


def run(model, cuts, cache=None):
    """The logits of the last of the passes between these cuts."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    for start, end in itertools.pairwise(cuts):
        logits = model(TOKENS[:, start:end], cache=cache, use_cache=True).logits
    return logits


def zero(pool):
    parts = pool.tensors.values() if isinstance(pool, StateCache) else (pool.keys, pool.values)
    for tensor in (tensor for layers in parts for tensor in layers):
        tensor[...] = 0


@pytest.mark.parametrize("cuts", [[0, 23], [0, 10, 22, 23]], ids=["whole", "chunks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_continues_exactly_from_its_groups(closing, family, cuts):
    model = build(family)
    (ours, source), (theirs, destination) = (
        allocate(model, 4),
        allocate(model, 5, framework="torch"),
    )
    assert sorted(ours) == FAMILIES[family][1]
    prefill, decode = closing(KVEndpoint(ours)), closing(KVEndpoint(theirs))
    link = prefill.connect([decode.address])
    sending = SendingCache(model, ours, link, "r", source, timeout=20)
    run(model, cuts, sending)
    incoming = decode.expect("r", destination, 23)
    if len(cuts) == 2:
        incoming.wait(timeout=20)  # Nothing is left for `sending.wait` to send.
    sending.wait()
    incoming.wait(timeout=20)
    right, received = run(model, [*cuts, 24, 27]), received_cache(model, theirs, destination, 23)
    for name, empty in allocate(model, 5)[0].items():
        wrong = received_cache(model, theirs | {name: empty}, destination, 23)
        assert not torch.equal(run(model, [23, 24, 27], wrong), right)
    for pool in theirs.values():
        zero(pool)  # The blocks are free by now.
    assert torch.equal(run(model, [23, 24, 27], received), right)


def test_a_state_that_the_model_has_passed_is_never_received(closing):
    model = build("mamba2")
    (ours, tables), (theirs, _) = allocate(model, 4), allocate(model, 4)
    prefill, decode = closing(KVEndpoint(ours)), closing(KVEndpoint(theirs))
    link = prefill.connect([decode.address])
    sending = SendingCache(model, ours, link, "r", tables, timeout=20)
    run(model, [0, 10, 11], sending)
    incoming = decode.expect("r", tables, 10)
    with contextlib.suppress(Aborted):  # Decode may try the old state before it hears of its end.
        sending.wait()
    with pytest.raises(TensorferryError):
        incoming.wait(timeout=0.2)


@pytest.fixture(scope="module")
def store():
    with Store(capacity="16MiB") as opened:
        yield opened


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_continues_exactly_from_its_stored_groups(store, family):
    model, tokens = build(family), TOKENS[0]
    for end, stored in (12, 0), (20, 12), (27, 20):
        pools, tables = allocate(model, 4)
        prefixes = PrefixCache(store, pools, model=family)
        cache, count = stored_cache(model, prefixes, tokens, tables)
        assert count == stored
        logits = run(model, [count, end], cache)
        assert end == 27 or save_cache(cache, prefixes, tokens, tables) > 0
    assert torch.equal(logits, run(model, [0, 12, 20, 27]))
    assert torch.allclose(logits, run(model, [0, 27])[:, 20:], atol=1e-3)
    with pytest.raises(LayoutMismatch, match="Run the first 24 tokens in a pass of their own"):
        save_cache(cache, prefixes, tokens, tables)
    assert save_cache(cache, prefixes, tokens[:20], tables) == 0
    assert stored_cache(model, prefixes, tokens[:20], tables)[1] == 12


def test_one_layout_still_carries_every_token_of_a_sliding_model():
    assert layout_of(build("gemma3_text")) == KVLayout(4, 2, 8, 16, "float32", value_dim=8)
    assert layouts_of(build("gemma3_text"))["sliding"].window == 6
    with pytest.raises(LayoutMismatch, match="Use layouts_of"):
        layout_of(build("qwen3_next"))


def test_pools_and_tables_of_another_model_are_refused():
    model = build("gemma3_text")
    pools, tables = allocate(model, 4)
    with pytest.raises(LayoutMismatch, match=r"groups are \['full', 'state'\]"):
        received_cache(build("qwen3_next"), pools, tables, 4)
    with pytest.raises(LayoutMismatch, match="not this model's layout"):
        received_cache(model, pools | {"full": pools["sliding"]}, tables, 4)
    with pytest.raises(ValueError, match="a table for group 'sliding'"):
        received_cache(model, pools, tables["full"], 4)
