"""Views one of vLLM's recurrent layers. Its tensor has a page of bytes for each state."""

import math
from typing import Any

from tensorferry.integrations.vllm.caches import Layer, LayerKind
from tensorferry.kv.layout import StateLayout, StateTensor

_Segments = list[tuple[int, int]]
_GROUP_COUNTS = "n_groups", "mamba_n_groups", "mamba_num_groups"


def state_layer(
    config: Any,
    table: int,
    group: Any,
    spec: Any,
    pages: Any,
    conv_axis: int,
    tp_rank: int,
    packing: str,
) -> Layer:
    """`conv_axis` is that of the convolution state's channels."""
    tp_size = config.parallel_config.tensor_parallel_size
    channels = _conv_segments(config, spec, conv_axis)
    views, described, offset = {}, {}, 0
    for number, (shape, dtype) in enumerate(zip(spec.shapes, spec.dtypes, strict=True)):
        name, nbytes = str(number), math.prod(shape) * dtype.itemsize
        views[name] = pages[:, 0, 0, offset : offset + nbytes].view(dtype).unflatten(1, shape)
        offset += nbytes + -nbytes % spec.state_alignment
        axis, segments = 0, [(1 if spec.tp_replicated else tp_size, shape[0])]
        if channels:
            axis, segments = (
                (conv_axis, channels) if number == 0 else (0, [(shape[0] * tp_size, 1)])
            )
        whole = [*shape[:axis], sum(heads * width for heads, width in segments), *shape[axis + 1 :]]
        described[name] = StateTensor(whole, dtype, axis=axis, segments=segments)
    # Only with its own prefix cache does vLLM keep the states that earlier tokens have left.
    is_kept = group.manager_config.params.enable_prefix_caching
    layout = StateLayout(
        1, described, block_size=group.block_size, tp_size=tp_size, tp_rank=tp_rank
    )
    kind = LayerKind(table, group.block_size, layout, layout if is_kept else None, packing)
    return Layer(kind, views, views)


def _conv_segments(config: Any, spec: Any, axis: int) -> _Segments | None:
    """How TP splits the channels. None where that is unknown, so only equal TP sizes will do."""
    tp_size, kind = config.parallel_config.tensor_parallel_size, spec.mamba_type.name
    if kind not in ("MAMBA2", "GDN_ATTN") or len(spec.shapes) != 2 or spec.tp_replicated:
        return None
    heads, width, state_size = spec.shapes[1]
    others, rest = divmod(spec.shapes[0][axis] - heads * width, 2 * state_size)
    if rest or others < 1:
        return None
    own = heads * tp_size, width
    if kind == "GDN_ATTN":  # Queries, keys and values.
        return [(others * tp_size, state_size)] * 2 + [own]
    # Mamba 2 has x, B and C. Every rank has the B and C of a model with one group.
    text = config.model_config.hf_text_config
    has_one_group = others == 1 and 1 in (getattr(text, name, None) for name in _GROUP_COUNTS)
    return [own] + [(1 if has_one_group else others * tp_size, state_size)] * 2
