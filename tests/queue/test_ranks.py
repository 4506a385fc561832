"""Data-parallel ranks that die and restart, through a real node."""

import pytest
from torch.utils.data import DataLoader

from tensorferry import Finished, Queue, Sampler
from tests.queue.workers import Worker, depth_and_in_flight, in_background, take, waiting_take
from tests.support import eventually

pytestmark = [
    pytest.mark.parametrize("transport", ["shm"]),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


@pytest.fixture
def rank(queue, store, closing):
    """Opens the queue anew, as a rank that starts does."""
    return lambda: closing(Queue(store, queue.name))


def fill(queue, count):
    queue.put({"x": range(count)})
    queue.finish()


def batches(queue, rank, timeout=0):
    sampler = Sampler(dp_size=2, dp_rank=rank)
    return queue.batches("t", ["x"], size=1, timeout=timeout, sampler=sampler)


def drain(queue, rank, timeout=0):
    return [x for batch in batches(queue, rank, timeout) for x in batch["x"]]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_step_that_a_killed_rank_had_acknowledged_alone_goes_to_both_again(
    queue, store, rank, spawn, order
):
    fill(queue, 4)
    worker = spawn(Worker, store.address, queue.name)
    worker.call("hold", "t", ["x"], 1, dp_size=2)
    worker.call("ack")
    worker.call("hold", "t", ["x"], 1, dp_size=2)  # Its return shows that the node saw the kill.
    worker.process.kill()
    eventually(lambda: depth_and_in_flight(queue) == (2, 2), 30)
    got = {}
    for number in order:
        with rank() as restarted:
            got[number] = drain(restarted, number)
    assert got == {0: [0, 2], 1: [1, 3]}
    assert (queue.stats()["rows"], queue.stats()["bytes"]) == (0, 0)


@pytest.mark.parametrize("has_taken_it", [False, True])
def test_a_rank_waits_at_the_end_for_one_that_dies_in_the_last_step(
    queue, store, rank, spawn, has_taken_it
):
    fill(queue, 2)
    worker = spawn(Worker, store.address, queue.name)
    if has_taken_it:
        worker.call("hold", "t", ["x"], 1, dp_size=2, dp_rank=1)
    survivor = in_background(drain, rank(), 0, 60)
    eventually(lambda: queue.stats()["tasks"]["t"]["waiting_takes"], 30)
    if not has_taken_it:
        worker.call("hold", "t", ["x"], 1, dp_size=2, dp_rank=1)
    worker.process.kill()
    assert (drain(rank(), 1, 60), survivor.result(30)) == ([1], [0, 0])
    assert queue.stats()["rows"] == 0


@pytest.mark.slow
def test_ranks_may_run_one_after_the_other_with_no_timeout(queue, rank):
    fill(queue, 4)
    for number in range(2):
        with rank() as own:
            assert in_background(drain, own, number, None).result(30) == [number, number + 2]
    assert (queue.stats()["rows"], queue.stats()["bytes"]) == (0, 0)


def test_after_one_rank_has_finished_a_failure_returns_only_its_own_share(queue, rank):
    fill(queue, 2)
    assert drain(rank(), 0) == [0]
    with rank() as failing:
        take(failing, 1, dp_size=2, dp_rank=1)
    assert (drain(rank(), 1), queue.stats()["rows"]) == ([1], 0)


def test_a_share_that_keeps_failing_alone_is_set_aside(make, store):
    queue = make(max_tries=2)
    fill(queue, 2)
    assert drain(queue, 0) == [0]
    for _ in range(2):
        with Queue(store, queue.name) as failing:
            take(failing, 1, dp_size=2, dp_rank=1)
    with pytest.raises(Finished, match="1 row was set aside"):
        take(Queue(store, queue.name), 1, dp_size=2, dp_rank=1)
    assert (queue.failed(), queue.stats()["rows"], depth_and_in_flight(queue)) == ([1], 1, (0, 0))


@pytest.mark.parametrize("layout", [{"dp_size": 3}, {"dp_size": 2, "replicas": 2}], ids=str)
def test_each_failure_is_a_try_while_another_consumer_has_yet_to_come(make, store, layout):
    queue = make(max_tries=3)
    fill(queue, layout["dp_size"])
    take(queue, 1, **layout).ack()
    with pytest.raises(Finished):
        take(queue, 1, **layout)
    for _ in range(3):
        assert queue.failed() == []
        with Queue(store, queue.name) as failing:
            take(failing, 1, dp_rank=1, **layout).release()
    assert queue.failed() == [1]


def test_replicas_that_fail_together_make_one_try(make, store, closing):
    queue, layout = make(max_tries=2), {"dp_size": 2, "replicas": 2}
    fill(queue, 2)
    take(queue, 1, **layout).ack()
    with pytest.raises(Finished):
        take(queue, 1, **layout)
    replicas = [closing(Queue(store, queue.name)) for _ in range(2)]
    for expected in ([], [1]):
        for batch in [take(replica, 1, dp_rank=1, **layout) for replica in replicas]:
            batch.release()
        assert queue.failed() == expected


def test_a_finished_rank_that_asks_again_does_not_undo_a_share_that_was_retaken(queue, rank):
    fill(queue, 3)
    take(queue, 1, dp_size=3).ack()
    with pytest.raises(Finished):
        take(queue, 1, dp_size=3)
    take(second := rank(), 1, dp_size=3, dp_rank=1).release()
    take(second, 1, dp_size=3, dp_rank=1).ack()
    with pytest.raises(Finished):
        take(queue, 1, dp_size=3)
    take(rank(), 1, dp_size=3, dp_rank=2).ack()
    assert queue.stats()["rows"] == 0


def test_a_queue_object_for_each_step_gets_no_step_twice(queue, rank):
    fill(queue, 4)
    for expected in range(4):
        with rank() as own, take(own, 1, dp_size=2, dp_rank=expected % 2) as batch:
            assert batch["x"] == [expected]


def test_a_rank_that_only_reconnects_gets_no_step_twice(queue, rank):
    fill(queue, 6)
    take(queue, 1, dp_size=2).ack()
    take(queue, 1, dp_size=2)
    queue._opened._holder.current.connection.wire.interrupt()
    eventually(lambda: depth_and_in_flight(queue) == (4, 2), 30)
    assert (drain(queue, 0), drain(rank(), 1)) == ([2, 4], [1, 3, 5])
    assert queue.stats()["bytes"] == 0


def test_a_restart_as_one_rank_gets_the_step_that_two_had_begun(queue, rank):
    fill(queue, 2)
    with rank() as old:
        take(old, 1, dp_size=2).ack()
    assert take(queue, 2)["x"] == [0, 1]


def test_the_end_comes_as_soon_as_the_last_rank_acknowledges(queue, rank):
    fill(queue, 2)
    take(queue, 1, dp_size=2).ack()
    waiting = waiting_take(queue, "t", ["x"], size=1, sampler=Sampler(dp_size=2))
    take(rank(), 1, dp_size=2, dp_rank=1).ack()
    assert isinstance(waiting.exception(30), Finished)


def loader(queue, rank):
    return DataLoader(batches(queue, rank, 60), batch_size=None, num_workers=1)


def train(batches):
    seen = []
    for batch in batches:
        with batch:
            seen += batch["x"]
    return seen


def test_what_one_ranks_loader_fetched_ahead_goes_to_no_other_rank_twice(queue, rank):
    queue.put({"x": range(6)})
    stopped = iter(loader(rank(), 1))
    next(stopped).ack()
    eventually(lambda: depth_and_in_flight(queue) == (0, 6), 30)
    ahead = [take(queue, 1, dp_size=2) for _ in range(3)]
    del stopped
    queue.finish()
    for batch in ahead:
        batch.ack()
    assert (train(loader(rank(), 1)), drain(queue, 0), queue.stats()["rows"]) == ([3, 5], [], 0)


def test_a_step_released_after_a_loader_has_ended_is_for_every_ranks_next_loop(queue, rank):
    fill(queue, 8)
    loaders = [loader(rank(), number) for number in range(2)]
    assert train(loaders[0]) == [0, 2, 4, 6]
    second = iter(loaders[1])
    next(second).release()
    assert train(second) == [3, 5, 7]
    assert ([train(each) for each in loaders], queue.stats()["rows"]) == ([[0], [1]], 0)
