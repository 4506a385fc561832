"""What in a Hugging Face model's configuration changes its keys and values, beyond its weights."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple


class RopeLimit(NamedTuple):
    """A forward pass that ends past `tokens` rotates all its positions in another way."""

    tokens: int
    is_dynamic: bool  # Past the limit, rotations depend on the length and on earlier passes.


def rope_limits(text_config: Any) -> list[RopeLimit]:
    """As transformers runs the model. Empty if a token's rotation depends on its position alone."""
    limits = []
    for rope in rope_parameters(text_config):
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "longrope" or "long_mscale" in rope:
            tokens = rope.get("original_max_position_embeddings") or getattr(
                text_config, "original_max_position_embeddings", text_config.max_position_embeddings
            )
            limits.append(RopeLimit(tokens, is_dynamic=False))
        if kind == "dynamic" and not rope.get("alpha"):
            # Frequencies that a longer pass has left are reset only below the maximum.
            limits.append(RopeLimit(text_config.max_position_embeddings - 1, is_dynamic=True))
    return limits


def rope_parameters(text_config: Any) -> list[Mapping[str, Any]]:
    """One set for the whole model, or one for each type of layer."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, Mapping)] or [rope]


def override_facts(overrides: Mapping[str, Any], ignored: Collection[str]) -> list[str]:
    """The fields that were overridden at launch, with their values, in a fixed order."""
    facts = []
    for name, value in sorted(overrides.items()):
        if name.endswith("_config") and isinstance(value, Mapping):
            facts += [f"{name}.{fact}" for fact in override_facts(value, ignored)]
        elif name not in ignored:
            facts.append(f"{name}={json.dumps(value, sort_keys=True, default=repr)}")
    return facts
