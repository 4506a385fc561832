"""Checks that a node comes back from a kill in a state that it really had, across keys and queues.

One client makes all changes to its own keys and its two queues, and notes the state after each.
"""

import contextlib
from typing import NamedTuple

import tensorferry as tf
from tests.soak.actor import payload
from tests.soak.clients import Client
from tests.soak.keys import verify

WINDOW = 12  # Keys at a time. They are more than the node's memory holds.


class State(NamedTuple):
    keys: frozenset = frozenset()
    rows: tuple = (0, 0)  # In each queue.


class Historian(Client):
    def __init__(self, **options):
        super().__init__(**options)
        self.expected += (tf.Missing,)
        self.states = None  # Since the last flush. The last may be of a call that failed.
        self.changes, self.life, self.queues = None, None, []

    def step(self):
        if self.changes is None or self.lives() != self.life:
            self.judge()
            self.begin()
        changes, self.changes = self.changes, None  # A call that fails ends this history.
        for _ in range(self.random.randrange(1, 12)):
            state, change = next(changes)
            if self.lives() != self.life:
                return False
            self.states.append(state)
            states, self.states = self.states, None
            try:
                change()
            except tf.PeerLost:
                self.states = states if self.kills() < 2 else None
                raise
            if self.kills():  # The change may have been made to what the node came back with.
                return False
            self.states = states
        if self.random.random() < 0.03:
            self.store(0).flush()
            del self.states[: 0 if self.kills() else -1]
        self.changes = changes
        return True

    def kills(self):
        return self.lives()["node0"] - self.life["node0"]

    def judge(self):
        if self.states is None:
            return
        store, life = self.store(0), self.lives()
        keys, queues = store.keys(self.name), store.stats()["queues"]
        values = store.mget(keys, default=None)
        rows = tuple(queues[f"{self.name}-{n}"]["rows"] for n in range(2))
        if self.lives() != life:
            raise tf.PeerLost("The node was killed meanwhile.")
        found = State(frozenset(map(verify, keys, values)), rows)
        assert found in self.states, f"The node never had {found}, but only {self.states}"
        self.note("judged", self.kills())

    def begin(self):
        self.states, self.changes, self.life, store = None, None, self.lives(), self.store(0)
        store.delete(*store.keys(self.name))
        while self.queues:
            self.queues.pop().close()
        for name in (f"{self.name}-{n}" for n in range(2)):
            with contextlib.suppress(tf.Missing), tf.Queue(store, name) as old:
                old.delete()
            self.queues.append(tf.Queue(store, name, tasks=["move"]))
        store.flush()
        if not self.kills():
            self.states, self.changes = [State()], self.rounds(store, *self.queues)
        else:
            raise tf.PeerLost("The node was killed meanwhile.")

    def rounds(self, store, first, second):
        """Each state, with the call that leads to it. A row moves from one queue to the other."""
        keys, held = frozenset(), []

        def write(key, serial):
            count = self.random.choice([10, 5000, 100_000])
            store.set(key, (serial, payload(f"{key}{serial}", count)))

        def move():
            held.append(batch := first.take("move", ["words"], size=1, timeout=0))
            second.put({"words": batch["words"]})

        def consume():
            second.take("move", ["words"], size=1, timeout=0).ack()

        for n in range(1, 10**9):
            keys |= {n}
            yield State(keys, (0, 0)), lambda n=n: write(f"{self.name}/{n}", n)
            yield State(keys, (1, 0)), lambda: first.put({"words": [payload("row", 9000)]})
            keys -= {n - WINDOW}
            yield State(keys, (1, 0)), lambda n=n: store.delete(f"{self.name}/{n - WINDOW}")
            yield State(keys, (1, 1)), move
            yield State(keys, (0, 1)), lambda: held.pop().ack()
            yield State(keys, (0, 0)), consume
