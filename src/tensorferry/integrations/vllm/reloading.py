"""Writes a version into a running model: by vLLM's load plan, or else as whole tensors."""

from typing import Any, NamedTuple

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from tensorferry.errors import LayoutMismatch
from tensorferry.files.header import TensorInfo
from tensorferry.files.weights import Weights
from tensorferry.integrations.vllm.prefixes import log
from tensorferry.tensors.sharded import Shard

_STAGED_BYTES = 128 << 20


class _Staged(NamedTuple):
    """A box that passes through host memory: to `live`, or with None to the model's loader."""

    name: str
    box: tuple[tuple[int, int], ...]
    live: Any


class _Plan:
    """It holds for every version with the same names, dtypes and shapes."""

    def __init__(self, model: Any, infos: dict[str, TensorInfo]) -> None:
        self.infos = infos
        metas = [ParamMeta(n, getattr(torch, info.dtype), info.shape) for n, info in infos.items()]
        plan = reload.plan_loads(model, metas)
        self.direct: dict[str, list[Shard]] = {}
        self.staged: list[_Staged] = []
        self.written: set[str] = set()  # The model's own names.
        for meta in metas:
            if (pairs := plan.get_dest(meta.name)) is None:
                self.staged.append(_Staged(meta.name, tuple((0, n) for n in meta.shape), None))
            for box, live in pairs or ():
                if (view := _as_box(live, box, meta.dtype)) is None:
                    self.staged.append(_Staged(meta.name, box, live))
                else:
                    shard = Shard(view, meta.shape, [start for start, _ in box])
                    self.direct.setdefault(meta.name, []).append(shard)
            for write in plan.entries[meta.name].writes or ():
                self.written.add(".".join(filter(None, (write.module, write.tensor))))

    def fetch(self, weights: Weights) -> None:
        weights.fetch(self.direct)
        weights.fetch(self._buffers(self.staged)[0])  # They are never touched, so take no memory.

    def write(self, model: Any, weights: Weights) -> None:
        weights.copy_to(self.direct)
        batch: list[_Staged] = []
        nbytes = 0
        for each in self.staged:
            if each.live is not None:
                batch.append(each)
                nbytes += each.live.nbytes
            if batch and (nbytes >= _STAGED_BYTES or each is self.staged[-1]):
                destinations, buffers = self._buffers(batch)
                weights.copy_to(destinations)
                for (_, _, live), buffer in zip(batch, buffers, strict=True):
                    live.copy_(buffer.reshape(live.shape))
                batch, nbytes = [], 0
        for name in self.written:
            mark_loaded(model, name)
        if whole := [each.name for each in self.staged if each.live is None]:
            model.load_weights((name, weights[name]) for name in whole)

    def _buffers(self, staged: list[_Staged]) -> tuple[dict[str, list[Shard]], list[Any]]:
        destinations: dict[str, list[Shard]] = {}
        buffers = []
        for name, box, _ in staged:
            info, extent = self.infos[name], [stop - start for start, stop in box]
            buffers.append(torch.empty(extent, dtype=getattr(torch, info.dtype), device="cpu"))
            shard = Shard(buffers[-1], info.shape, [start for start, _ in box])
            destinations.setdefault(name, []).append(shard)
        return destinations, buffers


def _as_box(live: Any, box: tuple[tuple[int, int], ...], dtype: Any) -> Any:
    """The tensor with the box's shape, or None if that needs a cast or a copy."""
    try:
        return live.view([stop - start for start, stop in box]) if live.dtype == dtype else None
    except RuntimeError:
        return None


class Reloader:
    def __init__(self, model: Any, model_config: Any, device: Any) -> None:
        self._model, self._model_config, self._device = model, model_config, device
        self._plan: _Plan | None = None
        self._shapes: dict[str, tuple[int, ...]] = {}  # Of the last version that was loaded.
        self._can_plan = True
        try:
            reload.check_plannable(model)
        except RuntimeError as error:
            self._can_plan = False
            log.info("Weights will be loaded as whole tensors: %s", error)

    def fetch(self, weights: Weights) -> None:
        """Check the version, and bring what this rank is known to need to its host. Any thread."""
        for name in self._shapes.keys() & weights.keys():
            if (shape := weights.info(name).shape) != self._shapes[name]:
                raise LayoutMismatch(
                    f"Version {weights.version} has {name!r} with shape {shape}, but the model's "
                    f"is {self._shapes[name]}."
                )
        if not self._can_plan:
            weights.fetch()
        elif (plan := self._plan) and plan.infos == _infos(weights):
            plan.fetch(weights)

    def write(self, weights: Weights) -> None:
        """If this fails, the model is unusable until another call succeeds."""
        model, infos = self._model, _infos(weights)
        reload.start_reload(model)
        plan = self._plan if self._plan and self._plan.infos == infos else None
        if self._can_plan and not plan:
            try:
                plan = _Plan(model, infos)
            except RuntimeError as error:
                log.warning("Loading version %s as whole tensors: %s", weights.version, error)
        with torch.no_grad():
            if plan:
                plan.write(model, weights)
            else:
                weights.fetch()
                model.load_weights(weights.items())
        reload.finish_reload(model, self._model_config, self._device)
        self._plan, self._shapes = plan, {name: info.shape for name, info in infos.items()}


def _infos(weights: Weights) -> dict[str, TensorInfo]:
    return {name: weights.info(name) for name in weights}
