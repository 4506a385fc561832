"""Which servers and ranks have the same bytes in a pool's pages. These go into stored keys."""

from typing import Any

from tensorferry.kv.prefix_keys import digest

# What gives a page's bytes their meaning. A kind of pool has only some of these.
_POOL_FIELDS = (
    *("layout", "dtype", "page_size", "start_layer", "layer_num", "size_per_token"),
    *("head_num", "head_dim", "v_head_dim", "head_group_num", "kv_cache_dim"),
    *("storage_format_tag", "dsa_kv_cache_store_fp8", "page_unified_layout"),
)
_FURTHER_POOL_FIELDS = (
    *_POOL_FIELDS,
    *("num_mamba_layers", "conv_dtype", "conv_state_shapes"),
    *("temporal_dtype", "temporal_state_shape"),
    *("item_bytes", "page_bytes", "state_page_bytes", "storage_page_span"),
)
_RANK_FIELDS = "pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size"


def of_main_pool(config: Any, pool: Any) -> str:
    facts = [*_facts(pool, _POOL_FIELDS), config.extra_config.get("kv_cache_dtype", "")]
    ranks = [getattr(config, name) for name in _RANK_FIELDS]
    # Where all ranks hold the same bytes, only one of them writes.
    heads = None if config.is_rank_replicated else (config.tp_rank, config.tp_size)
    return digest(type(pool).__name__, facts, ranks, heads)[:16].hex()


def of_further_pool(config: Any, main: str, name: str, pool: Any, draft: list[str]) -> str:
    """`draft` describes the draft model, if there is one."""
    is_draft = name.startswith("draft")
    # These are split over the ranks even beside MLA, and every rank writes its own.
    kinds = [kind.__name__ for kind in type(pool).__mro__]
    is_split = name == "mamba" or (is_draft and "MHATokenToKVPoolHost" in kinds)
    heads = (config.tp_rank, config.tp_size) if is_split else None
    facts = _facts(pool, _FURTHER_POOL_FIELDS)
    return digest(main, name, kinds[0], facts, heads, draft if is_draft else [])[:16].hex()


def _facts(pool: Any, fields: tuple[str, ...]) -> list[str]:
    return [str(getattr(pool, name, None)) for name in fields]
