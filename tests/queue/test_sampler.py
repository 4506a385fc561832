import numpy as np
import pytest

from tensorferry import Finished, Queue, Sampler, Timeout
from tests.queue.workers import depth_and_in_flight, take, waiting_take

pytestmark = pytest.mark.parametrize("transport", ["shm"])


def test_groups_go_by_id_never_by_position(make):
    queue = make(group_size=4)
    rows = queue.put({"x": range(8)}, groups=[0] * 4 + [1] * 4)
    queue.put({"y": range(4)}, rows=rows[2:6])
    with pytest.raises(Timeout):
        take(queue, 4, ["y"], groups=True)
    queue.put({"y": range(2)}, rows=rows[6:])
    assert take(queue, 4, ["y"], groups=True).rows == rows[4:]


def test_groups_gather_across_puts_and_a_full_one_frees_its_id(make):
    queue = make(group_size=2)
    for number, label in enumerate(["a", "b", 1, "b", "a", "1", "a", "a"]):
        queue.put({"x": [number]}, groups=[label])
    batch = take(queue, 6, groups=True)
    assert (batch["x"], batch.groups) == ([0, 4, 1, 3, 6, 7], list("aabbaa"))


def test_a_group_with_a_gap_takes_a_new_row_or_is_set_aside_at_the_end(make):
    queue = make(["t", "other"], group_size=2)
    rows = queue.put({"x": range(4)}, groups=[0, 0, 1, 1])
    queue.drop(rows[::2])
    queue.put({"x": [4]}, groups=[1])
    queue.finish()
    batches = queue.batches("t", ["x"], timeout=0, sampler=Sampler(groups=True))
    with pytest.warns(RuntimeWarning, match="1 had an incomplete group"):
        assert ([batch["x"] for batch in batches], queue.failed()) == ([[3, 4]], rows[1:2])
    assert take(queue, 3, task="other")["x"] == [1, 3, 4]


@pytest.mark.parametrize(
    ("count", "drop_last", "expected"),
    [
        (7, False, [[[0, 1], [4, 5]], [[2, 3], [6]]]),
        (5, False, [[[0, 1], [4]], [[2, 3], []]]),
        (7, True, [[[0, 1]], [[2, 3]]]),
    ],
)
def test_all_ranks_get_the_same_number_of_steps(queue, count, drop_last, expected):
    queue.put({"x": range(count)})
    queue.finish()
    for rank in range(2):
        sampler = Sampler(dp_size=2, dp_rank=rank, drop_last=drop_last)
        batches = queue.batches("t", ["x"], size=2, timeout=0, sampler=sampler)
        assert [batch["x"] for batch in batches] == expected[rank]
    assert queue.stats()["rows"] == 0


def test_rows_that_an_earlier_task_left_out_do_not_hold_up_a_later_one(store):
    queue = Queue(store, "two tasks", tasks=["reward", "update"])
    rows = queue.put({"x": range(3)})
    queue.finish()
    waiting = waiting_take(queue, "update", ["reward"], size=8)
    for batch in queue.batches("reward", ["x"], size=2, sampler=Sampler(drop_last=True)):
        queue.put({"reward": batch["x"]}, rows=batch.rows)
    assert waiting.result(30)["reward"] == [0, 1]
    assert list(queue.failed()) == [rows[2]]
    waiting.result().ack()
    with pytest.warns(RuntimeWarning, match="1 lacked a field, since another task's drop_last"):
        assert list(queue.batches("update", ["reward"], timeout=0)) == []
    queue.delete()


def test_no_rank_starts_a_step_that_is_not_there_for_all(queue):
    queue.put({"x": range(3)})
    waiting = waiting_take(queue, "t", ["x"], size=2, sampler=Sampler(dp_size=2, dp_rank=1))
    assert depth_and_in_flight(queue) == (3, 0)
    queue.put({"x": [3]})
    assert (waiting.result(30)["x"], take(queue, 2, dp_size=2)["x"]) == ([2, 3], [0, 1])


def test_replicas_get_the_same_rows_however_far_one_runs_ahead(queue, store):
    queue.put({"x": range(4)})
    for rank, expected in enumerate([[[0], [2]], [[1], [3]]]):
        for replica in (Queue(store, queue.name), Queue(store, queue.name)):
            assert queue.stats()["rows"] == 4
            batches = [take(replica, 1, dp_size=2, dp_rank=rank, replicas=2) for _ in range(2)]
            assert [batch["x"] for batch in batches] == expected
            for batch in batches:
                batch.ack()
    assert queue.stats()["rows"] == 0


def test_one_failure_delivers_the_whole_step_again(queue, store):
    queue.put({"x": range(3)})
    queue.finish()
    ranks = [Queue(store, queue.name) for _ in range(3)]
    first, second, third = (take(ranks[r], 1, dp_size=3, dp_rank=r) for r in range(3))
    first.ack()
    again = waiting_take(ranks[0], "t", ["x"], size=1, sampler=Sampler(dp_size=3))
    second.release()
    third.ack()
    batches = [again.result(30), *(take(ranks[r], 1, dp_size=3, dp_rank=r) for r in (1, 2))]
    assert [batch["x"] for batch in batches] == [[0], [1], [2]]
    for batch in batches:
        batch.ack()
    with pytest.raises(Finished):
        take(ranks[0], 1, dp_size=3)


def test_ranks_that_disagree_are_refused_until_the_old_ones_have_gone(queue, store):
    queue.put({"x": range(6)})
    with Queue(store, queue.name) as old:
        take(old, 2, dp_size=2).ack()
        with pytest.raises(ValueError, match="must take alike"):
            take(queue, 2, dp_size=3)
    assert take(queue, 2, dp_size=3)["x"] == [0, 1]


@pytest.mark.parametrize("form", [np.ones, int, lambda length: "a" * length])
def test_whole_groups_are_balanced_by_length(make, form):
    queue, lengths = make(group_size=2), [50, 50, 40, 40, 5, 25, 4, 6]
    queue.put({"x": lengths, "tokens": list(map(form, lengths))}, groups=np.arange(8) // 2)
    ranks = [take(queue, 4, groups=True, dp_size=2, dp_rank=r, balance_by="tokens") for r in (0, 1)]
    assert [(sum(b["x"]), b.groups) for b in ranks] == [(110, [0, 0, 3, 3]), (110, [1, 1, 2, 2])]


def test_a_row_that_was_left_out_is_delivered_if_another_task_then_writes_its_field(make):
    queue = make(["reward", "reference", "update"])
    rows = queue.put({"x": range(2)})
    queue.finish()
    with pytest.raises(Finished):
        take(queue, 8, task="reward", drop_last=True)
    with pytest.raises(Timeout):
        take(queue, 2, ["logprobs"], task="update")
    for batch in queue.batches("reference", ["x"], size=2, timeout=0):
        queue.put({"logprobs": batch["x"]}, rows=batch.rows)
    assert queue.failed() == []
    assert take(queue, 2, ["logprobs"], task="update").rows == rows


def test_a_waiting_take_goes_on_when_another_sets_aside_the_row_that_held_it_up(make):
    queue = make(["reward", "advantage", "update"])
    rewarded = queue.put({"x": [0, 1], "reward": [0, 1]})
    unrewarded = queue.put({"x": [2]})
    first = waiting_take(queue, "advantage", ["reward"], size=8)
    second = waiting_take(queue, "update", ["advantage"], size=8)
    queue.finish()
    with pytest.raises(Finished):
        take(queue, 8, task="reward", drop_last=True)
    with first.result(20) as batch:  # Well before the take's own timeout, which tries again.
        queue.put({"advantage": batch["reward"]}, rows=batch.rows)
    assert (second.result(20).rows, queue.failed()) == (rewarded, unrewarded)
