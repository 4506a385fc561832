"""Keeps several reads in flight, since one small file at a time leaves a disk mostly idle."""

import collections
import contextlib
from collections.abc import Callable, Iterable

from tensorferry.capacity import reader_threads
from tensorferry.errors import Exhausted
from tensorferry.limits import start_thread


def run_reads(reads: Iterable[Callable[[], None]]) -> None:
    """On this thread, and on as many helpers as it can start. None is running once this ends.

    A read that fails is made again alone, since it may have lacked a descriptor that another held.
    """
    waiting = collections.deque(reads)
    failed: list[Callable[[], None]] = []

    def drain() -> None:
        with contextlib.suppress(IndexError):  # None is left.
            while not failed:
                read = waiting.popleft()
                try:
                    read()
                except Exception:  # noqa: BLE001 - Its second try raises.
                    failed.append(read)

    with contextlib.ExitStack() as helpers:
        with contextlib.suppress(Exhausted):
            for _ in range(min(len(waiting), reader_threads()) - 1):
                helpers.callback(start_thread("read", drain).join)
        drain()
    for read in (*failed, *waiting):
        read()
