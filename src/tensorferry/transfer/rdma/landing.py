"""Reads into memory that is not registered: one buffer is filled while the other is copied out."""

import contextlib
import threading
from collections.abc import Callable

from tensorferry import _native
from tensorferry._native import Gate, Walk
from tensorferry.errors import Exhausted
from tensorferry.limits import start_thread
from tensorferry.tensors.dtypes import Array

BUFFER_BYTES = 4 << 20  # Both together.


def read_through(
    buffers: Array, source: Walk, destination: Walk, gate: Gate, read: Callable[[Walk, Walk], None]
) -> None:
    """`read` fills a half of `buffers`. Its calls come one at a time, and none after a failure."""
    size = len(buffers) // 2
    positions, reading = iter(range(0, destination.nbytes, size)), threading.Lock()
    failures: list[BaseException] = []

    def read_next(buffer: Array) -> tuple[Walk, int] | None:
        with reading:
            if failures or gate.closed or (position := next(positions, None)) is None:
                return None
            window = Walk.over([buffer[: destination.nbytes - position]])
            try:
                read(source.part(position, window.nbytes), window)
            except BaseException as error:  # noqa: BLE001 - The caller raises it.
                failures.append(error)
                return None
        return window, position

    def work(buffer: Array) -> None:
        try:
            while landed := read_next(buffer):
                window, position = landed
                _native.copy(window, destination.part(position, window.nbytes), gate)
        except BaseException as error:  # noqa: BLE001 - Likewise.
            failures.append(error)

    helper = None
    if destination.nbytes > size:
        with contextlib.suppress(Exhausted, RuntimeError):  # This thread then does it all.
            helper = start_thread("landing", lambda: work(buffers[size:]))
    work(buffers[:size])
    if helper:
        helper.join()
    if failures:
        raise failures.pop(0)
