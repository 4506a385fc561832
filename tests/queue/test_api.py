import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorferry import Aborted, Corrupt, Finished, Missing, Queue, Sampler, Timeout
from tests.queue.workers import depth_and_in_flight, take, waiting_take
from tests.support import eventually


def packs(store, queue):
    return store.keys(f".queue/{queue._opened.handle.uid}/")


def test_each_task_gets_each_row_once_its_fields_are_there(make, store):
    queue = make(["reward", "update"])
    rows = queue.put({"answer": ["a", "bb", "ccc"]})
    with pytest.raises(Timeout, match="reward"):
        take(queue, 1, ["answer", "reward"], "update")
    with take(queue, 3, ["answer"], "reward") as batch:
        assert (batch.rows, batch.groups, len(batch)) == (rows, [None] * 3, 3)
        assert queue.put({"reward": [2.0, 3.0]}, rows=rows[1:]) == rows[1:]
    with take(queue, 2, ["answer", "reward"], "update") as batch:
        assert dict(batch) == {"answer": ["bb", "ccc"], "reward": [2.0, 3.0]}
    assert (queue.stats()["rows"], depth_and_in_flight(queue, "update")) == (1, (1, 0))
    take(queue, 1, [], "update").ack()
    assert (queue.stats()["bytes"], packs(store, queue)) == (0, [])
    assert queue.put({"answer": ["d"]})[0] > max(rows)


def test_rows_return_first_after_an_exception_a_release_or_a_close(queue, store):
    rows = queue.put({"x": [0, 1, 2, 3]})
    with pytest.raises(ZeroDivisionError), take(queue, 2):
        raise ZeroDivisionError
    with take(queue, 2) as batch:
        batch.release()
    with pytest.raises(Aborted, match="released"):
        batch.ack()
    with Queue(store, queue.name) as other:
        assert take(other, 2).rows == rows[:2]
        assert depth_and_in_flight(queue) == (2, 2)
    with pytest.raises(ValueError, match="closed"):
        other.stats()
    with take(queue, 4) as batch:
        batch.ack()
    assert (batch.rows, depth_and_in_flight(queue)) == (rows, (0, 0))


def test_a_field_written_again_replaces_the_first(queue, store):
    rows = queue.put({"x": [np.zeros(9), np.zeros(5)]})
    batch = take(queue, 2)
    queue.put({"x": ["new", "newer"]}, rows=rows[::-1])
    batch.release()
    assert (take(queue, 2)["x"], len(packs(store, queue))) == (["newer", "new"], 1)
    assert not batch["x"][0].any()


def test_a_row_that_keeps_failing_is_set_aside_with_its_group_for_all_tasks(make):
    queue = make(["t", "later"], group_size=2, max_tries=3)
    rows = queue.put({"x": list("abcd")}, groups=["g", "h", "h", "g"])
    for _ in range(3):
        assert queue.failed() == []
        take(queue, 4).release(failed=rows[:1])
    assert queue.get(queue.failed(), ["x"]) == {"x": ["a", "d"]}
    queue.finish()
    for task in ("t", "later"):
        with pytest.warns(RuntimeWarning, match="2 rows .* max_tries=3 in task 't'") as caught:
            assert [batch["x"] for batch in queue.batches(task, ["x"], timeout=0)] == [["b", "c"]]
        assert [warning.filename for warning in caught] == [__file__]
    queue.retry(rows[:1])
    take(queue, 2).release()
    assert (queue.failed(), take(queue, 2)["x"]) == ([], ["a", "d"])


def test_an_async_loop_warns_of_rows_that_were_set_aside(make):
    async def consume():
        return [batch["x"] async for batch in queue.aio.batches("t", ["x"], timeout=30)]

    queue = make(max_tries=1)
    queue.put({"x": [0, 1]})
    queue.finish()
    take(queue, 1).release()
    with pytest.warns(RuntimeWarning, match=f"'{queue.name}'.* 1 row was set aside"):
        assert asyncio.run(consume()) == [[1]]


def test_five_tries_are_the_default(queue):
    rows = queue.put({"x": [1]})
    for _ in range(5):
        take(queue, 1).release()
    assert queue.failed() == rows


def test_rows_are_read_and_dropped_by_id(queue, store):
    rows = queue.put({"x": [0, 1, 2]})
    batch = take(queue, 2)
    assert queue.get(np.array(rows)[[2, 0, 2]], ["x"]) == {"x": [2, 0, 2]}
    with pytest.raises(Missing, match="no field 'y'"):
        queue.get(rows, ["y"])
    queue.drop(rows[1:])
    queue.put({"y": [5, 6, 7]}, rows=rows)
    with pytest.raises(Missing, match=f"no row {rows[1]}"):
        queue.get(rows, ["x"])
    batch.release()
    with take(queue, 1, ["x", "y"]) as batch:
        assert dict(batch) == {"x": [0], "y": [5]}
    queue.put({"y": [5, 6, 7]}, rows=rows)
    assert packs(store, queue) == []


def test_finishing_gives_a_short_batch_once_its_fields_have_come(queue):
    rows = queue.put({"x": list(range(5))})
    queue.put({"y": list(range(4))}, rows=rows[:4])
    queue.finish()
    with pytest.raises(Finished):
        queue.put({"x": [5]})
    take(queue, 3, ["y"]).ack()
    last = waiting_take(queue, "t", ["y"], size=3)
    queue.put({"y": [4]}, rows=rows[4:])
    assert last.result(30)["y"] == [3, 4]
    with pytest.raises(Finished):
        take(queue, 3)


def test_the_end_waits_for_rows_that_another_consumer_may_return(queue, store):
    rows, other = queue.put({"x": [0]}), Queue(store, queue.name)
    queue.finish()
    held, waiting = take(other, 1), waiting_take(queue, "t", ["x"])
    held.release()
    assert waiting.result(30).rows == rows
    ending = waiting_take(other, "t", ["x"])
    waiting.result().ack()
    assert isinstance(ending.exception(30), Finished)


def test_batches_acknowledges_on_the_next_request_and_releases_on_leaving(queue):
    queue.put({"x": list(range(5))})
    queue.finish()
    for batch in queue.batches("t", ["x"], size=2, timeout=0):
        if batch["x"] == [2, 3]:
            assert (queue.stats()["rows"], depth_and_in_flight(queue)) == (3, (1, 2))
            break
    batches = queue.batches("t", ["x"], size=2, timeout=0)
    assert next(batches)["x"] == [2, 3]
    batches.close()
    kept = list(queue.batches("t", ["x"], size=2, ack=False, timeout=0))
    assert ([batch["x"] for batch in kept], depth_and_in_flight(queue)) == ([[2, 3], [4]], (0, 3))


def test_a_waiting_consumer_holds_up_nobody_and_hears_of_rows_a_close_or_a_deletion(queue, store):
    waiting = waiting_take(queue, "t", ["x"], size=2)
    queue.put({"x": [0]})
    store.set("key", 1)
    assert (store.pop("key"), waiting.done()) == (1, False)
    queue.put({"x": [1, 2]})
    assert waiting.result(30)["x"] == [0, 1]
    with Queue(store, queue.name) as other:
        closed = waiting_take(other, "t", ["y"])
    assert isinstance(closed.exception(30), Aborted)
    deleted = waiting_take(queue, "t", ["y"])
    queue.delete()
    assert isinstance(deleted.exception(30), Missing)
    waiting.result().ack()
    assert Queue(store, queue.name, tasks=["t"]).stats()["rows"] == len(packs(store, queue)) == 0
    with pytest.raises(Missing, match="deleted"):
        queue.put({"x": [0]})


@pytest.mark.parametrize("transport", ["shm"])
def test_bad_input_is_refused_whole(make, store):
    queue = make(group_size=2)
    rows = queue.put({"x": [0, 1]}, groups=[0, 0])
    before = packs(store, queue)
    for kind, match, columns, options in [
        (ValueError, "'y' has 1, but column 'z' has 2", {"y": [0], "z": [0, 1]}, {}),
        (ValueError, "rows has 2", {"y": [0]}, {"rows": rows}),
        (ValueError, "never issued the row id 99", {"y": [0, 1]}, {"rows": [rows[0], 99]}),
        (ValueError, "never issued the row id -1", {"y": [0, 1]}, {"rows": [rows[0], -1]}),
        (ValueError, "64 bits", {"y": [0]}, {"rows": [1 << 70]}),
        (ValueError, "more than once", {"y": [0, 1]}, {"rows": rows[:1] * 2}),
        (TypeError, "float", {"y": [0]}, {"rows": [0.0]}),
        (ValueError, "need `groups`", {"y": [0]}, {}),
        (ValueError, "groups has 2", {"y": [0]}, {"groups": [1, 1]}),
        (TypeError, "NoneType", {"y": [0]}, {"groups": [None]}),
        (ValueError, "cannot go with rows", {"y": [0, 1]}, {"groups": [1, 1], "rows": rows}),
        (TypeError, "not a single str", {"y": "ab"}, {"rows": rows}),
        (TypeError, "'z', entry 1.*set", {"y": [0, 1], "z": [0, {1}]}, {"rows": rows}),
        (ValueError, "no columns", {}, {}),
        (ValueError, "128 bytes", {"é" * 65: [0, 1]}, {"rows": rows}),
        (ValueError, "at most 131,072 rows", {"y": range(1 << 40)}, {}),
        (ValueError, "distinct fields", {f"{n}": [0, 1] for n in range(1024)}, {"rows": rows}),
    ]:
        with pytest.raises(kind, match=match):
            queue.put(columns, **options)
    for kind, match, call in [
        (ValueError, "no task 'u'", lambda: queue.take("u", ["x"])),
        (ValueError, "no task 'u'", lambda: queue.batches("u", ["x"])),
        (TypeError, "single str", lambda: queue.take("t", "x")),
        (ValueError, "size", lambda: queue.take("t", ["x"], size=0)),
        (ValueError, "multiple", lambda: take(queue, 3, groups=True)),
        (ValueError, "at most", lambda: take(queue, 1 << 17, dp_size=2)),
        (ValueError, "needs a queue with a group_size", lambda: take(make(), 2, groups=True)),
        (ValueError, "dp_rank", lambda: Sampler(dp_size=2, dp_rank=2)),
        (ValueError, "never issued", lambda: queue.drop([rows[0], 99])),
        (ValueError, "tasks=", lambda: Queue(store, queue.name, tasks=["t", "u"])),
        (ValueError, "group_size=2", lambda: Queue(store, queue.name, group_size=4)),
        (ValueError, "at least one", lambda: Queue(store, "none", tasks=[])),
        (Missing, "no queue", lambda: Queue(store, "none")),
    ]:
        with pytest.raises(kind, match=match):
            call()
    assert (packs(store, queue), depth_and_in_flight(queue)) == (before, (2, 0))


def test_a_later_opener_may_give_the_options_that_the_first_left_out(queue, store):
    Queue(store, queue.name, tasks=["t"], group_size=2, max_tries=1)
    assert queue.put({"x": []}, groups=[]) == []
    rows = pickle.loads(pickle.dumps(queue)).put({"x": [0, 1]}, groups=np.array([7, 7]))
    with take(queue, 2, groups=True) as batch:
        batch.release()
    assert (batch.groups, queue.failed()) == ([7, 7], rows)


def test_rows_whose_values_were_deleted_are_set_aside_and_the_rest_go_on(make, store):
    queue = make(max_tries=1)
    rows = queue.put({"x": [0]})
    store.delete(*packs(store, queue))
    queue.put({"x": [1]})
    for call in (lambda: queue.get(rows, ["x"]), lambda: take(queue, 2)):
        with pytest.raises(Corrupt, match="cannot be read"):
            call()
    assert (queue.failed(), take(queue, 1)["x"]) == (rows, [1])


def test_threads_share_a_queue_and_each_row_goes_out_once(queue):
    def consume():
        return [x for batch in queue.batches("t", ["x"], size=7, timeout=60) for x in batch["x"]]

    with ThreadPoolExecutor(8) as pool:
        consumers = [pool.submit(consume) for _ in range(4)]
        try:
            list(pool.map(lambda n: queue.put({"x": range(n, n + 10)}), range(0, 1000, 10)))
        finally:
            queue.finish()
        assert sorted(x for each in consumers for x in each.result(60)) == list(range(1000))


def test_a_thousand_coroutines_wait_without_threads(queue):
    async def consume():
        async with await queue.aio.take("t", ["x"], size=1, timeout=90) as batch:
            return batch["x"][0]

    async def main():
        threads = threading.active_count()
        consumers = asyncio.gather(*(consume() for _ in range(1000)))
        while (await queue.aio.stats())["tasks"]["t"]["waiting_takes"] < 1000:
            await asyncio.sleep(0.01)
        assert threading.active_count() <= threads + 32  # The loop's own pool, for connecting.
        await queue.aio.put({"x": range(1000)})
        return await consumers

    assert sorted(asyncio.run(asyncio.wait_for(main(), 100))) == list(range(1000))
    assert queue.stats()["rows"] == 0


def test_a_cancelled_take_takes_no_rows_and_counts_no_try(make):
    queue = make(max_tries=1)
    queue.put({"x": [0, 1, 2]})

    async def main():
        await queue.aio.take("t", ["x"], size=1)
        taking = asyncio.ensure_future(queue.aio.take("t", ["x"], size=2))
        await asyncio.sleep(0)
        eventually(
            lambda: depth_and_in_flight(queue) == (0, 3), 30
        )  # The loop has yet to read the answer.
        taking.cancel()
        await asyncio.wait([taking])
        await queue.aio.finish()
        return [batch["x"] async for batch in queue.aio.batches("t", ["x"], timeout=30)]

    assert asyncio.run(main()) == [[1, 2]]
    assert (queue.failed(), depth_and_in_flight(queue)) == ([], (0, 1))
