"""Decides whether a file and an index of the same name are parts of one model, or two saves.

Saving over a checkpoint does not clear it away. transformers leaves the old index when it goes from
shards to one file, and the old file when it goes to shards.
"""

import logging
import os

import numpy as np

from tensorferry.errors import Corrupt
from tensorferry.files.checkpoint import Checkpoint, read_index, require_files
from tensorferry.files.header import TensorInfo, read_header
from tensorferry.files.mapping import map_private, open_regular
from tensorferry.files.names import is_numbered
from tensorferry.tensors.dtypes import Array

_COMPARED_BYTES = 1 << 20

log = logging.getLogger("tensorferry")

_Tensors = dict[str, tuple[TensorInfo, Array]]


def has_shards(index: Checkpoint) -> bool:
    """Whether any shard exists. A later save removes numbered files, but not extras such as mtp."""
    numbered = [path for path in index.files if is_numbered(os.path.basename(path))]
    return any(map(os.path.lexists, numbered or index.files))


def single_or_indexed(single: str, indexes: list[str], *, alone: bool) -> Checkpoint:
    """`alone` says that the folder has no other safetensors file."""
    for path in indexes:
        try:
            index = read_index(path)
        except (Corrupt, FileNotFoundError) as error:
            if not alone:
                raise
            log.warning("Loading %s without its index. %s", single, error)
            continue
        others = index._replace(files=[file for file in index.files if file != single])
        if not others.files:
            continue
        if single in index.files:
            elsewhere = {name for name, file in index.promised.items() if file != single}
            if not elsewhere <= _tensors([single]).keys():
                return require_files(index)
        if has_shards(others):
            _require_single_is_current(single, path, others.files, set(index.promised))
    return Checkpoint([single], {}, {})


def _require_single_is_current(single: str, index: str, shards: list[str], names: set[str]) -> None:
    ours = _tensors([single])
    try:
        theirs = _tensors(shards)
    except (Corrupt, FileNotFoundError):
        if not _is_newer(index, [single]):  # The single file is the only whole model.
            return
    else:
        if ours.keys() == names and all(_same(ours.get(n), theirs[n]) for n in theirs):
            return
        if _is_newer(single, [index, *shards]):
            return
    raise ValueError(
        f"{os.path.dirname(single) or '.'} has several checkpoints that differ, as saving twice "
        f"can leave. Remove the old one, or name one of: {os.path.basename(single)!r}, "
        f"{os.path.basename(index)!r}."
    )


def _is_newer(path: str, others: list[str]) -> bool:
    """A link into a download cache has only the time of its download, which tells nothing."""
    if os.path.islink(path):
        return False
    return all(os.stat(path).st_mtime_ns > os.stat(other).st_mtime_ns for other in others)


def _tensors(paths: list[str]) -> _Tensors:
    tensors: _Tensors = {}
    for path in paths:
        with open_regular(path) as file:
            header = read_header(file)
            memory = map_private(file, header.file_size)
        for name, (info, offset) in header.tensors.items():
            tensors[name] = info, memory[offset : offset + info.nbytes]
    return tensors


def _same(first: tuple[TensorInfo, Array] | None, second: tuple[TensorInfo, Array]) -> bool:
    if first is None or first[0] != second[0]:
        return False
    parts = (slice(at, at + _COMPARED_BYTES) for at in range(0, first[0].nbytes, _COMPARED_BYTES))
    return all(np.array_equal(first[1][part], second[1][part]) for part in parts)
