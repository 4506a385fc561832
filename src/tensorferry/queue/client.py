"""`Queue` and `queue.aio`: the same calls, blocking or as coroutines."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorferry import arguments
from tensorferry.lifetime import Closing
from tensorferry.queue import calls, checkpoint, protocol
from tensorferry.queue.batch import AsyncBatch, Batch
from tensorferry.queue.calls import Handle
from tensorferry.queue.checks import check_name, check_names
from tensorferry.queue.loader import Batches, Taker, batches_async
from tensorferry.queue.opened import OpenedQueue, find
from tensorferry.queue.sampler import Sampler
from tensorferry.store.client import Store, run_on
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps, documented, run, run_async

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Call = Callable[Concatenate[Session, Handle, _P], Steps[_T]]


def _blocking(call: _Call[_P, _T]) -> Callable[Concatenate["Queue", _P], _T]:
    def method(self: "Queue", /, *args: _P.args, **options: _P.kwargs) -> _T:
        return run(None, self._opened.steps(call, self._opened.handle, *args, **options))

    return documented(method, call, hidden=2)


def _awaitable(
    call: _Call[_P, _T],
) -> Callable[Concatenate["AsyncQueue", _P], Coroutine[Any, Any, _T]]:
    async def method(self: "AsyncQueue", /, *args: _P.args, **options: _P.kwargs) -> _T:
        return await run_async(
            None, self._opened.steps(call, self._opened.handle, *args, **options)
        )

    return documented(method, call, hidden=2)


class Queue(Closing):
    """Rows that gain fields, each of which every task gets at least once. Thread-safe.

    It opens the store's queue of that name, and makes it if `tasks` are given. An option that is
    left out is whatever the queue has. New rows wait while it holds `max_bytes`, and a row that has
    failed `max_tries` times, by default 5, is set aside.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        *,
        tasks: Iterable[str] | None = None,
        group_size: int | None = None,
        max_bytes: float | str | None = None,
        max_tries: int | None = None,
    ) -> None:
        self.name = _checked_name(store, name)
        names = None if tasks is None else check_names("tasks", tasks, protocol.MAX_TASKS)
        if names == ():
            raise ValueError("A queue needs at least one task.")
        nbytes = None if max_bytes is None else arguments.size("max_bytes", max_bytes)
        settings = protocol.Settings(
            names,
            _positive("group_size", group_size, protocol.MAX_ROWS),
            _positive("max_bytes", nbytes, 1 << 62),
            _positive("max_tries", max_tries, 1 << 62),
        )
        self._opened = OpenedQueue(store, *find(store, self.name, settings))

    @classmethod
    def restore(cls, store: Store, name: str, path: str | os.PathLike[str]) -> "Queue":
        """A new queue with the rows that `save` wrote, under the same ids. All of it, or none."""
        run_on(store, checkpoint.restore, _checked_name(store, name), arguments.path("path", path))
        return cls(store, name)

    def __repr__(self) -> str:
        return repr(self._opened)

    put = _blocking(calls.put)
    get = _blocking(calls.get)
    drop = _blocking(calls.drop)
    drop_older = _blocking(calls.drop_older)
    failed = _blocking(calls.failed)
    retry = _blocking(calls.retry)
    finish = _blocking(calls.finish)
    flush = _blocking(calls.flush)
    save = _blocking(checkpoint.save)
    delete = _blocking(calls.delete)
    stats = _blocking(calls.stats)

    def take(
        self,
        task: str,
        fields: Iterable[str],
        *,
        size: int = 64,
        at_least: int | None = None,
        timeout: float | None = None,
        sampler: Sampler | None = None,
        framework: str | None = None,
    ) -> Batch:
        """The task's next `size` rows that have these fields; else Timeout, or Finished.

        With `at_least`, it waits only for that many, and takes those that are ready, up to `size`.
        """
        taker = Taker(self._opened, task, fields, size, at_least, timeout, sampler, framework)
        return run(None, taker.take(Batch))

    def batches(
        self,
        task: str,
        fields: Iterable[str],
        *,
        size: int = 64,
        at_least: int | None = None,
        ack: bool = True,
        timeout: float | None = None,
        sampler: Sampler | None = None,
        framework: str | None = None,
    ) -> Batches:
        """Batches until the queue is finished. With `ack`, asking for one acknowledges the last.

        It is a torch IterableDataset. With DataLoader workers, the trainer calls `batch.ack()`.
        """
        return Batches(
            Taker(self._opened, task, fields, size, at_least, timeout, sampler, framework), ack
        )

    @property
    def aio(self) -> "AsyncQueue":
        """The same calls as coroutines."""
        return AsyncQueue(self._opened)

    def close(self) -> None:
        """Return the batches that this object holds. The queue and its rows stay."""
        self._opened.close()


def _checked_name(store: Store, name: str) -> str:
    if not isinstance(store, Store):
        raise TypeError(f"Expected a Store, not {type(store).__name__}.")
    return check_name("A queue's name", name)


def _positive(name: str, value: int | None, limit: int) -> int | None:
    return None if value is None else arguments.integer(name, value, 1, limit)


class AsyncQueue:
    """`queue.aio`. All of a loop's calls share one connection, and a wait takes no thread."""

    def __init__(self, opened: OpenedQueue) -> None:
        self._opened = opened

    def __repr__(self) -> str:
        return f"{self._opened!r}.aio"

    put = _awaitable(calls.put)
    get = _awaitable(calls.get)
    drop = _awaitable(calls.drop)
    drop_older = _awaitable(calls.drop_older)
    failed = _awaitable(calls.failed)
    retry = _awaitable(calls.retry)
    finish = _awaitable(calls.finish)
    flush = _awaitable(calls.flush)
    save = _awaitable(checkpoint.save)
    delete = _awaitable(calls.delete)
    stats = _awaitable(calls.stats)

    async def take(
        self,
        task: str,
        fields: Iterable[str],
        *,
        size: int = 64,
        at_least: int | None = None,
        timeout: float | None = None,
        sampler: Sampler | None = None,
        framework: str | None = None,
    ) -> AsyncBatch:
        """As `Queue.take`. A call that is cancelled takes no rows."""
        taker = Taker(self._opened, task, fields, size, at_least, timeout, sampler, framework)
        return await run_async(None, taker.take(AsyncBatch))

    def batches(
        self,
        task: str,
        fields: Iterable[str],
        *,
        size: int = 64,
        at_least: int | None = None,
        ack: bool = True,
        timeout: float | None = None,
        sampler: Sampler | None = None,
        framework: str | None = None,
    ) -> AsyncIterator[AsyncBatch]:
        """As `Queue.batches`, with `async for`."""
        taker = Taker(self._opened, task, fields, size, at_least, timeout, sampler, framework)
        return batches_async(taker, ack)
