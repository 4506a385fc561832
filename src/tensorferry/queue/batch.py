"""`Batch`: the rows that one take gave, which stay in flight until they are settled."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import Any

from tensorferry.arguments import integer
from tensorferry.errors import Aborted, Missing, TensorferryError
from tensorferry.lifetime import Origin
from tensorferry.queue import calls
from tensorferry.queue.calls import Handle, Taken
from tensorferry.queue.checks import check_rows
from tensorferry.queue.opened import OpenedQueue, opened_queues
from tensorferry.queue.padding import pad
from tensorferry.queue.protocol import Label
from tensorferry.store.client import Store
from tensorferry.store.steps import Steps, run, run_async


class _Rows:
    """Not a Mapping, which a DataLoader would take apart."""

    def __init__(self, opened: OpenedQueue, taken: Taken, trainer: int | None = None) -> None:
        self._opened, self._taken = opened, taken
        self._trainer = trainer  # In a DataLoader's worker, the consumer that it works for.
        self._origin = Origin()
        self._acked: bool | None = None  # False once it has been released.
        self._seen = False

    @property
    def rows(self) -> list[int]:
        return self._look().rows

    @property
    def groups(self) -> list[Label]:
        """Each row's group id, or None."""
        return self._look().groups

    @property
    def versions(self) -> list[int | None]:
        """Each row's version, or None."""
        return self._look().versions

    def __getitem__(self, field: str) -> list[Any]:
        if field not in (columns := self._look().columns):
            raise Missing(f"This batch has no field {field!r}, only {list(columns)}.")
        return columns[field]

    def keys(self) -> KeysView[str]:
        return self._look().columns.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.rows)

    def __repr__(self) -> str:
        """It does not count as a look at the batch."""
        return f"<Batch of {len(self._taken.rows)} rows: {list(self._taken.columns)}>"

    def pad(
        self, field: str, *, value: float = 0, left: bool = False, axis: int = 0
    ) -> tuple[Any, Any]:
        """A field as one new tensor, and each row's length along its ragged `axis`.

        The tensor's first axis is the rows, so by default it is [rows, longest, ...].
        """
        return pad(field, self[field], value, left, integer("axis", axis, -64, 63))

    def _look(self) -> Taken:
        self._seen = True
        return self._taken

    def _is_ours_to_settle(self) -> bool:
        """A forked child leaves its parent's batches alone."""
        return self._acked is None and self._origin.is_here()

    def _ack(self) -> Steps[None]:
        if self._trainer is not None:
            raise ValueError("A DataLoader's worker cannot acknowledge. Do that in the trainer.")
        if self._acked is False:
            raise Aborted("This batch was released, so its rows are delivered again.")
        if self._acked is None:
            yield from self._opened.steps(calls.settle, self._taken, True, None)
            self._acked = True

    def _release(self, failed: Iterable[int] | None) -> Steps[None]:
        rows = None if failed is None else check_rows(failed)
        for row in set(rows or ()).difference(self.rows):
            raise ValueError(f"Row {row} is not in this batch.")
        if self._acked is None:
            with contextlib.suppress(Aborted):  # They have returned already.
                yield from self._opened.steps(calls.settle, self._taken, False, rows)
            self._acked = False

    def _end(self, succeeded: bool) -> Steps[None]:
        if not self._is_ours_to_settle():
            return
        try:
            yield from self._ack() if succeeded else self._release(None)
        except (TensorferryError, ValueError) as error:
            # Nobody will try again, and the holder's connection may have outlived the failure.
            if isinstance(error, TensorferryError):
                self._opened.abandon(self._taken.holder, self._taken.number)
            if succeeded:
                raise


class Batch(_Rows):
    """`batch[field]` has an entry for each of `batch.rows`. Its tensors stay valid after it ends.

    As a context manager it acknowledges, or releases if there is an exception. Unpickling a batch
    moves the hold on its rows to that process.
    """

    _arrived = False  # From a DataLoader's worker.

    def ack(self) -> None:
        """The task is done with these rows."""
        run(None, self._ack())

    def release(self, *, failed: Iterable[int] | None = None) -> None:
        """Have the rows delivered again. That counts as a try for all, or only for `failed`."""
        run(None, self._release(failed))

    def close(self) -> None:
        """Release it unless it has been settled. If the node is lost, the rows return anyway."""
        run(None, self._end(False))

    def __enter__(self) -> "Batch":
        self._seen = True
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        run(None, self._end(kind is None))

    def __reduce__(self) -> tuple[Any, ...]:
        origin = self._opened.consumer if self._trainer is None else self._trainer
        state = self._taken, self._acked, self._trainer is not None
        return _arrive, (origin, self._opened.store.__reduce__()[0], self._opened.location, *state)

    def __del__(self) -> None:
        if not (self._arrived and self._is_ours_to_settle()):
            return
        if self._seen:
            warnings.warn(
                "A batch from a DataLoader's worker was dropped, and its rows stay in flight. "
                "Call batch.ack() or batch.release() in the trainer.",
                RuntimeWarning,
                stacklevel=1,
            )
        else:  # The loader had fetched it ahead, and was stopped.
            self._opened.abandon(self._taken.holder, self._taken.number)


def _arrive(
    origin: int,
    connect: Callable[[], Store],
    location: tuple[Handle, str | None],
    taken: Taken,
    acked: bool | None,
    prefetched: bool,
) -> Batch:
    opened = opened_queues.get(origin) or opened_queues.setdefault(
        origin, OpenedQueue(connect(), *location)
    )
    try:
        if acked is None:
            taken = run(None, opened.steps(calls.claim, taken, run(None, opened.holder())))
    except Aborted:
        acked = False
    batch = Batch(opened, taken)
    batch._acked, batch._arrived = acked, prefetched
    return batch


class AsyncBatch(_Rows):
    """A Batch from `queue.aio`, with coroutines and `async with`."""

    async def ack(self) -> None:
        await run_async(None, self._ack())

    async def release(self, *, failed: Iterable[int] | None = None) -> None:
        await run_async(None, self._release(failed))

    async def close(self) -> None:
        await run_async(None, self._end(False))

    async def __aenter__(self) -> "AsyncBatch":
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await run_async(None, self._end(kind is None))
