"""vLLM tells a connector nothing of new weights, adapters or resets, so its calls are observed."""

import functools
import weakref
from typing import Any

from vllm.v1.engine.core import EngineCore

from tensorferry.integrations import hooks
from tensorferry.integrations.vllm.scheduler import Scheduler
from tensorferry.integrations.vllm.worker import Worker

# How the names of workers' methods begin: vLLM's own, and those of trainers' worker extensions.
_UPDATES = "start_weight_update", "update_weight", "reload_weights"
_models: weakref.WeakKeyDictionary[Scheduler, Any] = weakref.WeakKeyDictionary()
workers: weakref.WeakSet[Worker] = weakref.WeakSet()  # Those of this process.


def report_to(scheduler: Scheduler, config: Any) -> None:
    _models[scheduler] = config.model_config
    _install_hooks()


@functools.cache
def _install_hooks() -> None:
    hooks.before(EngineCore, "collective_rpc", _on_rpc)
    hooks.before(EngineCore, "add_lora", _on_adapter)
    hooks.before(EngineCore, "reset_prefix_cache", _on_reset)


def _on_rpc(core: Any, method: Any, *_: object, **__: object) -> None:
    if str(getattr(method, "__name__", method)).startswith(_UPDATES):
        for scheduler in _schedulers(core):
            scheduler.versions.update_weights()


def _on_adapter(core: Any, lora_request: Any) -> None:
    for scheduler in _schedulers(core):
        scheduler.versions.load_adapter(lora_request)


def _on_reset(core: Any, reset_running_requests: bool = False, *_: object, **__: object) -> None:
    """A save's hold would make the reset fail, and leave vLLM with the old weights' blocks."""

    def on_workers(holds: list[str]) -> None:
        core.model_executor.collective_rpc(_end_holds, args=(holds,))

    for scheduler in _schedulers(core):
        scheduler.end_holds(on_workers, preempts=reset_running_requests)


def _end_holds(_: object, holds: list[str]) -> None:
    for worker in workers:
        worker.end_holds(holds)


def _schedulers(core: Any) -> list[Scheduler]:
    """One process may run several engines."""
    return [each for each, model in _models.items() if model is core.vllm_config.model_config]
