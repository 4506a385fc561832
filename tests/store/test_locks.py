import gc

from tensorferry.store.locks import Locks
from tests.support import eventually


def check_locks(first, second):
    """Of two stores, which may be on two nodes of a cluster."""
    ours, theirs = Locks(first._own.get()), Locks(second._own.get())
    taken = ours.take(["a", "b", "a", "c", "d"], limit=3)
    assert taken.places == [0, 1, 3]
    assert theirs.take(["a", "d", "e"], shared=True).places == [1, 2]
    assert ours.take(["b", "d"], shared=True).places == [1]
    assert not ours.take_one("e")
    theirs.close()
    assert ours.take_one("e", timeout=10)
    theirs = Locks(second._own.get())
    assert not theirs.take_one("d")
    ours.release(taken)
    assert theirs.take_one("a", timeout=10)
    del ours
    gc.collect()
    eventually(lambda: theirs.take_one("d"))
    theirs.close()


def test_locks_exclude_share_and_end_with_their_holder(store):
    check_locks(store, store)
