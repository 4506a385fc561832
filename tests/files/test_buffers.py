import array
import gc
import mmap
import os
import pathlib

import numpy as np
import pytest

from tensorferry import MmapStorage, frombuffer
from tensorferry.tensors.dtypes import DTYPES, numpy_dtype
from tests.support import FRAMEWORKS, eventually, facts, pointer, random_bits
from tests.tensors.test_frameworks import LACKS


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def dump(tmp_path):
    np.arange(64, dtype=np.float32).tofile(tmp_path / "dump.bin")
    return tmp_path / "dump.bin"


def is_mapped(path):
    gc.collect()
    return str(path) in pathlib.Path("/proc/self/maps").read_text()


def test_every_dtype_is_exact_at_any_offset(tmp_path, framework):
    for name in sorted(DTYPES.keys() - LACKS[framework] - LACKS["numpy"]):
        values = random_bits((40,), numpy_dtype(name))
        for offset in (0, 1, 3 * values.itemsize, 4096):
            data = bytes(offset) + values.tobytes()
            path = tmp_path / f"{name}-{offset}"
            path.write_bytes(data)
            storage = MmapStorage(path, len(data))
            for count, expected in ((-1, values), (7, values[:7]), (0, values[:0])):
                sliced = storage.get_slice(name, offset, count, framework=framework)
                viewed = frombuffer(bytearray(data), name, count, offset, framework=framework)
                assert facts(sliced) == facts(viewed) == facts(expected), (name, offset, count)


def test_a_slice_is_a_view_that_outlives_its_storage(dump, framework):
    with MmapStorage(dump) as storage:
        first, second = (storage.get_slice("float32", 64, 12, framework=framework) for _ in "ab")
        assert pointer(first) == pointer(second) == pointer(storage.get_slice("uint8")) + 64
    with pytest.raises(ValueError, match="closed"):
        storage.get_slice("float32")
    del storage, first
    assert is_mapped(dump)
    assert second.reshape([3, 4])[2].tolist() == [24, 25, 26, 27]
    del second
    eventually(lambda: not is_mapped(dump))


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
def test_writes_reach_a_buffer_but_never_a_file(dump, framework):
    before, buffer = dump.read_bytes(), bytearray(8)
    MmapStorage(dump).get_slice("float32", framework=framework)[1] = -1
    frombuffer(buffer, "int32", framework=framework)[1] = -1
    assert dump.read_bytes() == before
    assert buffer == bytes(4) + b"\xff" * 4


def test_a_view_holds_its_buffer_open(framework):
    buffer = mmap.mmap(-1, 4096)
    buffer[:4] = b"\1\2\3\4"
    tensor = frombuffer(buffer, "uint8", 4, framework=framework)
    with pytest.raises(BufferError):
        buffer.close()
    del buffer
    gc.collect()
    assert tensor.tolist() == [1, 2, 3, 4]


def test_ordinary_buffers_of_any_shape_work():
    halves = np.ones((2, 2), numpy_dtype("bfloat16"))
    assert frombuffer(halves, "uint16").tolist() == [0x3F80] * 4
    assert frombuffer(array.array("i", [5, 6]), np.int32, offset=4).tolist() == [6]
    assert not frombuffer(b"ab", "uint8").flags.writeable
    for buffer in (halves.T, np.array([None])):
        with pytest.raises(ValueError, match="C-contiguous"):
            frombuffer(buffer, "uint8")
    with pytest.raises(TypeError, match="bytes-like"):
        frombuffer("text", "uint8")


def test_empty_files_and_buffers_give_empty_tensors(tmp_path, framework):
    (tmp_path / "empty").touch()
    sliced = MmapStorage(tmp_path / "empty").get_slice("int64", framework=framework)
    assert (
        facts(sliced)
        == facts(frombuffer(b"", "int64", framework=framework))
        == ("int64", (0,), b"")
    )


@pytest.mark.parametrize(
    ("offset", "count", "cause"),
    [
        (0, 65, "need 260 bytes"),
        (4, 64, "has 252 after offset 4"),
        (257, 0, "past the end"),
        (-4, 1, "offset must be at least 0"),
        (0, -2, "count must be at least -1"),
        (0, 1 << 70, "need"),
        (1, -1, "not a whole number"),
    ],
)
def test_a_slice_out_of_range_is_a_value_error(dump, offset, count, cause):
    with pytest.raises(ValueError, match=cause):
        MmapStorage(dump).get_slice("float32", offset, count)
    with pytest.raises(ValueError, match=cause):
        frombuffer(dump.read_bytes(), "float32", count, offset)


def test_nbytes_bounds_the_storage_and_must_fit_the_file(dump):
    assert len(MmapStorage(dump, "0.125 KiB").get_slice("float32")) == 32
    for nbytes, cause in (
        (257, "has 256"),
        ("1kB", "is 1,000"),
        ("lots", "such as"),
        (-1, "least"),
    ):
        with pytest.raises(ValueError, match=cause):
            MmapStorage(dump, nbytes)


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, error in (("pipe", ValueError), (".", IsADirectoryError), ("no", FileNotFoundError)):
        with pytest.raises(error, match=tmp_path.name):
            MmapStorage(tmp_path / name)
