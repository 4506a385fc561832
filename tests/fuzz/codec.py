"""A stored value is Corrupt, or else it is one that could have been stored."""

import collections

import msgspec
import numpy as np

from tensorferry import Corrupt, Unavailable, _native
from tensorferry.store.values import unpack
from tensorferry.tensors import codec
from tensorferry.tensors.dtypes import DTYPES, numpy_dtype

_VALUES = [
    np.ones((2, 3), "f4"),
    {"t": np.ones(3, numpy_dtype("bfloat16")), (1, "é"): [1 << 70, 2j, np.int8(1), None]},
    collections.OrderedDict(a=(b"z" * 4096, 0.5, True), b=np.empty((0, 2), bool)),
    [np.array(["é"]), np.array([None, {np.str_("k"): np.bytes_(b"v")}])],
]


def _packed(value):
    return _native.join(codec.encode(value).parts)


def seeds():
    """Headers alone, which `check` also tries inside a value; and one whole value."""
    packed = list(map(_packed, _VALUES))
    return [packed[0], *(p[16 : 16 + int.from_bytes(p[8:16], "little")] for p in packed)]


def value_with(header, version=b"\1"):
    header = header if isinstance(header, bytes) else msgspec.msgpack.encode(header)
    return b"TFVALUE" + version + len(header).to_bytes(8, "little") + header + b"\1" * 4300


def check(data):
    for stored in (data, value_with(data), value_with(data, b"\2")):
        frames = []
        try:
            codec.map_frames(codec.outline(stored), frames.append, lambda *_: None)
            value = unpack(np.frombuffer(stored, np.uint8), "numpy", None)
        except (Corrupt, Unavailable):  # The second is for a class that is not registered.
            continue
        for frame in frames:
            assert frame.dtype in DTYPES
            assert frame.framework in ("numpy", "torch", "jax", "paddle")
            assert list(frame.view(stored).shape) == frame.shape
        again = _packed(value)
        assert _packed(unpack(np.frombuffer(again, np.uint8), None, None)) == again
