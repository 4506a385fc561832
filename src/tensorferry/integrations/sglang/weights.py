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
        self._earlier = self._name  # The version before that update.
        self._loads = 0  # How many that update has begun.
        self._label: str | None = None  # The version that it leads to, whatever SGLang calls it.
        self._has_pages = True  # SGLang's own caches may hold some.
        self._has_old_pages = False

    def current(self) -> str | None:
        """The version for keys, or None while pages of different weights may be mixed."""
        with self._lock:
            return self._of_pages()

    def of_weights(self) -> str | None:
        """The same whatever pages there are, and so None only during an update."""
        with self._lock:
            if self._updating:
                return None
            self._notice_renaming(name := self._read_name())
            return self._decide(name)

    def use(self) -> str | None:
        """As `current`, when pages are about to be computed or loaded."""
        with self._lock:
            version = self._of_pages()
            self._has_pages = True
            return version

    def begin_update(self) -> None:
        with self._lock:
            if not self._updating:
                self._notice_renaming(name := self._read_name())
                self._earlier, self._loads, self._label = self._decide(name), 0, None
                self._updating, self._failed = True, False

    def begin_load(self) -> None:
        """Of some or all tensors, within an update."""
        with self._lock:
            self._loads, self._label = self._loads + 1, None

    def loaded(self, label: str) -> None:
        """The latest load was of all tensors, and equal labels mean equal weights."""
        with self._lock:
            self._label, self._failed = label, False

    def loaded_nothing(self) -> None:
        with self._lock:
            self._label = self._earlier if self._loads <= 1 else None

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

    def _of_pages(self) -> str | None:
        if self._updating:
            return None
        self._notice_renaming(name := self._read_name())
        return None if self._has_old_pages else self._decide(name)

    def _notice_renaming(self, name: str) -> None:
        if self._version is not None and name != self._name:  # The weights may have changed too.
            self._version, self._has_old_pages = None, self._has_pages

    def _decide(self, name: str) -> str:
        if self._version is None:
            label = self._label or (None if name in (self._name, UNNAMED) else name)
            # No other server can know that it has the same weights, unless they have a new name.
            self._version = label if label and not self._failed else secrets.token_hex(16)
            self._name, self._label = name, None
        return self._version
