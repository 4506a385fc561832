"""A file or an index is Corrupt, or else its tensors are just the bytes after the header."""

import json
import pathlib
import tempfile

from tensorferry import Corrupt, load
from tensorferry.tensors.dtypes import DTYPES
from tests.files.crafted import crafted, entry
from tests.fuzz import mutation

FORMAT = mutation.JSON
DATA = bytes(range(24))
_HEADER = {
    "__metadata__": {"format": "pt"},
    "a": entry(0, 16, "F32", [2, 2]),
    "empty": entry(16, 16, "BF16", [0, 3]),
    "packed": entry(16, 17, "F4", [2]),
    "b": entry(17, 24),
}
_INDEX = {"metadata": {"total_size": 24}, "weight_map": {"a": "shard", "b": "shard"}}


def seeds():
    """A whole file, and JSON which `check` also tries as a header and as an index."""
    return [crafted(_HEADER, DATA), json.dumps(_HEADER).encode(), json.dumps(_INDEX).encode()]


def check(data):
    files = {"whole": data, "header": crafted(data, DATA), "index.json": data}
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "shard").write_bytes(crafted(_HEADER, DATA))
        for name, content in files.items():
            (path := pathlib.Path(folder, name)).write_bytes(content)
            try:
                weights = load(path)
            except Corrupt as error:
                str(error).encode()
                continue
            with weights:
                _check(weights, content if name != "index.json" else crafted(_HEADER, DATA))


def _check(weights, content):
    json.dumps([weights.metadata, list(weights)], ensure_ascii=False).encode()
    at = 8 + int.from_bytes(content[:8], "little")
    for name in weights:
        info = weights.info(name)
        if info.dtype in DTYPES:
            assert weights[name].shape == info.shape
            assert weights[name].tobytes() == content[at : at + info.nbytes]
        at += info.nbytes
    assert at == len(content) or not weights
