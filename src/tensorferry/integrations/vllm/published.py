"""Which published version a worker's model has, and how an engine's ranks open the same one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_pp_group, get_tp_group

from tensorferry.errors import Missing, Unavailable
from tensorferry.files.weights import Weights
from tensorferry.integrations.vllm.prefixes import log
from tensorferry.weights.sync import WeightSync


class Loaded(NamedTuple):
    sync: WeightSync
    version: int
    label: str

    @classmethod
    def of(cls, sync: WeightSync, weights: Weights) -> "Loaded":
        assert weights.version is not None
        return cls(sync, weights.version, weights.metadata["label"])


@dataclass
class ModelState:
    config: Any  # Kept, so that no other takes its id.
    loaded: Loaded | None = None  # None unless the model has just that version's weights.
    writes: int = 0  # How often this package has begun to write them.
    failures: list[str] | None = None  # A list during a call that the core will ask about.


_states: dict[int, ModelState] = {}


def state_of(model_config: Any) -> ModelState:
    """One process may run several engines."""
    return _states.setdefault(id(model_config), ModelState(model_config))


def label_of(model_config: Any) -> str | None:
    loaded = state_of(model_config).loaded
    return loaded.label if loaded else None


class Report(NamedTuple):
    writes: int
    label: str | None
    failure: str | None


def before_call(worker: Any, is_ours: bool) -> Report:
    """The engine's core runs this on each worker, and then `after_call`."""
    state = state_of(worker.vllm_config.model_config)
    state.failures = []
    if not is_ours:  # Other code is about to write the model.
        state.loaded = None
    return Report(state.writes, label_of(state.config), None)


def after_call(worker: Any) -> Report:
    state = state_of(worker.vllm_config.model_config)
    failures, state.failures = state.failures, None
    return Report(state.writes, label_of(state.config), failures[0] if failures else None)


@contextlib.contextmanager
def reporting_failure(state: ModelState) -> Iterator[None]:
    """The core raises it in the worker's place, if it is there to ask.

    When one of several workers raises, vLLM leaves the others' replies unread, and the engine dies.
    """
    try:
        yield
    except Exception as error:
        if state.failures is None:
            raise
        log.exception("Weight sync failed.")
        state.failures.append(str(error))


def of_every_rank(value: Any) -> list[Any]:
    """A collective over the engine's TP ranks and stages."""
    values = [value]
    for group in get_tp_group(), get_pp_group():
        if group.world_size > 1:
            lists: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(lists, values, group.cpu_group)
            values = [each for some in lists for each in some]
    return values


@contextlib.contextmanager
def on_every_rank() -> Iterator[None]:
    """If the block fails on any rank, it raises on all."""
    try:
        yield
    except Exception as error:
        of_every_rank(f"{type(error).__name__}: {error}")
        raise
    for failure in filter(None, of_every_rank(None)):
        raise Unavailable(f"Another rank failed with {failure}")


def open_together(sync: WeightSync, version: int | None, timeout: float) -> Weights:
    """That version, or else the oldest of those that the ranks find to be the newest."""
    with contextlib.ExitStack() as opened:
        with on_every_rank():
            weights = opened.enter_context(sync.open(version, None, timeout, framework="torch"))
        agreed = min(of_every_rank(weights.version))
        with on_every_rank():
            if agreed != weights.version:
                weights.close()
                weights = opened.enter_context(sync.open(agreed, framework="torch"))
        if len(set(of_every_rank(weights.metadata["label"]))) > 1:
            raise Missing(f"The ranks found different versions {agreed} of {sync.name!r}.")
        opened.pop_all()
    return weights
