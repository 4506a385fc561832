"""Tracks the weight version of a server's pages across updates and flushes. No I/O."""

import secrets
import threading
from collections.abc import Callable

UNNAMED = "default"  # SGLang's weight version, until one is given.


class WeightVersion:
    """`read_name` gives SGLang's weight version. Used by its scheduler and storage threads.

    SGLang records an update's name only afterwards, and a trainer may flush before the update or
    after it. So the version is decided when the new weights are first used.
    """

    def __init__(self, read_name: Callable[[], str]) -> None:
        self._read_name = read_name
        self._lock = threading.Lock()
        self._name = read_name()  # When the version was decided, or the latest update began.
        self._version: str | None = self._name  # None until it is decided.
        self._updating = False
        self._failed = False  # A part of the latest update did not load.
        self._has_pages = True  # SGLang's own caches may hold some.
        self._has_old_pages = False

    def current(self) -> str | None:
        """The version for keys, or None while pages of different weights may be mixed."""
        with self._lock:
            return self._decide()

    def use(self) -> str | None:
        """The same, when pages are about to be computed or loaded."""
        with self._lock:
            version = self._decide()
            self._has_pages = True
            return version

    def begin_update(self) -> None:
        with self._lock:
            if not self._updating:
                self._name, self._updating, self._failed = self._read_name(), True, False

    def fail_update(self) -> None:
        with self._lock:
            self._failed = True

    def end_update(self) -> None:
        with self._lock:
            self._updating, self._version = False, None
            self._has_old_pages = self._has_pages

    def flushed(self) -> None:
        with self._lock:
            self._has_pages = self._has_old_pages = False

    def _decide(self) -> str | None:
        if self._updating:
            return None
        name = self._read_name()
        if self._version is not None and name != self._name:  # The weights may have changed too.
            self._version, self._has_old_pages = None, self._has_pages
        if self._has_old_pages:
            return None
        if self._version is None:
            is_named = name not in (self._name, UNNAMED) and not self._failed
            # No other server can know that it has the same weights, unless they have a new name.
            self._name, self._version = name, name if is_named else secrets.token_hex(16)
        return self._version
