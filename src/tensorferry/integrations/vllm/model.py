"""Whether vLLM's cache for a model is one that can be moved, and its view as a PagedCache."""

from collections.abc import Iterator
from typing import Any

from tensorferry.errors import LayoutMismatch
from tensorferry.kv.cache import PagedCache
from tensorferry.kv.layout import KVLayout, head_range
from tensorferry.kv.prefix_keys import digest

# These keep each head's bytes apart, so a cache can be split between ranks in another way.
_SEPARATE_HEADS = {"CPU_ATTN", "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}
_SPECS = {"AttentionSpec", "MLAAttentionSpec"}
# Whatever else in the configuration changes the keys and values that a prompt gives.
_MODEL_FIELDS = "rope_parameters", "rope_scaling", "rope_theta", "sliding_window"


def check(config: Any, kv_cache_config: Any) -> None:
    for reason in _obstacles(config, kv_cache_config):
        raise _refusal(config, reason)


def check_layers(config: Any, layers: list[Any]) -> None:
    if any(type(layer).__name__ == "PrefillPrefixLMAttention" for layer in layers):
        raise _refusal(config, "a prompt's keys and values depend on its later tokens")


def _refusal(config: Any, reason: str) -> LayoutMismatch:
    return LayoutMismatch(f"tensorferry cannot serve {config.model_config.model}: {reason}.")


def _obstacles(config: Any, kv_cache_config: Any) -> Iterator[str]:
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if getattr(config.parallel_config, f"{kind}_parallel_size") > 1:
            yield f"{kind.replace('_', ' ')} parallelism splits the cache by more than its heads"
    if not config.model_config.is_prefix_caching_supported:
        yield "vLLM cannot continue it from a cached prefix"
    groups = kv_cache_config.kv_cache_groups
    if len(groups) != 1:
        yield f"it has {len(groups)} kinds of KV cache, and only one block table can be moved"
    if (manager := groups[0].manager_cls.__name__) != "FullAttentionManager":
        yield f"its {manager} does not keep keys and values for every token"
    for spec in groups[0].kv_cache_specs.values():
        if type(spec).__name__ not in _SPECS:
            yield f"its cache has a {type(spec).__name__}"
        if spec.tokens_per_state != 1 or spec.cache_role is not None:
            yield "its cache is compressed or sparse"
        if spec.num_head_slots is not None:
            yield "its attention backend packs several heads together"
    if len({(s.num_kv_heads, s.page_size_bytes, s.dtype) for s in groups[0].distinct_specs}) > 1:
        yield "its layers, or those of its draft model, do not all cache alike"


def identity(config: Any, name: str | None) -> str:
    """Equal for two engines only if a prompt gives both the same keys and values."""
    model = config.model_config
    fields = [repr(getattr(model.hf_text_config, field, None)) for field in _MODEL_FIELDS]
    if "longrope" in "".join(fields):  # It rotates by other factors for a longer context.
        fields.append(str(model.max_model_len))
    facts = digest(model.revision, str(model.dtype), str(model.quantization), fields)
    return f"{name or model.model}#{facts[:16].hex()}"


def paged_cache(
    config: Any, tensors: list[Any], tp_rank: int, backends: list[str], packing: str
) -> PagedCache:
    """Each tensor is [blocks, heads, tokens, content], and only its kernel knows the content.

    `packing` is whatever, besides the names of the attention backends, decides how it is laid out.
    """
    _, heads, block_size, width = tensors[0].shape
    tp_size, mla = config.parallel_config.tensor_parallel_size, config.model_config.use_mla
    encoding = [packing, str(config.cache_config.cache_dtype), *sorted(backends)]
    if not (mla or _SEPARATE_HEADS.issuperset(backends)):
        encoding += f"tp{tp_size}", str(tensors[0].stride()[1:])
    layout = KVLayout(
        len(tensors),
        1 if mla else config.model_config.get_total_num_kv_heads(),
        width,
        block_size,
        tensors[0].dtype,
        tp_size=tp_size,
        tp_rank=tp_rank,
        value_dim=0,
        encoding=" ".join(encoding),
    )
    if heads != len(head_range(layout)):
        reason = f"this rank caches {heads} heads, which is not its share of {layout.kv_heads}"
        raise _refusal(config, reason)
    return PagedCache(layout, [tensor.permute(0, 2, 1, 3) for tensor in tensors])
