"""Descriptors that a listener sets aside, so that at its limit it can still serve its peers."""

import contextlib
import errno
import resource
import socket
import weakref
from collections.abc import Callable
from typing import TypeVar

from tensorferry.limits import naming_limits
from tensorferry.net.wire import close_on_fork

_T = TypeVar("_T")
_MOST = 16


class SpareDescriptors:
    """They are given up when descriptors run out. Until they are back, newcomers are refused."""

    def __init__(self) -> None:
        self._held: list[socket.socket] = []
        _all.add(self)

    @naming_limits
    def refill(self) -> None:
        """Exhausted, with all of them given up, unless half as many again are free besides."""
        wanted = min(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16, 4), _MOST)
        try:
            while len(self._held) < wanted + wanted // 2:
                self._held.append(close_on_fork(socket.socket(socket.AF_UNIX)))
        except OSError:
            self.release()
            raise
        self.release(keep=wanted)

    def release(self, keep: int = 0) -> None:
        with contextlib.suppress(IndexError):  # Any thread may be releasing them too.
            while len(self._held) > keep:
                self._held.pop().close()


_all: weakref.WeakSet[SpareDescriptors] = weakref.WeakSet()


def using_spares(work: Callable[[], _T]) -> _T:
    """Do it again with this process's spare descriptors free, if it fails for want of some."""
    try:
        return work()
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
    for spares in list(_all):
        spares.release()
    return work()
