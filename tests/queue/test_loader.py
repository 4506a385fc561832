import gc

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tensorferry import Queue, Sampler
from tests.queue.workers import depth_and_in_flight, take
from tests.support import eventually

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def loader(queue, workers, sampler=None, **options):
    dataset = queue.batches("t", ["n", "x"], size=3, timeout=60, sampler=sampler)
    assert isinstance(dataset, IterableDataset)
    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


def put(queue, count):
    queue.put({"n": range(count), "x": [torch.arange(n) for n in range(count)]})
    queue.finish()


def test_without_workers_the_loop_acknowledges(queue):
    put(queue, 4)
    assert [batch["n"] for batch in loader(queue, 0)] == [[0, 1, 2], [3]]
    assert queue.stats()["rows"] == 0


@pytest.mark.parametrize(
    ("transport", "start"), [("shm", "fork"), ("tcp", "fork"), ("shm", "spawn")]
)
def test_only_the_trainer_acknowledges(queue, start):
    put(queue, 20)
    batches = list(loader(queue, 2, multiprocessing_context=start))
    assert [n for batch in batches for n in batch["n"]] == list(range(20))
    assert batches[-1]["x"][-1].tolist() == list(range(19))
    assert depth_and_in_flight(queue) == (0, 20)  # Although the workers have gone.
    for batch in batches:
        batch.ack()
    assert queue.stats()["rows"] == 0


@pytest.mark.parametrize("transport", ["shm"])
@pytest.mark.parametrize("persistent", [False, True])
def test_prefetched_rows_return_when_a_loop_is_left_and_count_no_try(make, persistent):
    queue = make(max_tries=1)
    put(queue, 60)
    batches, seen = loader(queue, 2, persistent_workers=persistent), []
    for _ in range(2):
        for batch in batches:
            with batch:
                seen += batch["n"]
            break
    del batches
    gc.collect()
    eventually(lambda: depth_and_in_flight(queue) == (54, 0), 30)
    rest = queue.take("t", ["n"], timeout=0)["n"]
    assert sorted(seen + rest) == list(range(60))


@pytest.mark.parametrize("transport", ["shm"])
def test_ranks_and_replicas_with_workers_agree_on_each_step(queue, store):
    put(queue, 24)
    loaders = [
        loader(Queue(store, queue.name), 2, Sampler(dp_size=2, dp_rank=rank, replicas=2))
        for rank in (0, 0, 1, 1)
    ]
    for step, batches in enumerate(zip(*loaders, strict=True)):
        assert [batch["n"][0] - 6 * step for batch in batches] == [0, 0, 3, 3]
        for batch in batches:
            batch.ack()
    assert queue.stats()["rows"] == 0


@pytest.mark.parametrize("transport", ["shm"])
@pytest.mark.filterwarnings("error:.*set aside")  # Which is how a worker's warning gets here.
def test_one_of_a_loaders_workers_warns_of_rows_that_were_set_aside(make):
    queue = make(max_tries=1)
    put(queue, 2)
    take(queue, 2).release()
    batches = iter(loader(queue, 2))
    with pytest.raises(RuntimeWarning, match=r"2 rows were set aside .* max_tries=1"):
        next(batches)
    assert list(batches) == []


def acknowledge(batch):
    batch.ack()


@pytest.mark.parametrize("transport", ["shm"])
def test_a_worker_that_acknowledges_and_a_trainer_that_forgets_are_told(queue):
    put(queue, 1)
    batches = iter(loader(queue, 1, collate_fn=acknowledge))
    with pytest.raises(ValueError, match="cannot acknowledge"):
        next(batches)
    assert list(batches) == []
    eventually(lambda: depth_and_in_flight(queue) == (1, 0), 30)
    with pytest.warns(RuntimeWarning, match="batch.ack"):
        assert list(map(len, loader(queue, 1))) == [1]
    assert depth_and_in_flight(queue) == (0, 1)
