"""Finds a worker's layers in vLLM, with their backends and their place in the pipeline."""

from typing import Any

import torch
import vllm
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from tensorferry.integrations.vllm import model
from tensorferry.integrations.vllm.attention_layers import Backend, attention_layer
from tensorferry.integrations.vllm.caches import Layer, RankCaches, Stage
from tensorferry.integrations.vllm.state_layers import state_layer

_PACKING = f"vllm-{vllm.__version__}"


def rank_caches(config: Any, kv_cache_config: Any, tensors: dict[str, Any]) -> RankCaches:
    """Every pipeline stage must call it."""
    modules, rank = (
        config.compilation_config.static_forward_context,
        get_tensor_model_parallel_rank(),
    )
    layers: dict[str, Layer] = {}
    for table in kv_cache_config.transfer_group_ids:
        group, seen = kv_cache_config.kv_cache_groups[table], set()
        for name, spec in group.kv_cache_specs.items():
            if (address := tensors[name].data_ptr()) in seen:  # It reads another layer's cache.
                continue
            seen.add(address)
            common = config, table, group, spec, tensors[name]
            if type(spec).__name__ == "MambaSpec":
                layers[name] = state_layer(
                    *common, int(not is_conv_state_dim_first()), rank, _PACKING
                )
            else:
                model.check_layer(config, modules[name])
                layers[name] = attention_layer(*common, _backend(config, modules[name], spec), rank)
    return RankCaches(layers, _gather, kv_cache_config.needs_kv_cache_zeroing)


def _backend(config: Any, module: Any, spec: Any) -> Backend:
    name = module.get_attn_backend().get_name()
    if name != "CPU_ATTN":
        return Backend(name, _PACKING)
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    dtypes = config.model_config.dtype, config.cache_config.cache_dtype
    isa = _get_attn_isa(dtypes[0], spec.block_size, spec.head_size, dtypes[1])
    return Backend(name, f"{_PACKING}-{isa}")


def _gather(ours: Stage) -> list[Stage]:
    stages = [ours] * get_pp_group().world_size
    if len(stages) > 1:
        torch.distributed.all_gather_object(stages, ours, get_pp_group().cpu_group)
    return stages
