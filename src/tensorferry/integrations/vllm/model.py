"""Checks that a model's cache in vLLM can be moved, and names the model that made it."""

from collections.abc import Iterator
from typing import Any

from tensorferry.errors import LayoutMismatch
from tensorferry.integrations.model_config import override_facts, rope_limits, rope_parameters
from tensorferry.kv.prefix_keys import digest

_SPECS = {"AttentionSpec", "MLAAttentionSpec", "MambaSpec"}
_MANAGERS = {
    "FullAttentionManager",
    "SlidingWindowManager",
    "DFlashSlidingWindowManager",
    "ChunkedLocalAttentionManager",
    "MambaManager",
}
# Whatever else in the configuration changes the keys and values that a prompt gives.
_MODEL_FIELDS = "rope_parameters", "rope_scaling", "rope_theta", "sliding_window"
_LONGEST = ("max_position_embeddings",)


def check(config: Any, kv_cache_config: Any) -> None:
    for reason in _obstacles(config, kv_cache_config):
        raise refusal(config, reason)


def check_layer(config: Any, layer: Any) -> None:
    if type(layer).__name__ == "PrefillPrefixLMAttention":
        raise refusal(config, "a prompt's keys and values depend on its later tokens")


def refusal(config: Any, reason: str) -> LayoutMismatch:
    return LayoutMismatch(f"tensorferry cannot serve {config.model_config.model}: {reason}.")


def _obstacles(config: Any, kv_cache_config: Any) -> Iterator[str]:
    if config.parallel_config.prefill_context_parallel_size > 1:
        yield "prefill context parallelism adds ranks that vLLM's handshake does not tell apart"
    model = config.model_config
    is_recurrent = model.attn_type == "attention_free" and model.runner_type == "generate"
    if not (model.is_prefix_caching_supported or is_recurrent):
        yield "vLLM cannot continue it from a cached prefix"
    for limit in rope_limits(model.hf_text_config):
        # vLLM's own models fix their rotations at the start.
        grows = limit.is_dynamic and model.max_model_len > limit.tokens + 1
        if grows and model.using_transformers_backend():
            yield (
                "its dynamic rope scaling makes a prompt's keys depend on other requests' "
                f"lengths, unless --max-model-len is at most {limit.tokens + 1}"
            )
    if not kv_cache_config.transfer_groups:
        yield "it has no KV cache"
    for group in kv_cache_config.transfer_groups:
        if (manager := group.manager_cls.__name__) not in _MANAGERS:
            yield f"its {manager} keeps neither every token, nor a window, nor one state"
        if not group.prefix_cacheable:
            yield "vLLM rebuilds its windows by running their tokens again"
        for spec in group.distinct_specs:
            if (kind := type(spec).__name__) not in _SPECS:
                yield f"its cache has a {kind}"
            if kind != "MambaSpec" and spec.tokens_per_state != 1:
                yield "its cache compresses several tokens into one entry"


def identity(config: Any, name: str | None) -> str:
    """Equal for two engines only if a prompt gives both the same keys and values."""
    model = config.model_config
    fields = [repr(getattr(model.hf_text_config, field, None)) for field in _MODEL_FIELDS]
    if "longrope" in "".join(fields):  # It rotates by other factors for a longer context.
        fields.append(str(model.max_model_len))
    fields += _launch_facts(model) + _drafter_facts(config)
    facts = digest(model.revision, str(model.dtype), str(model.quantization), fields)
    return f"{name or model.model}#{facts[:16].hex()}"


def _launch_facts(model: Any) -> list[str]:
    """Other options that change keys and values. Empty for most models, served as published."""
    text, overrides = model.hf_text_config, model.hf_overrides
    if callable(overrides):
        overrides = text.to_diff_dict()
    ropes = rope_parameters(text)
    stretched = any("max_trained_positions" in rope for rope in ropes)
    scales = stretched or any(not limit.is_dynamic for limit in rope_limits(text))
    facts = override_facts(overrides, _MODEL_FIELDS + (() if scales else _LONGEST))
    if stretched:  # Dynamic scaling, by the ratio of the longest context to this number.
        facts.append(str(model.max_model_len))
    if hasattr(text, "attn_temperature_tuning"):  # Llama 4 turns it on for long contexts.
        chosen = model.override_generation_config.get("attn_temperature_tuning")
        facts.append(f"temperature {chosen} {model.max_model_len > 32_768}")
    return facts


def _drafter_facts(config: Any) -> list[str]:
    """A drafter's layers lie in the same cache. Drafters that only look tokens up have none."""
    speculative = config.speculative_config
    drafter = speculative and speculative.draft_model_config
    if not drafter or (drafter is config.model_config and not config.num_hash_lookahead_tokens):
        return []
    # A model that is its own drafter may be under another path on each host.
    name = None if drafter.model == config.model_config.model else drafter.model
    inputs = getattr(drafter.hf_config, "eagle_aux_hidden_state_layer_ids", None)
    facts = speculative.method, name, drafter.revision, drafter.quantization, inputs
    return [f"drafter {facts} {speculative.kv_cache_dtype} {config.num_hash_lookahead_tokens}"]
