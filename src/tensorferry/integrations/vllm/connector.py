"""vLLM's connector interface, which delegates each call to a Scheduler or a Worker."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)

from tensorferry.handoff.tickets import accept_issuer
from tensorferry.integrations.vllm import layers, model, published, settings, updates
from tensorferry.integrations.vllm.engine import BlockIds, Engine
from tensorferry.integrations.vllm.event_format import VllmEventFormat
from tensorferry.integrations.vllm.metadata import RankInfo, StepTransfers
from tensorferry.integrations.vllm.metrics import Metrics, Stats
from tensorferry.integrations.vllm.prefixes import log
from tensorferry.integrations.vllm.scheduler import Scheduler
from tensorferry.integrations.vllm.worker import Worker
from tensorferry.kv.layout import keeps_every_token
from tensorferry.net.auth import Token


@dataclass
class _StepMetadata(KVConnectorMetadata):
    transfers: StepTransfers


@dataclass
class _HandshakeMetadata(KVConnectorHandshakeMetadata):
    rank_info: RankInfo
    label: str | None  # Of the published version that the rank has.


@dataclass
class _WorkerMetadata(KVConnectorWorkerMetadata):
    ended_holds: dict[str, list[bool]]  # Whether each rank that has ended it succeeded.

    def aggregate(self, other: "_WorkerMetadata") -> "_WorkerMetadata":
        for hold, successes in other.ended_holds.items():
            self.ended_holds.setdefault(hold, []).extend(successes)
        return self


class TensorferryConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one for its scheduler and one for each worker."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        model.check(vllm_config, kv_cache_config)
        self._model = model.identity(vllm_config, self._settings.model)
        self._delegate: Scheduler | Worker | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return KVCacheAccess.LEGACY_IPC

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    def get_kv_connector_stats(self) -> Stats | None:
        counters = self._delegate.take_counters() if self._delegate else None
        return Stats(counters) if counters else None

    def shutdown(self) -> None:
        if self._delegate:
            self._delegate.close()

    # The scheduler's calls.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], _HandshakeMetadata]
    ) -> None:
        ranks = [metadata[place].rank_info for place in sorted(metadata)]
        for rank in ranks:  # Now, since the token may be replaced before the first request.
            accept_issuer(rank.issuer, Token())
        if self._delegate:  # The engine has woken up, with new endpoints.
            self._scheduler.engine.ranks = ranks
            return
        config, pool = self._kv_transfer_config, self._kv_cache_manager.block_pool
        engine = Engine(ranks, pool, self._vllm_config.num_hash_lookahead_tokens)
        self._delegate = self._scheduler = Scheduler(
            self._settings,
            self._model,
            engine,
            produces=config.is_kv_producer,
            consumes=config.is_kv_consumer,
            event_format=_event_format(engine),
        )
        if label := metadata[min(metadata)].label:
            self._scheduler.load_weights(label, is_clean=True)
        updates.report_to(self._scheduler, self._vllm_config)
        if config.is_kv_consumer and config.kv_load_failure_policy != "recompute":
            log.warning(
                "A request will fail if its blocks are evicted or its prefill engine dies. Add "
                '"kv_load_failure_policy": "recompute" to --kv-transfer-config.'
            )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int | None, bool]:
        count = self._scheduler.available(request, computed)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _StepMetadata:
        self._scheduler.on_preempted(scheduler_output.preempted_req_ids or ())
        blocks, scheduled = (
            scheduler_output.kv_connector_block_state,
            scheduler_output.num_scheduled_tokens,
        )
        return _StepMetadata(
            self._scheduler.step(scheduled, blocks.get_block_ids, blocks.boundary_state_offloads)
        )

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.on_failed_loads(connector_output.failed_recving)
        if metadata := connector_output.kv_connector_worker_meta:
            self._scheduler.engine.holds.report(metadata.ended_holds)

    def request_finished_all_groups(
        self, request: Any, block_ids: BlockIds
    ) -> tuple[bool, dict[str, Any] | None]:
        """vLLM may free the request at once, since offers and saves hold their own blocks."""
        return False, self._scheduler.finish(request, block_ids)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def reset_cache(self) -> bool:
        self._scheduler.reset(is_clean=self._kv_cache_manager.usage == 0)
        return True

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, parallel = self._vllm_config, self._vllm_config.parallel_config
        caches = layers.rank_caches(config, self._kv_cache_config, kv_caches)
        number = get_pp_group().rank_in_group * parallel.tensor_parallel_size
        number += get_tensor_model_parallel_rank()
        on_host = (parallel.data_parallel_rank_local or 0) * parallel.world_size + number
        mark = functools.partial(_mark, next(iter(kv_caches.values())).device)
        own = settings.for_rank(self._settings, on_host)
        self._delegate = self._worker = Worker(own, self._model, caches, number, mark)
        updates.workers.add(self._worker)

    def unregister_kv_caches(self) -> None:
        self._worker.sleep()

    def restore_kv_caches(self) -> None:
        self._worker.wake()

    def get_handshake_metadata(self) -> _HandshakeMetadata:
        label = published.label_of(self._vllm_config.model_config)
        return _HandshakeMetadata(self._worker.rank_info, label)

    def bind_connector_metadata(self, connector_metadata: _StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.start_step(connector_metadata.transfers)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """This comes only after the forward pass, so loads start when the metadata is bound."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Whole blocks are saved after the pass, which works under CUDA graphs too."""

    def wait_for_save(self) -> None:
        self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return KVConnectorTransferResults(set(), *self._worker.poll())

    def build_connector_worker_meta(self) -> _WorkerMetadata | None:
        ended = self._worker.take_ended_holds()
        return _WorkerMetadata({hold: [ended[hold]] for hold in ended}) if ended else None


def _event_format(engine: Engine) -> VllmEventFormat | None:
    full = [number for number, group in engine.groups.items() if keeps_every_token(group.layout)]
    if not (full and engine.pool.enable_kv_cache_events):
        return None
    return VllmEventFormat(engine.pool, min(full), engine.groups[min(full)].block_size)


def _mark(device: Any) -> Any:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device).record_event()
