"""Which of vLLM's models are served, and what tells one from another."""

from types import SimpleNamespace

import pytest

from tensorferry import LayoutMismatch
from tensorferry.integrations.vllm import model


def configs(
    kind="AttentionSpec",
    manager="FullAttentionManager",
    causal=True,
    tokens_per_state=1,
    prefix_cacheable=True,
    prefill_ranks=1,
):
    group = SimpleNamespace(
        manager_cls=type(manager, (), {}),
        prefix_cacheable=prefix_cacheable,
        distinct_specs=[type(kind, (), {"tokens_per_state": tokens_per_state})()],
    )
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            model="m", hf_text_config=None, attn_type="decoder", is_prefix_caching_supported=causal
        ),
        parallel_config=SimpleNamespace(prefill_context_parallel_size=prefill_ranks),
        speculative_config=None,
        num_hash_lookahead_tokens=0,
    )
    return config, SimpleNamespace(transfer_groups=[group])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"prefill_ranks": 2}, "prefill context parallelism"),
        ({"causal": False}, "cached prefix"),
        ({"manager": "CircularBufferManager"}, "CircularBufferManager"),
        ({"kind": "HiddenStateCacheSpec"}, "HiddenStateCacheSpec"),
        ({"tokens_per_state": 4}, "compresses"),
        ({"prefix_cacheable": False}, "rebuilds its windows"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(change, reason):
    model.check(*configs())
    with pytest.raises(LayoutMismatch, match=reason):
        model.check(*configs(**change))


def served(rope=None, length=4096, overrides=None, backend=False, **text):
    config = configs()[0]
    vars(config.model_config).update(
        revision=None,
        dtype="half",
        quantization=None,
        hf_text_config=SimpleNamespace(rope_parameters=rope, max_position_embeddings=4096, **text),
        hf_overrides=overrides or {},
        override_generation_config={},
        max_model_len=length,
        using_transformers_backend=lambda: backend,
    )
    return config


LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
DYNAMIC = {"rope_type": "dynamic", "factor": 2}
LONGER = {"max_position_embeddings": 65536}


@pytest.mark.parametrize(
    ("facts", "change", "is_same"),
    [
        ({}, {"length": 65536, "overrides": LONGER}, True),
        ({}, {"overrides": {"text_config": LONGER | {"rope_parameters": None}}}, True),
        ({}, {"overrides": {"rms_norm_eps": 0.1}}, False),
        ({}, {"overrides": {"text_config": {"partial_rotary_factor": 0.5}}}, False),
        ({"rope": LONGROPE}, {"length": 65536}, False),
        ({"rope": LONGROPE}, {"overrides": LONGER}, False),
        ({"rope": DYNAMIC}, {"length": 65536}, True),
        ({"rope": DYNAMIC | {"max_trained_positions": 2048}}, {"length": 65536}, False),
        ({"attn_temperature_tuning": True}, {"length": 65536}, False),
    ],
)
def test_options_count_where_they_change_the_keys(facts, change, is_same):
    first, second = (model.identity(served(**each), None) for each in (facts, facts | change))
    assert (first == second) == is_same


def test_unaffected_models_keep_their_released_identities():
    found = [model.identity(served(rope), None) for rope in (None, DYNAMIC, LONGROPE)]
    assert found == [
        "m#1182fb65c073f2a5fb5b0d75bde7572a",
        "m#6e3f814804b643278e9175783d77a131",
        "m#2f613feea03080e25efc8c423729befc",
    ]


def test_rotations_that_depend_on_other_requests_are_refused():
    caches = configs()[1]
    model.check(served(DYNAMIC, 4096, backend=True), caches)
    model.check(served(DYNAMIC, 4097), caches)
    with pytest.raises(LayoutMismatch, match="--max-model-len is at most 4096"):
        model.check(served(DYNAMIC, 4097, backend=True), caches)


def test_engines_with_different_drafters_are_different_models():
    def identity(method="eagle3", name="draft", revision=None, inputs=None):
        config, text = served(), SimpleNamespace(eagle_aux_hidden_state_layer_ids=inputs)
        drafter = SimpleNamespace(model=name, revision=revision, quantization=None, hf_config=text)
        config.speculative_config = SimpleNamespace(
            method=method, draft_model_config=drafter if name else config.model_config
        )
        config.speculative_config.kv_cache_dtype = None
        return model.identity(config, None)

    changes = {}, {"method": "mtp"}, {"name": "other"}, {"revision": "b"}, {"inputs": [1, 2]}
    assert len({model.identity(served(), None), *(identity(**each) for each in changes)}) == 6
    assert identity("ngram", None) == model.identity(served(), None)
