"""How the files of checkpoints are named, by transformers, diffusers and others."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# What downloaders append to a file's name until it is complete. aria2 keeps a second file instead.
UNFINISHED = ".part", ".partial", ".incomplete", ".crdownload", ".download", ".aria2"

# A variant follows ".index" today, and preceded it in older diffusers.
_INDEX = re.compile(r"(.+)\.safetensors(?:\.index(\.[^.]+)?|(\.[^.]+)\.index)\.json", re.DOTALL)
# A variant precedes the numbers today, and followed them in older diffusers.
_SHARD = re.compile(
    r"(?P<prefix>.*?)(?P<number>\d{1,6})"
    r"(?P<suffix>(?:-of-|_of_(?=0))(?P<count>\d{1,6})(?P<variant>\..+)?\.safetensors)",
    re.DOTALL | re.ASCII,
)
# Elsewhere a dot need not start a variant, as in "model.norm.safetensors".
_USUAL_VARIANT = re.compile(r"(?:fp|bf|nf|int|b?float)\d\w*|(?:non[-_])?ema")


class Series(NamedTuple):
    """Shards that are named `prefix`, a number, `suffix`."""

    prefix: str
    suffix: str
    count_named: int


@dataclass
class Family:
    """The files under one name, such as "model" or "model.fp16". Some may be of earlier saves."""

    name: str
    variant_of: str | None = None
    single: str | None = None
    indexes: list[str] = field(default_factory=list)
    series: dict[Series, dict[int, str]] = field(default_factory=dict)  # File names by number.

    @property
    def base(self) -> str:
        return self.variant_of or self.name

    @property
    def shards(self) -> list[str]:
        return [name for numbered in self.series.values() for name in numbered.values()]

    @property
    def label(self) -> str:
        """The file name by which error messages refer to it."""
        return self.indexes[0] if self.indexes else self.single or self.shards[0]


def is_numbered(name: str) -> bool:
    return _SHARD.fullmatch(name) is not None


def whole_series(series: Series, present: dict[int, str]) -> Iterable[str]:
    """The name of each shard that there should be. Some count from 0, and end at either number."""
    first, count = min(*present, 1), series.count_named
    digits = len(present[min(present)]) - len(series.prefix) - len(series.suffix)
    for number in range(first, max(first + count, max(present) + 1)):
        yield present.get(number) or f"{series.prefix}{number:0{digits}}{series.suffix}"


def families_of(names: list[str]) -> dict[str, Family]:
    """Groups file names. A family that is still wholly downloading gets its files' final names."""
    stems = (name.rpartition(".")[0] for name in names if name.endswith(UNFINISHED))
    return _grouped(stems) | _grouped(names)


def _grouped(names: Iterable[str]) -> dict[str, Family]:
    families: dict[str, Family] = {}

    def family(stem: str, variant: str | None) -> Family:
        name = stem + (variant or "")
        found = families.setdefault(name, Family(name))
        base, _, last = name.rpartition(".")
        if variant or (base and _USUAL_VARIANT.fullmatch(last)):
            found.variant_of = stem if variant else base
        return found

    for name in names:
        if index := _INDEX.fullmatch(name):
            family(index[1], index[2] or index[3]).indexes.append(name)
        elif shard := _SHARD.fullmatch(name):
            stem = shard["prefix"].rstrip("-_.").removesuffix(".safetensors")
            series = Series(shard["prefix"], shard["suffix"], int(shard["count"]))
            family(stem, shard["variant"]).series.setdefault(series, {})[int(shard["number"])] = (
                name
            )
        elif name.endswith(".safetensors"):
            family(name.removesuffix(".safetensors"), None).single = name
    return families
