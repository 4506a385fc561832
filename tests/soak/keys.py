"""Plain keys, checked against the guarantees in docs/store.md and docs/cluster.md.

Each key has one writer, which posts a *claim* about it before and after every write. A value is a
pair of entries, which are written in one batch and read in one snapshot.
"""

import collections
import contextlib

import numpy as np

import tensorferry as tf
from tests.soak.actor import payload
from tests.soak.clients import Client

KEYS = 12  # Of each writer.
UNWRITTEN = {
    "serial": 0,  # Of the last write that succeeded.
    "deleted": True,  # Whether that was a delete.
    "node": 0,  # Where it was made.
    "lives": {},  # From before it.
    "flushed": 0,  # The last serial that is known to be on disk.
    "doubt": None,  # The node of a later write, which may have taken effect or may yet.
}


def pair(key):
    return [f"{key}/a", f"{key}/b"]


def verify(name, value):
    """Returns its serial, or None for an absent one."""
    if value is None:
        return None
    serial, words = value
    assert np.array_equal(words, payload(f"{name}{serial}", len(words))), f"{name} has wrong bytes"
    return serial


def judge(serials, claim, *, is_current, lives, node):
    """Whether a read on `node` may find these. The claim is from before it, and `lives` after."""
    clustered, calm = "directory" in lives, lives == claim["lives"]
    same_directory = lives.get("directory") == claim["lives"].get("directory")
    if not clustered:
        floor = claim["serial"] if calm else claim["flushed"]
    else:
        floor = claim["serial"] if same_directory else 0
    if any(serial is not None and serial < floor for serial in serials):
        return False
    # Only its own node is sure to have told a new directory of a value, and none tells of a delete.
    is_known = same_directory or (node == claim["node"] and not claim["deleted"])
    is_safe = calm or (claim["flushed"] == claim["serial"] and is_known)
    if is_safe and is_current and claim["doubt"] is None:
        return serials == [None if claim["deleted"] else claim["serial"]] * 2
    return serials[0] == serials[1] or (clustered and not calm)


def check(board, site, store, node, writer, key):
    """Read the key, and return its entries."""
    claim = board.read(f"{writer}.claims")[key]
    values = store.mget(pair(key), default=None)
    serials = list(map(verify, pair(key), values))
    is_current, lives = claim == board.read(f"{writer}.claims")[key], board.read(f"{site}.lives")
    assert judge(serials, claim, is_current=is_current, lives=lives, node=node), (
        f"{key} is lost, stale or torn: node {node} has {serials}, with {claim} and lives {lives}"
    )
    return zip(pair(key), values, strict=True)


class Storer(Client):
    """It writes its own keys, on any node. It reads everyone's, and keeps some views a while."""

    def __init__(self, **options):
        super().__init__(**options)
        self.views = collections.deque(maxlen=6)
        self.whole_directory = None  # The last life of it that every node is known to have joined.
        unwritten = {f"{self.name}/{n}": dict(UNWRITTEN) for n in range(KEYS)}
        self.claims = self.read(f"{self.name}.claims", unwritten)
        self.post(f"{self.name}.claims", self.claims)

    def step(self):
        with contextlib.suppress(*self.expected):
            self.read_another()
        for name, value in self.views:
            verify(name, value)
        key = self.random.choice(list(self.claims))
        node = self.claims[key]["node"]
        with contextlib.suppress(*self.expected):
            check(self, self.site, self.store(node), node, self.name, key)
        self.write(key)
        if self.random.random() < 0.2:
            self.flush(self.any_node())
        return True

    def read_another(self):
        path = self.random.choice(sorted(self.folder.glob(f"{self.site}-*.claims")))
        key, node = f"{path.stem}/{self.random.randrange(KEYS)}", self.any_node()
        self.views.extend(check(self, self.site, self.store(node), node, path.stem, key))

    def write(self, key):
        claim, lives = self.claims[key], self.lives()
        if self.clustered and not self.all_have_joined(lives["directory"]):
            lives["directory"] = None
        # A write in doubt could overtake the next, unless that goes to the same node.
        node = self.any_node() if claim["doubt"] is None else claim["doubt"]
        self.ask(node)  # Or one outage would put every key in doubt, and hide what it lost.
        claim["doubt"] = node
        self.post(f"{self.name}.claims", self.claims)
        if deleted := self.random.random() < 0.1:
            self.store(node).delete(*pair(key))
        else:
            counts = self.random.choices([1, 300, 20_000, 300_000], [3, 3, 3, 1], k=2)
            words = map(payload, [f"{name}{self.serial}" for name in pair(key)], counts)
            self.store(node).mset(pair(key), [(self.serial, each) for each in words])
        claim.update(serial=self.serial, deleted=deleted, node=node, lives=lives, doubt=None)
        self.post(f"{self.name}.claims", self.claims)

    def ask(self, node):
        """It raises unless the node is up, and has joined its cluster."""
        self.store(node).mget(["absent"], default=None)

    def all_have_joined(self, directory):
        if directory != self.whole_directory and self.random.random() < 0.3:
            with contextlib.suppress(tf.PeerLost, tf.Unavailable):
                for node in range(len(self.nodes)):
                    self.ask(node)
                self.whole_directory = directory
        return directory == self.whole_directory

    def flush(self, node):
        self.store(node).flush()
        life = self.lives()[name := f"node{node}"]
        for claim in self.claims.values():
            if claim["node"] == node and claim["lives"].get(name) == life:
                claim["flushed"] = claim["serial"]
        self.post(f"{self.name}.claims", self.claims)
