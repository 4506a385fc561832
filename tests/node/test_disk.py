import collections
import concurrent.futures
import contextlib
import os
import random
import shutil
import sqlite3
import sys
import tempfile
import time

import numpy as np
import pytest
import torch
import xxhash

from tensorferry import Corrupt, PeerLost, Queue, Store, StoreFull, Unavailable
from tensorferry.node.disk import Disk
from tensorferry.node.disk.catalogue import Catalogue
from tests.store.clients import MIB, Client, is_patterned, patterned
from tests.support import ROOT, eventually, facts

FIXTURES = ROOT / "tests/store/fixtures"
FORMAT_1 = {
    "plain": [None, True, -5, 1 << 70, 0.5, 2j, "text", "é", b"\0", (1,), {2: 3}, np.float32(1.5)],
    "long": collections.OrderedDict(text="t" * 5000, data=b"d" * 5000),
    "in a file": np.arange(5000),
    "é/\0": torch.arange(6, dtype=torch.bfloat16).reshape(2, 3),
}


def files_of(folder):
    return list((folder / "values").iterdir())


def test_values_spill_and_come_back_on_demand(embedded, tmp_path, transport):
    store = embedded(capacity="4MiB", dir=tmp_path, transport=transport)
    sizes = {str(n): 1 << 10 + n % 11 for n in range(110)}
    for key, size in sizes.items():
        store.set(key, patterned(int(key), size))
    assert store.keys() == sorted(sizes)
    assert store.stats()["keys"] == 110
    assert all(key in store and is_patterned(store.get(key), int(key)) for key in sizes)
    assert [value[0] for value in store.mget(["10", "21", "0"])] == [10, 21, 0]
    assert is_patterned(store.pop("32"), 32)
    del sizes["32"]
    assert all(map(is_patterned, store.mget(list(sizes)), map(int, sizes)))  # More than fits.
    assert store.delete(*sizes) == 109
    eventually(lambda: not files_of(tmp_path) and store.stats()["disk_used"] == 0)


def test_a_clean_stop_flushes_and_ttls_run_on(tmp_path):
    folder = tmp_path / "new folder" / "é?#"
    with Store(dir=folder) as store:
        store.mset(["kept", "replaced", "deleted"], [patterned(1), "old", 3])
        store.flush()
        store.set("replaced", "new", cache=True)
        store.set("brief", 1, ttl=0.2)
        store.set("lasting", 1, ttl=600)
        store.delete("deleted")
    time.sleep(0.2)
    with Store(dir=folder) as store:
        assert store.keys() == ["kept", "lasting", "replaced"]
        assert is_patterned(store.get("kept"), 1)
        assert store.get("replaced") == "new"


@pytest.mark.parametrize("name", ["format-1", "format-3"])
def test_each_format_opens_whole(tmp_path, name, capfd):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "store")
    for _ in range(2):
        with Store(dir=folder) as store:
            assert store.keys() == sorted(FORMAT_1)
            for key, value in FORMAT_1.items():
                describe = facts if hasattr(value, "shape") else repr
                assert describe(store.get(key)) == describe(value)
                assert type(store.get(key)) is type(value)
            if name == "format-3":
                assert Queue(store, "q").get([0, 1], ["x"]) == {"x": ["a", "b"]}
    assert (len(files_of(folder)), capfd.readouterr().err) == (1, "")


def test_a_migration_that_is_cut_short_carries_on(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "store")
    with contextlib.closing(sqlite3.connect(folder / "catalogue.sqlite")) as db, db:
        [[data]] = db.execute("SELECT data FROM entries WHERE key = ?", [b"long"])
        for key in (b"%d" % n for n in range(100)):
            checksum = xxhash.xxh3_128_digest(len(key).to_bytes(8, "little") + key + data)
            row = key, len(data), checksum, data
            db.execute("INSERT INTO entries VALUES (?, ?, 0, 0, ?, NULL, ?)", row)
    steps, insert = iter(range(2)), Catalogue.insert
    monkeypatch.setattr(Catalogue, "insert", lambda *args: (insert(*args), next(steps)))
    with pytest.raises((StopIteration, RuntimeError)):
        Disk(str(folder), None)
    with Store(dir=folder) as store:
        assert store.mget(list(map(str, range(100)))) == [FORMAT_1["long"]] * 100
        assert len(store.keys()) == 100 + len(FORMAT_1)


@pytest.mark.parametrize("damage", ["flipped", "truncated", "removed", "in the catalogue"])
def test_a_damaged_value_is_corrupt_and_the_others_open(tmp_path, damage):
    with Store(dir=tmp_path) as store:
        store.mset(["big", "small", "other"], [patterned(1), b"a needle", patterned(2, 40_000)])
    file, key = max(files_of(tmp_path), key=os.path.getsize), "big"
    if damage == "in the catalogue":
        file, key = tmp_path / "catalogue.sqlite", "small"
        file.write_bytes(file.read_bytes().replace(b"a needle", b"a noodle"))
    elif damage == "removed":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-1] + b"\1" * (damage == "flipped"))
    with Store(dir=tmp_path) as store:
        with pytest.raises(Corrupt, match=f"'{key}' in {tmp_path} is damaged"):
            store.get(key)
        assert store.stats()["used"] == 0
        assert is_patterned(store.get("other"), 2)
        store.set(key, "mended")
        assert store.get(key) == "mended"


def test_a_folder_that_cannot_be_trusted_is_refused_and_left_alone(tmp_path):
    with Store(dir=tmp_path) as store:
        store.set("k", patterned(1))
        with pytest.raises(Unavailable, match="Another node is using"):
            Store(dir=tmp_path)
    catalogue = tmp_path / "catalogue.sqlite"
    with contextlib.closing(sqlite3.connect(catalogue)) as database:
        database.execute("PRAGMA user_version = 4")
    with pytest.raises(Unavailable, match="format 4"):
        Store(dir=tmp_path)
    for content, cause in ((b"junk" * 2000, "is damaged"), (b"", "missing or empty")):
        catalogue.write_bytes(content)
        with pytest.raises(Corrupt, match=cause):
            Store(dir=tmp_path)
    assert len(files_of(tmp_path)) == 1
    with pytest.raises(Unavailable, match="Cannot use"):
        Store(dir=catalogue)


def fill_until_refused(store, cause, nbytes=MIB):
    for n in range(1000):
        try:
            store.set(str(n), patterned(n, nbytes))
        except StoreFull as error:
            refusal = str(error)
            break
    assert cause in refusal
    assert n >= 6
    return list(map(str, range(n)))


def test_the_disks_limit_evicts_cache_values_and_then_refuses(tmp_path):
    store = Store(capacity="4MiB", dir=tmp_path, disk_capacity="5MiB")
    for n in range(20):
        store.set(f"cached-{n}", patterned(n), cache=True)
    keys = fill_until_refused(store, "limit of 5,242,880 bytes")
    assert store.keys() == keys
    assert sum(map(os.path.getsize, files_of(tmp_path))) <= 5 * MIB
    with pytest.raises(StoreFull, match="limit"):
        store.flush()
    assert all(is_patterned(store.get(key), int(key)) for key in keys)
    store.close()  # The last flush passes the limit rather than lose a value.
    with Store(dir=tmp_path) as store:
        assert all(is_patterned(store.get(key), int(key)) for key in keys)


def test_a_last_flush_that_fails_is_raised_by_close(tmp_path):
    store = Store(dir=tmp_path)
    store.set("k", patterned(0))
    (tmp_path / "values").rmdir()
    with pytest.raises(Unavailable, match="Cannot use"):
        store.close()


def test_writers_that_all_need_a_spill_all_get_room(embedded, tmp_path):
    store = embedded(capacity="10MiB", dir=tmp_path)

    def write(number):
        store.set(str(number), patterned(number, (7 if number % 5 == 0 else 1) * MIB))
        assert is_patterned(store.get(str(number), copy=True), number)

    for first in range(0, 30, 5):
        write(first)
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(write, range(first + 1, first + 5), timeout=30))


def test_after_a_kill_at_any_moment_all_that_was_flushed_opens(serve, spawn, tmp_path):
    pause, log, folder = random.Random(0).uniform, tmp_path / "log", tmp_path / "store"
    for life in range(9):
        node = serve("--dir", folder, capacity="600KiB")
        with Store(node.address) as store:
            if life:
                flushed = int(log.read_text().split()[-1])
                for number in range(flushed - 11, flushed + 1):
                    value = store.get(f"slot-{number % 12}")
                    assert is_patterned(value)
                    assert value[0] >= number
                passing = [int(key[8:]) for key in store.keys("passing-")]
                assert min(passing, default=flushed) >= flushed
                assert all(is_patterned(store.pop(f"passing-{n}"), n) for n in passing)
                del value
                store.flush()
                assert len(files_of(folder)) <= 12
            writer = spawn(Client, store)
        log.write_text("")
        writer.start("write_and_flush", log, life * 10**6)
        eventually(lambda: len(log.read_text().split()) > 5)
        time.sleep(pause(0, 0.05))
        node.kill()
        with pytest.raises(PeerLost):
            writer.result()


if __name__ == "__main__":  # Writes a new fixture. Those of released formats never change.
    with tempfile.TemporaryDirectory() as live, Store(dir=live, capacity="128KiB") as new:
        new.set("dropped", 0)
        new.flush()
        new.delete("dropped")
        new.mset(list(FORMAT_1), list(FORMAT_1.values()))
        Queue(new, "q", tasks=["t"]).put({"x": ["a", "b"]})
        new.flush()
        for size in (40_000, 100_000):
            new.set(f"uncommitted {size}", bytes(size))
        shutil.copytree(live, sys.argv[1], ignore=shutil.ignore_patterns("lock", "*-wal"))
