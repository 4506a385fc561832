"""The ledger and its dispatcher, against a model that scans every row."""

import copy
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tensorferry import Finished
from tensorferry.node.queues import saved
from tensorferry.node.queues.dispatch import Dispatcher
from tensorferry.node.queues.ledger import Ledger
from tensorferry.node.queues.ready_rows import IdSet
from tensorferry.node.queues.sampling import split
from tensorferry.queue.protocol import BatchSpec, Column, Requester, Settings

TASKS, GROUP_SIZE, TRIES = ("a", "b"), 2, 2
picks = st.lists(st.integers(0, 99), min_size=1, max_size=3)

versions = st.none() | st.integers(0, 6)
# What a checkpoint has of the model.
SAVED = (
    "rows",
    "groups",
    "left_out",
    "issued",
    "next_row",
    "finished",
    "minimum",
    "late",
    "dropped_stale",
)


@dataclass
class Row:
    group: int
    cells: dict
    version: int | None
    stale: bool = False
    owed: set = field(default_factory=lambda: set(TASKS))
    in_flight: set = field(default_factory=set)
    set_aside: set = field(default_factory=set)
    tries: Counter = field(default_factory=Counter)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger(Settings(TASKS, GROUP_SIZE, None, TRIES))
        self.dispatcher = Dispatcher(self.ledger)
        self.rows, self.groups, self.deliveries, self.left_out = {}, {}, [], {}
        self.asked = {}
        self.issued, self.next_row, self.packs = [], 0, 0
        self.finished = False
        self.minimum, self.late, self.dropped_stale = -1, Counter(), 0
        self.saves, self.deleted = [], set()

    def column(self, name, count):
        self.ledger.next_pack = self.packs = self.packs + 1
        return [Column(name, [count], [10], [1] * count)], self.packs - 1

    def members(self, group):
        return [number for number, row in self.rows.items() if row.group == group]

    def waiting(self, task):
        return [
            n
            for n, row in self.rows.items()
            if task in row.owed - row.in_flight - row.set_aside and not row.stale
        ]

    def units(self, task, groups):
        waiting = self.waiting(task)
        if not groups:
            return [[number] for number in waiting]
        whole = (self.members(group) for group in self.groups)
        return [rows for rows in whole if len(rows) == GROUP_SIZE and set(rows) <= set(waiting)]

    def done(self, task, numbers):
        for number in filter(self.rows.__contains__, numbers):
            row = self.rows[number]
            for tasks in (row.owed, row.in_flight, row.set_aside):
                tasks.discard(task)
            if not row.owed:
                self.remove(number)

    def give_up_on_left_out(self, task, name):
        self.asked[task] = name
        for number in self.left_out.keys() & self.rows.keys():
            row = self.rows[number]
            have_asked = self.left_out.pop(number) | {task}
            stuck = {each for each in have_asked if self.asked[each] not in row.cells}
            if row.in_flight or row.owed - row.set_aside - stuck:
                self.left_out[number] = stuck
            else:
                row.set_aside |= row.owed & stuck

    def remove(self, number):
        group = self.rows.pop(number).group
        if not self.members(group):
            del self.groups[group]

    def is_old(self, number):
        return self.rows[number].version is not None and self.rows[number].version < self.minimum

    def expire(self):
        """Returns how many rows went."""
        before = self.dropped_stale
        for group, (label, joined) in list(self.groups.items()):
            members = self.members(group)
            if any(self.is_old(number) or self.rows[number].stale for number in members):
                for number in members:
                    self.rows[number].stale = True
                if not any(self.rows[number].in_flight for number in members):
                    self.late[label] += GROUP_SIZE - joined
                    self.dropped_stale += len(members)
                    for number in members:
                        self.remove(number)
        return self.dropped_stale - before

    def issued_row(self, pick):
        return self.issued[-1 - pick % min(len(self.issued), 16)]

    @rule(labels=st.lists(st.integers(0, 1), min_size=1, max_size=6), version=versions)
    def put(self, labels, version):
        if self.finished:
            with pytest.raises(Finished):
                self.ledger.add(*self.column("x", len(labels)), labels, 0)
            return
        order = {label: list(self.ledger.groups.with_room(label)) for label in labels}
        first = self.ledger.add(*self.column("x", len(labels)), labels, 0, version)
        assert first == self.next_row
        self.next_row += len(labels)
        for index, label in enumerate(labels):
            self.issued.append(number := first + index)
            if self.late[label]:
                self.late[label] -= 1
                self.dropped_stale += 1
                continue
            with_room = [g for g, (of, n) in self.groups.items() if of == label and n < GROUP_SIZE]
            # Of several groups with room, any may get it.
            group = next((g for g in order[label] + with_room if g in with_room), number)
            self.groups.setdefault(group, [label, 0])[1] += 1
            self.rows[number] = Row(group, {"x": (self.packs - 1, index)}, version)
        self.expire()

    @precondition(lambda self: self.issued)
    @rule(picks=picks, name=st.sampled_from("xy"), version=versions)
    def write(self, picks, name, version):
        numbers = list(set(map(self.issued_row, picks)))
        self.ledger.write(numbers, *self.column(name, len(numbers)), version=version)
        for index, number in enumerate(numbers):
            if number in self.rows:
                self.rows[number].cells[name] = self.packs - 1, index
        if version is not None:
            for number in (written := self.rows.keys() & numbers):
                self.rows[number].version = version
            for number in (n for each in written for n in self.members(self.rows[each].group)):
                self.rows[number].stale = False
            self.expire()

    @rule(version=st.integers(0, 4), limit=st.integers(1, 5))
    def drop_older(self, version, limit):
        count = self.ledger.drop_older(version, limit)
        while self.ledger.versions.old_rows(1):
            count += self.ledger.drop_older(version, limit)
        self.minimum = max(self.minimum, version)
        assert count == self.expire()

    @precondition(lambda self: self.rows and len(self.saves) < 3)
    @rule()
    def begin_to_save(self):
        state, model = saved.queue_state("q", self.ledger), {n: vars(self)[n] for n in SAVED}
        self.saves.append((self.ledger.begin_snapshot(), state, [], copy.deepcopy(model)))

    def read_page(self, save, count):
        snapshot, _, pages, _ = save
        if rows := snapshot.read(count):
            pages.append(saved.runs_of(snapshot, rows))
            assert self.deleted.isdisjoint(pages[-1][1])
        return bool(rows)

    @precondition(lambda self: self.saves)
    @rule(pick=st.integers(0, 99), count=st.integers(1, 3))
    def go_on_saving(self, pick, count):
        if not self.read_page(self.saves[pick % len(self.saves)], count):
            snapshot, *_ = self.saves.pop(pick % len(self.saves))
            self.delete(self.ledger.snapshots.end(snapshot))

    @precondition(lambda self: self.saves)
    @rule(pick=st.integers(0, 99))
    def restore(self, pick):
        _, state, pages, model = save = self.saves[pick % len(self.saves)]
        while self.read_page(save, 4):
            pass
        _, self.ledger = saved.empty_ledger(state)
        for runs, sizes in pages:
            saved.restore_runs(self.ledger, runs, sizes)
        self.ledger.drop_old_rows()
        self.dispatcher = Dispatcher(self.ledger)
        vars(self).update(model, deliveries=[], asked={}, saves=[], deleted=set())
        self.next_row += 1 << 36
        self.packs, self.left_out = self.ledger.next_pack, {n: set() for n in self.left_out}
        for row in self.rows.values():
            row.in_flight, row.stale = set(), False
        self.expire()

    def delete(self, packs):
        assert len({*packs} - self.deleted - self.ledger.packs.keys()) == len(packs)
        self.deleted.update(packs)

    @precondition(lambda self: self.ledger.packs.sparse)
    @rule()
    def compact(self):
        pack = self.ledger.packs[min(self.ledger.packs.sparse)]
        numbers = list(self.ledger.cells_in(pack))
        self.ledger.write(numbers, *self.column(pack.field, len(numbers)), moved_from=pack)
        assert pack.number not in self.ledger.packs
        for index, number in enumerate(numbers):
            self.rows[number].cells[pack.field] = self.packs - 1, index

    @rule(
        task=st.sampled_from(TASKS),
        name=st.sampled_from("xxy"),
        count=st.integers(1, 2),
        groups=st.booleans(),
        ranks=st.integers(1, 2),
        drop_last=st.booleans(),
        at_least=st.sampled_from([None, None, 1]),
    )
    def take(self, task, name, count, groups, ranks, drop_last, at_least):
        size = count * GROUP_SIZE if groups else count
        spec = BatchSpec(task, (name,), size, groups, ranks, 1, None, drop_last, at_least)
        self.give_up_on_left_out(task, name)
        units, needed = self.units(task, groups), (at_least or count) * ranks
        ready = [unit for unit in units if all(name in self.rows[n].cells for n in unit)]
        if self.finished and len(units) < (needed if drop_last else 1):
            tasks = TASKS if any(row.stale for row in self.rows.values()) else [task]
            holders = {d.holder for d, s in self.deliveries if s["task"] in tasks and s["left"] > 0}
            if holders == {1}:
                assert self.dispatcher.take(spec, Requester(0, 0)) is None
                return
            with pytest.raises(Finished):
                self.dispatcher.take(spec, Requester(0, 0))
            self.done(task, left_out := [number for unit in units for number in unit])
            self.left_out = {number: set() for number in left_out} | self.left_out
            for number in self.waiting(task):
                self.rows[number].set_aside.add(task)
            return
        deliveries = [self.dispatcher.take(spec, Requester(rank, 0, rank)) for rank in range(ranks)]
        if len(ready) < needed and not (self.finished and ready == units):
            assert deliveries == [None] * ranks
            return
        numbers = [number for unit in ready[: count * ranks] for number in unit]
        assert [number for delivery in deliveries for number in delivery.places.rows] == numbers
        for places in (delivery.places for delivery in deliveries):
            cells = [self.rows[number].cells[name] for number in places.rows]
            assert list(zip(*places.packs, *places.positions, strict=True)) == cells
            assert places.versions == [self.rows[number].version for number in places.rows]
        for number in numbers:
            self.rows[number].in_flight.add(task)
        step = {"task": task, "rows": numbers, "left": ranks}
        self.deliveries += [(delivery, step) for delivery in deliveries]

    @precondition(lambda self: self.deliveries)
    @rule(pick=st.integers(0, 99))
    def ack(self, pick):
        delivery, step = self.deliveries.pop(pick % len(self.deliveries))
        self.dispatcher.ack(delivery)
        step["left"] -= 1
        if step["left"] == 0:
            self.done(step["task"], step["rows"])
            self.expire()

    @precondition(lambda self: self.deliveries)
    @rule(pick=st.integers(0, 99))
    def fail(self, pick):
        delivery, step = self.deliveries.pop(pick % len(self.deliveries))
        self.dispatcher.fail(delivery, None)
        self.failed(delivery, step)

    @precondition(lambda self: self.deliveries)
    @rule(rank=st.integers(0, 1))
    def restart(self, rank):
        held = [each for each in self.deliveries if each[0].holder == rank]
        self.deliveries = [each for each in self.deliveries if each[0].holder != rank]
        self.dispatcher.end_holder(rank, [delivery for delivery, _ in held])
        for delivery, step in held:
            self.failed(delivery, step)

    def failed(self, delivery, step):
        task, was_live, step["left"] = step["task"], step["left"] > 0, -1
        for number in filter(self.rows.__contains__, step["rows"] if was_live else ()):
            row = self.rows[number]
            row.in_flight.remove(task)
            row.tries[task] += number in delivery.places.rows
            if number in delivery.places.rows and row.tries[task] >= TRIES:
                for member in map(self.rows.get, self.members(row.group)):
                    member.set_aside = set(member.owed)
        self.expire()

    @precondition(lambda self: self.issued)
    @rule(pick=st.integers(0, 99))
    def drop(self, pick):
        self.ledger.drop([number := self.issued_row(pick)])
        if number in self.rows:
            self.groups[self.rows[number].group][1] -= 1
            self.remove(number)
            self.expire()

    @precondition(lambda self: self.ledger.set_aside_ids.count)
    @rule(pick=st.integers(0, 99))
    def retry(self, pick):
        set_aside = list(self.ledger.set_aside_ids)
        self.ledger.retry([number := set_aside[pick % len(set_aside)]])
        for row in map(self.rows.get, self.members(self.rows[number].group)):
            if row.set_aside:
                row.set_aside, row.tries = set(), Counter()

    @precondition(lambda self: len(self.issued) > 12)
    @rule()
    def finish(self):
        self.ledger.finished = self.finished = True

    @invariant()
    def every_row_is_in_its_place(self):
        ledger = self.ledger
        assert (list(ledger.rows), set(ledger.groups)) == (list(self.rows), set(self.groups))
        for number, row in ledger.rows.items():
            model, group = self.rows[number], row.group
            cells = {name: (c.pack.number, c.position(number)) for name, c in row.cells.items()}
            assert (cells, row.version, row.stale) == (model.cells, model.version, model.stale)
            assert (group.id, [group.label, group.joined]) == (model.group, self.groups[group.id])
            assert [(row.tries or {}).get(1 << n, 0) for n in (0, 1)] == [
                model.tries[t] for t in TASKS
            ]
        assert (ledger.versions.late, ledger.dropped_stale) == (+self.late, self.dropped_stale)
        assert ledger.stale_rows == sum(row.stale for row in self.rows.values())
        assert list(ledger.set_aside_ids) == [
            number for number, row in self.rows.items() if row.set_aside
        ]
        for name, task in ledger.tasks.items():
            assert task.rows.first(0, 10_000) == self.waiting(name)
            assert task.groups.count == len(self.units(name, True))
            assert task.in_flight == sum(name in row.in_flight for row in self.rows.values())
            assert task.owed == sum(name in row.owed for row in self.rows.values())

    @invariant()
    def a_pack_lasts_for_as_long_as_it_is_used(self):
        used = {pack for row in self.rows.values() for pack, _ in row.cells.values()}
        used.update(pack for delivery, _ in self.deliveries for pack in delivery.places.packs[0])
        assert (self.ledger.packs.keys(), self.ledger.packs.nbytes) == (used, 10 * len(used))
        garbage, self.ledger.packs.garbage = self.ledger.packs.garbage, []
        self.delete(self.ledger.snapshots.keep_packs(garbage))
        for snapshot, _, _, model in self.saves:
            needed = {pack for row in model["rows"].values() for pack, _ in row.cells.values()}
            assert self.deleted.isdisjoint(needed)
            assert used.isdisjoint(snapshot.garbage)

    @invariant()
    def the_sparse_packs_are_those_at_most_half_used_and_not_held(self):
        packs = self.ledger.packs
        uses = Counter(pack for row in self.rows.values() for pack, _ in row.cells.values())
        held = {pack for delivery, _ in self.deliveries for pack in delivery.places.packs[0]}
        assert packs.sparse.keys() == {n for n in uses if 2 * uses[n] <= len(packs[n].rows)} - held
        assert packs.sparse_bytes == sum(packs.sparse.values())


TestLedger = Machine.TestCase
TestLedger.settings = settings(max_examples=100, stateful_step_count=80)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_ledger_at_length():
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=1500, stateful_step_count=100)
    )


def test_a_loaders_workers_take_in_turn_until_one_has_stopped():
    ledger, spec = Ledger(Settings(("t",))), BatchSpec("t", (), 1)
    dispatcher, turns = (
        Dispatcher(ledger),
        [Requester(n % 2, 0, 0, ("loader", n)) for n in range(4)],
    )
    ledger.add([Column("x", [2], [10], [1, 1])], 0, None, 0)
    ledger.finished = True
    assert dispatcher.take(spec, turns[1]) is None
    deliveries = [dispatcher.take(spec, turn) for turn in turns[:2]]
    with pytest.raises(Finished):
        dispatcher.take(spec, turns[2])
    dispatcher.fail(deliveries[0], None)
    assert dispatcher.take(spec, turns[3]).places.rows == [0]


def test_a_freed_pack_lasts_until_the_last_save_that_began_before_has_ended():
    ledger = Ledger(Settings(("t",)))
    ledger.next_pack, snapshots = 1, ledger.snapshots
    ledger.drop([ledger.add([Column("x", [1], [1], [1])], 0, None, 0)])
    first, second = ledger.begin_snapshot(), ledger.begin_snapshot()
    assert snapshots.keep_packs([*ledger.packs.garbage, 1]) == [1]
    ledger.begin_snapshot()
    assert (snapshots.end(second), snapshots.end(first)) == ([], [0])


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
    assert places.positions == [[0, 1, 0, 1, 2], [2, 3, 0, 0, 1], [0, 1, 2, 0, 1]]
    assert [row.cells["c"].length(n) for n, row in ledger.rows.items()] == [12, 13, 14, 10, 11]
    assert sorted(ledger.packs.garbage) == [2, 3]


def test_a_group_that_was_full_stays_so_after_a_restart_without_its_last_row():
    ledger, states = Ledger(Settings(("t",), group_size=2), durable=True), {}

    def put(ledger, pack):
        return ledger.rows[ledger.add([Column("x", [1], [1], [1])], pack, ["label"], 0)]

    def commit():
        states.update({number: saved.snapshot(ledger, number) for number in ledger.changed})
        ledger.changed, ledger.first_unsaved = set(), ledger.next_row

    first = put(ledger, 0)
    commit()
    ledger.hand_out(ledger.tasks["t"], [last := put(ledger, 1)])
    ledger.ack(ledger.tasks["t"], [last.id])
    commit()
    rows = [(number, saved.row_state(number, row)) for number, row in states.items()]
    _, restored = saved.restore("uid", saved.queue_state("q", ledger), rows, lambda _: 1)
    assert put(restored, 2).group.id != first.group.id
