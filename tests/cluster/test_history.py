"""Seeded calls from every node at once, checked against docs/guarantees.md."""

import collections
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorferry import Missing, Unavailable
from tests.cluster.history import Event, is_linearizable

KEYS = ["a", "b", "c"]


def perform(store, call, keys, name):
    """What each key had or got."""
    if call == "set":
        store.mset(keys, [np.full(random.Random(name).choice([1, 10_000]), name)] * len(keys))
        return [name] * len(keys)
    if call == "delete":
        return [bool(store.delete(*keys))]
    try:
        values = store.mget(keys, default=None) if call == "get" else [store.pop(*keys)]
    except Missing:
        return [None]
    assert all(value is None or value.min() == value.max() for value in values)
    return [None if value is None else int(value[0]) for value in values]


def record(cluster, seed, calls, meanwhile):
    """Each key's events. Two threads a node make `calls` each, and go on until `meanwhile` ends."""
    history, over = collections.defaultdict(list, {key: [] for key in KEYS}), threading.Event()

    def work(number):
        generator, store = random.Random(seed * 100 + number), cluster.stores[number % 3]
        for turn in range(100_000):
            if turn >= calls and over.is_set():
                break
            call = generator.choice(["set", "set", "get", "get", "get", "pop", "delete"])
            keys = generator.sample(KEYS, generator.randint(1, 3) if call in ("set", "get") else 1)
            name, start = turn * 10 + number, time.monotonic()
            try:
                values, end = perform(store, call, keys, name), time.monotonic()
            except Unavailable as error:
                # Only a write that says so, or a deletion, can take effect in spite of its error.
                if call in ("pop", "delete") or "may yet take effect" in str(error):
                    for key in keys:
                        history[key].append(Event(call, name if call == "set" else None, start))
                time.sleep(0.5)
                continue
            for key, value in zip(keys, values, strict=True):
                history[key].append(Event(call, value, start, end))

    with ThreadPoolExecutor(6) as threads:
        work_done = threads.map(work, range(6))
        try:
            meanwhile()
        finally:
            over.set()
        list(work_done)
    return history


def check(history):
    for key, events in history.items():
        assert sum(event.call == "pop" and event.value is not None for event in events) > 3
        assert is_linearizable(events), key


def test_the_checker_tells_a_stale_read_and_a_second_winner():
    first, second = Event("set", 1, 0, 1), Event("set", 2, 2, 5)
    assert is_linearizable([first, second, Event("get", 1, 3, 4), Event("get", 2, 3, 4)])
    assert not is_linearizable([first, second, Event("get", 1, 6, 7)])
    assert not is_linearizable([first, Event("pop", 1, 2, 4), Event("pop", 1, 3, 5)])
    assert not is_linearizable([first, Event("delete", True, 2, 3), Event("get", 1, 4, 5)])
    failed = Event("set", 2, 2)
    assert is_linearizable([first, failed, Event("get", 1, 3, 4), Event("get", 2, 5, 6)])
    assert not is_linearizable([first, failed, Event("get", 2, 3, 4), Event("get", 1, 5, 6)])


def test_history_is_linearizable_while_connections_to_the_directory_break(cluster):
    def break_connections():
        for kind in ("normal", "pubsub"):
            time.sleep(0.3)
            cluster.directory.client.client_kill_filter(_type=kind, skipme=True)

    check(record(cluster, 1, 250, break_connections))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3])
def test_history_is_linearizable_through_partitions(cluster, seed):
    def partition():
        generator = random.Random(seed)
        for seconds in (0.5, 4, 7):
            node, *others = generator.sample(cluster.nodes, 3)
            node.host.block(cluster.directory.host, *(other.host for other in others))
            time.sleep(seconds)
            node.host.unblock()
            time.sleep(1)

    check(record(cluster, seed, 500, partition))
