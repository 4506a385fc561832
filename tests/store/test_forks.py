"""Whatever is lacking when a client forks, the child's tensors keep their bytes."""

import contextlib
import os
import signal

import pytest

from tensorferry import StoreFull
from tests.limits import LIMITS, MAPPINGS, out_of, without_address_space, without_descriptors
from tests.store.clients import MIB, Client, is_patterned, patterned
from tests.support import eventually


class Parent(Client):
    """Its children hold one view each, and check it when they are told to."""

    def __init__(self, store):
        super().__init__(store)
        self._go, self._verdicts, self._children = os.pipe(), os.pipe(), 0

    def fork(self, key, number, limit=None, left=0, generations=1):
        view = self.store.get(key)
        if limit:
            with out_of(limit, left):
                pid = os.fork()
        else:
            pid = os.fork()
        if pid:
            self._children += 1
            return
        try:
            signal.alarm(60)
            if generations > 1 and os.fork():
                return
            os.close(self._go[1])
            os.read(self._go[0], 1)  # It ends if the parent dies, too.
            whole = is_patterned(view, number)
            os.write(self._verdicts[1], b"y" if whole else b"n")
        finally:
            os._exit(0)

    def verdicts(self):
        count, self._children = self._children, 0
        os.write(self._go[1], bytes(count))
        return [os.read(self._verdicts[0], 1) == b"y" for _ in range(count)]

    def fork_and_report(self, key, number, limit):
        view = self.store.get(key)
        with out_of(limit):
            pid = os.fork()
        if not pid:
            try:
                self.store.get("go", timeout=20)
                self.store.set("verdict", bool(is_patterned(view, number)))
            finally:
                os._exit(0)

    def fork_while_creating(self, limit):
        with self.store.mcreate(["draft"], [(4, "int8")]) as [draft]:
            draft[:] = 1
            with out_of(limit):
                if not (pid := os.fork()):
                    draft[:] = 2
                    os._exit(0)
            return os.waitpid(pid, 0)[1]


@pytest.fixture
def store(embedded):
    store = embedded(capacity="5MiB")
    store.set("k", patterned(1))
    return store


def node_of(store):
    return store._sessions.node.process.pid


def reuse_all_free_space(store):
    """Returns how many values fitted."""
    with contextlib.suppress(StoreFull):
        for number in range(6):
            store.set(f"filler-{number}", patterned(100 + number))
    return store.delete(*store.keys("filler-"))


def is_empty(store):
    return store.stats()["used"] < 1000


@pytest.mark.parametrize("limit", LIMITS)
def test_a_child_forked_at_a_limit_keeps_its_bytes_until_it_ends(store, spawn, limit):
    parent = spawn(Parent, store)
    for left in range(4 if limit == "descriptors" else 1):  # A table takes three.
        store.set("k", patterned(left))
        parent.call("fork", "k", left, limit, left)
        store.delete("k")
        assert reuse_all_free_space(store) == 3
        parent.call("keys")  # The parent moves to a table of its own, and the child keeps the old.
        assert reuse_all_free_space(store) == 3
        assert parent.call("verdicts") == [True]
        eventually(lambda: parent.call("keys") == [] and is_empty(store))


def test_the_parents_own_pins_and_reservations_outlive_a_shared_table(store, spawn):
    parent = spawn(Parent, store)
    store.mset(["earlier", "later"], [patterned(2), patterned(3)])
    parent.call("hold", "earlier")
    parent.call("reserve", "draft", MIB // 4)
    parent.call("fork", "k", 1, "descriptors")
    parent.call("hold", "later")
    parent.call("keys")
    store.delete("k", "earlier", "later")
    assert parent.call("verdicts") == [True]
    eventually(lambda: store.stats()["pinned"] < 3 * MIB)
    assert reuse_all_free_space(store) == 2
    assert parent.call("holds", "earlier", 2)
    assert parent.call("holds", "later", 3)
    parent.call("set", "small", 1)
    parent.process.kill()
    eventually(lambda: store.stats()["used"] < 2000)


def test_children_and_grandchildren_share_one_table(store, spawn):
    parent = spawn(Parent, store)
    parent.call("fork", "k", 1, "descriptors")
    store.set("k", patterned(2))
    parent.call("fork", "k", 2, "descriptors", generations=2)
    store.delete("k")
    assert reuse_all_free_space(store) == 2
    assert parent.call("verdicts") == [True, True]


def test_a_child_that_shares_a_table_outlives_its_parent(store, spawn):
    parent = spawn(Parent, store)
    parent.call("fork_and_report", "k", 1, "descriptors")
    parent.process.kill()
    store.delete("k")
    reuse_all_free_space(store)
    store.set("go", True)
    assert store.pop("verdict", timeout=10) is True
    eventually(lambda: is_empty(store))


def test_a_table_in_the_queue_of_a_stopped_node_outlives_its_sender(store, spawn):
    parent = spawn(Parent, store)
    os.kill(node_of(store), signal.SIGSTOP)
    try:
        parent.call("fork_holding", "k", 1, "go")
        parent.close()
    finally:
        os.kill(node_of(store), signal.SIGCONT)
    store.delete("k")
    reuse_all_free_space(store)
    store.set("go", True)
    assert store.pop("child's verdict", timeout=10) is True


@pytest.mark.parametrize("limit", [MAPPINGS])
def test_a_child_at_the_limit_cannot_write_to_its_parents_draft(store, spawn, limit):
    assert spawn(Parent, store).call("fork_while_creating", limit) == 0
    assert store.get("draft").tolist() == [1] * 4


def test_a_node_at_its_descriptor_limit_takes_in_children_and_frees_space(store, spawn):
    parent = spawn(Parent, store)
    with without_descriptors(node_of(store)):
        for _ in range(4):
            parent.call("fork", "k", 1)
        store.delete("k")
        assert [reuse_all_free_space(store), reuse_all_free_space(store)] == [3, 3]
        assert parent.call("verdicts") == [True] * 4
        eventually(lambda: is_empty(store))


@pytest.mark.parametrize(
    "lack",
    [lambda pid: without_descriptors(pid, soft=3), lambda pid: without_address_space(pid, 32)],
    ids=["descriptors", "address space"],
)
def test_a_node_with_no_room_for_a_childs_table_frees_nothing_until_it_has(store, spawn, lack):
    parent = spawn(Parent, store)
    with lack(node_of(store)):
        parent.call("fork", "k", 1)
        store.delete("k")
        for number in range(3):
            store.set(f"other-{number}", patterned(number + 10))
        assert store.delete(*store.keys()) == 3
    assert reuse_all_free_space(store) == 3
    assert parent.call("verdicts") == [True]
    eventually(lambda: is_empty(store))
