"""Where a cache's bytes lie, in the form that peers exchange."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorferry.kv.layout import KVLayout


class Placement(NamedTuple):
    """Where one layer's tensor lies. Strides are in bytes, for block, token, head and element."""

    region: int
    offset: int
    strides: tuple[int, int, int, int]


class Part(NamedTuple):
    """Keys, values, or the scales of either."""

    dtype: str
    width: int  # Elements for each token and head.
    layers: list[Placement]


@dataclass(frozen=True)
class Geometry:
    """All that a peer needs in order to find a cache's bytes within its regions."""

    layout: KVLayout
    blocks: int
    parts: dict[str, Part]
