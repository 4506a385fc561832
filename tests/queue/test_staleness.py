"""Versions, and rows that are dropped for theirs."""

import asyncio

import pytest

from tensorferry import Finished, Queue, Timeout
from tests.queue.workers import depth_and_in_flight, in_background, take, waiting_take
from tests.support import eventually


def put(queue, version, count=1, groups=None):
    return queue.put({"x": range(len(groups) if groups else count)}, version=version, groups=groups)


def test_older_rows_go_now_and_when_they_come_and_others_stay(queue, store):
    kept = put(queue, None) + put(queue, 39)
    put(queue, 38, 5000)
    kept += put(queue, 41)
    assert (queue.drop_older(39), asyncio.run(queue.aio.drop_older(-1))) == (5000, 0)
    assert len(put(queue, 0, 3)) == 3
    with queue.take("t", ["x"], at_least=1, timeout=0) as batch:
        assert (batch.rows, batch.versions) == (kept, [None, 39, 41])
    stats = queue.stats()
    names = "rows", "bytes", "min_version", "max_version", "dropped", "dropped_stale"
    assert [stats[name] for name in names] == [0, 0, 39, 41, 0, 5003]
    assert [stats["tasks"]["t"][name] for name in ("taken", "taken_age", "last_age")] == [3, 2, 2]


def test_a_group_goes_whole_with_the_rows_that_it_has_yet_to_get(make):
    queue = make(group_size=3)
    put(queue, 1, groups=["mixed", "slow"])
    put(queue, 5, groups=["mixed", "mixed", "fresh", "fresh", "late"])
    assert queue.drop_older(3) == 4
    put(queue, 1, groups=["late"])
    put(queue, 5, groups=["slow", "slow", "late", "fresh", "slow", "slow", "slow"])
    batch = take(queue, 6, groups=True)
    assert (batch.groups, batch.versions) == (["fresh"] * 3 + ["slow"] * 3, [5] * 6)
    assert (queue.stats()["rows"], queue.stats()["dropped_stale"]) == (6, 9)


@pytest.mark.parametrize("end", ["ack", "release"])
def test_rows_in_flight_stay_until_settled_but_no_other_task_gets_them(make, end):
    queue = make(["reward", "update"], group_size=2)
    rows = put(queue, 1, groups=[0, 0])
    batch = take(queue, 1, task="reward")
    assert (queue.drop_older(2), queue.get(rows, ["x"])) == (0, {"x": [0, 1]})
    with pytest.raises(Timeout):
        take(queue, 1, task="update")
    getattr(batch, end)()
    assert (queue.stats()["rows"], queue.stats()["dropped_stale"]) == (0, 2)


def test_a_write_of_fields_gives_its_rows_their_version(make, store):
    queue = make(["rollout", "update"])
    old, again = put(queue, None) + put(queue, 1)
    queue.finish()
    with take(queue, 2, task="rollout"):
        queue.drop_older(2)
        queue.put({"y": ["old"]}, rows=[old], version=1)
        update = waiting_take(Queue(store, queue.name), "update", ["y"])
        queue.put({"y": ["anew"]}, rows=[again], version=2)
        with update.result(30) as batch:
            assert (batch["y"], batch.versions) == (["anew"], [2])
    with pytest.raises(Finished):
        take(queue, 1, task="update")


def test_a_step_that_one_rank_has_begun_reaches_the_other(queue, store):
    rows = put(queue, 1, 4)
    first = take(queue, 1, dp_size=2)
    assert queue.drop_older(2) == 2
    second = take(Queue(store, queue.name), 1, dp_size=2, dp_rank=1)
    assert first.rows + second.rows == rows[:2]


def test_dropping_lets_a_put_in(make):
    queue = make(max_bytes=3000)
    queue.put({"x": [bytes(2000)]}, version=1)
    waiting = in_background(queue.put, {"x": [bytes(2000)]}, version=2, timeout=60)
    eventually(lambda: queue.stats()["waiting_puts"] == 1)
    queue.drop_older(2)
    assert (len(waiting.result(30)), depth_and_in_flight(queue)) == (1, (1, 0))


@pytest.mark.parametrize("version", ["1", 1.5, True, [1], 1 << 63])
def test_a_version_is_an_integer(queue, version):
    for call in (queue.drop_older, lambda version: put(queue, version)):
        with pytest.raises((TypeError, ValueError), match="version must be"):
            call(version)
    assert queue.stats()["rows"] == 0
