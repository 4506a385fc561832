"""Clients for other processes, and values that show any wrong byte."""

import gc
import itertools
import os
import time

import numpy as np

from tensorferry import Missing, Store

MIB = 1 << 20


def patterned(number, nbytes=MIB):
    return np.arange(number, number + nbytes // 8)


def is_patterned(value, number=None):
    return np.array_equal(value, patterned(value[0] if number is None else number, value.nbytes))


def private_mappings():
    """How many copy-on-write mappings of a store this process has."""
    gc.collect()  # Those of earlier tests must not go between two counts.
    with open("/proc/self/maps") as maps:
        return sum("memfd:tensorferry" in line and " rw-p " in line for line in maps)


class Client:
    def __init__(self, store):
        self.store, self.held = store, {}

    def __getattr__(self, name):
        return getattr(self.store, name)

    def open(self, address, **options):
        self.store = Store(address, **options)

    def hold(self, key):
        self.held[key] = self.store.get(key)

    def holds(self, key, number):
        return is_patterned(self.held[key], number)

    def reserve(self, key, nbytes):
        self.held[key] = in_place = self.store.mcreate([key], [(nbytes, "uint8")])
        in_place.__enter__()[0][:] = 1

    def overwrite(self, keys, first, rounds):
        for number in range(first, first + rounds):
            self.store.mset(keys, [patterned(number, 8 << number % 15)] * len(keys))

    def check_snapshots(self, keys, seconds):
        """Returns how many different versions it saw."""
        seen, deadline = set(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            values = self.store.mget(keys, timeout=10)
            assert all(is_patterned(value, values[0][0]) for value in values)
            seen.add(int(values[0][0]))
        return len(seen)

    def pop_all(self, keys):
        won = []
        for key in keys:
            try:
                won.append(self.store.pop(key))
            except Missing:
                continue
        return won

    def write_and_flush(self, log, first):
        """Until the node dies. The log has the number of each round that was flushed."""
        with open(log, "a", buffering=1) as file:
            for number in itertools.islice(itertools.count(first), 100_000):
                self.store.set(f"slot-{number % 12}", patterned(number, 512 << number % 10))
                self.store.set(f"passing-{number}", patterned(number, 40_000))
                self.store.delete(f"passing-{number - 1}")
                if number % 3 == 0:
                    self.store.flush()
                    print(number, file=file)

    def fork_holding(self, key, number, signal):
        """The parent drops its view; the child checks its own once the key `signal` is set."""
        view = self.store.get(key)
        if not (pid := os.fork()):
            try:
                self.store.get(signal, timeout=20)
                self.store.set("child's verdict", bool(is_patterned(view, number)))
            finally:
                os._exit(0)
        return pid
