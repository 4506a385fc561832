"""Who gets which of a ledger's rows, and what becomes of them afterwards. No I/O.

Rows go out in *steps*. A step has a *seat* for each replica of each rank, so usually just one. Its
rows are acknowledged once every seat is, and all return if one seat fails.
"""

import heapq
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tensorferry.errors import Finished
from tensorferry.queue.index import Index
from tensorferry.queue.ledger import Ledger
from tensorferry.queue.protocol import MAX_READ, MAX_ROWS, Asker, Places, Want
from tensorferry.queue.records import Pack, Row
from tensorferry.store.protocol import Invalid

_T = TypeVar("_T")
_MAX_LOADERS = 1 << 16


@dataclass(eq=False)
class Step:
    want: Want
    shares: list[list[int]]  # By rank.
    takers: list[dict[int, int]]  # By rank: each consumer's holder.
    unacknowledged: int
    untaken: int
    over: bool = False


@dataclass(eq=False)
class Seat:
    step: Step
    asker: Asker
    holder: int
    places: Places
    packs: list[Pack] = field(default_factory=list)


class Dealer:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._left_out: dict[int, int] = {}  # By `drop_last`. Each has the tasks that it lacks for.
        self._seats: dict[str, set[Seat]] = {task: set() for task in ledger.tasks}
        self._unfilled: dict[str, dict[Step, None]] = {task: {} for task in ledger.tasks}
        self._turns: dict[str, float] = {}

    def check(self, want: Want, asker: Asker) -> None:
        group_size = self.ledger.settings.group_size
        if want.task not in self.ledger.tasks:
            raise Invalid(f"The queue has no task {want.task!r}, only {list(self.ledger.tasks)}.")
        if asker.rank >= want.dp_size:
            raise Invalid(f"There is no rank {asker.rank} among {want.dp_size}.")
        if want.size * want.dp_size > MAX_ROWS or want.size * len(want.fields) > MAX_READ:
            raise Invalid(f"A step has at most {MAX_ROWS:,} rows, and a batch {MAX_READ:,} values.")
        if want.groups and not group_size:
            raise Invalid("Sampler(groups=True) needs a queue with a group_size.")
        if want.groups and group_size and want.size % group_size:
            raise Invalid(f"size must be a multiple of the group_size, {group_size}.")

    def take(self, want: Want, asker: Asker, alive: Container[int] = ()) -> Seat | None:
        """None if the asker must wait. `alive` has the holders that have not ended."""
        if self._left_out:
            self._give_up_on_left_out(want)
        step = self._begun(want, asker, alive) if want.dp_size * want.replicas > 1 else None
        if not step and not self._has_step(want):
            self._check_end(want, asker)
            return None
        if not self._is_its_turn(asker):
            return None
        step = step or self._begin(want)
        self._pass_turn(asker, 1)
        return self._seat(step, asker)

    def ack(self, seat: Seat) -> None:
        step = self._vacate(seat)
        step.unacknowledged -= 1
        if not step.unacknowledged and not step.over:
            step.over = True
            self.ledger.ack(self.ledger.tasks[step.want.task], _flat(step.shares))

    def fail(self, seat: Seat, failed: Iterable[int] | None) -> None:
        """`failed` are those of its rows for which this counts as a try. None is all."""
        rows = seat.places.rows
        self._undo(self._vacate(seat), rows if failed is None else set(failed).intersection(rows))

    def abandon(self, seat: Seat) -> None:
        """As if it had never been taken."""
        step = self._vacate(seat)
        del step.takers[seat.asker.rank][seat.asker.consumer]
        step.untaken += 1
        if not any(step.takers):
            self._undo(step, ())
        elif not step.over:
            unfilled = self._unfilled[step.want.task]
            self._unfilled[step.want.task] = {step: None} | unfilled

    def is_stuck(self, blocked: Iterable[tuple[Want, Asker]]) -> bool:
        """Whether, with these takes waiting, no row can leave until more come in."""
        wants = {want for want, asker in blocked if self._is_its_turn(asker)}
        tasks = self.ledger.tasks
        waiting = {want.task for want in wants if not self._unfilled[want.task]}
        if any(t.rows.count + t.flying for name, t in tasks.items() if name not in waiting):
            return False
        return any(
            tasks[w.task].owed and self._units(w)[0].count < self._units(w)[1] for w in wants
        )

    def _is_its_turn(self, asker: Asker) -> bool:
        return asker.turn is None or asker.turn[1] <= self._turns.get(asker.turn[0], 0)

    def _pass_turn(self, asker: Asker, turns: float) -> None:
        if asker.turn:
            loader, turn = asker.turn
            self._turns[loader] = max(self._turns.pop(loader, 0), turn + turns)
            if len(self._turns) > _MAX_LOADERS:
                del self._turns[next(iter(self._turns))]

    def _units(self, want: Want) -> tuple[Index, int]:
        """The waiting rows or groups, and how many of them make a step."""
        task, rows = self.ledger.tasks[want.task], want.size * want.dp_size
        if want.groups:
            return task.groups, rows // (self.ledger.settings.group_size or 1)
        return task.rows, rows

    def _mask(self, want: Want) -> int:
        extra = () if want.balance_by is None else (want.balance_by,)
        return self.ledger.mask(want.fields + extra)

    def _has_step(self, want: Want) -> bool:
        index, needed = self._units(want)
        ready = index.ready(self._mask(want))
        is_last = self.ledger.finished and not want.drop_last and 0 < ready == index.count
        return ready >= needed or is_last

    def _check_end(self, want: Want, asker: Asker) -> None:
        """Others' rows may yet return, so the end waits for them. One who holds rows must not."""
        ledger, task = self.ledger, self.ledger.tasks[want.task]
        index, needed = self._units(want)
        if not ledger.finished or index.count >= (needed if want.drop_last else 1):
            return
        holders = {seat.holder for seat in self._seats[want.task] if not seat.step.over}
        if holders and asker.holder not in holders and asker.turn is None:
            return
        if left_out := _flat(self._first(want, 0, needed)):
            ledger.hand_out(task, left_out)
            ledger.ack(task, [row.id for row in left_out])
            self._left_out |= {row.id: self._left_out.get(row.id, 0) for row in left_out}
        ledger.set_aside(ledger.find(task.rows.first(0, task.rows.count)), task.bit)
        self._pass_turn(asker, math.inf)  # If rows return, no other worker waits for this one.
        raise Finished(f"The queue is finished, and task {want.task!r} has had all of its rows.")

    def _give_up_on_left_out(self, want: Want) -> None:
        """A task that dropped its last rows wrote them no field. So if every other task that is
        owed one has found a field missing, that field will not come."""
        ledger, bit, mask = self.ledger, self.ledger.tasks[want.task].bit, self._mask(want)
        for row in ledger.find(self._left_out):
            stuck = self._left_out.pop(row.id) & ~bit | (bit if mask & ~row.fields else 0)
            if row.flying or row.owed & ~row.aside & ~stuck:
                self._left_out[row.id] = stuck
            else:
                ledger.set_aside([row], stuck)

    def _begun(self, want: Want, asker: Asker, alive: Container[int]) -> Step | None:
        for step in list(self._unfilled[want.task]):
            takers = step.takers
            if step.want != want:
                if any(holder in alive for rank in takers for holder in rank.values()):
                    raise Invalid(
                        f"All ranks must take alike, but a step was begun as {step.want}, and "
                        f"this is {want}."
                    )
                self._undo(step, ())
            elif len(takers[asker.rank]) < want.replicas and (
                asker.consumer not in takers[asker.rank]
            ):
                return step
        return None

    def _first(self, want: Want, fields: int, count: int) -> list[list[Row]]:
        rows, numbers = self.ledger.rows, self._units(want)[0].first(fields, count)
        if want.groups:
            return [[rows[n] for n in self.ledger.groups[number].members] for number in numbers]
        return [[rows[number]] for number in numbers]

    def _begin(self, want: Want) -> Step:
        units = self._first(want, self._mask(want), self._units(want)[1])
        rows = _flat(units)
        self.ledger.hand_out(self.ledger.tasks[want.task], rows)
        if want.dp_size == 1:
            shares = [[row.id for row in rows]]
        else:
            by = want.balance_by
            weights = [0 if by is None else sum(r.cells[by].length(r.id) for r in u) for u in units]
            parts = split(weights, want.dp_size)
            shares = [[row.id for number in part for row in units[number]] for part in parts]
        seats = want.dp_size * want.replicas
        step = Step(want, shares, [{} for _ in shares], seats, seats)
        self._unfilled[want.task][step] = None
        return step

    def _seat(self, step: Step, asker: Asker) -> Seat:
        step.takers[asker.rank][asker.consumer] = asker.holder
        step.untaken -= 1
        if not step.untaken:
            del self._unfilled[step.want.task][step]
        rows = list(filter(self.ledger.rows.__contains__, step.shares[asker.rank]))
        seat = Seat(step, asker, asker.holder, self.ledger.locate(rows, step.want.fields))
        seat.packs = [self.ledger.packs[number] for number in set().union(*seat.places.packs)]
        for pack in seat.packs:
            pack.users += 1
        self._seats[step.want.task].add(seat)
        return seat

    def _vacate(self, seat: Seat) -> Step:
        self._seats[seat.step.want.task].remove(seat)
        self.ledger.let_go(seat.packs)
        return seat.step

    def _undo(self, step: Step, failed: Iterable[int]) -> None:
        if not step.over:
            step.over = True
            self._unfilled[step.want.task].pop(step, None)
            self.ledger.give_back(self.ledger.tasks[step.want.task], _flat(step.shares), failed)


def split(weights: Sequence[int], parts: int) -> list[list[int]]:
    """Positions in parts whose counts differ by at most one: in order, unless weights differ."""
    count, extra = divmod(len(weights), parts)
    room = [count + (part < extra) for part in range(parts)]
    shares: list[list[int]] = [[] for _ in room]
    lightest = [(0, part) for part in range(parts) if room[part]]
    is_even = len(set(weights)) == 1
    for position in sorted(range(len(weights)), key=lambda position: -weights[position]):
        load, part = heapq.heappop(lightest)
        shares[part].append(position)
        if len(shares[part]) < room[part]:
            heapq.heappush(lightest, (0 if is_even else load + weights[position], part))
    return list(map(sorted, shares))


def _flat(lists: list[list[_T]]) -> list[_T]:
    return [item for items in lists for item in items]
