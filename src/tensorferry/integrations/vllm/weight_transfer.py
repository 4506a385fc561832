"""The weight-transfer backend `tensorferry`: each rank loads its slices of a published version."""

import contextlib
import threading
import time
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader import get_model_loader

from tensorferry.errors import Missing, TensorferryError
from tensorferry.files.weights import Weights
from tensorferry.integrations.vllm import published, settings
from tensorferry.integrations.vllm.prefixes import log
from tensorferry.integrations.vllm.published import Loaded, on_every_rank
from tensorferry.integrations.vllm.reloading import Reloader
from tensorferry.limits import start_thread
from tensorferry.store.client import Store
from tensorferry.weights.sync import WeightSync

_WAIT_SECONDS = 15
_RETRY_SECONDS = 2


class _Prefetcher:
    """Holds this rank's slices of the newest version on its host, until it has been loaded."""

    def __init__(self, sync: WeightSync, reloader: Reloader, state: published.ModelState) -> None:
        self._sync, self._reloader, self._state = sync, reloader, state
        self.stop = threading.Event()
        start_thread("prefetch", self._run)

    def _run(self) -> None:
        seen = -1
        with contextlib.ExitStack() as held:
            while not self.stop.is_set():
                loaded = self._state.loaded
                if (current := loaded.version if loaded else -1) >= seen:
                    held.close()
                try:
                    weights = self._sync.open(after=max(seen, current), timeout=_WAIT_SECONDS)
                    held.close()
                    seen = held.enter_context(weights).version or 0
                    self._reloader.fetch(weights)
                    log.info("Version %d of %r is ready on this host.", seen, self._sync.name)
                except Missing:
                    continue
                except (TensorferryError, ValueError) as error:
                    log.warning("Cannot prefetch weights: %s", error)
                    self.stop.wait(_RETRY_SECONDS)


class TensorferryWeightTransfer(WeightTransferEngine):
    """All of an update happens in `receive_weights`, so that one that fails can be undone."""

    init_info_cls, update_info_cls = settings.InitInfo, settings.UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._state = published.state_of(self.model_config)
        self._reloader = Reloader(self.model, self.model_config, self.device)
        self._sync: WeightSync | None = None
        self._prefetcher: _Prefetcher | None = None
        if loaded := self._state.loaded:  # The engine started from a version.
            self._follow(loaded.sync, prefetch=True)

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        """That is left to `init_transfer_engine`, which can report a failure."""
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        with published.reporting_failure(self._state):
            info = settings.convert("init_info", init_info, settings.InitInfo)
            self._follow(WeightSync(Store(info.store), info.name), info.prefetch)

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        with published.reporting_failure(self._state):
            self.receive_weights(settings.convert("update_info", update_info, settings.UpdateInfo))
            if self.device.type != "cpu":
                torch.accelerator.synchronize()

    def receive_weights(self, update_info: settings.UpdateInfo) -> None:
        with on_every_rank():
            if not self._sync:
                raise ValueError('First call init_weight_transfer_engine, with "store" and "name".')
        started, before = time.monotonic(), self._state.loaded
        with published.open_together(self._sync, update_info.version, update_info.timeout) as new:
            with on_every_rank():
                self._reloader.fetch(new)
            try:
                self._write(self._sync, new)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".rstrip(".")
                text = f"Cannot load version {new.version} of {self._sync.name!r}: {cause}."
                raise RuntimeError(f"{text} {self._restore(before)}") from error
            log.info("Loaded version %s in %.3f s.", new.version, time.monotonic() - started)

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        if self._prefetcher:
            self._prefetcher.stop.set()
        self._sync = self._prefetcher = None

    def _follow(self, sync: WeightSync, prefetch: bool) -> None:
        self.shutdown()
        self._sync = sync
        if prefetch:
            self._prefetcher = _Prefetcher(sync, self._reloader, self._state)

    def _write(self, sync: WeightSync, weights: Weights) -> None:
        self._state.loaded = None
        self._state.writes += 1
        with on_every_rank():
            self._reloader.write(weights)
        self._state.loaded = Loaded.of(sync, weights)

    def _restore(self, before: Loaded | None) -> str:
        """Returns a sentence on what the model has now."""
        try:
            if before:
                with published.open_together(before.sync, before.version, 0) as weights:
                    self._write(before.sync, weights)
                return f"The model has version {before.version} again."
            with on_every_rank():
                loader = get_model_loader(self.vllm_config.load_config)
                loader.reload_model(self.vllm_config, self.model_config, self.model)
        except Exception as error:  # noqa: BLE001 - The first error is the one to raise.
            return f"The model is unusable until an update succeeds. Restoring it failed: {error}"
        return f"The model has the weights of {self.model_config.model} again."
