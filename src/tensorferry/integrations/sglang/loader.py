"""SGLang's custom weight loader. Each rank runs it on its scheduler's thread."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import msgspec
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_model

from tensorferry.errors import TensorferryError
from tensorferry.files.load import load
from tensorferry.files.weights import Weights
from tensorferry.integrations.sglang import lazy, server
from tensorferry.integrations.sglang.fit import check_fit
from tensorferry.integrations.sglang.update import UNCHANGED, Order
from tensorferry.store.client import Store
from tensorferry.weights.sync import WeightSync

_log = logging.getLogger(__package__)
_stores = functools.lru_cache(1)(Store)  # Its mapping of the node's memory is slow to make.


def load_weights(model: Any, named_tensors: list[tuple[str, Any]]) -> None:
    """For `--custom-weight-loader`. No rank writes until all have the version, and it fits."""
    version, failures = server.follow_weights(), _failures()
    version.begin_update()
    with contextlib.ExitStack() as stack:
        opened: list[Weights] = []
        if problem := _on_all_ranks(lambda: opened.append(_open(model, named_tensors, stack))):
            version.loaded_nothing()
            return failures.append(f"{problem} {UNCHANGED}")
        [weights] = opened
        if problem := _on_all_ranks(lambda: model.load_weights(lazy.named_tensors(weights))):
            version.fail_update()
            return failures.append(f"{problem} The weights are now mixed: load a version again.")
        version.loaded(weights.metadata["label"])


def _open(model: Any, named_tensors: Any, stack: contextlib.ExitStack) -> Weights:
    try:
        [(text, _)] = named_tensors
        order = msgspec.json.decode(text, type=Order)
    except ValueError:
        raise ValueError("Only tensorferry's update_weights can call its loader.") from None
    sync = WeightSync(_stores(order.store), order.name)
    weights = stack.enter_context(sync.open(order.version, framework="torch"))
    try:
        checkpoint = stack.enter_context(load(_checkpoint_folder()))
    except (TensorferryError, OSError, ValueError) as error:
        _log.warning("tensorferry cannot check new weights against a checkpoint: %s", error)
    else:
        is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
        check_fit(weights, checkpoint, dict(model.named_modules(remove_duplicate=False)), is_tied)
    weights.fetch()
    return weights


def _checkpoint_folder() -> str:
    if os.path.exists(path := get_model().model_path):
        return str(path)
    from transformers.utils import cached_file

    config = cached_file(path, "config.json", revision=get_model().revision, local_files_only=True)
    return str(os.path.dirname(config))


def _on_all_ranks(work: Callable[[], object]) -> str:
    """What went wrong on any of them."""
    problem = None
    try:
        work()
    except Exception as error:  # noqa: BLE001 - A model's own loader may raise anything.
        _log.exception("tensorferry cannot load the weights.")
        problem = f"{type(error).__name__}: {error}"
    return " ".join(dict.fromkeys(filter(None, control_request_all_gather_object(problem))))


@functools.cache
def _failures() -> list[str]:
    """What is put here fails the request. A loader's exception would end the server."""
    failures: list[str] = []
    manager = SchedulerWeightUpdaterManager
    record, flush = (
        manager.record_weight_version_after_update,
        manager.flush_cache_after_weight_update,
    )

    def record_unless_failed(*arguments: object) -> None:
        if not failures:
            record(*arguments)

    def flush_and_report(*arguments: object) -> Any:
        outcome, problems = flush(*arguments), " ".join(failures)
        failures.clear()
        return (False, problems) if problems else outcome

    manager.record_weight_version_after_update = record_unless_failed
    manager.flush_cache_after_weight_update = flush_and_report
    return failures
