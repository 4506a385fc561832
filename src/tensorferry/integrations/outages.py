"""Keeps an engine from waiting, call after call, for a node that is lost."""

import contextlib
import logging
import threading

from tensorferry.errors import PeerLost, TensorferryError, Timeout
from tensorferry.store import calls
from tensorferry.store.client import Store, run_on

_PROBE_SECONDS = 1


class Outages:
    """Thread-safe. Once the node is lost, it counts as down until a probe has reached it."""

    def __init__(self, store: Store, log: logging.Logger) -> None:
        self._store, self._log = store, log
        self._probing = threading.Lock()
        self._closed = threading.Event()

    @property
    def is_down(self) -> bool:
        return self._probing.locked() or self._closed.is_set()

    def report(self, error: Exception) -> None:
        """A call has failed, perhaps since the node is lost."""
        self._log.warning("The prefix cache failed: %s", error)
        if isinstance(error, PeerLost | Timeout) and self._probing.acquire(blocking=False):
            try:
                threading.Thread(target=self._probe, name="tensorferry-probe", daemon=True).start()
            except RuntimeError:  # No thread is left, so the next call tries the node itself.
                self._probing.release()

    def close(self) -> None:
        self._closed.set()

    def _probe(self) -> None:
        try:
            while not self._closed.wait(_PROBE_SECONDS):
                with contextlib.suppress(TensorferryError, ValueError):  # The latter once closed.
                    run_on(self._store, calls.ping)
                    return self._log.info("The prefix cache is back.")
        finally:
            self._probing.release()
