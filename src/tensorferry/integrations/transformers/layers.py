"""The kinds of layer in transformers' cache, and the group and layout of each."""

from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from tensorferry.errors import LayoutMismatch
from tensorferry.kv.layout import KVLayout, StateLayout, StateTensor

STATE = "state"  # The name of that group.
_ATTENTION = {DynamicLayer, DynamicSlidingWindowLayer}
_IN_GROUPS = _ATTENTION | {
    LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
}


def layout_of(model: Any, *, block_size: int = 16) -> KVLayout:
    """One layout for every token of every layer, found by running the model on one token."""
    return _paged(model, _after_one_token(model, in_groups=False).layers, block_size, None)


def layouts_of(model: Any, *, block_size: int = 16) -> dict[str, KVLayout | StateLayout]:
    """A layout for each of the model's groups: "full", "sliding" and "state"."""
    cache = _after_one_token(model, in_groups=True)
    layouts: dict[str, KVLayout | StateLayout] = {}
    for name, numbers in groups_of(cache).items():
        layers = [cache.layers[number] for number in numbers]
        if name == STATE:
            layouts[name] = _recurrent(model, layers, block_size)
        else:
            layouts[name] = _paged(model, layers, block_size, window_of(layers[0]))
    return layouts


def check_kinds(cache: Any, model: Any, in_groups: bool) -> None:
    kinds = {type(layer) for layer in cache.layers}
    others = kinds - (_IN_GROUPS if in_groups else _ATTENTION)
    if others or model.config.is_encoder_decoder:
        names = ", ".join(sorted(kind.__name__ for kind in others)) or "an encoder"
        hint = " Use layouts_of(model)." if others and kinds <= _IN_GROUPS else ""
        raise LayoutMismatch(
            f"{type(model).__name__} keeps state other than keys and values ({names}), "
            f"which a paged KV cache cannot carry.{hint}"
        )


def groups_of(cache: Any) -> dict[str, list[int]]:
    """Each one's layers. A layer with both attention and a state is in two."""
    groups: dict[str, list[int]] = {}
    windows = {window_of(layer) for layer in cache.layers} - {None}
    for number, layer in enumerate(cache.layers):
        if has_keys(layer):
            window = window_of(layer)
            sliding = "sliding" if len(windows) == 1 else f"sliding-{window}"
            groups.setdefault(sliding if window else "full", []).append(number)
        if isinstance(layer, LinearAttentionLayer):
            groups.setdefault(STATE, []).append(number)
    return groups


def has_keys(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer)


def window_of(layer: Any) -> int | None:
    """transformers counts the next token in its window."""
    is_sliding = isinstance(layer, DynamicSlidingWindowLayer)
    return max(1, layer.sliding_window - 1) if is_sliding else None


def keys_length(layer: Any) -> int:
    """How many tokens have passed through its attention."""
    if not isinstance(layer, LinearAttentionLayer):
        return int(layer.get_seq_length())
    attention = DynamicSlidingWindowLayer if window_of(layer) else DynamicLayer
    return int(attention.get_seq_length(layer))


def set_tokens(layer: Any, keys: Any, values: Any, length: int) -> None:
    """Fill an empty layer with the last of `length` tokens."""
    if window_of(layer):
        layer.update(keys, values)
        layer.cumulative_length = length
    else:  # `update` would copy them again.
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values


def state_length(layer: Any) -> int:
    return int(layer.cumulative_length_linear)


def state_of(layer: Any) -> dict[str, Any]:
    kinds = {"conv": layer.conv_states, "recurrent": layer.recurrent_states}
    return {
        f"{kind}{index or ''}": tensor
        for kind, tensors in kinds.items()
        for index, tensor in tensors.items()
        if tensor is not None
    }


def set_state(layer: Any, state: dict[str, Any], length: int) -> None:
    """Fill an empty layer with a copy of the state after `length` tokens."""
    for index in range(layer.number_of_states):
        if (conv := state.get(f"conv{index or ''}")) is not None:
            layer.update_conv_state(conv, index)
        if (recurrent := state.get(f"recurrent{index or ''}")) is not None:
            layer.update_recurrent_state(recurrent, index)
    layer.cumulative_length_linear.fill_(length)


def _after_one_token(model: Any, in_groups: bool) -> Any:
    cache = DynamicCache(config=model.config)
    check_kinds(cache, model, in_groups)
    with torch.no_grad():
        model(
            torch.zeros((1, 1), dtype=torch.long, device=model.device), cache=cache, use_cache=True
        )
    return cache


def _paged(model: Any, layers: list[Any], block_size: int, window: int | None) -> KVLayout:
    shapes = {
        (*layer.keys.shape[1::2], *layer.values.shape[1::2], layer.keys.dtype)
        for layer in layers
        if layer.is_initialized
    }
    if len(shapes) != 1 or not all(layer.is_initialized for layer in layers):
        raise _unlike(model)
    [(heads, head_dim, value_heads, value_dim, dtype)] = shapes
    if heads != value_heads:
        raise LayoutMismatch(f"{type(model).__name__} has unequal numbers of K and V heads.")
    return KVLayout(
        len(layers), heads, head_dim, block_size, dtype, value_dim=value_dim, window=window
    )


def _recurrent(model: Any, layers: list[Any], block_size: int) -> StateLayout:
    first, *others = (
        {name: StateTensor(each.shape[1:], each.dtype) for name, each in state_of(layer).items()}
        for layer in layers
    )
    # A layer that does not count its tokens cannot say which length its state is for.
    if any(other != first for other in others) or set(map(state_length, layers)) != {1}:
        raise _unlike(model)
    return StateLayout(len(layers), first, block_size=block_size)


def _unlike(model: Any) -> LayoutMismatch:
    return LayoutMismatch(f"The layers of {type(model).__name__} do not all cache alike.")
