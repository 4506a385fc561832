"""The prefix cache as an engine needs it: a node that fails costs hits, and never a request."""

import logging
import time
from collections.abc import Callable

from tensorferry.errors import PeerLost, TensorferryError, Timeout
from tensorferry.kv.cache import PagedCache
from tensorferry.kv.layout import KVLayout
from tensorferry.kv.prefix import PrefixCache
from tensorferry.store.client import Store

log = logging.getLogger("vllm.tensorferry")  # vLLM shows the loggers beneath its own.

_REST_SECONDS = 5  # Dialling a host that has gone is slow, so not every step may try.


class Prefixes:
    def __init__(self, store: Store, cache: PagedCache | KVLayout, model: str) -> None:
        self._store, self._cache, self._model = store, cache, model
        self._latest: tuple[str | None, PrefixCache] | None = None
        self._rest_until = 0.0

    def attempt(self, version: str | None, call: Callable[[PrefixCache], int]) -> int | None:
        """None if the store has failed."""
        if time.monotonic() < self._rest_until:
            return None
        latest = self._latest
        if latest is None or latest[0] != version:
            prefixes = PrefixCache(self._store, self._cache, model=self._model, version=version)
            self._latest = latest = version, prefixes
        try:
            return call(latest[1])
        except TensorferryError as error:
            log.warning("The prefix cache failed: %s", error)
            if isinstance(error, PeerLost | Timeout):
                self._rest_until = time.monotonic() + _REST_SECONDS
            return None
