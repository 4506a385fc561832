"""What replaces SGLang's classes for Mooncake. SGLang keeps its bootstrap, slicing and state.

Its engine interface names no request. So prefill learns each transfer's from the queue that its
thread reads, and decode expects a request from when it sends its pages' numbers until it gives up.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import torch
from prometheus_client import Counter
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager, MooncakeKVReceiver
from sglang.srt.distributed.device_communicators.kv_transfer_engine import KVTransferEngine
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_ib_devices_for_gpu,
)
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device, get_disagg, get_exec, get_memory, get_serving

from tensorferry.errors import Aborted, LayoutMismatch, Unavailable
from tensorferry.integrations.sglang import server
from tensorferry.integrations.sglang.engine import FAILED, Chunk, TransferEngine, log
from tensorferry.integrations.sglang.settings import VARIABLE, handoff_options
from tensorferry.net.address import join
from tensorferry.transfer.rdma.nics import NicOptions
from tensorferry.transfer.tables.settings import Settings

# After one failure SGLang refuses a session until a probe has reached it: by default for minutes.
_PROBE_SECONDS = {
    "SGLANG_FAILED_SESSION_PROBE_INTERVAL_S": "1",
    "SGLANG_FAILED_SESSION_PROBE_MAX_INTERVAL_S": "4",
}


def check_fit() -> None:
    """A build may differ from the release whose number it has."""
    for ours in Manager, Receiver:
        theirs = ours.__mro__[1]
        for name in vars(ours).keys() - {"_stop_expecting"}:
            if not hasattr(theirs, name):
                raise Unavailable(f"This SGLang's {theirs.__name__} has no {name}.")


def check_server() -> None:
    """Refuses what would bypass the hand-off, or needs Mooncake's own engine."""
    disagg, memory, moe = get_disagg(), get_memory(), get_exec().moe
    is_disaggregated = disagg.disaggregation_mode != "null"
    has_encoder = disagg.encoder_only or disagg.language_only
    conflicts = {
        f"--disaggregation-transfer-backend {disagg.disaggregation_transfer_backend}": (
            is_disaggregated and disagg.disaggregation_transfer_backend not in ("mooncake", "fake")
        ),
        "SGLANG_MOONCAKE_TRANSFER_ENGINE": envs.SGLANG_MOONCAKE_TRANSFER_ENGINE.get() != "te",
        "--encoder-transfer-backend mooncake": (
            has_encoder and disagg.encoder_transfer_backend == "mooncake"
        ),
        "--elastic-ep-backend": moe.elastic_ep_backend == "mooncake"
        or (moe.elastic_ep_backend and moe.enable_elastic_expert_backup),
        "--hicache-storage-backend mooncake, unless SGLANG_HICACHE_MOONCAKE_REUSE_TE=0": (
            memory.hicache_storage_backend == "mooncake"
            and envs.SGLANG_HICACHE_MOONCAKE_REUSE_TE.get()
        ),
        "a device other than an NVIDIA GPU or the CPU": (
            is_disaggregated and (get_device().device not in ("cpu", "cuda") or torch.version.hip)
        ),
    }
    for setting in filter(conflicts.get, conflicts):
        raise Unavailable(f"{VARIABLE} cannot be combined with {setting}.")


@functools.cache
def _counter(direction: str) -> Callable[[str, int], None]:
    name, text = f"sglang:tensorferry_{direction}_bytes", f"Bytes that hand-offs have {direction}."
    counter = Counter(name, text, ["transport"])
    return lambda transport, nbytes: counter.labels(transport).inc(nbytes)


class Engine(TransferEngine, KVTransferEngine):
    def __init__(self, hostname: str, gpu_id: int | None = None, ib_device: str | None = None):
        options = handoff_options()
        assert options
        is_tcp = os.environ.get("MC_FORCE_TCP") == "1"  # As the backend `mooncake_tcp` sets it.
        nics = get_ib_devices_for_gpu(ib_device, gpu_id or 0)
        self._name = get_serving().served_model_name
        super().__init__(
            Settings(
                listen=join(hostname, 0),
                device=None if get_device().device == "cpu" else gpu_id or 0,
                transport=options.transport or ("tcp" if is_tcp else None),
                nic_options=NicOptions.of(nics and [nics], None),
                timeout=options.timeout,
                check_model=self._check_model,
                on_sent=_counter("sent"),
                on_received=_counter("received"),
            )
        )
        log.info("tensorferry is the transfer engine, at %s.", self.session_id)

    def model_of_pages(self) -> str:
        if (version := server.follow_weights().current()) is None:
            raise LayoutMismatch(
                "Prefill may hold KV of its earlier weights. End the update, and flush its cache."
            )
        return self._describe(version)

    def _check_model(self, theirs: str) -> None:
        if (version := server.follow_weights().of_weights()) is None:
            raise LayoutMismatch("Decode is updating its weights.")
        if theirs != (ours := self._describe(version)):
            raise LayoutMismatch(
                f"Prefill has {theirs}, but decode has {ours}. Give both the same "
                "--served-model-name, and the same new weight_version with each update."
            )

    def _describe(self, version: str) -> str:
        return f"{self._name!r} at weight version {version!r}"


def _request_name(room: int, metadata_slot: int | None) -> str:
    """A request that is retracted comes again under the same room, but with other pages."""
    return f"{room}/{metadata_slot}"


class Manager(MooncakeKVManager):
    def __init__(self, *args: Any, **options: Any) -> None:
        if not any(name in os.environ for name in _PROBE_SECONDS):
            os.environ.update(_PROBE_SECONDS)
        server.follow_weights()
        super().__init__(*args, **options)

    def start_prefill_thread(self) -> None:
        self.failed_sessions = _FailedSessions(self.engine.chunk)
        super().start_prefill_thread()

    def transfer_worker(self, queue: Any, executor: Executor, *args: Any) -> None:
        self.engine.chunk.model = self.engine.model_of_pages
        super().transfer_worker(_Chunks(queue, self), _SameThread(self.engine.chunk), *args)

    def conclude_transfer(self, *, failure_reason: str | None = None, **options: Any) -> Any:
        """SGLang's reason would say only that a transfer has failed."""
        error = self.engine.chunk.error
        if failure_reason and error and not isinstance(error, Aborted):
            failure_reason = f"{failure_reason}: {error}"
        return super().conclude_transfer(failure_reason=failure_reason, **options)

    def _poison_unsettled_send(self, room: int) -> None:
        """A transfer that has failed writes nothing more, so decode need not hold its pages."""

    # These three read only the pools, which stay as they are until the chunk has been sent.
    def send_kvcache_slice(self, *args: Any, **options: Any) -> Any:
        send = super().send_kvcache_slice
        return self.engine.together(lambda: send(*args, **options))

    def _send_swa_state_slice(self, *args: Any, **options: Any) -> Any:
        send = super()._send_swa_state_slice
        return self.engine.together(lambda: send(*args, **options))

    def _send_kvcache_generic(self, *args: Any, **options: Any) -> Any:
        send = super()._send_kvcache_generic
        return self.engine.together(lambda: send(*args, **options))


class _Chunks:
    """A transfer thread's queue, which tells the engine whose chunk the thread has taken."""

    def __init__(self, queue: Any, manager: Manager) -> None:
        self._queue, self._manager, self.put = queue, manager, queue.put

    def get(self) -> Any:
        if (taken := self._queue.get()) is not None:
            chunk, room = self._manager.engine.chunk, taken.room
            infos = self._manager.transfer_infos.get(room, {}).copy()
            chunk.requests = {to: _request_name(room, infos[to].dst_aux_index) for to in infos}
            chunk.error = None
        return taken


class _SameThread(Executor):
    """Keeps a chunk's transfers on the thread that has taken it, and so knows their request."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk

    def submit(self, work: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        done: Future[Any] = Future()
        # After a failure, each further one would wait for the same silent peer.
        done.set_result(FAILED if self._chunk.error else work(*args, **options))
        return done


class _FailedSessions(set[str]):
    """A decode rank that refuses one request goes on serving the others."""

    def __init__(self, chunk: Chunk) -> None:
        super().__init__()
        self._chunk = chunk

    def add(self, session_id: str) -> None:
        if not self._chunk.was_refused:
            super().add(session_id)


class Receiver(MooncakeKVReceiver):
    """SGLang frees a request's pages only after `clear`, or after `poll` has shown its failure."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._expected = contextlib.ExitStack()
        super().__init__(*args, **options)

    def send_metadata(
        self, kv_indices: Any, aux_index: int | None = None, *args: Any, **options: Any
    ) -> None:
        expected = self.kv_mgr.engine.endpoint.expected
        expected.expect(request := _request_name(self.bootstrap_room, aux_index))
        self._expected.callback(expected.end, request)
        super().send_metadata(kv_indices, aux_index, *args, **options)

    def poll(self) -> Any:
        if (status := super().poll()) == KVPoll.Failed:
            self._stop_expecting()
        return status

    def abort(self) -> None:
        self._stop_expecting()
        super().abort()

    def clear(self) -> None:
        self._stop_expecting()
        super().clear()

    def _stop_expecting(self) -> None:
        with self._lifecycle_lock:  # Another thread may abort it, and all must wait for the writes.
            self._expected.close()
