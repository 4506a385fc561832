"""Running out of descriptors, mappings, address space or threads, as an error that says which."""

import asyncio
import contextlib
import errno
import functools
import mmap
import os
import resource
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tensorferry.errors import Exhausted, TensorferryError

OUT_OF_TASKS = (
    "is at the limit on processes and threads (RLIMIT_NPROC, or its cgroup's pids.max). "
    "End some, or raise the limit with `ulimit -u` or in the container's settings."
)

_T = TypeVar("_T")
_MAX_MAP_COUNT = "/proc/sys/vm/max_map_count"
_MAPPINGS_SLACK = 32  # What a call may give back between its failure and the diagnosis.
_THREAD_BYTES = 12 << 20  # The usual stack, and a little more.


def exhausted(error: BaseException) -> Exhausted | None:
    """An Exhausted for the limit behind this error, if any. Call it before freeing anything."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, Exhausted):
            return Exhausted(*cause.args)
        if not isinstance(cause, TensorferryError) and (found := _diagnose(cause)):
            number, text = found
            return Exhausted(number, f"Process {os.getpid()} {text}")
        cause = cause.__cause__
    return None


class NamingLimits(contextlib.ContextDecorator):
    """A context manager and decorator that turns an error caused by a limit into Exhausted."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and not isinstance(error, Exhausted) and (limit := exhausted(error)):
            try:
                raise limit from error
            finally:
                del limit  # A cycle would keep what the failed call had taken.


naming_limits = NamingLimits()


@naming_limits
def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    _require_room_for_thread()
    thread = threading.Thread(target=work, name=f"tensorferry-{name}", daemon=True)
    thread.start()
    return thread


@naming_limits
def submit(
    executor_submit: Callable[[Callable[[], None]], object], work: Callable[..., _T], *args: object
) -> Future[_T]:
    """If this raises, the work never runs. A pool that can start no thread would keep it queued."""
    outcome: Future[_T] = Future()

    def run(outcomes: list[Future[_T]]) -> None:
        # Taken out of a list, or an error's traceback would hold the future that holds the error.
        if outcomes[0].set_running_or_notify_cancel():
            try:
                outcomes[0].set_result(work(*args))
            except BaseException as error:  # noqa: BLE001 - Whoever waits for it gets the error.
                outcomes.pop().set_exception(error)

    _require_room_for_thread()
    try:
        executor_submit(functools.partial(run, [outcome]))
    except (RuntimeError, MemoryError):
        if outcome.cancel():  # Otherwise an older thread has taken it up.
            raise
    return outcome


def in_executor(work: Callable[..., _T], *args: object) -> asyncio.Future[_T]:
    """`submit`, to the running loop's threads."""
    to_loop = functools.partial(asyncio.get_running_loop().run_in_executor, None)
    return asyncio.wrap_future(submit(to_loop, work, *args))


def _require_room_for_thread() -> None:
    """`Thread.start` waits for ever for a thread that gets a stack, but no memory for a frame."""
    _try_mappings(8, _THREAD_BYTES // 8, mmap.MAP_PRIVATE)


def _try_mappings(count: int, nbytes: int, flags: int) -> None:
    mappings: list[mmap.mmap] = []
    try:
        for number in range(count):  # Private neighbours with one protection would merge.
            mappings.append(mmap.mmap(-1, nbytes, flags, mmap.PROT_READ * (number % 2)))
    finally:
        mappings.clear()


def _diagnose(error: BaseException) -> tuple[int, str] | None:
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, socket.gaierror):  # With no descriptor, glibc says the name is unknown.
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as failure:
            number = failure.errno
    if number in (errno.EMFILE, errno.ETOOMANYREFS):  # ETOOMANYREFS: too many are in transit.
        return number, (
            f"has run out of file descriptors: its limit is {_soft(resource.RLIMIT_NOFILE):,} "
            "(RLIMIT_NOFILE). Close files or connections, or raise the limit with `ulimit -n`."
        )
    if number == errno.ENFILE:
        return number, (
            "can get no file descriptor: its host is at the limit on open files (fs.file-max). "
            "Close files, or raise the limit with sysctl."
        )
    if number == errno.ENOMEM or isinstance(error, MemoryError):
        text = _out_of_mappings() or _out_of_address_space()
        return (errno.ENOMEM, text) if text else None
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        cause = _out_of_mappings() or _or_address_space(OUT_OF_TASKS)
        return errno.EAGAIN, f"cannot start a thread: it {cause}"
    return None


def _out_of_mappings() -> str | None:
    """Tries to map pages, since there may be no memory in which to read /proc/self/maps."""
    try:
        _try_mappings(_MAPPINGS_SLACK, mmap.PAGESIZE, mmap.MAP_SHARED)
    except (OSError, MemoryError):
        pass
    else:
        return None
    limit = "vm.max_map_count"
    with contextlib.suppress(OSError, MemoryError), open(_MAX_MAP_COUNT, "rb", 0) as file:
        limit += f" is {int(file.read(32)):,}"
    return _or_address_space(  # Mapping fails at that limit too.
        f"has run out of memory mappings ({limit}). "
        "Drop tensors that are mapped from files or a store, or raise the limit with sysctl."
    )


def _or_address_space(text: str) -> str:
    other = _out_of_address_space()
    return f"{text} Or else it {other}" if other else text


def _out_of_address_space() -> str | None:
    if (limit := _soft(resource.RLIMIT_AS)) == resource.RLIM_INFINITY:
        return None
    return (
        f"cannot map more memory: its address space is limited to {limit:,} bytes (RLIMIT_AS). "
        "Raise the limit with `ulimit -v`."
    )


def _soft(limit: int) -> int:
    return resource.getrlimit(limit)[0]
