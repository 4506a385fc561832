"""Which of the reader's ports is joined to which of the source's. No I/O."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

Pair = tuple[str, str]  # The labels of two ports.


class Port(NamedTuple):
    """What a peer is told of a usable port."""

    label: str
    network: str  # As a Nic has it.
    partition: int | None = None  # If one was asked for.
    is_spare: bool = False  # Farther from the memory than those that were chosen.


def pair(ours: Sequence[Port], theirs: Sequence[Port]) -> list[Pair]:
    """Uses every port that is not spare, in as few pairs as that takes."""
    ours, theirs = ([port for port in side if not port.is_spare] for side in (ours, theirs))
    if len(ours) < len(theirs):
        return _swapped(_partners(theirs, ours, ()))
    return _partners(ours, theirs, ())


def pair_with_spares(
    ours: Sequence[Port], theirs: Sequence[Port], failed: Collection[Pair]
) -> list[Pair]:
    """For when no pair works, as between GPUs on rails that are isolated from each other.

    Each chosen port gets another partner, which may be a spare one.
    """
    near, their_near = ([port for port in side if not port.is_spare] for side in (ours, theirs))
    pairs = _partners(near, theirs, failed) + _swapped(
        _partners(their_near, ours, _swapped(failed))
    )
    return list(dict.fromkeys(pairs))


def _partners(ours: Sequence[Port], theirs: Sequence[Port], failed: Collection[Pair]) -> list[Pair]:
    """The subnet counts first. Then the name does: hosts that are built alike are cabled alike."""
    labels, uses = {other.label for other in theirs}, Counter[str]()
    chosen: dict[str, str] = {}
    for port in sorted(ours, key=lambda port: port.label not in labels):
        costs = [
            (other.network != port.network, other.label != port.label, uses[other.label], place)
            for place, other in enumerate(theirs)
            if _may_meet(port, other) and (port.label, other.label) not in failed
        ]
        if costs:
            chosen[port.label] = partner = theirs[min(costs)[-1]].label
            uses[partner] += 1
    return [(port.label, chosen[port.label]) for port in ours if port.label in chosen]


def _may_meet(port: Port, other: Port) -> bool:
    """Not across link layers, IP versions or partitions."""
    return (
        port.network.split()[:1] == other.network.split()[:1]
        and (":" in port.network) == (":" in other.network)
        and len({port.partition, other.partition} - {None}) < 2
    )


def _swapped(pairs: Collection[Pair]) -> list[Pair]:
    return [(b, a) for a, b in pairs]
