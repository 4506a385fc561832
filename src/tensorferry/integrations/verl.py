"""A checkpoint engine for verl, which importing this registers. See docs/weights.md."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from verl.checkpoint_engine.base import CheckpointEngineRegistry, CheckpointEngineWithCache
from verl.utils.device import get_device_name, get_torch_device
from verl.workers.rollout.utils import ensure_async_iterator

from tensorferry.arguments import is_blank, seconds
from tensorferry.store.client import Store
from tensorferry.weights.sync import WeightSync, free_pending

BACKEND = "tensorferry"
_ORDER = ".order"  # Engines' loaders need tensors in the order in which the trainer gives them.


@CheckpointEngineRegistry.register(BACKEND)
class TensorferryCheckpointEngine(CheckpointEngineWithCache):
    """verl gathers every tensor on every trainer rank, and each rank publishes a share of them.

    With no `store`, it uses the node that `tensorferry.integrations.ray.start` put on this host.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        store: str | None = None,
        name: str = "verl",
        keep: int = 1,
        timeout: float | None = 1800,
    ) -> None:
        if is_blank(store):
            from tensorferry.integrations.ray import local_store

            self._sync = WeightSync(local_store(), name, keep)
        else:
            self._sync = WeightSync(Store(store), name, keep)
        self._is_master, self._timeout = is_master, seconds("timeout", timeout)
        self._rank, self._ranks, self._newest = 0, 1, -1

    def prepare(self) -> dict[str, Any]:
        """verl has no rank publishing now, so a part that is left over is of a run that died."""
        if not self._is_master:
            return {}
        free_pending(self._sync)
        return {"newest": max(self._sync.versions(), default=-1)}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        newest, ranks = max(each.get("newest", -1) for each in metadata), actor_wg_world_size
        trainers = {
            "newest": [newest] * ranks,
            "rank": list(range(ranks)),
            "ranks": [ranks] * ranks,
        }
        return trainers, {"newest": [newest] * rollout_world_size}

    def init_process_group(self, newest: int, rank: int = 0, ranks: int = 1) -> None:
        self._newest, self._rank, self._ranks = newest, rank, ranks

    def finalize(self) -> None:
        """The version stays in the store, for `get_weights` and for engines that join later."""

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        """Each rank exhausts the generator, since its steps are collectives."""
        own, names, shares = {}, [], [0] * self._ranks
        async for name, tensor in ensure_async_iterator(weights):
            shares[rank := shares.index(min(shares))] += tensor.nbytes
            names.append(name)
            if rank == self._rank:  # The generator may reuse or free its memory.
                own[name] = tensor.detach().to("cpu", copy=True)
        if self._rank == 0:
            own[_ORDER] = np.frombuffer(json.dumps(names).encode(), np.uint8)
        version = self._next(global_steps)
        await asyncio.to_thread(self._sync.publish, version, own, self._rank, self._ranks)

    def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Any]]:
        return self._tensors(self._next(global_steps))

    def get_weights(self) -> AsyncIterator[tuple[str, Any]]:
        return self._tensors(None)

    def _next(self, global_steps: int | None) -> int:
        """The step, unless a resumed run has gone back, or syncs twice in one."""
        self._newest = max(self._newest + 1, global_steps or 0)
        return self._newest

    async def _tensors(self, version: int | None) -> AsyncIterator[tuple[str, Any]]:
        opening = asyncio.to_thread(
            self._sync.open, version, None, self._timeout, framework="torch"
        )
        # verl names CUDA even on a host that has no accelerator.
        device = get_device_name() if get_torch_device().is_available() else "cpu"
        with await opening as weights:
            await asyncio.to_thread(weights.fetch)
            is_ordered = _ORDER in weights
            for name in json.loads(weights[_ORDER].numpy().tobytes()) if is_ordered else weights:
                yield name, weights[name].to(device)
