"""How objects end with a `with` block, and how they tell that the process has forked."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

_C = TypeVar("_C", bound="Closing")
_T = TypeVar("_T")


class Closing:
    """Leaving its `with` block closes it."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Origin:
    """The process that made this object. A forked child leaves what it inherited alone."""

    __slots__ = ("pid",)

    def __init__(self) -> None:
        self.pid = os.getpid()

    def is_here(self) -> bool:
        return self.pid == os.getpid()


class PerProcess(Generic[_T]):
    """A value that each process makes for itself, such as a lock, which a fork may copy held."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        self._by_pid: dict[int, _T] = {}

    def mine(self) -> _T:
        if (value := self._by_pid.get(pid := os.getpid())) is None:
            value = self._by_pid.setdefault(pid, self._make())
        return value
