"""The allocator, the index and the pins, driven as a state machine with a real reader."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tensorferry import _native
from tensorferry.node.arena import Arena, footprint
from tensorferry.store.protocol import PINS_START

CAPACITY = 16 << 10
keys = st.sampled_from([f"key-{n}" * (1 + n % 20) for n in range(24)])
picks = st.integers(0, 99)


class ArenaMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.table = table = np.zeros(4096, np.int64)
        slots = table[PINS_START:].reshape(-1, 2)
        self.arena = arena = Arena(CAPACITY, lambda: slots[slots[:, 1] > 0, 0].tolist())
        memory = arena.data.memory
        self.lookup = _native.Lookup(arena.index_memory.memory, memory, memory, table)
        self.home = arena, self.lookup, table
        self.model, self.reserved, self.pins, self.fill = {}, [], [], 0

    @rule(batch=st.lists(st.tuples(keys, st.integers(1, 3000)), min_size=1, max_size=3))
    def reserve(self, batch):
        names, sizes = zip(*batch, strict=True)
        reservation = self.arena.reserve(names, sizes) or self.arena.compact(names, sizes)
        if not reservation:
            assert self.pins or self.reserved or footprint(names, sizes) > self.arena.index.free
            return
        values = {}
        for name, size, offset in zip(names, sizes, reservation.offsets, strict=True):
            assert offset % 64 == 0
            self.fill += 1
            self.arena.view(offset, size)[:] = values[name] = bytes([self.fill % 256]) * size
        self.reserved.append((reservation, values))

    @precondition(lambda self: self.reserved)
    @rule(pick=picks, commit=st.sampled_from([True, True, True, False]))
    def finish(self, pick, commit):
        reservation, values = self.reserved.pop(pick % len(self.reserved))
        if commit:
            self.arena.publish(reservation, self.arena.new_versions(3), 0, False)
            self.model |= values
        else:
            self.arena.index.discard(reservation)

    @rule(names=st.lists(keys, max_size=4))
    def remove(self, names):
        self.arena.index.remove(names)
        self.model = {name: value for name, value in self.model.items() if name not in names}

    @precondition(lambda self: self.model)
    @rule(pick=picks)
    def pin(self, pick):
        name = sorted(self.model)[pick % len(self.model)]
        self.pins.append((self.lookup.find(self.home, [name])[0], self.model[name]))

    @precondition(lambda self: self.pins)
    @rule(pick=picks)
    def unpin(self, pick):
        self.pins.pop(pick % len(self.pins))

    @invariant()
    def every_value_and_every_pinned_view_is_intact(self):
        found = self.lookup.find(self.home, list(self.model))
        assert list(map(bytes, found)) == list(self.model.values())
        assert sorted(self.arena.index.keys("")) == sorted(self.model)
        assert all(bytes(pin) == value for pin, value in self.pins)

    def teardown(self):
        self.pins.clear()
        self.arena.index.remove(list(self.model))
        for reservation, _ in self.reserved:
            self.arena.index.discard(reservation)
        assert self.arena.reserve([""], [CAPACITY - 8]), "space was lost, or not merged"


TestArena = ArenaMachine.TestCase
TestArena.settings = settings(max_examples=150, stateful_step_count=80)


def test_removals_keep_every_other_key_reachable_as_the_index_grows():
    arena, generator, present = Arena(8 << 20, list), np.random.default_rng(0), set()
    for _ in range(30):
        added = list(map(str, generator.integers(0, 20_000, 1500)))
        arena.publish(arena.reserve(added, [1] * 1500), arena.new_versions(1500), 0, False)
        arena.index.remove(removed := list(map(str, generator.integers(0, 20_000, 1500))))
        present = (present | set(added)) - set(removed)
    assert {key for key in map(str, range(20_000)) if arena.find(key)} == present
    assert arena.index.count == len(present)
