"""Chooses the rows of a task's next step, and each rank's share of them. No I/O."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.records import Row
from tensorferry.queue.protocol import BatchSpec
from tensorferry.store.protocol import Invalid

_Shares = list[list[int]]  # By rank, the positions of its units.


def fields_of(ledger: Ledger, spec: BatchSpec) -> int:
    """The mask of those that a row needs in order to be ready."""
    return ledger.mask(spec.fields if spec.balance_by is None else (*spec.fields, spec.balance_by))


class NextStep:
    """Valid until the ledger changes. It counts in *units*: rows, or else whole groups."""

    def __init__(self, ledger: Ledger, spec: BatchSpec) -> None:
        self._ledger, self._spec, self._task = ledger, spec, ledger.tasks[spec.task]
        rows = (ledger.settings.group_size or 1) if spec.groups else 1
        self._waiting = self._task.groups if spec.groups else self._task.rows
        self._fields = fields_of(ledger, spec)
        self._most, self._least = spec.size // rows, -(-(spec.at_least or spec.size) // rows)
        self._needed = self._least * spec.dp_size

    @property
    def lacks_rows(self) -> bool:
        """Whether it may be short even once the waiting rows have all of their fields."""
        return self._waiting.count < self._needed

    def is_ready(self) -> bool:
        spec, ready = self._spec, self._waiting.ready(self._fields)
        is_last = self._ledger.finished and not spec.drop_last and 0 < ready == self._waiting.count
        if ready >= self._needed or is_last:
            return True
        return spec.budget is not None and len(self._fill(spec.budget)[0]) < ready

    def never_comes(self) -> bool:
        """For a step that is not ready."""
        spec, waiting = self._spec, self._waiting
        if not self._ledger.finished or waiting.count >= (self._needed if spec.drop_last else 1):
            return False
        # Lengths that are not known yet may fill a budget.
        return spec.budget is None or waiting.ready(self._fields) == waiting.count

    def leftover(self) -> list[Row]:
        """The rows of a step that never comes."""
        return [row for unit in self._units(0) for row in unit]

    def shares(self) -> list[list[Row]]:
        """By rank, for a step that is ready."""
        spec = self._spec
        if spec.budget is not None:
            units, shares = self._within(spec.budget)
        else:
            units = list(self._units(self._fields))
            if spec.dp_size == 1:
                return [[row for unit in units for row in unit]]
            shares = split(list(map(self._length, units)), spec.dp_size)
        return [[row for position in share for row in units[position]] for share in shares]

    def _units(self, fields: int) -> Iterator[list[Row]]:
        rows, groups, spec = self._ledger.rows, self._ledger.groups, self._spec
        numbers = itertools.islice(self._waiting.in_order(fields), self._most * spec.dp_size)
        if spec.groups:
            return ([rows[n] for n in groups[number].members] for number in numbers)
        return ([rows[number]] for number in numbers)

    def _length(self, unit: list[Row]) -> int:
        field = self._spec.balance_by
        return 0 if field is None else sum([row.cells[field].length(row.id) for row in unit])

    def _fill(self, budget: int) -> tuple[list[int], _Shares]:
        """Gives each unit in turn to the lightest rank, until one does not fit."""
        lengths: list[int] = []
        shares: _Shares = [[] for _ in range(self._spec.dp_size)]
        lightest = [(0, 0, rank) for rank in range(self._spec.dp_size)]
        for length in map(self._length, self._units(self._fields)):
            load, count, rank = heapq.heappop(lightest)
            if load + length > budget:
                break
            shares[rank].append(len(lengths))
            lengths.append(length)
            if count + 1 < self._most:
                heapq.heappush(lightest, (load + length, count + 1, rank))
        return lengths, shares

    def _within(self, budget: int) -> tuple[list[list[Row]], _Shares]:
        lengths, filled = self._fill(budget)
        units = list(itertools.islice(self._units(self._fields), len(lengths) + 1))
        if len(lengths) < min(len(units), self._spec.dp_size):  # An empty rank had no room for it.
            raise self._too_long(units[-1], budget)
        if self._spec.dp_size == 1:
            return units, filled

        def faults(shares: _Shares) -> tuple[bool, bool, int]:
            load = max(sum(map(lengths.__getitem__, share)) for share in shares)
            return load > budget, min(map(len, shares)) < self._least, load

        return units, min(split(lengths, self._spec.dp_size), filled, key=faults)

    def _too_long(self, unit: list[Row], budget: int) -> Invalid:
        """It counts as a try, so that a job which restarts does not stop here for ever."""
        ids, group, length = [row.id for row in unit], unit[0].group, self._length(unit)
        name = f"Row {ids[0]}"
        if group and len(ids) > 1:
            name = f"Group {group.label!r} (rows {ids[:16]})"
        self._ledger.count_try(self._task, ids)
        tries = self._ledger.max_tries
        remedy = (
            "It is now set aside."
            if unit[0].set_aside & self._task.bit
            else f"Drop it, or raise the budget. It is set aside after {tries} tries."
        )
        return Invalid(
            f"{name} has a length of {length:,} in {self._spec.balance_by!r}, which is over the "
            f"budget of {budget:,}. {remedy}"
        )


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
