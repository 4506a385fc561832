"""A few live rows do not keep the bytes of many dead ones."""

import contextlib

import numpy as np
import pytest
import torch

from tensorferry import Corrupt, Queue, Store, StoreFull, _native
from tensorferry.node.queues.ledger import Ledger
from tensorferry.queue import packs
from tensorferry.queue.protocol import Column, Settings
from tensorferry.queue.repacking import repack
from tests.queue.workers import Rollouts, in_background, row_of, take
from tests.support import eventually

MIB = 1 << 20


@pytest.fixture(scope="module")
def small_node():
    with Store(capacity="32MiB") as store:
        yield store


@pytest.fixture
def small(small_node, transport):
    with Store(small_node.address, transport=transport) as store:
        yield store
        Queue(store, "q").delete()
        eventually(lambda: store.keys(".queue/") == [], 30)


@pytest.mark.parametrize("pattern", ["shrinking", "random"])
def test_512_rows_of_8_kib_rewritten_over_48_rounds_run_in_32_mib(small, pattern):
    rollouts = Rollouts(Queue(small, "q", tasks=["t"]))
    assert rollouts.rewrite(pattern) < 16 * MIB
    rollouts.check()
    take(rollouts.queue, 512).ack()
    assert rollouts.queue.stats()["bytes"] == 0


def test_a_batch_that_is_held_stays_whole_while_its_packs_are_compacted(small):
    rollouts = Rollouts(Queue(small, "q", tasks=["t"]))
    batch = take(rollouts.queue, 200)
    rollouts.rewrite("shrinking")
    assert all(np.array_equal(x, row_of(n, 0)) for n, x in enumerate(batch["x"]))
    batch.release()
    rollouts.check()


@pytest.mark.parametrize("fate", ["waiting", "in flight", "set aside", "incomplete group"])
def test_one_row_that_stays_does_not_keep_its_pack(small, fate):
    group_size = 2 if fate == "incomplete group" else None
    queue, stay, held = Queue(small, "q", tasks=["t"], max_tries=1, group_size=group_size), [], []
    for turn in range(48):
        groups = [f"alone {turn}", *(n // 2 for n in range(126))] if group_size else None
        columns = {"x": [row_of(n, turn) for n in range(127)]}
        first, *rest = queue.put(columns, groups=groups, timeout=30)
        stay.append(first)
        if fate == "waiting":
            queue.drop(rest)
            continue
        if fate == "in flight":
            held.append(take(queue, 1))
        elif fate == "set aside":
            take(queue, 1).release()
        take(queue, 126, groups=bool(group_size)).ack()
    assert queue.stats()["bytes"] < 4 * MIB
    for values in filter(None, [queue.get(stay, ["x"])["x"], [batch["x"][0] for batch in held]]):
        assert np.array_equal(values, [row_of(0, turn) for turn in range(48)])


@pytest.mark.parametrize("transport", ["shm"])
def test_short_rows_do_not_keep_a_long_one_that_was_replaced(small):
    queue = Queue(small, "q", tasks=["t"])
    for _ in range(48):
        rows = queue.put({"x": [np.ones(MIB, "u1")] + [np.ones(9, "u1")] * 20}, timeout=30)
        queue.put({"x": [None]}, rows=rows[:1])
    assert queue.stats()["bytes"] < 4 * MIB


@pytest.mark.parametrize("transport", ["shm"])
def test_a_damaged_pack_does_not_stop_the_compaction_of_the_rest(small):
    queue = Queue(small, "q", tasks=["t"])
    damaged = []
    for damage in (small.delete, lambda key: small.set(key, "no pack")):
        before = set(small.keys(".queue/"))
        damaged.append(queue.put({"x": [row_of(n, 0) for n in range(128)]}))
        damage(*set(small.keys(".queue/")) - before)
    queue.drop(row for rows in damaged for row in rows[1:])
    Rollouts(queue).rewrite("shrinking")


def test_a_waiting_put_gets_the_compaction_that_a_full_store_had_put_off(closing):
    store = closing(Store(capacity="8MiB"))
    queue = Queue(store, "q", tasks=["t"], max_bytes=3 * MIB)
    rows = queue.put({"x": [row_of(n, 0) for n in range(320)]})
    fillers = []
    with contextlib.suppress(StoreFull):
        for _ in range(128):
            store.set(key := f"filler {len(fillers)}", bytes(64 << 10))
            fillers.append(key)
    queue.drop(row for row in rows if row % 4)
    put = in_background(queue.put, {"x": [row_of(n, 1) for n in range(128)]}, timeout=60)
    eventually(lambda: queue.stats()["waiting_puts"], 30)
    store.delete(*fillers)
    assert len(put.result(20)) == 128


def test_packs_on_disk_are_compacted_and_survive_a_kill(serve, closing, tmp_path):
    def start():
        return serve("--dir", tmp_path / "d", listen=str(tmp_path / "s"), capacity="2MiB")

    def restart(node):
        store.flush()
        node.kill()
        node.wait(30)
        return start()

    node = start()
    store = closing(Store(node.address))
    queue = Queue(store, "q", tasks=["t"])
    rows = [queue.put({"x": [row_of(n, turn) for n in range(64)]}) for turn in range(16)]
    node = restart(node)  # So that every pack is only on disk.
    queue.drop(row for some in rows for row in some[:-2])
    eventually(lambda: queue.stats()["bytes"] < MIB, 30)
    restart(node)
    expected = [row_of(n, turn) for turn in range(16) for n in (62, 63)]
    assert np.array_equal(take(queue, 32)["x"], expected)
    assert store.stats()["disk_used"] < 2 * MIB


COLUMNS = {
    "numpy": lambda: [np.arange(n * 7, dtype="i2").reshape(n, 7) for n in range(9)],
    "torch": lambda: [torch.full((n,), n, dtype=torch.bfloat16) for n in range(9)],
    "0-d": lambda: [torch.tensor(n) for n in range(9)],
    "vector": lambda: np.arange(9.0),
    "nested": lambda: [
        {"image": torch.ones(n, 3), "text": "é" * 3000 * n, 1: (b"\1" * 5000, 1 << 70, np.int8(n))}
        for n in range(9)
    ],
}


@pytest.mark.parametrize("form", COLUMNS)
def test_a_repacked_pack_is_the_one_that_its_rows_would_have_made(form):
    def packed(column):
        _, [value] = packs.pack("x", column)
        return _native.join(value.parts)

    column, positions = COLUMNS[form](), [7, 0, 3]
    some = column[positions] if form == "vector" else [column[index] for index in positions]
    assert repack(packed(column), positions) == packed(some)
    with pytest.raises(Corrupt):
        repack(packed(column), [9])


def test_a_row_that_is_replaced_or_dropped_during_a_move_stays_so():
    ledger = Ledger(Settings(("t",)))
    ledger.add([Column("x", [8], [800], [1] * 8)], 0, None, 0)
    ledger.drop([3, 4, 5, 6, 7])
    old = ledger.packs[0]
    assert (ledger.packs.sparse, list(ledger.cells_in(old))) == ({0: 500}, [0, 1, 2])
    ledger.write([0], [Column("x", [1], [100], [1])], 2)
    ledger.drop([1])
    ledger.write([0, 1, 2], [Column("x", [3], [300], [1] * 3)], 1, moved_from=old)
    places = ledger.locate([0, 2], ["x"])
    assert (places.packs, places.positions, ledger.packs.garbage) == ([[2, 1]], [[0, 2]], [0])
