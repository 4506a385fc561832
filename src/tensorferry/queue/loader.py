"""Taking batches, one at a time or as an iterable that a torch DataLoader accepts."""

import itertools
import secrets
import sys
import warnings
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from typing import Any, TypeVar

from tensorferry.arguments import integer, seconds
from tensorferry.errors import Finished
from tensorferry.queue import calls
from tensorferry.queue.batch import AsyncBatch, Batch
from tensorferry.queue.checks import check_name, check_names
from tensorferry.queue.opened import OpenedQueue
from tensorferry.queue.protocol import MAX_FIELDS, MAX_ROWS, BatchSpec, Requester, finished_text
from tensorferry.queue.sampler import Sampler
from tensorferry.store.steps import Steps, run, run_async
from tensorferry.store.values import check_framework

_B = TypeVar("_B", Batch, AsyncBatch)
_IN_ORDER = Sampler()


class Taker:
    """The checked arguments of a take."""

    def __init__(
        self,
        opened: OpenedQueue,
        task: str,
        fields: Iterable[str],
        size: int,
        at_least: int | None,
        timeout: float | None,
        sampler: Sampler | None,
        framework: str | None,
    ) -> None:
        how = _IN_ORDER if sampler is None else sampler
        if not isinstance(how, Sampler):
            raise TypeError(f"sampler must be a Sampler, not {type(how).__name__}.")
        if (task := check_name("task", task)) not in opened.handle.tasks:
            raise ValueError(f"The queue has no task {task!r}, only {list(opened.handle.tasks)}.")
        self.opened, self.consumer, self._rank = opened, opened.consumer, how.dp_rank
        self._options = seconds("timeout", timeout), check_framework(framework)
        size = integer("size", size, 1, MAX_ROWS)
        self.spec = BatchSpec(
            task,
            check_names("fields", fields, MAX_FIELDS),
            size,
            how.groups,
            how.dp_size,
            how.replicas,
            how.balance_by,
            how.drop_last,
            None if at_least is None else integer("at_least", at_least, 1, size),
            how.budget,
        )

    def take(self, kind: type[_B], turn: tuple[str, int] | None = None) -> Steps[_B]:
        """`turn` is for a DataLoader's worker, which takes for the consumer that made this."""
        opened = self.opened
        holder = yield from opened.holder()
        requester = Requester(holder, self.consumer if turn else opened.consumer, self._rank, turn)
        take = opened.steps(calls.take, opened.handle, self.spec, requester, *self._options)
        return kind(opened, (yield from take), self.consumer if turn else None)

    def warn_of_rows_set_aside(self, end: Finished, stacklevel: int) -> None:
        """A loop hides the exception that tells of them. `stacklevel` counts from the caller."""
        if report := str(end).removeprefix(finished_text(self.spec.task)):
            text = f"Queue {self.opened.handle.name!r} is finished, but{report}"
            warnings.warn(text, RuntimeWarning, stacklevel=stacklevel + 1)


class Batches:
    """Iterable any number of times. It is an IterableDataset, if torch has been imported."""

    def __init__(self, taker: Taker, ack: bool) -> None:
        self._taker, self._ack = taker, ack
        self._name, self._epochs = secrets.token_hex(8), 0
        self._begun: Generator[Batch, None, None] | None = None
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(Batches)

    def __iter__(self) -> Iterator[Batch]:
        data = sys.modules.get("torch.utils.data")
        if worker := data and data.get_worker_info():
            self._epochs += 1  # A persistent worker keeps its seed.
            name = f"{self._name} {worker.seed - worker.id} {self._epochs}"
            return self._prefetch(name, itertools.count(worker.id, worker.num_workers))
        begun, self._begun = self._begun, None
        return begun or self._consume()

    def __next__(self) -> Batch:
        self._begun = self._begun or self._consume()
        return next(self._begun)

    def close(self) -> None:
        """Release the batch that `next` gave last, as leaving a loop early does."""
        self._begun = None

    def __repr__(self) -> str:
        return f"<Batches of {self._taker.spec.task!r} from {self._taker.opened.handle.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_begun": None}

    def _consume(self) -> Generator[Batch, None, None]:
        while (batch := self._next(None)) is not None:
            if self._ack:
                with batch:
                    yield batch
            else:
                yield batch
            del batch  # Its views would take up room during the wait.

    def _prefetch(self, name: str, turns: Iterable[int]) -> Iterator[Batch]:
        """A loader asks its workers in turn, so they take in turn, or one could starve another."""
        for turn in turns:
            if (batch := self._next((name, turn))) is None:
                return
            yield batch
            del batch

    def _next(self, turn: tuple[str, int] | None) -> Batch | None:
        try:
            return run(None, self._taker.take(Batch, turn))
        except Finished as end:
            self._taker.warn_of_rows_set_aside(end, 3)
            return None


async def batches_async(taker: Taker, ack: bool) -> AsyncIterator[AsyncBatch]:
    while True:
        try:
            batch = await run_async(None, taker.take(AsyncBatch))
        except Finished as end:
            taker.warn_of_rows_set_aside(end, 2)
            return
        if ack:
            async with batch:
                yield batch
        else:
            yield batch
        del batch
