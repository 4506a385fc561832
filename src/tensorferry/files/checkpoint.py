"""Which files make up a checkpoint, given a file, an index or a folder."""

import json
import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from tensorferry.errors import Corrupt
from tensorferry.files.header import MAX_HEADER, parse_object, refuse_other_formats
from tensorferry.files.mapping import file_size, open_regular

_INDEX = ".safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)")


class MissingShard(Corrupt, FileNotFoundError):
    pass


class Checkpoint(NamedTuple):
    files: list[str]
    promised: dict[str, str]  # An index's tensors, each with its file.
    metadata: dict[str, str]


def find_checkpoint(path: str) -> Checkpoint:
    if os.path.isdir(path):
        return _from_folder(path)
    return _from_index(path) if path.endswith(".json") else Checkpoint([path], {}, {})


def _from_folder(folder: str) -> Checkpoint:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    indexes = [name for name in names if name.endswith(_INDEX)]
    for name in ("model.safetensors", f"model{_INDEX}", *indexes[: len(indexes) == 1]):
        if name in names:
            return find_checkpoint(os.path.join(folder, name))
    if indexes:
        raise ValueError(f"{folder} has several checkpoints. Name one of: {', '.join(indexes)}.")
    shards = [name for name in names if name.endswith(".safetensors")]
    if not shards:
        for name in names:
            if name.endswith((".bin", ".pt", ".pth", ".ckpt", ".pdparams")):
                raise Corrupt(
                    f"{folder} has no safetensors file, only what looks like a pickle checkpoint "
                    f"({name}). Loading one can run code, so convert it to safetensors."
                )
        raise FileNotFoundError(f"{folder} has no .safetensors file.")
    series = {(m[1], len(m[2]), m[3], int(m[4])) for m in map(_NUMBERED.fullmatch, shards) if m}
    for stem, digits, ending, count in series:
        first = 0 if f"{stem}{0:0{digits}}{ending}" in shards else 1
        for number in range(first, first + count):
            _shard(folder, f"{stem}{number:0{digits}}{ending}", folder)
    return Checkpoint([os.path.join(folder, name) for name in shards], {}, {})


def _from_index(path: str) -> Checkpoint:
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
    # The folder as it was named: in a Hugging Face cache, following the link would leave it.
    files = {
        name: _shard(os.path.dirname(path), name, path) for name in sorted({*weights.values()})
    }
    return Checkpoint(
        list(dict.fromkeys(files.values())),
        {tensor: files[name] for tensor, name in weights.items()},
        {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()},
    )


def _shard(folder: str, name: str, checkpoint: str) -> str:
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise Corrupt(f"Cannot open {checkpoint}: its shard {name!r} is outside its folder.")
    path = os.path.join(folder, relative)
    if not os.path.isfile(path):
        raise MissingShard(f"Cannot open {checkpoint}: its shard {name!r} is missing.")
    return path
