import shutil

import msgspec
import numpy as np
import pytest

from tensorferry import Corrupt, WeightSync
from tests.support import ROOT
from tests.weights.models import contents, fully_sharded

TENSORS = {
    "layers.0.w": np.arange(12, dtype="f4").reshape(4, 3),
    "layers.1.w": -np.arange(12, dtype="f4").reshape(4, 3),
    "embed": (embed := np.arange(2, dtype="i2")),
    "head": embed,
    "step": np.array(7),
}


@pytest.fixture
def store(embedded, tmp_path):
    """Version 7 of "the policy" from three ranks, and version 8 from ranks 0 and 1 of three."""
    return embedded(dir=shutil.copytree(ROOT / "tests/weights/fixtures/format-1", tmp_path / "d"))


def test_format_1_opens_and_goes_on(store):
    sync = WeightSync(store, "the policy")
    assert (sync.versions(), contents(dict(sync.open()))) == ([7], contents(TENSORS))
    sync.publish(8, fully_sharded(TENSORS, 2, 3), 2, 3)
    assert contents(dict(sync.open(8))) == contents(TENSORS)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda index: [2, "more"], "in format 2. Upgrade"),
        (lambda index: index[:3], "malformed"),
        (lambda index: [*index[:3], index[3][1:], index[4]], "malformed"),
        (lambda index: [*index[:2], [], *index[3:]], "malformed"),
        (lambda index: [*index[:4], index[4].replace(b"float32", b"float33")], "malformed"),
    ],
)
def test_a_later_or_damaged_index_is_refused(store, change, text):
    key = ".weights/the%20policy/index/7/3"
    store[key] = msgspec.msgpack.encode(change(msgspec.msgpack.decode(store[key])))
    with pytest.raises(Corrupt, match=text):
        WeightSync(store, "the policy").open()
