"""How objects end with a `with` block, and how locks outlive a fork."""

import os
import threading
from typing import TypeVar

_C = TypeVar("_C", bound="Closing")


class Closing:
    """Leaving its `with` block closes it."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LockPerProcess:
    """A fork may copy a lock that is held, so each process gets one of its own."""

    def __init__(self) -> None:
        self._by_pid: dict[int, threading.Lock] = {}

    def mine(self) -> threading.Lock:
        return self._by_pid.setdefault(os.getpid(), threading.Lock())
