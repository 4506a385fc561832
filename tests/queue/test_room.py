"""Back-pressure."""

import concurrent.futures

import numpy as np
import pytest

from tensorferry import Finished, Queue, Sampler, StoreFull, Timeout
from tests.queue.workers import in_background, take
from tests.support import eventually

BLOCK = np.ones(100_000, "u1")


def fill(queue):
    rows = []
    for _ in range(1000):
        try:
            rows += queue.put({"x": [BLOCK]}, timeout=0)
        except Timeout:
            return rows
    pytest.fail("no put had to wait")


def waiting_put(queue):
    future = in_background(queue.put, {"x": [BLOCK]}, timeout=60)
    eventually(lambda: queue.stats()["waiting_puts"], 30)
    return future


def test_only_new_rows_wait_and_an_ack_or_the_finish_ends_the_wait(make):
    queue = make(max_bytes="450KB")
    rows = fill(queue)
    waiting = waiting_put(queue)
    queue.put({"y": [BLOCK] * 4}, rows=rows, timeout=0)
    batch = take(queue, 4, ["y"])
    assert not waiting.done()
    batch.ack()
    assert len(waiting.result(30) + fill(queue)) == 4
    waiting = waiting_put(queue)
    queue.finish()
    assert isinstance(waiting.exception(30), Finished)


def test_a_put_that_can_never_fit_is_refused_at_once(make, embedded):
    with pytest.raises(StoreFull, match="max_bytes=1,000"):
        make(max_bytes=1000).put({"x": [BLOCK]})
    with pytest.raises(StoreFull, match="capacity"):
        Queue(embedded(capacity="64KiB"), "q", tasks=["t"]).put({"x": [BLOCK]})


def test_a_store_full_of_prompts_has_room_for_responses(embedded):
    store = embedded(capacity="8MiB")
    store.set("weights", np.ones(4 << 20, "u1"))
    store.set("evictable", np.ones(3 << 20, "u1"), cache=True)
    queue = Queue(store, "q", tasks=["t"])
    rows = fill(queue)
    assert len(rows) == 20
    queue.put({"y": [BLOCK] * 20}, rows=rows, timeout=0)
    with pytest.raises(StoreFull):
        queue.put({"z": [BLOCK] * 20}, rows=rows, timeout=0.05)
    waiting = waiting_put(queue)
    queue.drop(rows[:5])
    assert not waiting.done()
    store.delete("weights")
    assert waiting.result(30)


def test_a_field_waits_for_a_full_store_to_drain(embedded):
    store = embedded(capacity="1MiB")
    queue = Queue(store, "q", tasks=["t"])
    rows = queue.put({"x": [0]})
    store.set("large", np.ones(1_000_000, "u1"))
    view = store.pop("large")
    writing = in_background(queue.put, {"y": [BLOCK]}, rows=rows, timeout=60)
    with pytest.raises(concurrent.futures.TimeoutError):
        writing.result(0.1)
    del view
    assert writing.result(30) == rows


def test_batches_and_groups_larger_than_the_limit_still_form(make):
    queue = make(["reward", "update"], group_size=3, max_bytes="250KB")

    def produce():
        for number in range(36):
            queue.put({"x": [BLOCK]}, groups=[number % 4], timeout=60)
        queue.finish()

    def reward():
        for batch in queue.batches("reward", ["x"], size=5, timeout=60):
            queue.put({"y": batch.rows}, rows=batch.rows)

    helpers = [in_background(produce), in_background(reward)]
    batches = queue.batches("update", ["y"], size=6, timeout=60, sampler=Sampler(groups=True))
    assert [len(batch) for batch in batches] == [6] * 6
    assert [helper.result(30) for helper in helpers] == [None, None]


def test_a_quick_task_or_rank_does_not_lift_the_limit_for_a_slow_one(make):
    queue = make(["t", "slow"], max_bytes="450KB")
    take(queue, len(fill(queue)) // 2, dp_size=2).ack()
    in_background(queue.take, "t", ["x"], size=2, timeout=60, sampler=Sampler(dp_size=2))
    eventually(lambda: queue.stats()["tasks"]["t"]["waiting_takes"], 30)
    assert fill(queue) == []
    take(queue, 4, task="slow").ack()
    assert fill(queue) == []


def test_rows_that_are_set_aside_do_not_stop_the_rest(make):
    queue = make(max_bytes="250KB", max_tries=1)
    take(queue, len(fill(queue))).release()
    waiting = waiting_put(queue)
    assert queue.take("t", ["x"], size=1, timeout=30).rows == waiting.result(30)
