"""vLLM tells a connector nothing of new weights, adapters or resets, so its calls are observed."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from vllm.v1.engine.core import EngineCore

from tensorferry.integrations import hooks
from tensorferry.integrations.vllm import published
from tensorferry.integrations.vllm.plugin import NAME
from tensorferry.integrations.vllm.scheduler import Scheduler
from tensorferry.integrations.vllm.worker import Worker

# How the names of workers' methods begin: vLLM's own, and those of trainers' worker extensions.
_UPDATES = "start_weight_update", "update_weight", "reload_weights"
_BACKEND_CALLS = "init_weight_transfer_engine", "start_weight_update", "update_weights"
_models: weakref.WeakKeyDictionary[Scheduler, Any] = weakref.WeakKeyDictionary()
workers: weakref.WeakSet[Worker] = weakref.WeakSet()  # Those of this process.


def report_to(scheduler: Scheduler, config: Any) -> None:
    _models[scheduler] = config.model_config
    install_hooks()


@functools.cache
def install_hooks() -> None:
    hooks.around(EngineCore, "collective_rpc", _around_rpc)
    hooks.before(EngineCore, "add_lora", _on_adapter)
    hooks.before(EngineCore, "reset_prefix_cache", _on_reset)


@contextlib.contextmanager
def _around_rpc(core: Any, method: Any, *_: object, **__: object) -> Iterator[None]:
    name, config = str(getattr(method, "__name__", method)), core.vllm_config
    has_backend = getattr(config.weight_transfer_config, "backend", None) == NAME
    is_ours = has_backend and name in _BACKEND_CALLS
    is_other = name.startswith(_UPDATES) and not is_ours
    for scheduler in _schedulers(core) if is_other else ():
        scheduler.update_weights()
    if not (is_ours or (is_other and (has_backend or config.load_config.load_format == NAME))):
        yield
        return
    on_workers = core.model_executor.collective_rpc
    before = on_workers(published.before_call, args=(is_ours,))
    yield
    after = on_workers(published.after_call)
    failure = next(filter(None, (report.failure for report in after)), None)
    if failure and name == "update_weights":  # So that another update can start.
        on_workers("finish_weight_update")
    if [report.writes for report in after] != [report.writes for report in before]:
        labels = {report.label for report in after}
        _on_written(core, labels.pop() if len(labels) == 1 else None)
    if failure:
        raise RuntimeError(failure)


def _on_written(core: Any, label: str | None) -> None:
    """Nothing of the old weights is served: running requests compute their prompts again."""
    is_clean = False
    for scheduler in _schedulers(core):
        scheduler.end_holds(functools.partial(_on_workers, core), preempts=True, offers=True)
        if label is None:
            scheduler.update_weights()
    try:
        is_clean = core.reset_prefix_cache(reset_running_requests=True)
        core.reset_encoder_cache()
    except RuntimeError as error:
        raise RuntimeError(
            "The weights were loaded, but vLLM still has blocks of the old ones. Finish the "
            f"update, and call /reset_prefix_cache?reset_external=true until it succeeds. {error}"
        ) from None
    finally:
        for scheduler in _schedulers(core):
            if label:
                scheduler.load_weights(label, is_clean=is_clean)


def _on_adapter(core: Any, lora_request: Any) -> None:
    for scheduler in _schedulers(core):
        scheduler.versions.load_adapter(lora_request)


def _on_reset(core: Any, reset_running_requests: bool = False, *_: object, **__: object) -> None:
    """A save's hold would make the reset fail, and leave vLLM with the old weights' blocks."""
    for scheduler in _schedulers(core):
        scheduler.end_holds(functools.partial(_on_workers, core), preempts=reset_running_requests)


def _on_workers(core: Any, holds: list[str]) -> None:
    core.model_executor.collective_rpc(_end_holds, args=(holds,))


def _end_holds(_: object, holds: list[str]) -> None:
    for worker in workers:
        worker.end_holds(holds)


def _schedulers(core: Any) -> list[Scheduler]:
    """One process may run several engines."""
    return [each for each, model in _models.items() if model is core.vllm_config.model_config]
