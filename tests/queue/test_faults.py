import random
import time
from collections import Counter

import numpy as np
import pytest

from tensorferry import Aborted, Queue, Store
from tensorferry.queue import protocol
from tensorferry.store.client import run_on
from tests.queue.workers import Crew, Worker, depth_and_in_flight, take
from tests.support import eventually


def test_a_killed_consumers_rows_are_delivered_again(queue, store, spawn, transport):
    rows = queue.put({"x": [np.ones(9), np.ones(3)]})
    worker = spawn(Worker, store.address, queue.name, transport)
    assert worker.call("hold", "t", ["x"], 1, dp_size=2, dp_rank=1) == rows[1:]
    take(queue, 1, dp_size=2).ack()
    worker.process.kill()
    assert queue.take("t", ["x"], size=2, timeout=30).rows == rows


def test_a_forked_child_leaves_its_parents_batch_alone(queue, store, spawn, transport):
    queue.put({"x": ["parent"]})
    worker = spawn(Worker, store.address, queue.name, transport)
    worker.call("hold", "t", ["x"], 1)
    worker.call("fork_and_exit")
    assert depth_and_in_flight(queue) == (1, 1)
    worker.call("ack")
    assert (take(queue, 1)["x"], queue.stats()["rows"]) == (["child"], 1)


def test_closing_the_store_returns_rows_although_their_views_live(queue, store, transport):
    queue.put({"x": [np.ones(9)]})
    with Store(store.address, transport=transport) as other:
        batch = take(Queue(other, queue.name), 1)
    assert queue.take("t", ["x"], size=1, timeout=30).rows == batch.rows
    assert batch["x"][0].sum() == 9


def test_an_ack_after_the_hold_was_lost_fails_and_the_queue_works_on(queue):
    queue.put({"x": [0]})
    stale = take(queue, 1)
    queue._opened._holder.current.connection.wire.interrupt()
    batch = queue.take("t", ["x"], size=1, timeout=30)
    with pytest.raises(Aborted, match="delivered again"):
        stale.ack()
    assert (batch.rows, depth_and_in_flight(queue)) == (stale.rows, (0, 1))


def test_a_put_that_is_cut_off_leaves_nothing(make, store, transport):
    queue = make(max_bytes=1000)
    name, uid, _ = queue._opened.handle

    def admit(_):
        return (yield protocol.Admit(1 << 60, name, uid, 1, 1000, 1, False, 0)).numbers[0]

    with Store(store.address, transport=transport) as other:
        other.set(key := protocol.pack_key(uid, run_on(other, admit)), "half of a put")
    eventually(lambda: key not in store, 30)
    assert len(queue.put({"x": [0]}, timeout=0)) == queue.stats()["rows"] == 1


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kills", [9, pytest.param(90, marks=pytest.mark.slow)])
def test_every_row_is_accounted_for_after_random_kills(embedded, spawn, tmp_path, kills):
    store, chance, log = embedded(capacity="16MiB"), random.Random(6), tmp_path / "log"
    queue = Queue(
        store, "q", tasks=["reward", "update"], group_size=4, max_bytes="1MiB", max_tries=1000
    )

    def start(job, number):
        worker = spawn(Crew, store.address, "q", chance.choice(["shm", "tcp"]), log)
        worker.start(job, *([number * 40_000] if job == "produce" else []))
        return worker

    jobs = ["produce", "reward", "update", "update"]
    crew = [start(job, 0) for job in jobs]
    eventually(lambda: "trained" in log.read_text(), 60)
    victims = [chance.choice([n % 3, n % 4]) for n in range(kills)]
    for number, victim in enumerate(victims, 1):
        time.sleep(chance.random() / 20)
        crew[victim].close()
        crew[victim] = start(jobs[victim], number)
    crew[0].close()
    queue.finish()
    assert [worker.result(120) for worker in crew[1:]] == [None] * 3

    notes = {what: Counter() for what in ("offered", "put", "trained", "wrong")}
    for what, number in (line.split() for line in log.read_text().splitlines()):
        notes[what][int(number)] += 1
    trained = notes["trained"]
    assert notes["put"].keys() <= trained.keys() <= notes["offered"].keys()
    assert (notes["wrong"], len(trained) % 4) == ({}, 0)
    assert trained.total() - len(trained) <= 8 * sum(victim >= 2 for victim in victims)
    assert (queue.stats()["rows"], queue.stats()["bytes"]) == (0, 0)
    eventually(lambda: store.keys(".queue/") == [], 30)
