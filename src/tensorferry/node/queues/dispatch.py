"""Assigns ready rows to consumers, and requeues those that are not acknowledged. No I/O.

Rows go out in *steps*. Each replica of each rank gets one *delivery* of its rank's share. A step's
rows are acknowledged once every delivery is, and all return if one fails. Two exceptions keep the
ranks' counts of steps equal:

- A consumer that ends ahead of another rank has what it acknowledged repeated for its successor.
  The rows do not wait for that, since there may be no successor.
- Once a rank has been told Finished it would miss a step that returned, so a failure then repeats
  only that one delivery.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tensorferry.errors import Finished
from tensorferry.node.queues import report
from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.records import Pack, Row
from tensorferry.node.queues.sampling import NextStep, fields_of
from tensorferry.node.queues.step import Step
from tensorferry.queue.protocol import (
    MAX_READ,
    MAX_ROWS,
    BatchSpec,
    Places,
    Requester,
    finished_text,
)
from tensorferry.store.protocol import Invalid

_MAX_LOADERS = 1 << 16


@dataclass(eq=False)
class Delivery:
    """A batch that a consumer has taken and not yet settled. It keeps `packs` from being freed."""

    step: Step
    requester: Requester
    holder: int
    places: Places
    packs: list[Pack]


class Dispatcher:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._deliveries: dict[str, set[Delivery]] = {task: set() for task in ledger.tasks}
        # Steps of several consumers that may still be taken or return, oldest first.
        self._shared: dict[str, dict[Step, None]] = {task: {} for task in ledger.tasks}
        self._next_turns: dict[str, float] = {}  # By loader. Infinite once it was told Finished.
        self._last_specs: dict[int, BatchSpec] = {}  # By task's bit, while rows are left out.

    def check(self, spec: BatchSpec, requester: Requester) -> None:
        group_size = self.ledger.settings.group_size
        if spec.task not in self.ledger.tasks:
            raise Invalid(f"The queue has no task {spec.task!r}, only {list(self.ledger.tasks)}.")
        if requester.rank >= spec.dp_size:
            raise Invalid(f"There is no rank {requester.rank} among {spec.dp_size}.")
        if spec.size * spec.dp_size > MAX_ROWS or spec.size * len(spec.fields) > MAX_READ:
            raise Invalid(f"A step has at most {MAX_ROWS:,} rows, and a batch {MAX_READ:,} values.")
        if spec.groups and not group_size:
            raise Invalid("Sampler(groups=True) needs a queue with a group_size.")
        if spec.groups and group_size and spec.size % group_size:
            raise Invalid(f"size must be a multiple of the group_size, {group_size}.")
        if spec.at_least and spec.at_least > spec.size:
            raise Invalid(f"at_least must be from 1 to the size, {spec.size}.")
        if spec.budget and spec.balance_by is None:
            raise Invalid("A budget needs balance_by.")

    def take(
        self, spec: BatchSpec, requester: Requester, *, wait_for_ranks: bool = False, now: float = 0
    ) -> Delivery | None:
        """None if it must wait. `wait_for_ranks` delays Finished while a step is open."""
        if spec.consumers > 1 and self._has_loader_ended(requester):
            raise Finished(finished_text(spec.task))
        if self.ledger.left_out:
            self._give_up_on_left_out(spec)
        step, coming = self._begun(spec, requester), NextStep(self.ledger, spec)
        if not step and not coming.is_ready():
            if coming.never_comes():
                self._check_end(spec, requester, wait_for_ranks)
            return None
        if not self._is_its_turn(requester):
            return None
        step = step or self._begin(spec, coming.shares(), now)
        self._pass_turn(requester, 1)
        return self._deliver(step, requester)

    def claim(self, delivery: Delivery, holder: int) -> None:
        delivery.holder = holder
        if delivery.requester.turn and (receipt := delivery.step.receipt(delivery.requester)):
            receipt.holder = holder  # The consumer is the trainer, which outlives its workers.

    def let_go_of_packs(self, delivery: Delivery) -> None:
        """Its consumer has copied its values, or is done with them."""
        self.ledger.packs.let_go(delivery.packs)
        delivery.packs = []

    def ack(self, delivery: Delivery) -> None:
        self._acknowledge(self._end_delivery(delivery), delivery.requester)

    def fail(self, delivery: Delivery, failed: Iterable[int] | None) -> None:
        """`failed` are those of its rows for which this counts as a try. None is all."""
        step, rows = self._end_delivery(delivery), delivery.places.rows
        blamed = rows if failed is None else set(failed).intersection(rows)
        if step.finished and not step.over and step.involves_others(delivery.requester.consumer):
            self._fail_alone(step, delivery.requester, blamed)
        else:
            self._undo(step, blamed)

    def abandon(self, delivery: Delivery) -> None:
        """As if it had never been taken."""
        step = self._end_delivery(delivery)
        step.reopen(delivery.requester)
        if any(step.receipts):
            self._review(step)
        else:
            self._undo(step, ())

    def end_holder(self, holder: int, deliveries: Iterable[Delivery]) -> None:
        """Its connection has ended, while it held these deliveries."""
        for delivery in deliveries:
            if delivery.requester.turn and delivery.holder == delivery.requester.holder:
                self.abandon(delivery)  # It was fetched ahead, and never reached the trainer.
            else:
                self.fail(delivery, None)
        for step in [step for steps in self._shared.values() for step in steps]:
            step.end_holder(holder)
            self._review(step)

    def has_open_step(self, task: str) -> bool:
        return any(step.is_open for step in self._shared[task])

    def is_stuck(self, blocked: Iterable[tuple[BatchSpec, Requester]]) -> bool:
        """Whether, with these takes waiting, no row can leave until more come in."""
        specs = {spec for spec, requester in blocked if self._is_its_turn(requester)}
        tasks = self.ledger.tasks
        waiting = {spec.task for spec in specs if not self.has_open_step(spec.task)}
        if any(t.rows.count + t.in_flight for name, t in tasks.items() if name not in waiting):
            return False
        return any(tasks[w.task].owed and NextStep(self.ledger, w).lacks_rows for w in specs)

    def _is_its_turn(self, requester: Requester) -> bool:
        return requester.turn is None or requester.turn[1] <= self._next_turns.get(
            requester.turn[0], 0
        )

    def _has_loader_ended(self, requester: Requester) -> bool:
        return requester.turn is not None and self._next_turns.get(requester.turn[0]) == math.inf

    def _pass_turn(self, requester: Requester, turns: float) -> None:
        if requester.turn:
            loader, turn = requester.turn
            self._next_turns[loader] = max(self._next_turns.pop(loader, 0), turn + turns)
            if len(self._next_turns) > _MAX_LOADERS:
                del self._next_turns[next(iter(self._next_turns))]

    def _check_end(self, spec: BatchSpec, requester: Requester, wait_for_ranks: bool) -> None:
        """Others' rows may yet return, so the end waits for them. One who holds rows must not."""
        ledger, task = self.ledger, self.ledger.tasks[spec.task]
        # Whoever holds stale rows, for any task, may yet give them a newer version.
        tasks = ledger.tasks if ledger.stale_rows else [spec.task]
        holders = {d.holder for name in tasks for d in self._deliveries[name] if not d.step.over}
        may_return = holders or (wait_for_ranks and self.has_open_step(spec.task))
        if may_return and requester.holder not in holders and requester.turn is None:
            return
        if left_out := NextStep(ledger, spec).leftover():
            ledger.hand_out(task, left_out)
            ledger.ack(task, [row.id for row in left_out])
            ledger.left_out |= {row.id: ledger.left_out.get(row.id, 0) for row in left_out}
        ledger.set_aside(ledger.find(task.rows.first(0, task.rows.count)), task.bit)
        for step in self._shared[spec.task]:
            if step.spec == spec:
                step.finished.add((requester.rank, requester.consumer))
        set_aside = ""
        if not self._has_loader_ended(requester):  # One of a loader's workers reports for all.
            set_aside = report.describe_set_aside(ledger, spec.task, fields_of(ledger, spec))
        self._pass_turn(requester, math.inf)  # If rows return, no other worker waits for this one.
        raise Finished(f"{finished_text(spec.task)} {set_aside}".rstrip())

    def _give_up_on_left_out(self, spec: BatchSpec) -> None:
        """Set aside rows that a `drop_last` skipped, once no task can write their missing fields.

        That is when every task that is owed the row has asked for a field which it still lacks.
        """
        ledger, bit = self.ledger, self.ledger.tasks[spec.task].bit
        self._last_specs[bit] = spec
        masks = {each: fields_of(ledger, asked) for each, asked in self._last_specs.items()}
        for row in ledger.find(ledger.left_out):
            lacking = sum(each for each, mask in masks.items() if mask & ~row.fields)
            stuck = (ledger.left_out.pop(row.id) | bit) & lacking
            if row.in_flight or row.owed & ~row.set_aside & ~stuck:
                ledger.left_out[row.id] = stuck
            else:
                ledger.set_aside([row], stuck)

    def _begun(self, spec: BatchSpec, requester: Requester) -> Step | None:
        """The oldest step that has a batch for the requester."""
        for step in list(self._shared[spec.task]):
            if step.spec != spec:
                self._undo_if_abandoned(step, spec)
            elif step.failed and (requester.rank, requester.consumer) in step.finished:
                self._undo(step, ())  # The ranks have begun another loop, so all can have it again.
            elif step.has_batch_for(requester):
                return step
            elif (receipt := step.receipt(requester)) and receipt.holder is None:
                receipt.holder, receipt.repeat = requester.holder, False  # It has only reconnected.
                self._review(step)
        return None

    def _undo_if_abandoned(self, step: Step, spec: BatchSpec) -> None:
        """Ranks may restart with another size or sampler, and then leave such a step untaken."""
        if (step.is_open or step.over) and (step.failed or not step.has_live_consumer):
            self._undo(step, ())
        elif step.is_open and spec.consumers > 1:
            raise Invalid(
                f"All ranks must take alike, but a step was begun as {step.spec}, and this is "
                f"{spec}."
            )

    def _begin(self, spec: BatchSpec, shares: list[list[Row]], now: float) -> Step:
        task, rows = self.ledger.tasks[spec.task], [row for share in shares for row in share]
        self.ledger.hand_out(task, rows)
        task.count_taken(rows, self.ledger.versions.newest, now)
        step = Step(spec, [[row.id for row in share] for share in shares])
        if spec.consumers > 1:
            self._shared[spec.task][step] = None
        return step

    def _deliver(self, step: Step, requester: Requester) -> Delivery:
        step.take(requester)
        for each in self._shared[step.spec.task]:
            each.finished.discard((requester.rank, requester.consumer))
        places = step.kept[requester.rank] if step.kept else self._locate(step, requester.rank)
        delivery = Delivery(
            step, requester, requester.holder, places, self.ledger.packs.hold([places])
        )
        self._deliveries[step.spec.task].add(delivery)
        return delivery

    def _locate(self, step: Step, rank: int) -> Places:
        rows = list(filter(self.ledger.rows.__contains__, step.shares[rank]))
        return self.ledger.locate(rows, step.spec.fields)

    def _end_delivery(self, delivery: Delivery) -> Step:
        self._deliveries[delivery.step.spec.task].remove(delivery)
        self.let_go_of_packs(delivery)
        return delivery.step

    def _acknowledge(self, step: Step, requester: Requester) -> None:
        step.acknowledge(requester)
        if not step.unacknowledged and not step.over:
            step.over = True
            if step.is_owed_to_a_successor:
                step.kept = [self._locate(step, rank) for rank in range(step.spec.dp_size)]
                step.packs = self.ledger.packs.hold(step.kept)
            self.ledger.ack(self.ledger.tasks[step.spec.task], step.rows)
        self._review(step)

    def _fail_alone(self, step: Step, requester: Requester, failed: Iterable[int]) -> None:
        ledger, task, rank = self.ledger, self.ledger.tasks[step.spec.task], requester.rank
        if step.end_try(requester):
            ledger.count_try(task, failed)
        rows = ledger.find(step.shares[rank])
        step.shares[rank] = [row.id for row in rows if not row.set_aside & task.bit]
        ledger.give_back(task, [row.id for row in rows if row.set_aside & task.bit])
        if step.shares[rank]:
            step.reopen(requester)
            step.failed.add((rank, requester.loader))
        else:  # No tries would limit how often an empty batch fails.
            self._acknowledge(step, requester)

    def _review(self, step: Step) -> None:
        if step.over and not step.is_owed_to_a_successor:
            self._forget(step)

    def _undo(self, step: Step, failed: Iterable[int]) -> None:
        if not step.over:
            step.over, task = True, self.ledger.tasks[step.spec.task]
            self.ledger.give_back(task, step.rows)
            self.ledger.count_try(task, failed)
        self._forget(step)

    def _forget(self, step: Step) -> None:
        self._shared[step.spec.task].pop(step, None)
        self.ledger.packs.let_go(step.packs)
        step.kept, step.packs = [], []
