import io
import json
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry import Corrupt, load
from tests.files.crafted import crafted, entry

GOOD = safetensors.numpy.save(
    {"a": np.arange(6, dtype="f4").reshape(2, 3), "b": np.ones(3, "i2"), "c": np.zeros(0, "u1")},
    {"k": "v"},
)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1\n"
TWICE = f'{{"w": {json.dumps(entry(0, 1))}, "\\u0077": {json.dumps(entry(0, 1))}}}'.encode()


def torch_saved(**options):
    torch.save({"w": torch.ones(2)}, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


BAD = {
    "empty": (b"", "truncated"),
    "cut in the header": (GOOD[:30], "truncated"),
    "cut in the data": (GOOD[:-1], "tensor 'b' .*truncated"),
    "huge header": ((100_000_001).to_bytes(8, "little") + b"{}", "100 MB"),
    "overlap": (crafted({"a": entry(0, 4), "w": entry(2, 6)}, bytes(6)), "'w' overlaps tensor 'a'"),
    "gap": (crafted({"a": entry(0, 2), "w": entry(4, 6)}, bytes(6)), "gap .*tensor 'w'"),
    "gap at the end": (crafted({"w": entry(0, 2)}, bytes(6)), "gap of 4 bytes after tensor 'w'"),
    "out of range": (crafted({"w": entry(0, 9)}, bytes(6)), "'w' is out of range"),
    "backwards": (crafted({"w": entry(4, 0, shape=[4])}, bytes(4)), "'w' .*offsets"),
    "wrong size": (crafted({"w": entry(0, 4, "F32", [2])}, bytes(4)), "'w' .*does not match"),
    "overflow": (crafted({"w": entry(0, 0, shape=[1 << 32] * 2)}), "'w' overflows"),
    "overflow beside 0": (crafted({"w": entry(0, 0, shape=[0, 1 << 63])}), "'w' overflows"),
    "many axes": (crafted({"w": entry(0, 1, shape=[1] * 65)}, b"1"), "'w' is malformed"),
    "negative": (crafted({"w": entry(0, 1, shape=[-1, -1])}, b"1"), "'w' is malformed"),
    "true as a size": (crafted({"w": entry(0, 1, shape=[True])}, b"1"), "'w' is malformed"),
    "no offsets": (crafted({"w": {"dtype": "U8", "shape": []}}), "'w' .*data_offsets"),
    "duplicate": (crafted(TWICE, b"1"), "duplicate name 'w'"),
    "unknown dtype": (crafted({"w": entry(0, 1, "F7")}, b"1"), "'w' has the unknown dtype 'F7'"),
    "metadata": (crafted({"__metadata__": {"step": 4}}), "metadata"),
    "not JSON": (crafted(b"{nope}"), "JSON"),
    "not UTF-8": (crafted(b'{"\xff": 1}'), "JSON"),
    "deep": (crafted(b"[" * 100_000), "JSON"),
    "a list": (crafted([]), "not an object"),
    "LFS": (LFS, "Git LFS pointer"),
    "web page": (b"<!DOCTYPE html><title>401</title>", "web page"),
    "torch": (torch_saved(), "pickle checkpoint"),
    "old torch": (torch_saved(_use_new_zipfile_serialization=False), "pickle checkpoint"),
    **{f"pickle {n}": (pickle.dumps({"w": 1}, n), "pickle checkpoint") for n in range(2, 6)},
}


@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize("mmap", [True, False])
def test_a_bad_file_is_corrupt_at_once_with_its_name_and_the_cause(tmp_path, case, mmap):
    data, cause = BAD[case]
    (tmp_path / "bad.safetensors").write_bytes(data)
    with pytest.raises(Corrupt, match=f"bad.safetensors: .*{cause}"):
        load(tmp_path / "bad.safetensors", mmap=mmap)


def test_a_header_whose_length_looks_like_a_pickle_opens(tmp_path):
    (tmp_path / "w").write_bytes(crafted(b"{}".ljust(0x0280)))
    assert len(load(tmp_path / "w")) == 0


@settings(max_examples=1500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(GOOD) - 1), st.sampled_from(b'0123468-[]{},:" eFIU\0\xff')),
        min_size=1,
        max_size=2,
    )
)
def test_a_mutated_file_is_corrupt_or_reads_as_the_library_reads_it(tmp_path_factory, changes):
    data = bytearray(GOOD)
    for position, byte in changes:
        data[position] = byte
    path = tmp_path_factory.getbasetemp() / "mutated"
    path.write_bytes(data)
    try:
        theirs = {
            name: (tuple(tensor["shape"]), bytes(tensor["data"]))
            for name, tensor in safetensors.deserialize(bytes(data))
        }
    except safetensors.SafetensorError:
        with pytest.raises(Corrupt):
            load(path)
    else:
        assert {name: (t.shape, t.tobytes()) for name, t in load(path).items()} == theirs
