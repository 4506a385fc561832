"""A prefix cache whose failures are misses, so that a lost node never fails or slows a request."""

import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tensorferry.errors import Aborted, PeerLost, TensorferryError, Timeout
from tensorferry.kv.prefix import PrefixCache
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on

log = logging.getLogger("vllm.tensorferry")  # vLLM shows the loggers beneath its own.

_PROBE_SECONDS = 1

_T = TypeVar("_T")


class FailSafePrefixCache:
    """Thread-safe. Once the node is lost, calls fail at once until a probe has reached it."""

    def __init__(self, store: Store, cache: Any, model: str) -> None:
        self.store, self._cache, self._model = store, cache, model
        self._latest: tuple[str | None, PrefixCache] | None = None
        self._probing = threading.Lock()
        self._closed = threading.Event()

    @property
    def is_down(self) -> bool:
        return self._probing.locked() or self._closed.is_set()

    def attempt(self, version: str | None, call: Callable[[PrefixCache], _T]) -> _T | None:
        """None if the store has failed."""
        if self.is_down:
            return None
        latest = self._latest
        if latest is None or latest[0] != version:
            prefixes = PrefixCache(self.store, self._cache, model=self._model, version=version)
            self._latest = latest = version, prefixes
        try:
            return call(latest[1])
        except Aborted:
            return None
        except (TensorferryError, ValueError) as error:
            log.warning("The prefix cache failed: %s", error)
            if isinstance(error, PeerLost | Timeout) and self._probing.acquire(blocking=False):
                self._start_probe()
            return None

    def ping(self) -> None:
        run_on(self.store, calls.ping)

    def close(self) -> None:
        self._closed.set()

    def _start_probe(self) -> None:
        try:
            threading.Thread(target=self._probe, name="tensorferry-probe", daemon=True).start()
        except RuntimeError:  # No thread is left, so the next call tries the node itself.
            self._probing.release()

    def _probe(self) -> None:
        try:
            while not self._closed.wait(_PROBE_SECONDS):
                with contextlib.suppress(TensorferryError, ValueError):  # The latter once closed.
                    self.ping()
                    return log.info("The prefix cache is back.")
        finally:
            self._probing.release()
