"""Views one of vLLM's attention layers. Its tensor is [blocks, heads, tokens, content]."""

import dataclasses
from typing import Any, NamedTuple

from tensorferry.integrations.vllm.caches import Layer, LayerKind
from tensorferry.integrations.vllm.model import refusal
from tensorferry.kv.layout import KVLayout

# Stored blocks of other backends are keyed by the TP size too. The keys depend on this set.
_STORED_BY_HEAD = {"CPU_ATTN", "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}
# Unless they pack or quantise it further, these keep each token's content where the shape says.
_PLAIN = {
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION", "ROCM_AITER_UNIFIED_ATTN"),
    *("TRITON_ATTN", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("CPU_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
}
_PLAIN_QUANTISATION = "NONE", "FP8_PER_TENSOR"


class Backend(NamedTuple):
    name: str
    packing: str  # Whatever else decides how it lays its content out, such as vLLM's version.


def attention_layer(
    config: Any, table: int, group: Any, spec: Any, tensor: Any, backend: Backend, tp_rank: int
) -> Layer:
    parallel = config.parallel_config
    context_ranks = parallel.decode_context_parallel_size if group.dcp_sharded else 1
    block_size, tp_size = group.block_size * context_ranks, parallel.tensor_parallel_size
    packing = f"{backend.packing} {config.cache_config.cache_dtype} {backend.name}"
    is_latent = type(spec).__name__ == "MLAAttentionSpec"
    by_tp = f"{packing} tp{tp_size} {tensor.stride()[1:]}"
    if is_opaque := context_ranks > 1 or spec.num_head_slots is not None:
        encoding = f"{by_tp} dcp{context_ranks} {parallel.cp_kv_cache_interleave_size}"
        keys, heads = _whole_pages(config, tensor, context_ranks), tp_size
    else:
        encoding = packing if is_latent or backend.name in _STORED_BY_HEAD else by_tp
        keys, heads = tensor.permute(0, 2, 1, 3), _model_heads(config, spec, is_latent)
    window, chunk = _reach(group)
    stored = KVLayout(
        1,
        heads,
        keys.shape[3],
        keys.shape[1],
        keys.dtype,
        tp_size=tp_size,
        tp_rank=tp_rank,
        value_dim=0,
        encoding=encoding,
        window=window,
        chunk=chunk,
    )
    handed_off, tensors = stored, {"keys": keys}
    if not is_opaque and (by_token := _by_token(spec, tensor, backend)):
        tensors, widths = by_token, [each.shape[3] for each in by_token.values()]
        handed_off = dataclasses.replace(
            stored, encoding=None, head_dim=widths[0], value_dim=sum(widths[1:])
        )
    return Layer(LayerKind(table, block_size, handed_off, stored, packing), tensors, {"keys": keys})


def _reach(group: Any) -> tuple[int | None, int | None]:
    """A layout's `window` and `chunk`."""
    if reach := group.sliding_window_reach:
        return reach, group.block_size  # vLLM caches the first block too, so it must be whole.
    return None, getattr(group.manager_config.params, "attention_chunk_size", None)


def _model_heads(config: Any, spec: Any, is_latent: bool) -> int:
    """Where it is unclear whether ranks share a head, they are taken not to, which is safe."""
    tp_size, model = config.parallel_config.tensor_parallel_size, config.model_config
    if spec.num_kv_heads > 1:
        return int(spec.num_kv_heads * tp_size)
    if is_latent or spec.max_tp_shards:
        return int(min(spec.max_tp_shards or 1, tp_size))
    drafter = getattr(config.speculative_config, "draft_model_config", None)
    counts = {each.get_total_num_kv_heads() for each in (model, drafter) if each}
    counts |= {getattr(model.hf_text_config, name, None) for name in _OTHER_HEAD_COUNTS} - {None}
    return int(min(counts.pop(), tp_size) if len(counts) == 1 else tp_size)


# Some models give a few of their layers another number of heads.
_OTHER_HEAD_COUNTS = "num_global_key_value_heads", "swa_num_key_value_heads"


def _by_token(spec: Any, tensor: Any, backend: Backend) -> dict[str, Any] | None:
    """Views in which tokens can be moved singly, and so between any two block sizes."""
    is_dense = spec.state_content_bytes is None and spec.cache_role is None
    if not is_dense or spec.kv_quant_mode.name not in _PLAIN_QUANTISATION:
        return None
    if backend.name in _PLAIN:
        return {"keys": tensor.permute(0, 2, 1, 3)}
    if backend.name == "CPU_ATTN" and backend.packing.endswith("-vec"):
        # Each cell has all its keys, with tokens innermost, and then its values.
        blocks, heads, tokens, _ = tensor.shape
        keys, values = tensor.view(blocks, heads, 2, -1).unbind(2)
        return {
            "keys": keys.unflatten(2, (-1, tokens)).permute(0, 3, 1, 2),
            "values": values.unflatten(2, (tokens, -1)).permute(0, 2, 1, 3),
        }
    return None


def _whole_pages(config: Any, tensor: Any, context_ranks: int) -> Any:
    """Each page as one head, with an equal part for each token that its block stands for."""
    tokens = tensor.shape[2] * context_ranks
    pages = tensor.permute(0, *sorted((1, 2, 3), key=lambda axis: -tensor.stride(axis)))
    if not pages[0].is_contiguous() or pages[0].numel() % tokens:
        raise refusal(config, "each block of a layer must be in one piece: use the layout LBHNC")
    return pages.view(len(pages), tokens, 1, -1)
