"""The files that make up a checkpoint, and the index that lists them."""

import json
import os
from pathlib import PurePosixPath
from typing import NamedTuple

from tensorferry.errors import Corrupt
from tensorferry.files.header import MAX_HEADER, parse_object, refuse_other_formats
from tensorferry.files.mapping import file_size, open_regular
from tensorferry.files.names import UNFINISHED


class MissingShard(Corrupt, FileNotFoundError):
    pass


class Checkpoint(NamedTuple):
    files: list[str]
    promised: dict[str, str]  # An index's tensors, each with its file.
    metadata: dict[str, str]
    index_path: str | None = None


def from_file(path: str) -> Checkpoint:
    """A safetensors file alone, or all that an index names."""
    if path.endswith(".json"):
        return require_files(read_index(path))
    _refuse_download_in_place(path)
    return Checkpoint([path], {}, {})


def read_index(path: str) -> Checkpoint:
    """Its files may be missing."""
    with open_regular(path) as file:
        if file_size(file) > MAX_HEADER:
            raise Corrupt(f"Cannot open {path}: an index is at most 100 MB.")
        data = file.read()
    refuse_other_formats(path, data[:64])
    try:
        index = parse_object(data, "utf-8-sig")
    except Corrupt as error:
        raise Corrupt(f"Cannot open {path}: {error}.") from None
    weights, metadata = index.get("weight_map"), index.get("metadata") or {}
    if not (
        isinstance(weights, dict)
        and isinstance(metadata, dict)
        and all(isinstance(name, str) for name in weights.values())
    ):
        raise Corrupt(f"Cannot open {path}: it is not an index, with a weight_map of file names.")
    files = {name: beside(path, name) for name in sorted({*weights.values()})}
    return Checkpoint(
        list(dict.fromkeys(files.values())),
        {tensor: files[name] for tensor, name in weights.items()},
        {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()},
        path,
    )


def beside(path: str, name: str) -> str:
    """The path of a file that the one at `path` names."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise Corrupt(f"Cannot open {path}: its shard {name!r} is outside its folder.")
    # The folder as it was named: in a Hugging Face cache, following the link would leave it.
    return os.path.join(os.path.dirname(path), relative)


def require_files(checkpoint: Checkpoint) -> Checkpoint:
    assert checkpoint.index_path
    for path in checkpoint.files:
        require_file(path, checkpoint.index_path)
    return checkpoint


def require_file(path: str, source: str) -> str:
    """`source` is the index or folder that needs it."""
    if os.path.isfile(path):
        _refuse_download_in_place(path)
        return path
    if os.path.islink(path):
        cause = f", since its link to {os.readlink(path)!r} is broken"
    elif any(os.path.exists(path + ending) for ending in UNFINISHED):
        cause = ", since its download has not finished"
    else:
        cause = ""
    folder = source if os.path.isdir(source) else os.path.dirname(source)
    name = path.removeprefix(os.path.join(folder, ""))
    raise MissingShard(f"Cannot open {source}: its shard {name!r} is missing{cause}.")


def _refuse_download_in_place(path: str) -> None:
    """aria2 gives a file its name and full size at the start, so nothing in it shows the holes."""
    if os.path.exists(f"{path}.aria2"):
        raise MissingShard(
            f"Cannot open {path}: its download has not finished, as its .aria2 file shows."
        )
