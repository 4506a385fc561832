"""Taking batches, one at a time or as an iterable that a torch DataLoader accepts."""

import itertools
import secrets
import sys
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from typing import Any

from tensorferry.arguments import integer, seconds
from tensorferry.errors import Finished
from tensorferry.queue import calls
from tensorferry.queue.batch import AsyncBatch, Batch
from tensorferry.queue.checks import check_name, check_names
from tensorferry.queue.link import Link
from tensorferry.queue.protocol import MAX_FIELDS, MAX_ROWS, Asker, Want
from tensorferry.queue.sampler import Sampler

_IN_ORDER = Sampler()


class Taker:
    """The checked arguments of a take."""

    def __init__(
        self,
        link: Link,
        task: str,
        fields: Iterable[str],
        size: int,
        timeout: float | None,
        sampler: Sampler | None,
        framework: str | None,
    ) -> None:
        how = _IN_ORDER if sampler is None else sampler
        if not isinstance(how, Sampler):
            raise TypeError(f"sampler must be a Sampler, not {type(how).__name__}.")
        if (task := check_name("task", task)) not in link.handle.tasks:
            raise ValueError(f"The queue has no task {task!r}, only {list(link.handle.tasks)}.")
        self.link, self.consumer, self._rank = link, link.consumer, how.dp_rank
        self._options = seconds("timeout", timeout), calls.check_framework(framework)
        self._want = Want(
            task,
            check_names("fields", fields, MAX_FIELDS),
            integer("size", size, 1, MAX_ROWS),
            how.groups,
            how.dp_size,
            how.replicas,
            how.balance_by,
            how.drop_last,
        )

    def take(self, turn: tuple[str, int] | None = None) -> Batch:
        link = self.link
        asker = Asker(link.holder(), self.consumer if turn else link.consumer, self._rank, turn)
        batch = Batch(link, link.run(calls.take, link.handle, self._want, asker, *self._options))
        batch._trainer = self.consumer if turn else None
        return batch

    async def take_async(self) -> AsyncBatch:
        link = self.link
        asker = Asker(await link.holder_async(), link.consumer, self._rank)
        taken = await link.run_async(calls.take, link.handle, self._want, asker, *self._options)
        return AsyncBatch(link, taken)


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
            return self._taker.take(turn)
        except Finished:
            return None


async def batches_async(taker: Taker, ack: bool) -> AsyncIterator[AsyncBatch]:
    while True:
        try:
            batch = await taker.take_async()
        except Finished:
            return
        if ack:
            async with batch:
                yield batch
        else:
            yield batch
        del batch
