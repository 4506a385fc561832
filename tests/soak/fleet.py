"""Five hosts and a directory behind Sentinel, one failure at a time, and a record of every call."""

import collections
import concurrent.futures
import contextlib
import math
import random
import signal
import threading
import time

import numpy as np
import valkey

from tensorferry import Missing, PeerLost, Unavailable
from tests.cluster.history import Event, is_linearizable
from tests.cluster.rig import PASSWORD, soon
from tests.soak.actor import PATIENCE, payload
from tests.support import eventually

KEYS, OLD_KEYS, ROUND = 6, 60, 20  # The keys in use, those at rest, and the faults between checks.
_LEASE_SECONDS = 6.5
# How often each fault comes. Those that outlast a lease, or a Sentinel's patience, take seconds.
WEIGHTS = {
    "pause a node": 32,
    "cut a node off": 16,
    "cut two nodes apart": 16,
    "cut a node from the directory": 10,
    "break a node's connections": 10,
    "pause the primary": 10,
    "kill a node": 4,
    "kill a node for a lease": 0.3,
    "pause a node for a lease": 0.3,
    "cut a node off for a lease": 0.3,
    "kill the primary": 0.6,
    "pause the primary until a failover": 0.3,
}


class Wrong(AssertionError):
    pass


class Fleet:
    """`copies` is what the clients ask for. The checks expect what two copies guarantee."""

    def __init__(self, cluster, seed, copies=2):
        self.cluster, self.directory, self.copies = cluster, cluster.directory, copies
        self.draw, self.seed = random.Random(seed), seed
        self.faults, self.calls = collections.Counter(), collections.Counter()
        self._at_rest = {}  # What was last acknowledged, of keys that no client is changing.

    def run(self, faults):
        self.await_whole()
        for number in range(0, len(faults), ROUND):
            history, stop = collections.defaultdict(list), threading.Event()
            keys = [f"{number}/{n}" for n in range(KEYS)]
            with concurrent.futures.ThreadPoolExecutor(len(self.cluster.nodes)) as threads:
                work = [
                    threads.submit(self._client, node, keys, history, stop)
                    for node in self.cluster.nodes
                ]
                try:
                    for fault in faults[number : number + ROUND]:
                        time.sleep(self.draw.uniform(0.01, 0.05))
                        self._strike(fault)
                        self.faults[fault] += 1
                        self.await_whole()
                finally:
                    stop.set()
                for each in work:
                    each.result(PATIENCE)
            self._check(keys, history, faults[number : number + ROUND])

    def await_whole(self):
        """A failure is over when every node has joined, and no value is short of copies."""

        def has_copies():
            path = self.directory.primary.socket
            with valkey.Valkey(unix_socket_path=path, password=PASSWORD, db=2) as client:
                return not client.exists("tensorferry:1:short", "tensorferry:1:audits")

        eventually(self.directory.is_whole, PATIENCE)
        self.cluster.settle()
        eventually(has_copies, PATIENCE)

    def _client(self, node, keys, history, stop):
        draw = random.Random(f"{self.seed} {keys[0]} {node.address}")
        while not stop.wait(draw.uniform(0, 0.1)):
            key, [call] = draw.choice(keys), draw.choices(["set", "get", "delete"], [4, 5, 1])
            name = f"{node.address} {time.monotonic_ns()}"
            value, start, end = name if call == "set" else None, time.monotonic(), math.inf
            with contextlib.suppress(PeerLost, Unavailable):
                if call == "set":
                    words = payload(name, draw.choice([1, 300, 40_000]))
                    node.store.set(key, (name, words), copies=self.copies)
                else:
                    value = (
                        _read(node.store, key) if call == "get" else bool(node.store.delete(key))
                    )
                end = time.monotonic()
            self.calls[call, "done" if end < math.inf else "failed"] += 1
            if call != "get" or end < math.inf:
                history[key].append(Event(call, value, start, end))

    def _check(self, keys, history, faults):
        def on_any_node(key):
            return soon(lambda: _read(self.draw.choice(self.cluster.stores), key), PATIENCE)

        for key in keys:
            start, value = time.monotonic(), on_any_node(key)
            events = [*history[key], Event("get", value, start, time.monotonic())]
            if not is_linearizable(events):
                lines = "\n".join(map(str, sorted(events, key=lambda event: event.start)))
                raise Wrong(f"{key} is lost or stale after {faults}:\n{lines}")
            self._at_rest[key] = value
        for key in self.draw.sample(sorted(self._at_rest), min(12, len(self._at_rest))):
            self._require_unchanged(key, on_any_node(key))
        for key in list(self._at_rest)[:-OLD_KEYS]:
            self._require_unchanged(key, on_any_node(key))
            soon(lambda key=key: self.cluster.stores[0].delete(key), PATIENCE)
            del self._at_rest[key]

    def _require_unchanged(self, key, found):
        if found != self._at_rest[key]:
            raise Wrong(f"{key} is lost or stale: it was {self._at_rest[key]}, and is {found}")

    def _strike(self, fault):
        node, other = self.draw.sample(self.cluster.nodes, 2)
        primary, switch = self.directory.primary, self.directory.host
        seconds = _LEASE_SECONDS if fault.endswith("lease") else self.draw.uniform(0.01, 0.15)
        if fault.startswith("pause"):
            victim = primary if "primary" in fault else node
            victim.process.send_signal(signal.SIGSTOP)
            self.directory.await_successor(primary) if "failover" in fault else time.sleep(seconds)
            victim.process.send_signal(signal.SIGCONT)
        elif fault.startswith("cut"):
            everyone = [each.host for each in self.cluster.nodes if each is not node] + [switch]
            hosts = everyone if "off" in fault else [other.host] if "apart" in fault else [switch]
            node.host.block(*hosts)
            time.sleep(seconds)
            node.host.unblock()
        elif fault.startswith("break"):
            for port in primary.ports_of(node):
                primary.client.client_kill_filter(addr=f"{node.host.address}:{port}")
        elif fault == "kill the primary":
            primary.kill()
            self.directory.await_successor(primary)
            self.directory.start_server(primary, self.directory.primary)
        else:
            if self.draw.random() < 0.5:  # So that it returns with values, some of them old.
                node.store.flush()
            node.kill()
            time.sleep(seconds)
            node.start()


def _read(store, key):
    try:
        name, words = store.get(key)
    except Missing:
        return None
    if not np.array_equal(words, payload(name, len(words))):
        raise Wrong(f"{key} has wrong bytes")
    return name
