import errno
import os
import threading

import pytest

from tensorferry import Corrupt, Exhausted, Store
from tensorferry.node.disk import Disk, readers
from tensorferry.node.disk.files import ValueFiles
from tensorferry.node.disk.folder import Value

VALUES = {str(n): os.urandom(100 if n % 5 == 0 else 40_000 + n) for n in range(20)}


@pytest.fixture
def read_all(tmp_path):
    disk = Disk(str(tmp_path), None)
    entries = disk.write([Value(k, memoryview(data), 1, 0, False) for k, data in VALUES.items()])

    def read_all():
        items = [(entry.key, entry.id, memoryview(bytearray(entry.nbytes))) for entry in entries]
        disk.read_all(items)
        return {key: bytes(data) for key, _, data in items}

    yield read_all
    disk.close()


def test_several_files_are_read_at_once(read_all, monkeypatch):
    together, read = threading.Barrier(4, timeout=10), ValueFiles.read
    monkeypatch.setattr(ValueFiles, "read", lambda *args: (together.wait(), read(*args))[1])
    threads = threading.active_count()
    assert read_all() == VALUES
    assert threading.active_count() <= threads


def test_files_are_read_with_no_thread_to_spare(read_all, monkeypatch):
    def refuse(*_):
        raise Exhausted(errno.EAGAIN, "No more threads.")

    monkeypatch.setattr(readers, "start_thread", refuse)
    assert read_all() == VALUES


def test_files_are_read_when_helpers_get_no_descriptor(read_all, monkeypatch):
    caller, refused, read = threading.current_thread(), threading.Event(), ValueFiles.read

    def only_the_caller(*args):
        if threading.current_thread() is not caller:
            refused.set()
            raise OSError(errno.EMFILE, "Too many open files")
        return refused.wait(10) and read(*args)

    monkeypatch.setattr(ValueFiles, "read", only_the_caller)
    assert read_all() == VALUES


def test_one_damaged_file_fails_its_batch_and_leaves_no_reservation(tmp_path):
    keys = list(VALUES)
    with Store(dir=tmp_path, capacity="4MiB") as store:
        store.mset(keys, list(VALUES.values()))
    [damaged] = [p for p in (tmp_path / "values").iterdir() if VALUES["13"] in p.read_bytes()]
    damaged.write_bytes(damaged.read_bytes().replace(VALUES["13"], VALUES["13"][::-1]))
    with Store(dir=tmp_path, capacity="4MiB") as store:
        with pytest.raises(Corrupt, match="'13'"):
            store.mget(keys)
        assert store.stats()["used"] == 0
        keys.remove("13")
        assert store.mget(keys * 2) == [VALUES[key] for key in keys * 2]
