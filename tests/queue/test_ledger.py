"""The ledger and its dealer, against a model that scans every row."""

from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tensorferry import Finished
from tensorferry.queue.dealer import Dealer, split
from tensorferry.queue.index import IdSet
from tensorferry.queue.ledger import Ledger
from tensorferry.queue.protocol import Asker, Column, Settings, Want

TASKS, GROUP_SIZE, TRIES = ("a", "b"), 2, 2
picks = st.lists(st.integers(0, 99), min_size=1, max_size=3)


@dataclass
class Row:
    group: int
    cells: dict
    owed: set = field(default_factory=lambda: set(TASKS))
    flying: set = field(default_factory=set)
    aside: set = field(default_factory=set)
    tries: Counter = field(default_factory=Counter)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger(Settings(TASKS, GROUP_SIZE, None, TRIES))
        self.dealer = Dealer(self.ledger)
        self.rows, self.groups, self.seats = {}, {}, []
        self.issued = self.packs = 0
        self.finished = False

    def column(self, name, count):
        self.packs += 1
        return [Column(name, [count], [10], [1] * count)], self.packs - 1

    def members(self, group):
        return [number for number, row in self.rows.items() if row.group == group]

    def waiting(self, task):
        return [n for n, row in self.rows.items() if task in row.owed - row.flying - row.aside]

    def units(self, task, groups):
        waiting = self.waiting(task)
        if not groups:
            return [[number] for number in waiting]
        whole = (self.members(group) for group in self.groups)
        return [rows for rows in whole if len(rows) == GROUP_SIZE and set(rows) <= set(waiting)]

    def done(self, task, numbers):
        for number in filter(self.rows.__contains__, numbers):
            row = self.rows[number]
            for tasks in (row.owed, row.flying, row.aside):
                tasks.discard(task)
            if not row.owed:
                self.remove(number)

    def remove(self, number):
        group = self.rows.pop(number).group
        if not self.members(group):
            del self.groups[group]

    @rule(labels=st.lists(st.integers(0, 1), min_size=1, max_size=6))
    def put(self, labels):
        if self.finished:
            with pytest.raises(Finished):
                self.ledger.add(*self.column("x", len(labels)), labels, 0)
            return
        assert self.ledger.add(*self.column("x", len(labels)), labels, 0) == self.issued
        for index, label in enumerate(labels):
            group = self.ledger.rows[self.issued].group.id
            with_room = [g for g, (of, n) in self.groups.items() if of == label and n < GROUP_SIZE]
            assert group in (with_room or [self.issued])
            self.groups.setdefault(group, [label, 0])[1] += 1
            self.rows[self.issued] = Row(group, {"x": (self.packs - 1, index)})
            self.issued += 1

    @precondition(lambda self: self.issued)
    @rule(picks=picks, name=st.sampled_from("xy"))
    def write(self, picks, name):
        numbers = list({pick % self.issued for pick in picks})
        self.ledger.write(numbers, *self.column(name, len(numbers)))
        for index, number in enumerate(numbers):
            if number in self.rows:
                self.rows[number].cells[name] = self.packs - 1, index

    @rule(
        task=st.sampled_from(TASKS),
        name=st.sampled_from("xxy"),
        count=st.integers(1, 2),
        groups=st.booleans(),
        ranks=st.integers(1, 2),
        drop_last=st.booleans(),
    )
    def take(self, task, name, count, groups, ranks, drop_last):
        size = count * GROUP_SIZE if groups else count
        want = Want(task, (name,), size, groups, ranks, 1, None, drop_last)
        units, needed = self.units(task, groups), count * ranks
        ready = [unit for unit in units if all(name in self.rows[n].cells for n in unit)]
        if self.finished and len(units) < (needed if drop_last else 1):
            with pytest.raises(Finished):
                self.dealer.take(want, Asker(0, 0))
            self.done(task, [number for unit in units for number in unit])
            for number in self.waiting(task):
                self.rows[number].aside.add(task)
            return
        seats = [self.dealer.take(want, Asker(0, 0, rank)) for rank in range(ranks)]
        if len(ready) < needed and not (self.finished and ready == units):
            assert seats == [None] * ranks
            return
        numbers = [number for unit in ready[:needed] for number in unit]
        assert [number for seat in seats for number in seat.places.rows] == numbers
        for places in (seat.places for seat in seats):
            cells = [self.rows[number].cells[name] for number in places.rows]
            assert list(zip(*places.packs, *places.indexes, strict=True)) == cells
        for number in numbers:
            self.rows[number].flying.add(task)
        step = {"task": task, "rows": numbers, "left": ranks}
        self.seats += [(seat, step) for seat in seats]

    @precondition(lambda self: self.seats)
    @rule(pick=st.integers(0, 99))
    def ack(self, pick):
        seat, step = self.seats.pop(pick % len(self.seats))
        self.dealer.ack(seat)
        step["left"] -= 1
        if step["left"] == 0:
            self.done(step["task"], step["rows"])

    @precondition(lambda self: self.seats)
    @rule(pick=st.integers(0, 99))
    def fail(self, pick):
        seat, step = self.seats.pop(pick % len(self.seats))
        self.dealer.fail(seat, None)
        task, was_live, step["left"] = step["task"], step["left"] > 0, -1
        for number in filter(self.rows.__contains__, step["rows"] if was_live else ()):
            row = self.rows[number]
            row.flying.remove(task)
            row.tries[task] += number in seat.places.rows
            if number in seat.places.rows and row.tries[task] >= TRIES:
                for member in map(self.rows.get, self.members(row.group)):
                    member.aside = set(member.owed)

    @precondition(lambda self: self.issued)
    @rule(pick=st.integers(0, 99))
    def drop(self, pick):
        self.ledger.drop([number := pick % self.issued])
        if number in self.rows:
            self.groups[self.rows[number].group][1] -= 1
            self.remove(number)

    @precondition(lambda self: self.ledger.aside.count)
    @rule(pick=st.integers(0, 99))
    def retry(self, pick):
        aside = list(self.ledger.aside)
        self.ledger.retry([number := aside[pick % len(aside)]])
        for row in map(self.rows.get, self.members(self.rows[number].group)):
            if row.aside:
                row.aside, row.tries = set(), Counter()

    @precondition(lambda self: self.issued > 12)
    @rule()
    def finish(self):
        self.ledger.finished = self.finished = True

    @invariant()
    def every_row_is_in_its_place(self):
        ledger = self.ledger
        assert (list(ledger.rows), list(ledger.groups)) == (list(self.rows), list(self.groups))
        assert list(ledger.aside) == [number for number, row in self.rows.items() if row.aside]
        for name, task in ledger.tasks.items():
            assert task.rows.first(0, 10_000) == self.waiting(name)
            assert task.groups.count == len(self.units(name, True))
            assert task.flying == sum(name in row.flying for row in self.rows.values())
            assert task.owed == sum(name in row.owed for row in self.rows.values())

    @invariant()
    def a_pack_lasts_for_as_long_as_it_is_used(self):
        used = {pack for row in self.rows.values() for pack, _ in row.cells.values()}
        used.update(pack for seat, _ in self.seats for pack in seat.places.packs[0])
        assert (self.ledger.packs.keys(), self.ledger.nbytes) == (used, 10 * len(used))
        assert len(set(self.ledger.garbage) - used) == len(self.ledger.garbage)


TestLedger = Machine.TestCase
TestLedger.settings = settings(max_examples=100, stateful_step_count=80)


def test_a_loaders_workers_take_in_turn_until_one_has_stopped():
    ledger, want = Ledger(Settings(("t",))), Want("t", (), 1)
    dealer, turns = Dealer(ledger), [Asker(n % 2, 0, 0, ("loader", n)) for n in range(4)]
    ledger.add([Column("x", [2], [10], [1, 1])], 0, None, 0)
    ledger.finished = True
    assert dealer.take(want, turns[1]) is None
    seats = [dealer.take(want, turn) for turn in turns[:2]]
    with pytest.raises(Finished):
        dealer.take(want, turns[2])
    dealer.fail(seats[0], None)
    assert dealer.take(want, turns[3]).places.rows == [0]


@given(st.lists(st.integers(0, 2000)))
def test_an_id_set_stays_sorted(toggled):
    ids, model = IdSet(), set()
    for number in toggled + toggled[::3]:
        (ids.remove if number in model else ids.add)([number])
        model ^= {number}
    assert (list(ids), ids.count) == (sorted(model), len(model))


@given(st.lists(st.integers(0, 1000), max_size=40), st.integers(1, 5))
def test_a_split_is_even(weights, parts):
    shares = split(weights, parts)
    assert sorted(position for share in shares for position in share) == list(range(len(weights)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if len(weights) % parts == 0:
        loads = [sum(weights[position] for position in share) for share in shares]
        assert max(loads) - min(loads) <= max(weights, default=0)


def test_columns_cut_differently_are_found_for_rows_in_any_order():
    ledger, lengths = Ledger(Settings(("t",))), [10, 11, 12, 13, 14]

    def columns(*names):
        return [
            Column(names[0], [2, 3], [1, 1], lengths),
            Column(names[1], [4, 1], [1, 1], lengths),
        ]

    ledger.add(columns("a", "b"), 0, None, 0)
    ledger.write([3, 4, 0, 1, 2], columns("c", "b"), 4)
    places = ledger.locate([0, 1, 2, 3, 4], "abc")
    assert places.packs == [[0, 0, 1, 1, 1], [6, 6, 7, 6, 6], [5, 5, 5, 4, 4]]
    assert places.indexes == [[0, 1, 0, 1, 2], [2, 3, 0, 0, 1], [0, 1, 2, 0, 1]]
    assert [row.cells["c"].length(n) for n, row in ledger.rows.items()] == [12, 13, 14, 10, 11]
    assert sorted(ledger.garbage) == [2, 3]
