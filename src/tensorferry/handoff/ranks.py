"""A rank's place in its worker, and whether some ranks make up a whole worker. No I/O."""

from collections.abc import Collection, Iterable
from typing import NamedTuple


class Rank(NamedTuple):
    """One of `tp_size` ranks that hold the same layers. Other pipeline stages hold the rest."""

    tp_rank: int
    tp_size: int
    absent_layers: int = 0  # A mask of the layers that it does not hold.
    layers: int = 1  # Of all stages.

    def __str__(self) -> str:
        stage = " in one stage" if self.absent_layers else ""
        return f"rank {self.tp_rank} of {self.tp_size}{stage}"


def cover_a_worker(ranks: Iterable[Rank], tp_size: int) -> bool:
    """Whether, of the ranks with this TP size, some hold each layer at each TP rank."""
    absent: dict[int, int] = {}
    for rank in ranks:
        if rank.tp_size == tp_size:
            absent[rank.tp_rank] = absent.get(rank.tp_rank, -1) & rank.absent_layers
    return len(absent) == tp_size and not any(absent.values())


def are_one_worker(ranks: Collection[Rank]) -> bool:
    """Whether they cover a worker, with no rank to spare."""
    sizes = {(rank.tp_size, rank.layers) for rank in ranks}
    if len(sizes) != 1:
        return False
    [(tp_size, layers)] = sizes
    held = sum(layers - rank.absent_layers.bit_count() for rank in ranks)
    return held == layers * tp_size and cover_a_worker(ranks, tp_size)


def listed(ranks: Iterable[Rank]) -> str:
    return ", ".join(map(str, sorted(ranks))) or "none"
