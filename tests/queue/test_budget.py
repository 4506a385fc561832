"""Batches of what is ready, batches of a total length, and padding along any axis."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import Finished, Queue, Sampler, Timeout
from tensorferry.node.queues.dispatch import Dispatcher
from tensorferry.node.queues.ledger import Ledger
from tensorferry.queue.protocol import BatchSpec, Column, Requester, Settings
from tests.queue.workers import take, waiting_take
from tests.support import FRAMEWORKS


def put(queue, *lengths, **options):
    return queue.put({"x": [np.ones(length) for length in lengths]}, **options)


def lengths_taken(queue, budget, size=64, **sampling):
    with take(queue, size, balance_by="x", budget=budget, **sampling) as batch:
        return list(map(len, batch["x"]))


def test_at_least_waits_for_that_many_and_takes_up_to_the_size(queue):
    rows = put(queue, 1)
    waiting = waiting_take(queue, "t", ["x"], size=4, at_least=2)
    rows += put(queue, *[1] * 6)
    assert waiting.result(30).rows == rows[:4]
    assert next(queue.batches("t", ["x"], size=4, at_least=2, timeout=0)).rows == rows[4:]


def test_at_least_holds_for_each_rank_and_in_whole_groups(make, store):
    queue = make(group_size=2)

    def step():
        ranks = [Sampler(groups=True, dp_size=2, dp_rank=rank) for rank in range(2)]
        return [
            Queue(store, queue.name).take("t", ["x"], at_least=3, timeout=0, sampler=sampler)
            for sampler in ranks
        ]

    put(queue, *[1] * 7, groups=[0, 0, 1, 1, 2, 2, 3])
    with pytest.raises(Timeout):
        step()
    put(queue, 1, 1, 1, groups=[3, 4, 4])
    assert [batch.groups for batch in step()] == [[0, 0, 1, 1, 2, 2], [3, 3, 4, 4]]


def test_a_batch_comes_once_its_budget_or_its_size_is_full(queue):
    put(queue, 4, 5)
    with pytest.raises(Timeout):
        lengths_taken(queue, 10)
    put(queue, 1, 3, 2, 1, 9, 2)
    assert [lengths_taken(queue, 10), lengths_taken(queue, 10, size=2)] == [[4, 5, 1], [3, 2]]
    assert lengths_taken(queue, 10) == [1, 9]
    sampler = Sampler(balance_by="x", budget=10)
    assert len(queue.take("t", ["x"], at_least=1, timeout=0, sampler=sampler)) == 1


def test_drop_last_waits_for_lengths_that_may_fill_the_budget(queue):
    rows = queue.put({"prompt": range(3)})
    queue.finish()
    with pytest.raises(Timeout):
        lengths_taken(queue, 10, drop_last=True)
    put(queue, 6, 3, 6, rows=rows)
    assert lengths_taken(queue, 10, drop_last=True) == [6, 3]
    with pytest.raises(Finished):
        lengths_taken(queue, 10, drop_last=True)


def test_a_row_over_the_budget_is_named_and_in_the_end_set_aside(make):
    queue = make(max_tries=2)
    _, long, _ = put(queue, 3, 11, 4)
    queue.finish()
    assert lengths_taken(queue, 10) == [3]
    for outcome in ("after 2 tries", "now set aside"):
        with pytest.raises(
            ValueError, match=f"Row {long} has a length of 11 in 'x'.* 10.*{outcome}"
        ):
            lengths_taken(queue, 10)
    assert (lengths_taken(queue, 10), queue.failed()) == ([4], [long])
    queue.retry([long])
    assert lengths_taken(queue, 11) == [11]


def test_a_group_over_the_budget_is_named(make):
    queue = make(group_size=2)
    rows = put(queue, 6, 6, groups=["g", "g"])
    with pytest.raises(ValueError, match=rf"Group 'g' \(rows \[{rows[0]}, {rows[1]}\]\).* 12 "):
        lengths_taken(queue, 10, groups=True)


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=60),
    st.integers(1, 4),
    st.integers(1, 8),
    st.integers(20, 60),
)
def test_ranks_get_equal_steps_of_full_batches_in_order(lengths, ranks, size, budget):
    ledger = Ledger(Settings(("t",)))
    ledger.add([Column("x", [len(lengths)], [1], lengths)], 0, None, 0)
    ledger.finished, dispatcher = True, Dispatcher(ledger)
    spec, seen = BatchSpec("t", (), size, dp_size=ranks, balance_by="x", budget=budget), []
    with contextlib.suppress(Finished):
        while True:
            step = [dispatcher.take(spec, Requester(rank, rank, rank)) for rank in range(ranks)]
            shares = [delivery.places.rows for delivery in step]
            loads = [sum(lengths[row] for row in share) for share in shares]
            seen += sorted(row for share in shares for row in share)
            assert max(loads) <= budget
            assert max(map(len, shares)) <= size
            if len(seen) < len(lengths):
                assert all(shares)
                assert size in map(len, shares) or sum(loads) > ranks * (
                    budget - lengths[len(seen)]
                )
            for delivery in step:
                dispatcher.ack(delivery)
    assert (seen, ledger.rows) == (list(range(len(lengths))), {})


def test_wrong_options_name_themselves(queue):
    for cause, call in [
        ("at_least must be from 1 to 4", lambda: queue.take("t", ["x"], size=4, at_least=5)),
        ("at_least must be from 1", lambda: queue.batches("t", ["x"], at_least=0)),
        ("budget needs balance_by", lambda: Sampler(budget=10)),
        ("budget must be", lambda: Sampler(balance_by="x", budget=0)),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.parametrize("transport", ["shm"])
@pytest.mark.parametrize("framework", FRAMEWORKS[:2])
def test_padding_along_another_axis(queue, framework):
    queue.put({"x": [np.array([[1, 2], [3, 4]]), np.array([[5], [6]])]})
    batch = queue.take("t", ["x"], size=2, timeout=0, framework=framework)
    padded, lengths = batch.pad("x", axis=-1)
    assert (padded.tolist(), lengths.tolist()) == ([[[1, 2], [3, 4]], [[5, 0], [6, 0]]], [2, 1])
    assert batch.pad("x", axis=1, left=True, value=9)[0][1].tolist() == [[9, 5], [9, 6]]
    for axis, cause in (0, "first axis"), (2, "axis 2"), (-3, "axis -3"):
        with pytest.raises(ValueError, match=cause):
            batch.pad("x", axis=axis)
