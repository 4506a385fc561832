"""Rope scaling that depends on the length of the pass, and so gives one token different keys."""

from typing import Any

from transformers.cache_utils import DynamicCache

from tensorferry.errors import LayoutMismatch
from tensorferry.integrations.model_config import RopeLimit, rope_limits
from tensorferry.integrations.transformers.layers import has_keys, keys_length
from tensorferry.kv.prefix_keys import digest as digest_of


class RopeCache(DynamicCache):
    """Tracks how its keys were rotated, for rope scaling that depends on the length of the pass."""

    def __init__(self, model: Any) -> None:
        super().__init__(config=model.config)
        self._limits = limits_of(model)
        self._rotation: tuple[int, ...] = ()  # That of the first `_uniform` tokens.
        self._uniform = 0
        self._first = next((n for n, layer in enumerate(self.layers) if has_keys(layer)), 0)
        self._is_continued = True  # False from a load until the next pass.

    def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self._limits and layer_idx == self._first:
            start = keys_length(self.layers[layer_idx])
            end = start + keys.shape[-2]
            if not self._is_continued:
                self._check_pass(start, end)
            rotation, self._is_continued = rotation_of(self._limits, end), True
            if start == 0 or (start <= self._uniform and rotation == self._rotation):
                self._rotation, self._uniform = rotation, end
            else:
                self._uniform = min(self._uniform, start)
        return super().update(keys, values, layer_idx, *args, **kwargs)

    def _loaded(self, count: int, prompt_length: int) -> None:
        self._rotation, self._uniform = rotation_of(self._limits, prompt_length), count
        self._is_continued = False

    def _check_pass(self, start: int, end: int) -> None:
        """Refuse a piece of a prompt that would not give the logits of the whole."""
        if not start or rotation_of(self._limits, end) == self._rotation:
            return
        # Generating past a limit mixes rotations with any cache.
        if end == start + 1 and (
            self._uniform < start or self._rotation == rotation_of(self._limits, start)
        ):
            return
        raise LayoutMismatch(
            "This model's rope scaling rotates all keys in another way in a pass that ends after "
            f"token {min(self._limits).tokens:,}, so tokens {start:,} to {end:,} do not fit those "
            "in the cache. Run the prompt, or all that stored_cache leaves of it, in one pass."
        )


def limits_of(model: Any) -> list[RopeLimit]:
    return rope_limits(model.config.get_text_config(decoder=True))


def rotation_of(limits: list[RopeLimit], length: int) -> tuple[int, ...]:
    """Differs for two passes that end at these lengths if they rotate keys in different ways."""
    return tuple(
        0 if length <= limit.tokens else length if limit.is_dynamic else 1 for limit in limits
    )


def rope_salt(
    limits: list[RopeLimit], rotation: tuple[int, ...], salt: str | bytes | None
) -> bytes:
    """A salt for the rotation. Short prompts get one too: unsalted blocks may have any rotation."""
    return digest_of("rope", limits, rotation, salt)
