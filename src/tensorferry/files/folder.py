"""Picks the files of a folder that make up its model. docs/files.md has the rules."""

import contextlib
import glob
import logging
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tensorferry.errors import Corrupt
from tensorferry.files.checkpoint import (
    Checkpoint,
    MissingShard,
    beside,
    from_file,
    read_index,
    require_file,
    require_files,
)
from tensorferry.files.names import Family, families_of, whole_series
from tensorferry.files.resaves import has_shards, single_or_indexed

_TRANSFORMERS, _DIFFUSERS, _ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"
_SEPARATE = "consolidated", _ADAPTER  # Mistral's own format and PEFT's: never part of a model.
_WITH_ADAPTER = {_ADAPTER, "new_embeddings", "value_head"}
_LISTED = 8

log = logging.getLogger("tensorferry")


class _Config(msgspec.Struct):
    transformers_weights: str | None = None


def from_folder(folder: str) -> Checkpoint:
    if named := _named_by_config(folder):
        return from_file(named)
    with os.scandir(folder) as entries:
        names = sorted(e.name for e in entries if not (e.name.startswith(".") or e.is_dir()))
    families = families_of(names)
    if not families:
        raise _no_checkpoint(folder, names)
    chosen = _choose_families(folder, families)
    try:
        checkpoint = _assemble(folder, chosen, alone=len(families) == 1)
    except MissingShard as error:
        others = [family.label for family in families.values() if family not in chosen]
        if not others:
            raise
        raise MissingShard(f"{error} For another checkpoint, name it: {_list(others)}.") from None
    used = set(map(os.path.basename, checkpoint.files))
    if unused := [name for family in chosen for name in family.shards if name not in used]:
        source = os.path.basename(checkpoint.index_path or checkpoint.files[0])
        log.warning("Loading %s of %s, and not the shards %s.", source, folder, _list(unused))
    return checkpoint


def _named_by_config(folder: str) -> str | None:
    config = os.path.join(folder, "config.json")
    if os.path.isfile(config):
        with contextlib.suppress(OSError, ValueError, RecursionError):  # It may be another tool's.
            name = msgspec.json.decode(Path(config).read_bytes(), type=_Config).transformers_weights
            if name and os.path.isfile(path := beside(config, name)):
                return path
    return None


def _choose_families(folder: str, families: dict[str, Family]) -> list[Family]:
    """The family that is the model, or the several that are its parts."""
    if (model := families.get(_TRANSFORMERS)) and (model.single or model.indexes):
        return [model]
    left = [family for family in families.values() if family.variant_of not in families]
    if indexed := {family.base for family in left if family.indexes}:
        bases = indexed.difference(_SEPARATE) or indexed
        left = [family for family in left if family.base in bases]
    elif _DIFFUSERS in families and families[_DIFFUSERS].single:
        left = [families[_DIFFUSERS]]
    else:
        main = [family for family in left if family.base not in _SEPARATE]
        if any(family.base in (_TRANSFORMERS, _DIFFUSERS) or family.series for family in main):
            left = main
    if len(left) > 1 and (indexed or not _are_parts_of_one(left)):
        raise _ambiguous(folder, (family.label for family in left))
    return left


def _are_parts_of_one(families: list[Family]) -> bool:
    """Judged by file names. Files that repeat a tensor are refused when they are read."""
    bases = {family.base for family in families}
    return len(bases) == len(families) and (bases.isdisjoint(_SEPARATE) or bases <= _WITH_ADAPTER)


def _assemble(folder: str, families: list[Family], *, alone: bool) -> Checkpoint:
    family = families[0]
    indexes = [os.path.join(folder, name) for name in family.indexes]
    if family.single and (indexes or family.name in (_TRANSFORMERS, _DIFFUSERS)):
        single = require_file(os.path.join(folder, family.single), folder)
        return single_or_indexed(single, indexes, alone=alone and not family.series)
    if indexes:
        return _from_indexes(folder, family, [require_file(path, folder) for path in indexes])
    files = []
    for family in families:
        names = [whole_series(*each) for each in family.series.items()]
        names += [[family.single]] if family.single else []
        saves = [[require_file(os.path.join(folder, n), folder) for n in each] for each in names]
        if len(saves) > 1:
            raise ValueError(
                f"{folder} has files of several saves, and no index to tell which is meant: "
                f"{_list(os.path.basename(save[0]) for save in saves)}. Remove the old ones."
            )
        files += saves[0]
    return Checkpoint(sorted(files), {}, {})


def _from_indexes(folder: str, family: Family, paths: list[str]) -> Checkpoint:
    """A variant may have two indexes, named as new and as old diffusers names them."""
    indexes = list(map(read_index, paths))
    current = [index for index in indexes if has_shards(index)] or indexes
    if any(index.promised != current[0].promised for index in current):
        raise _ambiguous(folder, family.indexes)
    index = current[0]
    if not index.files:
        raise Corrupt(f"Cannot open {index.index_path}: it names no tensors.")
    try:
        return require_files(index)
    except MissingShard as error:
        if has_shards(index) or not family.shards:
            raise
        raise MissingShard(
            f"{error} The folder has other shards, such as {family.shards[0]!r}. If those are the "
            "model, remove the index."
        ) from None


def _ambiguous(folder: str, names: Iterable[str]) -> ValueError:
    return ValueError(f"{folder} has several checkpoints. Name one of: {_list(names)}.")


def _no_checkpoint(folder: str, names: list[str]) -> Exception:
    # A diffusers pipeline, a trainer's output, or a repository in the Hugging Face cache.
    patterns = "*/*.safetensors", "snapshots/*/*.safetensors"
    found = {os.path.dirname(p) for each in patterns for p in glob.iglob(each, root_dir=folder)}
    hint = f" These folders within it have some: {_list(sorted(found))}." if found else ""
    for name in names:
        if name.endswith((".bin", ".pt", ".pth", ".ckpt", ".pdparams")):
            return Corrupt(
                f"{folder} has no safetensors file, only what looks like a pickle checkpoint "
                f"({name}). Loading one can run code, so convert it to safetensors.{hint}"
            )
    return FileNotFoundError(f"{folder} has no .safetensors file.{hint}")


def _list(names: Iterable[str]) -> str:
    every = list(names)
    rest = f" and {len(every) - _LISTED} more" if len(every) > _LISTED else ""
    return ", ".join(map(repr, every[:_LISTED])) + rest
