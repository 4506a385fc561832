"""vLLM's connector interface, passed on to the scheduler's and the worker's halves."""

from dataclasses import dataclass
from typing import Any

import vllm
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)

from tensorferry.integrations.vllm import model, settings
from tensorferry.integrations.vllm.figures import Metrics, Stats
from tensorferry.integrations.vllm.orders import Card, Orders
from tensorferry.integrations.vllm.prefixes import log
from tensorferry.integrations.vllm.scheduler import Scheduler
from tensorferry.integrations.vllm.worker import Worker


@dataclass
class _Step(KVConnectorMetadata):
    orders: Orders


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):
    card: Card


class TensorferryConnector(KVConnectorBase_V1):
    """vLLM makes one for its scheduler and one for each worker."""

    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        model.check(vllm_config, kv_cache_config)
        self._model = model.identity(vllm_config, self._settings.model)
        self._group = kv_cache_config.kv_cache_groups[0]
        self._half: Scheduler | Worker | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False  # Peers keep the cache's memory mapped.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    def get_kv_connector_stats(self) -> Stats | None:
        figures = self._half.take_figures() if isinstance(self._half, Worker) else None
        return Stats(figures) if figures else None

    def shutdown(self) -> None:
        if self._half:
            self._half.close()

    # The scheduler's calls.

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Handshake]) -> None:
        config = self._kv_transfer_config
        self._half = self._scheduler = Scheduler(
            self._settings,
            self._model,
            [metadata[rank].card for rank in range(len(metadata))],
            self._group.block_size,
            produces=config.is_kv_producer,
            consumes=config.is_kv_consumer,
        )
        if config.is_kv_consumer and config.kv_load_failure_policy != "recompute":
            log.warning(
                "A request will fail if its blocks are evicted or its prefill engine dies. Add "
                '"kv_load_failure_policy": "recompute" to --kv-transfer-config.'
            )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int, bool]:
        count = self._scheduler.available(request, computed)
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        tables = scheduler_output.kv_connector_block_state
        scheduled = scheduler_output.num_scheduled_tokens
        return _Step(self._scheduler.step(scheduled, lambda name: tables.get_block_ids(name)[0]))

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish(request, block_ids)
        return params is not None, params

    def reset_cache(self) -> bool:
        self._scheduler.reset(is_clean=self._kv_cache_manager.usage == 0)
        return True

    # A worker's calls.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        names, config = self._group.layer_names, self._vllm_config
        tensors = [kv_caches[name] for name in names]
        backends = [backend.get_name() for backend in get_current_attn_backends(config, names)]
        packing = f"vllm-{vllm.__version__}"
        if "CPU_ATTN" in backends:
            from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

            spec = self._group.distinct_specs[0]
            packing += "-" + _get_attn_isa(
                config.model_config.dtype,
                spec.block_size,
                spec.head_size,
                config.cache_config.cache_dtype,
            )
        model.check_layers(
            config, [config.compilation_config.static_forward_context[n] for n in names]
        )
        rank = get_tensor_model_parallel_rank()
        cache = model.paged_cache(config, tensors, rank, backends, packing)
        self._half = self._worker = Worker(self._settings, self._model, cache)

    def get_handshake_metadata(self) -> _Handshake:
        return _Handshake(self._worker.card)

    def bind_connector_metadata(self, connector_metadata: _Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.start(connector_metadata.orders)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """This comes only after the forward pass, so loads start when the metadata is bound."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Whole blocks are saved after the pass, which works under CUDA graphs too."""

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata().orders)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return KVConnectorTransferResults(*self._worker.poll(finished_req_ids))
