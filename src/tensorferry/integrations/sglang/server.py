"""Observes weight updates and model settings, which SGLang does not tell its plug-ins."""

import functools
import json
import sys
from typing import Any

from tensorferry.errors import LayoutMismatch
from tensorferry.integrations import hooks
from tensorferry.integrations.model_config import override_facts, rope_limits
from tensorferry.integrations.sglang.weights import UNNAMED, WeightVersion

_SCHEDULER = "sglang.srt.managers.scheduler"
# How SGLang's log of overrides shows an update from disk, and a new weight version.
_UPDATE_SOURCES = "model_runner.update_model_fields", "scheduler.weight_version"


def observe() -> tuple[WeightVersion, list[str]]:
    """This process's weight version, and `model_facts`. Tools use a backend with no server."""
    if _SCHEDULER not in sys.modules:
        return WeightVersion(lambda: UNNAMED), []
    from sglang.srt.runtime_context import get_model, process_model_config

    config, overrides = process_model_config(), json.loads(get_model().json_model_override_args)
    facts = model_facts(config.hf_text_config, config.context_len, overrides)
    return follow_weights(), facts


def draft_facts() -> list[str]:
    """What tells this server's draft model from others."""
    if _SCHEDULER not in sys.modules:
        return []
    from sglang.srt.runtime_context import get_spec

    names = "algorithm", "draft_model_path", "draft_model_revision", "draft_model_quantization"
    return [str(getattr(get_spec(), f"speculative_{name}")) for name in names]


def model_facts(text_config: Any, context_length: int, overrides: dict[str, Any]) -> list[str]:
    """Settings that change keys and values. Empty for a model that is served as published."""
    limits = rope_limits(text_config)
    facts = override_facts(overrides, () if limits else ("max_position_embeddings",))
    # SGLang fixes dynamic scaling at the start, but picks longrope's factors for each batch.
    for tokens in (limit.tokens for limit in limits if not limit.is_dynamic):
        if context_length > tokens:
            raise LayoutMismatch(
                "tensorferry cannot store this model's pages: with longrope scaling, SGLang "
                f"rotates a whole batch in another way once a request in it passes {tokens:,} "
                f"tokens. Pass --context-length {tokens}, or use no storage backend."
            )
        facts.append("short factors")
    return facts


@functools.cache  # It outlives a backend, which can be detached and attached again.
def follow_weights() -> WeightVersion:
    from sglang.srt.constrained.grammar_manager import GrammarManager
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.runtime_context import get_context, get_serving

    weights = WeightVersion(lambda: get_serving().weight_version)
    if any(source in _UPDATE_SOURCES for source, _ in get_context().overrides_log()):
        weights.end_update()

    def check(succeeded: bool) -> None:
        if not succeeded:
            weights.fail_update()

    # SGLang looks these methods up at each call. It binds those of its request handlers at start.
    whole = "update_weights_from_disk", "update_weights_from_ipc"
    parts = "load_weights_from_distributed", "update_weights_from_tensor"
    for method in (*whole, *parts):
        hooks.after(WeightUpdater, method, lambda result: check(result[0]))
    hooks.after(WeightUpdater, "end_weight_update", lambda error: check(error is None))
    for method in (*whole, "begin_weight_update"):
        hooks.before(WeightUpdater, method, lambda *_, **__: weights.begin_update())
    for method in parts:
        hooks.before(WeightUpdater, method, lambda *_, **__: weights.begin_load())
    for method in (*whole, "end_weight_update"):
        hooks.after(WeightUpdater, method, lambda _: weights.end_update())
    hooks.after(HiCacheController, "reset", lambda _: weights.flushed())
    hooks.after(GrammarManager, "clear", lambda _: weights.flushed())  # A flush with no HiCache.
    hooks.before(Scheduler, "run_batch", lambda *_, **__: weights.use())
    return weights
