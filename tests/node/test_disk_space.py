"""What the disk tier really takes, and how it frees space without giving up its last commit."""

import contextlib
import os
import threading
import time

import numpy as np
import pytest

from tensorferry import Queue, Store, StoreFull
from tests.node.test_disk import FIXTURES, files_of, fill_until_refused
from tests.store.clients import MIB, is_patterned, patterned
from tests.support import can_run

LIMIT = 4 * MIB


@contextlib.contextmanager
def watching(folder):
    """Gives a list of the folder's sizes, as `du` counts them, from moment to moment."""

    def look():
        with contextlib.suppress(FileNotFoundError):
            sizes.append(sum(path.stat().st_blocks * 512 for path in folder.rglob("*")))

    def watch():
        while not done.wait(0.01):
            look()

    sizes, done = [], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join(30)
    look()


@pytest.mark.parametrize(("nbytes", "least"), [(330, 0.3), (2048, 0.7), (33_000, 0.8)])
def test_the_limit_counts_what_the_disk_spends(embedded, tmp_path, nbytes, least):
    store = embedded(capacity="1MiB", dir=tmp_path, disk_capacity=LIMIT)
    count = 200_000 // nbytes
    with watching(tmp_path) as sizes:
        for start in range(0, 3 * LIMIT // 2 // (nbytes + 200), count):
            keys = [f"key-{n}" for n in range(start, start + count)]
            store.mset(keys, [os.urandom(nbytes)] * count, cache=True)
        store.flush()
    assert max(sizes) <= 1.25 * LIMIT
    assert store.stats()["disk_used"] == pytest.approx(sizes[-1], rel=0.1)
    assert len(store.keys()) * nbytes > least * LIMIT


def test_flushed_values_can_be_replaced_for_ever_within_the_limit(embedded, tmp_path):
    store = embedded(capacity="512KiB", dir=tmp_path, disk_capacity=LIMIT)
    with watching(tmp_path) as sizes:
        for n in range(150):
            store.set(str(n % 36), patterned(n, 100_000))
            if n == 35:
                store.flush()
    assert max(sizes) <= 1.25 * LIMIT
    assert all(is_patterned(store.get(str(n % 36)), n) for n in range(114, 150))


def test_deleting_flushed_values_makes_room_for_as_many_new_ones(embedded, tmp_path):
    store = embedded(capacity="2MiB", dir=tmp_path, disk_capacity=LIMIT)
    old = [f"old-{n}" for n in range(15)]
    for key in old:
        store.set(key, patterned(0, MIB // 4))
    store.flush()
    store.delete(*old)
    assert len(fill_until_refused(store, "limit", MIB // 4)) >= 15 + 6


def test_a_store_that_is_never_flushed_may_keep_more_than_its_disk_holds(embedded, tmp_path):
    store = embedded(capacity="2MiB", dir=tmp_path, disk_capacity="1MiB")
    for n in range(16):
        store.set(f"plain-{n}", patterned(n, 50_000))
    for n in range(50):
        store.set(f"cached-{n}", patterned(n, 50_000), cache=True)
    time.sleep(1.3)  # A second later, the node would commit for the cache values' sake.
    for n in range(16, 100):
        store.set(f"plain-{n}", patterned(n, 50_000))
        store.delete(f"plain-{n - 52}")
    assert all(is_patterned(store.get(f"plain-{n}"), n) for n in range(48, 100))


def test_a_queues_rows_count_against_the_limit(embedded, tmp_path):
    store = embedded(dir=tmp_path, disk_capacity="1MiB")
    queue = Queue(store, "q", tasks=["t"])
    rows = queue.put({"x": np.zeros(30_000, np.uint8)})
    with pytest.raises(StoreFull, match="limit"):
        store.flush()
    queue.drop(rows[8000:])
    with watching(tmp_path) as sizes:
        store.flush()
    assert sizes[-1] == pytest.approx(store.stats()["disk_used"], rel=0.2)


def test_a_file_that_cannot_be_removed_holds_up_nothing(tmp_path):
    with Store(dir=tmp_path) as store:
        store.set("old", patterned(0))
        store.flush()
        [file] = files_of(tmp_path)
        file.unlink()
        file.mkdir()
        store.delete("old")
        store.flush()
        store.set("new", 1)
    with Store(dir=tmp_path) as store:
        assert store.keys() == ["new"]


needs_mounts = pytest.mark.skipif(
    not can_run("unshare", "-m", "true"), reason="needs a mount namespace"
)


def on_a_small_disk(folder, then="true"):
    """A prefix for `serve`. The shell command `then` runs once the node has stopped."""
    script = f"""mount -t tmpfs -o size=6m tmpfs {folder}
        "$@" & trap 'kill $!' TERM; wait; wait $!; status=$?; {then}; exit $status"""
    dies_with_it = ["setpriv", "--pdeathsig", "KILL"]
    return ["unshare", "-m", "sh", "-c", script, "-", *dies_with_it]


@needs_mounts
@pytest.mark.parametrize("nbytes", [MIB, 16 << 10])
def test_a_full_disk_is_a_clear_error_that_loses_nothing(serve, closing, tmp_path, nbytes):
    node = serve("--dir", tmp_path, capacity="4MiB", prefix=on_a_small_disk(tmp_path))
    store = closing(Store(node.address))
    keys = fill_until_refused(store, "is full", nbytes)
    assert all(is_patterned(store.get(key), int(key)) for key in keys)
    store.delete(*keys[2:])
    store.flush()
    assert all(is_patterned(store.get(key), int(key)) for key in keys[:2])


@needs_mounts
def test_deleting_flushed_values_lets_a_flush_succeed_on_a_full_disk(serve, closing, tmp_path):
    store = closing(Store(serve("--dir", tmp_path, prefix=on_a_small_disk(tmp_path)).address))
    store.mset(list("abcd"), [patterned(0)] * 4)
    store.flush()
    store.set("e", patterned(1))
    with pytest.raises(StoreFull, match="is full"):
        store.flush()
    store.set("b", 0)
    with pytest.raises(StoreFull, match="is full"):  # The old one must stay until the new is safe.
        store.flush()
    store.delete("a")
    store.flush()
    assert store.stats()["disk_used"] < 5 * MIB


@needs_mounts
def test_a_full_disk_keeps_room_to_delete_a_long_queue(serve, closing, tmp_path):
    node = serve("--dir", tmp_path, capacity="2MiB", prefix=on_a_small_disk(tmp_path))
    queue = Queue(store := closing(Store(node.address)), "q", tasks=["t"])
    queue.put({"x": np.zeros(18_000, np.uint8)})
    store.flush()
    keys = fill_until_refused(store, "is full", 100_000)
    store.delete(*keys[-22:])
    store.flush()
    queue.delete()
    store.flush()
    assert store.stats()["disk_used"] < 104_000 * (len(keys) - 21)


@needs_mounts
def test_an_old_folder_is_not_converted_without_room(serve, tmp_path):
    fill = f'cp -r {FIXTURES}/format-1/. {tmp_path}; fallocate -l 5600k {tmp_path}/other; exec "$@"'
    node = serve("--dir", tmp_path, prefix=[*on_a_small_disk(tmp_path), "sh", "-c", fill, "-"])
    assert node.wait(30) == 1
    assert "needs 786,432 free bytes" in node.stderr.read()


@needs_mounts
def test_a_stop_on_a_full_disk_keeps_what_was_flushed_and_what_fits(serve, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    prefix = on_a_small_disk(disk, then=f"cp -r {disk} {tmp_path}/copy")
    node = serve("--dir", disk, capacity="4MiB", prefix=prefix)
    with Store(node.address) as store:
        store.set("old", 1)
        store.flush()
        keys = fill_until_refused(store, "is full")
        store.delete("old")
    node.terminate()
    assert node.wait(30) == 1
    assert "The values that fit were saved" in node.stderr.read()
    with Store(dir=tmp_path / "copy") as store:
        assert store.pop("old") == 1
        assert store.keys() == keys[:4]
        assert all(is_patterned(store.get(key), int(key)) for key in keys[:4])
