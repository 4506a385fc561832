import collections
import contextlib
import enum

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry import Corrupt, _native
from tensorferry.tensors import codec
from tensorferry.tensors.format import MAX_DEPTH

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(1 << 200), 1 << 200),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters()),
    st.binary(),
    st.sampled_from(["x" * 5000, b"y" * 5000, np.float32(1.5), np.int8(-3), np.bool_(True)]),
)
keys = scalars | st.tuples(st.integers(0, 9), st.text(max_size=2))
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


def packed(value):
    encoded = codec.encode(value)
    data = _native.join(encoded.parts)
    assert len(data) == encoded.nbytes
    assert len(data) % 64 == 0
    return data


def unpacked(data):
    return codec.decode(data, lambda frame: frame.view(data))


@settings(max_examples=400)
@given(values)
def test_values_come_back_with_their_types(value):
    assert repr(unpacked(packed(value))) == repr(value)


@pytest.mark.parametrize(
    "value", [[4, 0, "uint8", [1], "numpy"], (1, 2), {0: 1, 4: [4]}, [[2]], []]
)
def test_values_that_look_like_our_markers_are_returned_as_given(value):
    assert repr(unpacked(packed(value))) == repr(value)


def test_format_1_is_as_the_spec_says():
    header = b"\x93\x01\xa1a\x95\x04\x00\xa5int16\x91\x02\xa5numpy"
    expected = (b"TFVALUE\1" + len(header).to_bytes(8, "little") + header).ljust(64, b"\0")
    assert packed(("a", np.array([1, 2], "i2"))) == expected + b"\1\0\2\0".ljust(64, b"\0")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, {"b": {2}}]}, r"value\['a'\]\[1\]\['b'\]: it is a set"),
        (object(), "value: it is a object"),
        ([collections.Counter()], r"value\[0\]: it is a Counter"),
        (enum.IntEnum("Kind", "a").a, "it is a Kind"),
        (np.array([None, {1}]), r"value\[1\]: it is a set.*register\(set, pack="),
        (np.zeros(1, "i1,i1"), "value: Unsupported dtype"),
        ([np.ma.array([1], mask=[True])], "it is a MaskedArray"),
        ({frozenset(): 1}, "it is a frozenset"),
    ],
)
def test_an_unsupported_object_is_a_type_error_with_its_path(value, message):
    with pytest.raises(TypeError, match=message):
        codec.encode(value)


def test_nesting_is_limited_and_cycles_are_refused():
    nested, cycle, doubling = [], [], []
    cycle.append(cycle)
    for _ in range(MAX_DEPTH - 1):
        nested, doubling = [nested], [doubling, doubling]
    assert unpacked(packed(nested)) == nested
    for value, cause in (([nested], "nests"), (cycle, "contains itself"), (doubling, "over")):
        with pytest.raises(ValueError, match=cause):
            codec.encode(value)


SAMPLE = packed({"t": np.ones((2, 3), "f4"), "b": b"z" * 4096, (1, "é"): [1 << 70, 2j, np.int8(1)]})


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(0, 127), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_mutated_value_decodes_or_is_corrupt(changes):
    data = bytearray(SAMPLE)
    for position, byte in changes:
        data[position] = byte
    with contextlib.suppress(Corrupt):
        unpacked(bytes(data))
        assert data[:8] == SAMPLE[:8]
