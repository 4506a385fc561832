"""Calls that wait for a key to be set on any node."""

import contextlib
from collections.abc import Callable, Iterator


class Watchers:
    """Used under the reactor's lock."""

    def __init__(self) -> None:
        self._by_key: dict[str, set[Callable[[], None]]] = {}

    @contextlib.contextmanager
    def watching(self, key: str, wake: Callable[[], None]) -> Iterator[None]:
        self._by_key.setdefault(key, set()).add(wake)
        try:
            yield
        finally:
            self._by_key[key].discard(wake)
            if not self._by_key[key]:
                del self._by_key[key]

    def wake(self, key: str) -> None:
        for wake in list(self._by_key.get(key, ())):
            wake()

    def wake_all(self) -> None:
        for key in list(self._by_key):
            self.wake(key)
