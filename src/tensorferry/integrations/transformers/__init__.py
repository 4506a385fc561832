"""Hand the KV cache of a Hugging Face transformers model to another process.

    cache = SendingCache(model, endpoint.cache, link, "request-1", block_ids)   # prefill
    model(input_ids, cache=cache)
    cache.wait()

    endpoint.expect("request-1", block_ids, num_tokens).wait()                  # decode
    model(next_ids, cache=received_cache(model, endpoint.cache, block_ids, num_tokens))

    cache, count = stored_cache(model, prefixes, tokens, block_ids)             # a prefix cache
    model(input_ids[:, count:], cache=cache)
    save_cache(cache, prefixes, tokens, block_ids)

One sequence at a time, on the CPU or a GPU. With `layouts_of`, the pool and `block_ids` are
dicts, and the model may have recurrent layers.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from transformers.cache_utils import DynamicCache

from tensorferry.errors import LayoutMismatch
from tensorferry.handoff.job import Report
from tensorferry.integrations.transformers.layers import (
    check_kinds,
    keys_length,
    layout_of,
    layouts_of,
    state_length,
)
from tensorferry.integrations.transformers.pools import Place, Pool, mismatch, places_of
from tensorferry.integrations.transformers.rope import RopeCache, limits_of, rope_salt, rotation_of
from tensorferry.kv.cache import Cache
from tensorferry.kv.groups import by_name
from tensorferry.kv.layout import Layout, first_needed, keeps_every_token
from tensorferry.kv.link import Link
from tensorferry.kv.prefix import PrefixCache, step_of

__all__ = [
    "SendingCache",
    "layout_of",
    "layouts_of",
    "received_cache",
    "save_cache",
    "stored_cache",
]


class SendingCache(RopeCache):
    """A cache that sends each layer's new tokens as the model computes them.

    They pass through `block_ids` of `pool`, which is the cache of the link's endpoint. A prompt
    may be run in several chunks. If the model raises, call `link.abort(request_id)`.
    """

    def __init__(
        self,
        model: Any,
        pool: Pool,
        link: Link,
        request_id: str,
        block_ids: Any,
        *,
        timeout: float | None = 60,
        digest: str | bytes | None = None,
    ) -> None:
        super().__init__(model)
        places = _checked_places(self, model, pool)
        self._attention = {place.number: place for place in places if not place.is_state}
        self._states = {place.number: place for place in places if place.is_state}
        self._link, self._request_id, self._block_ids = link, request_id, block_ids
        self._options: dict[str, Any] = {"timeout": timeout, "digest": digest}
        self._tokens_sent = dict.fromkeys((place.layer for place in places), 0)
        self._sent: list[Future[Report]] = []
        self._states_sent: dict[int, Future[Report]] = {}

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        place = self._attention[layer_idx]
        start = self._tokens_sent[place.layer]
        end = start + keys.shape[-2]
        if keys_length(self.layers[layer_idx]) != start:
            raise ValueError(_CROPPED)
        if layer_idx == self._first:
            self._check_pass(start, end)
        place.write_tokens(self._block_ids, end, keys, values)
        self._sent.append(self._send(place, start, end))
        return super().update(keys, values, layer_idx, *args, **kwargs)

    def update_conv_state(self, states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        updated = super().update_conv_state(states, layer_idx, *args, **kwargs)
        if self._states[layer_idx].pool.tensors.keys() == {"conv"}:
            self._send_state(layer_idx)
        return updated

    def update_recurrent_state(self, states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        updated = super().update_recurrent_state(states, layer_idx, *args, **kwargs)
        if self.layers[layer_idx].number_of_states == 1:  # The layer has changed all of it by now.
            self._send_state(layer_idx)
        return updated

    def wait(self) -> None:
        """Returns once decode has all that was computed. However it ends, the blocks are free."""
        try:
            for number in self._states:  # A model may change a state in place, unseen.
                self._send_state(number)
        finally:
            sent = [*self._sent, *self._states_sent.values()]
            self._sent, self._states_sent = [], {}
            errors = [future.exception() for future in sent]
        for error in filter(None, errors):
            raise error

    def _send_state(self, number: int) -> None:
        place, end = self._states[number], state_length(self.layers[number])
        if end < (start := self._tokens_sent[place.layer]):
            raise ValueError(_CROPPED)
        if start < end:
            if earlier := self._states_sent.pop(number, None):
                earlier.cancel()  # Its slot is about to change.
            place.write_state(self._block_ids, self.layers[number])
            self._states_sent[number] = self._send(place, start, end)

    def _send(self, place: Place, start: int, end: int) -> Future[Report]:
        future = self._link.write_cache(
            self._request_id, self._block_ids, end, start=start, layer=place.layer, **self._options
        )
        self._tokens_sent[place.layer] = end
        return future


_CROPPED = "A SendingCache cannot be cropped or reset: its tokens have left."


def received_cache(model: Any, pool: Pool, block_ids: Any, num_tokens: int) -> Any:
    """A cache for the model to continue from. It is a copy, so the blocks are free afterwards."""
    return _filled(model, pool, block_ids, num_tokens, num_tokens)


def stored_cache(
    model: Any,
    prefixes: PrefixCache,
    tokens: Any,
    block_ids: Any,
    *,
    salt: str | bytes | None = None,
) -> tuple[Any, int]:
    """A cache of the prompt's stored prefix, and its length. At least one token is left to run."""
    pool, wanted = _pool_of(prefixes), tokens[:-1]
    if limits := limits_of(model):
        salt = rope_salt(limits, rotation_of(limits, len(tokens)), salt)
    if not all(map(keeps_every_token, _layouts(pool).values())):
        wanted = wanted[: prefixes.match(wanted, salt=salt)]
    if count := prefixes.load(wanted, block_ids, salt=salt):
        return _filled(model, pool, block_ids, count, len(tokens)), count
    return _empty(model, pool)[0], 0


def save_cache(
    cache: Any,
    prefixes: PrefixCache,
    tokens: Any,
    block_ids: Any,
    *,
    salt: str | bytes | None = None,
) -> int:
    """Store what a model's cache holds of `tokens`. Returns how many tokens were new."""
    pool = _pool_of(prefixes)
    layouts, count = _layouts(pool), min(len(tokens), _length(cache, pool))
    if isinstance(cache, RopeCache) and cache._limits:
        limits, rotation = cache._limits, cache._rotation
        if any(way and limit.is_dynamic for limit, way in zip(limits, rotation, strict=False)):
            return 0  # These keys depend on what the model ran before, too.
        count, salt = min(count, cache._uniform), rope_salt(limits, rotation, salt)
    tokens = tokens[: (end := count - count % step_of(layouts))]
    places = places_of(cache, pool) if end else []
    start = prefixes.match(tokens, salt=salt)
    if start < end:
        for place in places:
            _write_prefix(place, cache.layers[place.number], block_ids, start, end)
    elif not all(map(keeps_every_token, layouts.values())):
        return 0  # The pool lacks the window or state, which `save` would store after an eviction.
    return prefixes.save(tokens, block_ids, start=start, salt=salt)


def _write_prefix(place: Place, layer: Any, block_ids: Any, start: int, end: int) -> None:
    """Copy to the pool what it takes to store `end` tokens, of which `start` are stored."""
    remedy = f"Run the first {end:,} tokens in a pass of their own, and save after that."
    if place.is_state:
        if state_length(layer) != end:
            raise LayoutMismatch(f"Layer {place.number}'s state is past token {end:,}. {remedy}")
        return place.write_state(block_ids, layer)
    layout, lost = place.pool.layout, keys_length(layer) - layer.keys.shape[-2]
    if not 0 <= lost <= (first := first_needed(layout, end)):
        remedy = "Use layouts_of(model)." if keeps_every_token(layout) else remedy
        raise LayoutMismatch(
            f"Layer {place.number}'s sliding window has lost the first tokens. {remedy}"
        )
    held = slice((start if keeps_every_token(layout) else first) - lost, end - lost)
    return place.write_tokens(block_ids, end, layer.keys[:, :, held], layer.values[:, :, held])


def _length(cache: Any, pool: Pool) -> int:
    if not isinstance(pool, Mapping):
        return int(cache.get_seq_length())
    place = places_of(cache, pool)[0]  # The first layer may cache nothing.
    return (state_length if place.is_state else keys_length)(cache.layers[place.number])


def _empty(model: Any, pool: Pool) -> tuple[Any, list[Place]]:
    cache = RopeCache(model) if limits_of(model) else DynamicCache(config=model.config)
    return cache, _checked_places(cache, model, pool)


def _filled(model: Any, pool: Pool, block_ids: Any, num_tokens: int, prompt: int) -> Any:
    """A cache of the first `num_tokens` of a prompt of `prompt` tokens."""
    cache, places = _empty(model, pool)
    for place in places:
        place.fill(cache.layers[place.number], block_ids, num_tokens, model.device)
    if isinstance(cache, RopeCache):
        cache._loaded(num_tokens, prompt)
    return cache


def _checked_places(cache: Any, model: Any, pool: Pool) -> list[Place]:
    check_kinds(cache, model, in_groups=isinstance(pool, Mapping))
    if split := [layout for layout in _layouts(pool).values() if layout.tp_size != 1]:
        raise mismatch(split[0])
    return places_of(cache, pool)


def _pool_of(prefixes: PrefixCache) -> Any:
    if not all(isinstance(each, Cache) for each in by_name(prefixes.cache).values()):
        raise ValueError("This PrefixCache has only a layout. Give it a PagedCache.")
    return prefixes.cache


def _layouts(pool: Pool) -> dict[str, Layout]:
    pools: dict[str, Cache] = by_name(pool)
    return {name: each.layout for name, each in pools.items()}
