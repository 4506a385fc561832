"""The names of one WeightSync's keys and locks. After its kind, each has its version."""

import urllib.parse

from tensorferry.store.protocol import WEIGHTS_PREFIX


class Keys:
    def __init__(self, name: str) -> None:
        self.prefix = f"{WEIGHTS_PREFIX}{urllib.parse.quote(name, safe='')}/"
        self.indexes = f"{self.prefix}index/"
        self.signals = f"{self.prefix}after/"

    def index(self, version: int, ranks: int) -> str:
        return f"{self.indexes}{version}/{ranks}"

    def after(self, version: int | None) -> str:
        """It is set when a version follows this one, or with None when a first one comes."""
        return f"{self.signals}{-1 if version is None else version}"

    def of_rank(self, rank: int) -> str:
        return f"{self.prefix}rank.{rank}/"

    def part(self, version: int, ranks: int, rank: int) -> str:
        return f"{self.of_rank(rank)}{version}/{ranks}/part"

    def parts(self, version: int, ranks: int) -> list[str]:
        return [self.part(version, ranks, rank) for rank in range(ranks)]

    def packs(self, version: int, rank: int, attempt: str) -> str:
        return f"{self.of_rank(rank)}{version}/packs/{attempt}/"

    def owner(self, version: int, ranks: int, digest: str) -> str:
        """It holds the rank that stores a group. While that one does so, it is a lock."""
        return f"{self.prefix}owner/{version}/{ranks}/{digest}"

    def slices(self, version: int, identity: str) -> str:
        return f"{self.prefix}slices/{version}/packs/{identity}/"

    def lock(self, purpose: str, version: int) -> str:
        return f"{self.prefix}{purpose}/{version}"

    def parse(self, key: str) -> tuple[str, int, list[str]] | None:
        """Its kind, its version and the rest. None for a key that is not of this form."""
        kind, version, *rest = [*key.removeprefix(self.prefix).split("/"), ""]
        is_number = version.isascii() and version.removeprefix("-").isdecimal()
        return (kind, int(version), rest[:-1]) if is_number else None
