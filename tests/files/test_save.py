import errno
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import load, save
from tensorferry.files.header import CODES
from tensorferry.tensors.dtypes import DTYPES, numpy_dtype
from tensorferry.tensors.frameworks import from_numpy
from tests.support import FRAMEWORKS, can_run, facts, pointer, random_bits, run_python
from tests.tensors.test_frameworks import SHAPED, sample

arrays = st.builds(
    random_bits,
    st.lists(st.integers(0, 5), max_size=4).map(tuple),
    st.sampled_from(sorted(CODES.keys() & DTYPES)).map(numpy_dtype),
    st.integers(0, 99),
)
models = st.dictionaries(st.text().filter("__metadata__".__ne__), arrays, max_size=5)
notes = st.dictionaries(st.text(), st.text(), min_size=1, max_size=3)


@pytest.fixture
def path(tmp_path):
    save({"old": np.ones(3)}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def all_facts(tensors):
    return {name: facts(tensor) for name, tensor in tensors.items()}


def assert_only_the_old_file(path):
    assert os.listdir(path.parent) == [path.name]
    assert list(load(path)) == ["old"]


@given(models, notes)
def test_the_library_opens_what_we_save(tmp_path_factory, tensors, metadata):
    path = tmp_path_factory.getbasetemp() / "ours"
    save(tensors, path, metadata=metadata)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == metadata
    assert all_facts(safetensors.torch.load_file(path)) == all_facts(tensors)


@given(models, notes, st.booleans())
def test_we_open_what_the_library_saves(tmp_path_factory, tensors, metadata, mmap):
    path = tmp_path_factory.getbasetemp() / "theirs"
    safetensors.torch.save_file(
        {name: from_numpy(array, "torch") for name, array in tensors.items()}, path, metadata
    )
    weights = load(path, mmap=mmap)
    assert (all_facts(weights), weights.metadata) == (all_facts(tensors), metadata)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_strided_and_shared_tensors_are_written_as_their_values(path, framework):
    base = sample("int32")
    expected = {name: shape(base) for name, shape in SHAPED.items()} | {"a": base, "tied": base}
    save({name: from_numpy(array, framework) for name, array in expected.items()}, path)
    assert all_facts(safetensors.torch.load_file(path)) == all_facts(expected)


def test_tensors_whose_memory_is_not_their_values_are_resolved(path):
    tensors = {
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "big-endian": np.array([1, 2], ">i4"),
        "scalar": np.float32(3),
    }
    save(tensors, path)
    assert {n: t.tolist() for n, t in load(path).items()} == {
        name: tensor.tolist() for name, tensor in tensors.items()
    }


def test_saved_tensors_are_aligned_so_that_jax_can_view_them(path):
    save({"odd": np.ones(3, "u1"), "a": np.ones(16, "f4"), "b": np.ones(64, "f8")}, path)
    weights = load(path, framework="jax")
    assert pointer(weights["b"]) == pointer(weights["b"]) == pointer(weights["a"]) + 64


def test_a_large_strided_tensor_streams(path):
    tensors = {"t": random_bits((4096, 4096), "f4").T, "row": np.ones((1, 1 << 25), "u1")[:, ::2]}
    tracemalloc.start()
    save(tensors, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20
    assert all_facts(load(path)) == all_facts(tensors)


def test_tensors_of_any_alignment_and_length_are_written_whole(path):
    memory, sizes = random_bits((1 << 20,), "u1"), (0, 1, 63, 2049, 262_143, 262_144, 800_001)
    tensors = {f"{at} {size}": memory[at : at + size] for at in (0, 1, 24, 63) for size in sizes}
    save(tensors, path)
    assert all_facts(safetensors.torch.load_file(path)) == all_facts(tensors)


def test_a_write_that_fails_part_way_leaves_the_old_file(path):
    code = """
import os, resource, sys, numpy, tensorferry
os.posix_fallocate = lambda *_: None  # As where it reserves nothing.
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, 2_000_000))
try:
    tensorferry.save({"new": numpy.ones(2_000_000, "u1")}, sys.argv[1])
except OSError as error:
    print(error.errno)
"""
    assert run_python(code, path) == f"{errno.EFBIG}\n"
    assert_only_the_old_file(path)


def test_a_file_may_be_saved_over_itself_and_keeps_its_mode(path):
    path.chmod(0o640)
    weights = load(path)
    save({"new": weights["old"] * 2, **weights}, path)
    assert (weights["old"].sum(), load(path)["new"].sum()) == (3, 6)
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"w": [1.0]}, None, "tensor 'w': .*not list"),
        ({"w": np.zeros(1, "c16")}, None, "tensor 'w': safetensors has no complex128"),
        ({"w": np.array(["text"])}, None, "tensor 'w': Unsupported dtype"),
        ({"w": torch.eye(2).to_sparse()}, None, "tensor 'w': .*not plain strided"),
        ({"w": torch.ones(2, device="meta")}, None, "tensor 'w'"),
        ({"__metadata__": np.zeros(1)}, None, "keeps that name"),
        ({1: np.zeros(1)}, None, "must be a str"),
        ([np.zeros(1)], None, "mappings"),
        ({}, {"step": 4}, "'step' to 4"),
        ({}, {"essay": "x" * 100_000_000}, "100 MB"),
    ],
    ids=range(10),
)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path, tensors, metadata, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        save(tensors, path, metadata=metadata)
    assert_only_the_old_file(path)


def test_a_wrong_path_is_named(tmp_path):
    for target, error in ((tmp_path, IsADirectoryError), (tmp_path / "no/w", FileNotFoundError)):
        with pytest.raises(error, match=str(target)):
            save({}, target)


def test_a_kill_during_a_save_leaves_the_old_file_and_nothing_else(path):
    code = """
import collections, os, signal, sys, numpy, tensorferry
class Fatal(dict):
    looks = collections.Counter()
    def __getitem__(self, name):
        self.looks[name] += 1
        if self.looks["b"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(name)
tensorferry.save(Fatal(a=numpy.ones(1 << 20), b=numpy.ones(8)), sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", code, path], timeout=60).returncode == -9
    assert_only_the_old_file(path)


@pytest.mark.skipif(not can_run("unshare", "-m", "true"), reason="needs a mount namespace")
def test_a_full_disk_leaves_the_old_file(tmp_path):
    code = """
import os, numpy, tensorferry
tensorferry.save({"old": numpy.ones(3)}, "w")
try:
    tensorferry.save({"new": numpy.ones(1 << 20)}, "w")
except OSError as error:
    print(error, os.listdir(), list(tensorferry.load("w")))
"""
    mount = f'mount -t tmpfs -o size=1m tmpfs {tmp_path} && cd {tmp_path} && exec "$@"'
    output = run_python(code, prefix=["unshare", "-m", "sh", "-c", mount, "-"])
    assert output == "[Errno 28] No space left on device: 'w' ['w'] ['old']\n"


def test_the_data_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    """Also on a file system without unnamed files, such as NFS, which is not at hand."""
    events, real_open, real_sync = [], os.open, os.fsync

    def no_unnamed_files(name, flags, *args, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real_open(name, flags, *args, **options)

    monkeypatch.setattr(os, "open", no_unnamed_files)
    monkeypatch.setattr(os, "fsync", lambda fd: (real_sync(fd), events.append(list(load(path)))))
    save({"new": np.ones(1)}, path)
    assert events == [["old"], ["new"]]
    assert os.listdir(path.parent) == [path.name]
