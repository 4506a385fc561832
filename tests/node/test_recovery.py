"""Damage to a folder's catalogue is reported, and costs no value that can still be read."""

import contextlib
import random
import shutil
import sqlite3

import pytest

from tensorferry import Corrupt, Queue, Store
from tensorferry.node.disk import Disk
from tensorferry.node.disk.catalogue import errors
from tensorferry.node.queues import tables
from tests.node.test_disk import FIXTURES, files_of
from tests.store.clients import is_patterned, patterned

LARGE = 40_000  # It has a file of its own.


def damage(path, offset, nbytes=64):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * nbytes)


def change(folder, script):
    with contextlib.closing(sqlite3.connect(folder / "catalogue.sqlite")) as db:
        db.executescript(script)


def kept(folder):
    return [path.read_bytes() for path in (folder / "unexplained").iterdir()]


def test_a_damaged_log_after_a_kill_loses_nothing_that_was_flushed(serve, tmp_path):
    node, sizes = serve("--dir", tmp_path), [64, LARGE] * 3
    with Store(node.address) as store:
        for n, size in enumerate(sizes):
            store.set(str(n), patterned(n, size))
            store.flush()
        node.kill()
    node.wait(30)
    damage(tmp_path / "catalogue.sqlite-wal", 100)
    with Store(dir=tmp_path) as store:
        assert all(is_patterned(store.get(str(n)), n) for n in range(len(sizes)))


def test_values_that_an_old_catalogue_lacks_are_restored_from_their_files(tmp_path, capfd):
    folder, catalogue = tmp_path / "d", tmp_path / "d/catalogue.sqlite"
    with Store(dir=folder) as store:
        store.mset(["kept", "replaced"], [1, "old"])
    shutil.copy(catalogue, tmp_path / "old")
    with Store(dir=folder) as store:
        store.mset(["replaced", "new"], [patterned(1, LARGE), patterned(2, LARGE)])
    shutil.copy(tmp_path / "old", catalogue)
    (folder / "values" / ("0" * 32)).write_bytes(b"a stray file")
    for report in ("2 values were restored from their files, 1 files could", "unexplained has"):
        with Store(dir=folder) as store:
            assert store.get("kept") == 1
            assert all(map(is_patterned, store.mget(["replaced", "new"]), [1, 2]))
        assert report in capfd.readouterr().err
    assert b"a stray file" in kept(folder)
    assert len(files_of(folder)) == 2


def test_a_damaged_entry_is_reported_and_its_bytes_are_kept(tmp_path, capfd):
    with Store(dir=tmp_path) as store:
        store.mset(["key of large", "key of small", "other"], [patterned(1, LARGE), b"needle", 3])
    catalogue = tmp_path / "catalogue.sqlite"
    catalogue.write_bytes(catalogue.read_bytes().replace(b"key of", b"kay of"))
    with Store(dir=tmp_path) as store:
        assert store.keys() == ["key of large", "other"]
        assert is_patterned(store.get("key of large"), 1)
    assert "1 entries could not be read" in capfd.readouterr().err
    assert any(b"needle" in data for data in kept(tmp_path))


def test_without_its_last_commit_a_folder_keeps_every_value(tmp_path, capfd):
    with Store(dir=tmp_path) as store:
        store.mset(["large", "small"], [patterned(1, LARGE), 2])
    change(tmp_path, "UPDATE last_commit SET record = x'920090' || substr(record, 4)")
    with Store(dir=tmp_path) as store:
        assert store.keys() == ["large", "small"]
    assert "was damaged" in capfd.readouterr().err


@pytest.mark.parametrize("place", ["header", "middle", "missing"])
def test_a_catalogue_that_does_not_open_is_recovered_on_request(tmp_path, place):
    small = {f"small-{n}": b"%d" % n * 50 for n in range(200)}
    with Store(dir=tmp_path) as store:
        store.mset(list(small), list(small.values()))
        store.set("large", patterned(1, LARGE))
        Queue(store, "q", tasks=["t"]).put({"x": [patterned(2, LARGE)]})
    catalogue = tmp_path / "catalogue.sqlite"
    if place == "missing":
        catalogue.unlink()
    else:
        damage(catalogue, 0 if place == "header" else catalogue.stat().st_size // 2048 * 1024)
    with pytest.raises(Corrupt, match=r"rename catalogue\.sqlite to catalogue\.damaged"):
        Store(dir=tmp_path)
    catalogue.rename(tmp_path / "catalogue.damaged")
    for _ in range(2):
        with Store(dir=tmp_path) as store:
            assert is_patterned(store.get("large"), 1)
            found = store.keys("small-")
            assert store.mget(found) == list(map(small.get, found))
            if place == "middle":
                assert len(found) > 180
                assert Queue(store, "q").stats()["rows"] == 1
            else:
                assert any(patterned(2, LARGE).tobytes() in data for data in kept(tmp_path))


def test_a_file_that_a_folder_of_format_1_cannot_explain_is_kept(tmp_path, capfd):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "d")
    [data] = [path.read_bytes() for path in files_of(folder)]
    change(folder, "DELETE FROM entries WHERE file IS NOT NULL")
    Store(dir=folder).close()
    assert kept(folder) == [data]
    assert "1 files could not be used" in capfd.readouterr().err


def test_rows_that_have_vanished_from_the_catalogue_are_reported(tmp_path, capfd):
    with Store(dir=tmp_path) as store:
        store.mset(["a", "b"], [1, 2])
    change(tmp_path, "DELETE FROM items WHERE id = 1")
    Store(dir=tmp_path).close()
    assert "was damaged" in capfd.readouterr().err


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE rows SET state = (SELECT state FROM rows WHERE id = 2) WHERE id = 0",
        "DELETE FROM rows WHERE id = 0",
    ],
)
def test_a_damaged_row_of_a_queue_is_reported_and_its_pack_is_kept(tmp_path, capfd, script):
    with Store(dir=tmp_path) as store:
        for n in range(3):
            Queue(store, "q", tasks=["t"]).put({"x": [patterned(n, LARGE)]})
    change(tmp_path, script)
    with Store(dir=tmp_path) as store, Queue(store, "q") as queue:
        batch = queue.take("t", ["x"], size=2, timeout=10)
        assert batch.rows == [1, 2]
        assert all(map(is_patterned, batch["x"], batch.rows))
    assert "1 rows are missing" in capfd.readouterr().err
    assert any(patterned(0, LARGE).tobytes() in data for data in kept(tmp_path))


def test_a_damaged_folder_of_format_1_is_left_as_it_is_and_then_recovered(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "d")
    row = "SELECT CAST(key || '{}' AS BLOB), nbytes, 0, 0, checksum, NULL, zeroblob(3000)"
    copy = f"INSERT INTO entries {row} FROM entries WHERE rowid = 1;"
    change(folder, "".join(map(copy.format, range(20))))
    catalogue = folder / "catalogue.sqlite"
    damage(catalogue, catalogue.stat().st_size - 4 * 4096)
    before = catalogue.read_bytes()
    with pytest.raises(Corrupt, match="rename"):
        Store(dir=folder)
    assert catalogue.read_bytes() == before
    catalogue.rename(folder / "catalogue.damaged")
    with Store(dir=folder) as store:
        assert store.get("in a file").tolist() == list(range(5000))


def test_no_damage_to_the_catalogue_is_silent_or_beyond_recovery(tmp_path):
    def start(folder):
        with contextlib.closing(Disk(str(folder), None)) as disk:
            with errors(folder):
                queues = tables.read(disk.catalogue.db)
            return {entry.key for entry in disk.found}, queues, disk.found_damage

    shutil.copytree(FIXTURES / "format-3", folder := tmp_path / "sound")
    sound, draw = start(folder), random.Random(0)
    size = (folder / "catalogue.sqlite").stat().st_size
    for offset in [*range(0, 1024, 64), *draw.sample(range(1024, size - 64), 24)]:
        shutil.copytree(folder, copy := tmp_path / str(offset))
        damage(copy / "catalogue.sqlite", offset)
        try:
            keys, queues, is_reported = start(copy)
        except Corrupt:
            (copy / "catalogue.sqlite").rename(copy / "catalogue.damaged")
            keys, queues, is_reported = start(copy)
        assert "in a file" in keys
        assert is_reported or queues[1] or (keys, queues) == sound[:2]
