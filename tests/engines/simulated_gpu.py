"""vLLM's real engine core, scheduler and cache specs, over a double of its GPU workers.

It serves what a CPU cannot run. In place of a model, each rank writes a fingerprint of the text so
far as each token's entry, and before that checks the entries of all the request's earlier tokens.
"""

import zlib
from concurrent.futures import Future
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.utils import allocate_kv_cache

from tensorferry.integrations.vllm import TensorferryConnector, connector, layers
from tests.support import eventually

BLOCK_SIZE = 16


class Layer(NamedTuple):
    config: object  # vLLM's KVCacheLayerConfig.
    backend: str
    lookahead: int = 0  # How many later tokens its entries depend on.


class Rank:
    """What the engine core calls on a worker."""

    def __init__(self, config, model, number):
        self.config, self.model, self.number = config, model, number

    def get_kv_cache_layer_configs(self):
        return {name: layer.config for name, layer in self.model.items()}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def determine_available_memory(self):
        return 32 << 20

    def initialize_from_config(self, configs):
        self.caches = configs[self.number]
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = allocate_kv_cache(self.caches, torch.device("cpu"), layout)
        self.connector = TensorferryConnector(self.config, KVConnectorRole.WORKER, self.caches)
        stage = SimpleNamespace(world_size=1, rank_in_group=0)
        place = {
            "get_pp_group": lambda: stage,
            "get_tensor_model_parallel_rank": lambda: self.number,
        }
        with mock.patch.multiple(layers, **place), mock.patch.multiple(connector, **place):
            self.connector.register_kv_caches(self.tensors)

    def get_kv_connector_handshake_metadata(self):
        return {(0, self.number): self.connector.get_handshake_metadata()}

    def sleep(self, level):
        self.connector.unregister_kv_caches()
        for tensor in self.tensors.values():
            tensor.zero_()

    def wake_up(self, tags):
        self.connector.restore_kv_caches()

    def shutdown(self):
        self.connector.shutdown()

    def run(self, step, scheduler):
        self.connector.bind_connector_metadata(step.kv_connector_metadata)
        for name, count in step.num_scheduled_tokens.items():
            request, tables = (
                scheduler.requests[name],
                scheduler.kv_cache_manager.get_block_ids(name),
            )
            for group, table in zip(self.caches.kv_cache_groups, tables, strict=True):
                for layer in group.layer_names:
                    self._forward(request, count, layer, group, table)
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(step.finished_req_ids)
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_stats=self.connector.get_kv_connector_stats(),
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )

    def _forward(self, request, count, name, group, table):
        ranks = self.config.parallel_config.decode_context_parallel_size
        tokens = [*request.all_token_ids, next_token(request)]
        tensor, start = self.tensors[name], request.num_computed_tokens - count
        first = max(0, start - group.sliding_window_reach) if group.sliding_window_reach else 0
        lookahead = self.model[name].lookahead
        # While it decodes, a drafter writes again the entries that it based on guesses.
        rewritten = start - max(0, lookahead - 1) * bool(request.num_output_tokens)
        for position in range(first, start + count):
            if position % ranks == self.number % ranks:
                block, slot = divmod(position // ranks, group.block_size)
                if not table[block] and group.manager_cls.__name__.startswith("DFlash"):
                    assert position < request.num_tokens - group.sliding_window_reach
                    continue
                seen = name, tokens[: position + 1 + lookahead]
                value = 1 + zlib.crc32(repr(seen).encode()) % 120
                if position >= rewritten:
                    tensor[table[block], :, slot] = value
                assert (tensor[table[block], :, slot] == value).all(), (name, position)


def next_token(request):
    return sum(request.all_token_ids) % 500


class Engine:
    def __init__(self, folder, model, *, tp=1, dcp=1, blocks=None, events=False, **settings):
        transfer = KVTransferConfig(
            kv_connector="TensorferryConnector",
            kv_connector_module_path="tensorferry.integrations.vllm",
            kv_role="kv_both",
            kv_load_failure_policy="recompute",
            kv_connector_extra_config=settings,
        )
        config = EngineArgs(
            str(folder),
            skip_tokenizer_init=True,
            max_model_len=512,
            max_num_batched_tokens=100,
            max_num_seqs=8,
            async_scheduling=False,
            num_gpu_blocks_override=blocks,
            kv_transfer_config=transfer,
            kv_events_config=KVEventsConfig(enable_kv_cache_events=events, publisher="null"),
        ).create_engine_config()
        # The CPU's platform would refuse or change these.
        config.cache_config.block_size = BLOCK_SIZE
        config.cache_config.enable_extensible_kv_cache = False
        config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = tp
        config.parallel_config.decode_context_parallel_size = dcp
        config.num_hash_lookahead_tokens = max(layer.lookahead for layer in model.values())
        for name, layer in model.items():
            backend = SimpleNamespace(get_name=lambda layer=layer: layer.backend)
            module = SimpleNamespace(get_attn_backend=lambda backend=backend: backend)
            config.compilation_config.static_forward_context[name] = module
        self.ranks = [Rank(config, model, number) for number in range(tp)]
        self.counters, self.events, self._requests = {}, [], 0
        self.core = EngineCore(config, self._executor_class(), True)
        self.core.scheduler.kv_event_publisher.publish = lambda batch: self.events.extend(
            batch.events
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.shutdown()

    def add(self, tokens, count=1, params=None):
        self._requests += 1
        extra = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=count, ignore_eos=True, extra_args=extra)
        hasher = self.core.request_block_hasher
        request = Request(str(self._requests), list(tokens), sampling, None, block_hasher=hasher)
        self.core.add_request(request)
        return request

    def step(self):
        """Returns what has finished."""
        outputs = self.core.step()[0].values()
        for stats in filter(None, (each.scheduler_stats for each in outputs)):
            for name, value in (stats.kv_connector_stats or {}).items():
                self.counters[name] = self.counters.get(name, 0) + value
        return [output for each in outputs for output in each.outputs if output.finished]

    def generate(self, tokens, count=1, params=None):
        """Returns the request's tokens, and its parameters for a decode engine."""
        request, finished = self.add(tokens, count, params), []
        while not finished:
            finished += self.step()
        return list(request.all_token_ids), finished[0].kv_transfer_params

    def settle(self):
        eventually(lambda: self.step() is None or not self.core.scheduler.has_requests(), 30)

    def take(self, counter):
        self.settle()
        return self.counters.pop(counter, 0)

    def _executor_class(engine):
        class Workers(Executor):
            def _init_executor(self):
                pass

            def check_health(self):
                pass

            def collective_rpc(self, method, timeout=None, args=(), kwargs=None, **_):
                if callable(method):
                    return [method(rank, *args) for rank in engine.ranks]
                if not hasattr(Rank, method):
                    return []
                return [getattr(rank, method)(*args, **kwargs or {}) for rank in engine.ranks]

            def execute_model(self, step, non_block=False):
                scheduler, names = engine.core.scheduler, list(step.num_scheduled_tokens)
                sampled = [
                    [next_token(each)] * (each.num_computed_tokens >= each.num_tokens)
                    for each in map(scheduler.requests.get, names)
                ]
                outputs = [
                    ModelRunnerOutput(
                        names,
                        sampled_token_ids=sampled,
                        kv_connector_output=rank.run(step, scheduler),
                    )
                    for rank in engine.ranks
                ]
                future = Future()
                future.set_result(self.kv_output_aggregator.aggregate(outputs))
                return future

        return Workers
