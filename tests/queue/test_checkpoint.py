"""`queue.save` and `Queue.restore`."""

import asyncio
import os
import pathlib
import random
import resource
import signal
import threading

import msgspec
import numpy as np
import pytest

from tensorferry import Corrupt, Finished, Missing, Queue, Store, StoreFull, Unavailable
from tensorferry.node.queues import saved
from tensorferry.store import archive
from tests.queue.workers import depth_and_in_flight, in_background, payload, row_of, take
from tests.support import eventually

FIXTURE = pathlib.Path(__file__).parent / "fixtures/checkpoint-1.queue"


@pytest.fixture
def other(closing, transport):
    return closing(Store(capacity="32MiB", transport=transport))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.queue"


@pytest.fixture
def midway(monkeypatch):
    """Makes a call once a save has begun, before it has read any row or pack."""

    def set_call(call):
        def add(self, *arguments):
            monkeypatch.undo()
            in_background(call).result(30)  # This thread's connection is in use.
            return self.add(*arguments)

        monkeypatch.setattr(archive.ArchiveWriter, "add", add)

    return set_call


def fill(store, name="train"):
    """Something of each state that a row can be in. The fixtures were made by this."""
    queue = Queue(store, name, tasks=["reward", "update"], group_size=2, max_tries=1)
    queue.put({"x": [payload(n) for n in range(6)]}, groups=[*"aabbcc"], version=5)
    queue.put({"x": [payload(n) for n in range(6, 9)]}, groups=[7, 7, "late"], version=1)
    queue.put({"x": [payload(9)]}, groups=["half"])
    with take(queue, 2, task="reward") as batch:
        queue.put({"reward": [0.5, np.str_("é")]}, rows=batch.rows)
    take(queue, 2, task="reward").release()
    held = take(queue, 4, task="reward")
    assert queue.drop_older(3) == 1
    return queue, held


def check(queue):
    stats = queue.stats()
    names = "rows", "set_aside", "min_version", "max_version", "dropped_stale"
    assert ([stats[name] for name in names], queue.failed()) == ([7, 2, 3, 5, 3], [2, 3])
    assert [depth_and_in_flight(queue, task) for task in ("reward", "update")] == [(3, 0), (5, 0)]
    _, new = queue.put({"x": [0, payload(10)]}, groups=["late", "half"], version=5)
    batch = take(queue, 6, task="update", groups=True)
    assert (batch.rows, batch.groups) == ([0, 1, 4, 5, 9, new], [*"aacc", "half", "half"])
    assert (batch.versions, new > 1 << 36) == ([5, 5, 5, 5, None, 5], True)
    assert all(map(np.array_equal, batch["x"], map(payload, [0, 1, 4, 5, 9, 10])))
    assert queue.get([0, 1], ["reward"]) == {"reward": [0.5, "é"]}
    assert queue.stats()["rows"] == 8


def test_every_state_of_a_row_comes_back_in_another_store(transport, other, path):
    with Store(capacity="32MiB", transport=transport) as first:
        queue, _held = fill(first)
        asyncio.run(queue.aio.save(path))
    check(Queue.restore(other, "another name", path))
    with pytest.raises(ValueError, match="max_tries=1"):
        Queue(other, "another name", max_tries=2)


@pytest.mark.parametrize("transport", ["shm"])
def test_format_1_still_restores(other):
    check(Queue.restore(other, "train", FIXTURE))


def test_ranks_go_on_at_another_size_with_each_row_that_not_all_had_done(queue, store, other, path):
    rows = queue.put({"x": range(13)})
    queue.finish()
    ranks = [Queue(store, queue.name) for _ in range(2)]
    for rank in (0, 1, 0):
        take(ranks[rank], 2, dp_size=2, dp_rank=rank).ack()
    queue.save(path)
    ranks, seen = [Queue.restore(other, "q", path), Queue(other, "q"), Queue(other, "q")], []
    for _ in range(3):
        for rank in range(3):
            with take(ranks[rank], 1, dp_size=3, dp_rank=rank) as batch:
                seen += batch.rows
    assert seen == rows[4:]
    with pytest.raises(Finished):
        take(ranks[0], 1, dp_size=3)


def test_it_holds_the_moment_of_its_start_whatever_follows(queue, store, other, path, midway):
    rows = queue.put({"x": [row_of(n, 0) for n in range(300)]}, version=1)

    def change_everything():
        queue.put({"x": [row_of(n, 1) for n in range(300)]}, rows=rows, version=2)
        take(queue, 100).ack()
        queue.put({"x": [0]}, version=2)
        assert queue.drop_older(3) == 201

    midway(change_everything)
    queue.save(path)
    eventually(lambda: store.keys(f".queue/{queue._opened.handle.uid}") == [])
    batch = take(Queue.restore(other, "q", path), 300)
    assert (batch.rows, batch.versions) == (rows, [1] * 300)
    assert np.array_equal(batch["x"], [row_of(n, 0) for n in range(300)])


@pytest.mark.parametrize("transport", ["shm"])
@pytest.mark.slow
def test_each_save_of_a_busy_queue_is_a_state_that_it_had(queue, other, path):
    """A writer keeps a window of rows, and rewrites all of them with each move."""
    stop, window = threading.Event(), 3000

    def move():
        rows, turn = queue.put({"x": [0] * window}), 0
        started.set()
        while not stop.is_set():
            queue.put({"x": [turn := turn + 1] * window}, rows=rows)
            rows += queue.put({"x": [turn] * 100})
            queue.drop(rows[:100])
            del rows[:100]

    started, turns = threading.Event(), set()
    mover = in_background(move)
    assert started.wait(30)
    try:
        for _ in range(100):
            queue.save(path)
            restored = Queue.restore(other, "q", path)
            batch = restored.take("t", ["x"], size=4000, at_least=1, timeout=0)
            assert (len(batch) - window in (0, 100), len(set(batch["x"]))) == (True, 1)
            assert batch.rows == list(range(batch.rows[0], batch.rows[-1] + 1))
            restored.delete()
            turns.add(batch["x"][0])
            if len(turns) == 4:
                break
    finally:
        stop.set()
        mover.result(30)
    assert len(turns) == 4


@pytest.mark.slow
def test_a_queue_larger_than_memory_is_saved_restored_and_flushed(embedded, tmp_path, path):
    with Store(capacity="32MiB") as large:
        source = Queue(large, "q", tasks=["t"])
        rows = source.put({"x": [row_of(n, 0) for n in range(1200)]})
        source.save(path)
    Queue.restore(embedded(capacity="4MiB", dir=tmp_path / "a"), "q", path).save(path)
    with Store(capacity="4MiB", dir=tmp_path / "b") as store:
        Queue.restore(store, "q", path)
    got = Queue(embedded(dir=tmp_path / "b"), "q").get(rows, ["x"])
    assert np.array_equal(got["x"], [row_of(n, 0) for n in range(1200)])


def test_a_failed_save_leaves_the_earlier_file_and_holds_nothing(make, store, path, midway):
    queue = make()
    queue.put({"x": [row_of(n, 0) for n in range(256)]})
    path.write_bytes(b"earlier")
    packs = store.keys(f".queue/{queue._opened.handle.uid}")
    with pytest.raises(FileNotFoundError, match="absent"):
        queue.save(path.parent / "absent/file")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limit[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*train\.queue"):
            queue.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    store.delete(packs[0])
    with pytest.raises(Corrupt, match="was not saved"):
        queue.save(path)
    midway(queue.delete)
    with pytest.raises(Missing, match="was deleted"):
        queue.save(path)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"earlier")
    eventually(lambda: packs[1] not in store)


class Dying:
    def __init__(self, address):
        self.store = Store(address)

    def save(self, path):
        archive.ArchiveWriter._append = self.stop
        Queue(self.store, "q").save(path)

    def restore(self, path):
        read = archive.ArchiveReader._read
        archive.ArchiveReader._read = lambda *arguments: read(*arguments) or self.stop()
        Queue.restore(self.store, "q", path)

    def stop(self, *_):
        os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("transport", ["shm"])
def test_a_kill_during_a_save_or_a_restore_leaves_nothing(other, path, spawn):
    queue = Queue(other, "q", tasks=["t"])
    queue.put({"x": [payload(1), payload(2)]})
    queue.save(path)
    earlier = path.read_bytes()
    for call in ("save", "restore"):
        worker = spawn(Dying, other.address)
        worker.start(call, str(path))
        os.waitpid(worker.process.pid, os.WUNTRACED)
        queue.delete()
        assert (len(other.keys(".queue/")), other.stats()["queues"]) == (1, {})
        worker.process.kill()
        eventually(lambda: other.keys(".queue/") == [])
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], earlier)


def test_a_failed_restore_names_its_cause_and_leaves_nothing(queue, other, path, embedded):
    queue.put({"x": [row_of(n, 0) for n in range(256)], "y": ["a"] * 256})
    queue.save(path)
    with pytest.raises(StoreFull):
        Queue.restore(small := embedded(capacity="1MiB"), "q", path)
    existing = Queue(small, "taken", tasks=["u"])
    with pytest.raises(ValueError, match="'taken' exists"):
        Queue.restore(small, "taken", path)
    assert list(existing.stats()["tasks"]) == ["u"]
    whole, chance = path.read_bytes(), random.Random(19)
    places = [*range(8, 200, 7), *chance.sample(range(200, len(whole)), 10), len(whole) - 1]
    damaged = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places]
    for data in (*damaged, *(whole[:at] for at in (8, 30, 5000, -16, -1)), whole + b"\0"):
        path.write_bytes(data)
        with pytest.raises(Corrupt, match=r"train\.queue is damaged"):
            Queue.restore(other, "q", path)
    for data, error, cause in [
        (b"", Corrupt, "not a queue's checkpoint"),
        (b"TFQUEUE\2" + whole[8:], Unavailable, "in format 2. Upgrade"),
    ]:
        path.write_bytes(data)
        with pytest.raises(error, match=cause):
            Queue.restore(other, "q", path)
    eventually(lambda: other.keys(".queue/") == small.keys(".queue/") == [])
    assert other.stats()["queues"] == {}


@pytest.mark.parametrize("transport", ["shm"])
def test_a_name_that_is_taken_during_a_restore_keeps_its_queue(other, monkeypatch):
    def read(*arguments):
        if not (section := whole(*arguments)):
            in_background(Queue, other, "q", tasks=["u"]).result(30)
        return section

    whole = archive.ArchiveReader._read
    monkeypatch.setattr(archive.ArchiveReader, "_read", read)
    with pytest.raises(ValueError, match="'q' exists"):
        Queue.restore(other, "q", FIXTURE)
    eventually(lambda: other.keys(".queue/") == [])
    assert list(Queue(other, "q").stats()["tasks"]) == ["u"]


ROW = [{"x": [0, 0, 1]}, 1, 0, None, None]


@pytest.mark.parametrize(
    "runs",
    [
        [[1, ROW, [[]]], [1, ROW, [[]]]],
        [[9, ROW, [[1]]]],
        [[0, ROW, []]],
        [[0, [{}, *ROW[1:]], []]],
        [[0, [{"x": [1, 0, 1]}, *ROW[1:]], [[]]]],
        [[0, [ROW[0], 2, *ROW[2:]], [[]]]],
        [[0, ROW, [[]]], [1, [{"y": [0, 0, 1]}, *ROW[1:]], [[]]]],
        [[0, ROW, [[1]], [[2, [0, "g", 1]]]]],
        [[0, "row"]],
    ],
)
def test_rows_that_no_queue_could_have_are_refused(runs):
    state = msgspec.msgpack.encode(["q", ["t"], None, None, None, 10, 2, False])
    saved.restore_runs(
        saved.empty_ledger(state)[1], msgspec.msgpack.encode([[9, ROW, [[]]]]), {0: 64}
    )
    with pytest.raises(Corrupt, match=r"does not fit|malformed"):
        saved.restore_runs(saved.empty_ledger(state)[1], msgspec.msgpack.encode(runs), {0: 64})
