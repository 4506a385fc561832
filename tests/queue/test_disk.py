import pathlib
import shutil
import sqlite3
import time

import numpy as np
import pytest

from tensorferry import (
    Aborted,
    Corrupt,
    Finished,
    Missing,
    Queue,
    Sampler,
    Store,
    StoreFull,
    Unavailable,
)
from tests.queue.test_checkpoint import check, fill
from tests.queue.workers import depth_and_in_flight, payload, take
from tests.support import eventually

FIXTURE = pathlib.Path(__file__).parent / "fixtures/format-1"


@pytest.fixture
def restartable(serve, closing, tmp_path, transport):
    """A store, and what kills its node and starts another."""

    def start():
        nodes.append(serve("--dir", tmp_path / "d", listen=str(tmp_path / "s"), capacity="4MiB"))

    def restart():
        nodes[-1].kill()
        nodes[-1].wait(30)
        start()

    nodes = []
    start()
    return closing(Store(nodes[0].address, transport=transport)), restart


def test_a_row_dropped_after_the_flush_leaves_its_place_in_its_group(restartable):
    store, restart = restartable
    queue = Queue(store, "q", tasks=["t"], group_size=2)
    [kept], [dropped] = (queue.put({"x": [n]}, groups=["g"]) for n in range(2))
    store.flush()
    used = store.stats()["disk_used"]
    queue.drop([dropped])
    eventually(lambda: store.stats()["disk_used"] < used, 30)
    restart()
    [new] = queue.put({"x": [2]}, groups=["g"])
    assert take(queue, 2, groups=True).rows == [kept, new]


def test_rows_fields_and_acks_from_before_a_flush_survive_a_kill(restartable):
    store, restart = restartable
    queue = Queue(store, "'; DROP TABLE rows; --", tasks=["t", "u"], group_size=2, max_tries=2)
    rows = []
    for first in range(0, 400, 40):  # Twice what its memory holds.
        numbers = range(first, first + 40)
        rows += queue.put({"x": list(map(payload, numbers))}, groups=[n // 2 for n in numbers])
    store.flush()
    take(queue, 4).ack()
    take(queue, 2, task="u").ack()
    queue.drop(rows[-1:])
    for failed in (rows[4:8], rows[4:6]):
        take(queue, 4).release(failed=failed)
    held = take(queue, 2)
    queue.put({"y": ["late"]}, rows=rows[8:9])
    store.flush()
    unflushed = queue.put({"x": [0, 1]}, groups=[-1, -1])
    lost = Queue(store, "lost", tasks=["t"])
    restart()

    with pytest.raises(Aborted):
        held.ack()
    with pytest.raises(Missing, match="restarted"):
        lost.put({"x": [0]})
    assert (depth_and_in_flight(queue), depth_and_in_flight(queue, "u"), queue.failed()) == (
        (393, 0),
        (395, 0),
        rows[4:6],
    )
    assert take(queue, 1, ["y"], "u")["y"] == ["late"]
    take(queue, 2).release()
    assert queue.failed() == rows[4:8]
    [new] = queue.put({"x": [payload(399)]}, groups=[199])
    assert new > max(unflushed)
    batch = take(queue, 392, groups=True)
    assert batch.rows == [*rows[8:-1], new]
    assert all(map(np.array_equal, batch["x"], map(payload, range(8, 400))))


@pytest.mark.parametrize("transport", ["shm"])
def test_an_ack_that_survives_a_kill_has_the_earlier_changes_with_it(restartable):
    store, restart = restartable
    queue, deleted = (Queue(store, name, tasks=["t"]) for name in ("q", "deleted"))
    deleted.put({"x": [0]})
    queue.put({"x": [np.ones(100_000)]})
    rows = queue.put({"x": ["flushed"]})
    store.flush()
    deleted.delete()
    store.flush()
    queue.put({"x": ["replaced"]}, rows=rows)
    take(queue, 1).ack()
    eventually(lambda: store.stats()["disk_used"] < 100_000, 30)
    issued = []
    for _ in range(2):
        issued += queue.put({"x": [0]})
        restart()
    assert (list(store.stats()["queues"]), len(store.keys(".queue/"))) == (["q"], 1)
    assert (queue.get(rows, ["x"]), depth_and_in_flight(queue)) == ({"x": ["replaced"]}, (1, 0))
    queue.put({"x": ["again"]}, rows=rows)
    store.flush()
    assert len(store.keys(".queue/")) == 1
    assert issued[0] < issued[1] < queue.put({"x": [0]})[0]


@pytest.mark.parametrize("transport", ["shm"])
@pytest.mark.parametrize("ballast", [1, 200_000])
def test_a_batch_that_moves_between_queues_is_in_one_of_them_after_a_kill(restartable, ballast):
    """With little else unsaved the node commits by itself, and with much it does not."""
    store, restart = restartable
    first, second = (Queue(store, name, tasks=["t"]) for name in "ab")
    first.put({"x": [payload(0), payload(1)]})
    store.flush()
    store.set("ballast", np.ones(ballast))
    with take(first, 2) as batch:
        second.put({"x": batch["x"]})
    time.sleep(1.3)  # The node frees disk space a second after a deletion.
    restart()
    [home] = [queue for queue in (first, second) if depth_and_in_flight(queue) == (2, 0)]
    assert all(map(np.array_equal, take(home, 2)["x"], map(payload, range(2))))
    assert ("ballast" in store) == (home is second)


@pytest.mark.parametrize("transport", ["shm"])
def test_ranks_start_level_after_a_kill_and_no_task_waits_for_a_row_that_was_left_out(restartable):
    store, restart = restartable
    queue = Queue(store, "q", tasks=["t", "later"])
    queue.put({"x": range(5)})
    queue.finish()
    ranks = [Queue(store, "q") for _ in range(2)]

    def drain(rank):
        sampler, seen = Sampler(dp_size=2, dp_rank=rank, drop_last=True), []
        for batch in ranks[rank].batches("t", ["x"], size=1, timeout=0, sampler=sampler):
            seen += queue.put({"y": batch["x"]}, rows=batch.rows)
        return seen

    assert drain(0) == [0, 2]
    store.flush()
    restart()
    assert (drain(1), drain(0)) == ([1, 3], [0, 2])
    assert (take(queue, 8, ["y"], "later")["y"], queue.failed()) == ([0, 1, 2, 3], [4])


def test_what_a_failed_flush_missed_is_saved_by_a_clean_stop(tmp_path, embedded):
    with Store(dir=tmp_path, disk_capacity="1MiB") as store:
        queue = Queue(store, "q", tasks=["t"])
        queue.put({"x": [0, 1]})
        queue.finish()
        store.set("too large", np.ones(1 << 20))
        with pytest.raises(StoreFull):
            store.flush()
    queue = Queue(embedded(dir=tmp_path), "q")
    assert take(queue, 64)["x"] == [0, 1]


@pytest.mark.parametrize("transport", ["shm"])
def test_versions_and_their_bound_survive_a_kill_after_the_queues_flush(restartable):
    store, restart = restartable
    queue, _held = fill(store)
    queue.flush()
    restart()
    restart()
    check(queue)


def test_a_folder_with_versions_still_opens(tmp_path, embedded):
    shutil.copytree(FIXTURE.parent / "versions", tmp_path / "d")
    check(Queue(embedded(dir=tmp_path / "d"), "train"))


def test_flush_every_bounds_what_a_kill_loses_and_idles_without_writing(serve, closing, tmp_path):
    node = serve("--dir", tmp_path, "--flush-every", 0.05)
    store = closing(Store(node.address))

    def two_more_flushes():
        before = store.stats()["flushes"]
        eventually(lambda: store.stats()["flushes"] >= before + 2, 30)
        return [file.stat().st_mtime_ns for file in sorted(tmp_path.glob("catalogue*"))]

    rows = Queue(store, "q", tasks=["t"]).put({"x": ["kept"]})
    assert two_more_flushes() == two_more_flushes()
    node.kill()
    node.wait(30)
    assert Queue(closing(Store(dir=tmp_path)), "q").get(rows, ["x"]) == {"x": ["kept"]}


def test_periodic_flushes_go_on_after_one_fails(tmp_path, capfd):
    with Store(dir=tmp_path, disk_capacity="1MiB", flush_every=0.02) as store:
        store.set("too large", np.ones(1 << 20))
        eventually(lambda: store.stats()["failed_flushes"] >= 3, 30)
        flushes = store.stats()["flushes"]
        del store["too large"]
        eventually(lambda: store.stats()["flushes"] > flushes, 30)
    assert capfd.readouterr().err.count("Cannot flush") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"flush_every": 5}, "flush_every needs a dir"),
        ({"flush_every": 0, "dir": "unused"}, "more than 0"),
        ({"flush_every": 5, "address": "127.0.0.1:1"}, "for a new node"),
    ],
)
def test_flush_every_is_refused_where_it_would_do_nothing(options, cause):
    with pytest.raises(ValueError, match=cause):
        Store(**options)


def test_format_1_still_opens(tmp_path, embedded):
    shutil.copytree(FIXTURE, tmp_path / "d")
    Store(dir=tmp_path / "d").close()  # Once it has been migrated, it is the same.
    queue = Queue(embedded(dir=tmp_path / "d"), "train", tasks=["reward", "update"], group_size=2)
    assert (queue.failed(), depth_and_in_flight(queue, "reward")) == ([2, 3], (0, 0))
    with take(queue, 4, ["tokens", "answer", "reward"], "update", groups=True) as batch:
        assert (batch.rows, batch.groups) == ([0, 1], ["a", "a"])
        assert [tokens.tolist() for tokens in batch["tokens"]] == [[0], [0, 1]]
        assert (batch["answer"], batch["reward"]) == (["w", "x"], [0.5, 1.5])
    with pytest.raises(Finished):
        take(queue, 2, task="update")


@pytest.mark.parametrize(
    ("change", "error"),
    [("PRAGMA user_version = 2", Unavailable), ("UPDATE rows SET state = x'00'", Corrupt)],
)
def test_a_later_or_damaged_journal_is_refused(tmp_path, change, error):
    shutil.copytree(FIXTURE, tmp_path / "d")
    db = sqlite3.connect(tmp_path / "d/queues.sqlite")
    db.executescript(change)
    db.close()
    with pytest.raises(error, match=r"queues\.sqlite"):
        Store(dir=tmp_path / "d")
