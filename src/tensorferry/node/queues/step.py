"""One step: each rank's share of its rows, and the consumers that have had theirs. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorferry.node.queues.records import Pack
from tensorferry.queue.protocol import BatchSpec, Places, Requester


@dataclass(eq=False)
class Receipt:
    """A consumer has taken its share."""

    holder: int | None  # None once the consumer has ended.
    failed_tries: int  # Its rank's, when it took the share.
    acknowledged: bool = False
    repeat: bool = False  # It ended ahead of another rank, so its successor gets the share too.


class Step:
    """It goes to each replica of each rank, so usually to just one consumer."""

    def __init__(self, spec: BatchSpec, shares: list[list[int]]) -> None:
        self.spec = spec
        self.shares = shares  # By rank.
        self.receipts: list[dict[int, Receipt]] = [{} for _ in shares]  # By rank and consumer.
        self.untaken = self.unacknowledged = spec.consumers
        self.over = False  # Its rows have been acknowledged, or have returned.
        self.finished: set[tuple[int, int]] = set()  # Ranks and consumers that were told Finished.
        self.failed: set[tuple[int, str | None]] = set()  # Ranks and loaders, until it is retaken.
        self.kept: list[Places] = []  # By rank, for repeats after its rows were acknowledged.
        self.packs: list[Pack] = []  # Those of `kept`.
        self._failed_tries = [0] * len(shares)  # By rank.
        self._has_ended_consumers = False

    @property
    def rows(self) -> list[int]:
        return [row for share in self.shares for row in share]

    @property
    def is_open(self) -> bool:
        """Whether its rows wait for a consumer that has yet to take them."""
        return bool(self.untaken) and not self.over

    @property
    def has_live_consumer(self) -> bool:
        return any(receipt.holder is not None for _, _, receipt in self._all())

    @property
    def has_repeats(self) -> bool:
        return self._has_ended_consumers and any(receipt.repeat for _, _, receipt in self._all())

    @property
    def is_owed_to_a_successor(self) -> bool:
        """Whether, with all of it acknowledged, a restarted rank would else be a step short.

        It would be against a consumer that had the step and still runs, or ran to the end.
        """
        if not (self.untaken or self.has_repeats):
            return False
        ran_to_the_end = {(rank, consumer) in self.finished for rank, consumer, _ in self._all()}
        return self.has_live_consumer or ran_to_the_end == {True, False}

    def involves_others(self, consumer: int) -> bool:
        others = {each for _, each in self.finished}.union(*self.receipts) - {consumer}
        return bool(others)

    def has_batch_for(self, requester: Requester) -> bool:
        receipts = self.receipts[requester.rank]
        if requester.consumer in receipts or (
            requester.turn and (requester.rank, requester.loader) in self.failed
        ):
            return False
        return len(receipts) < self.spec.replicas or any(r.repeat for r in receipts.values())

    def receipt(self, requester: Requester) -> Receipt | None:
        return self.receipts[requester.rank].get(requester.consumer)

    def take(self, requester: Requester) -> None:
        receipts = self.receipts[requester.rank]
        if len(receipts) < self.spec.replicas:
            self.untaken -= 1
        else:
            predecessor = next(consumer for consumer, each in receipts.items() if each.repeat)
            del receipts[predecessor]
            self.finished.discard((requester.rank, predecessor))
            self.unacknowledged += 1
        receipts[requester.consumer] = Receipt(requester.holder, self._failed_tries[requester.rank])
        if self.failed and len(receipts) == self.spec.replicas:
            self.failed = {each for each in self.failed if each[0] != requester.rank}

    def end_try(self, requester: Requester) -> bool:
        """Whether its failure is a new try. Replicas that hold a share together make one."""
        rank = requester.rank
        is_new = self.receipts[rank][requester.consumer].failed_tries == self._failed_tries[rank]
        self._failed_tries[rank] += is_new
        return is_new

    def acknowledge(self, requester: Requester) -> None:
        self.receipts[requester.rank][requester.consumer].acknowledged = True
        self.unacknowledged -= 1
        self._mark_repeats()

    def reopen(self, requester: Requester) -> None:
        """As if it had not taken its share."""
        del self.receipts[requester.rank][requester.consumer]
        self.untaken += 1
        self._mark_repeats()

    def end_holder(self, holder: int) -> None:
        for _, _, receipt in self._all():
            if receipt.holder == holder:
                receipt.holder, self._has_ended_consumers = None, True
        self._mark_repeats()

    def _mark_repeats(self) -> None:
        if self._has_ended_consumers and (self.untaken or self.has_repeats):
            for _, _, receipt in self._all():
                receipt.repeat = receipt.acknowledged and receipt.holder is None

    def _all(self) -> Iterator[tuple[int, int, Receipt]]:
        for rank, receipts in enumerate(self.receipts):
            for consumer, receipt in receipts.items():
                yield rank, consumer, receipt
