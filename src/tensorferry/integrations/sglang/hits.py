"""After how many pages a request can go on from what is stored of each pool."""

from collections.abc import Sequence

from tensorferry.store import chains
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps


def look_up(
    session: Session, pools: list[tuple[str, int | None]], keys: list[str]
) -> Steps[list[set[int]]]:
    """The `stops` of each pool, which is given by its keys' prefix and its window."""
    found: list[set[int]] = []
    for prefix, window in pools:
        present = yield from chains.present(session, [prefix + key for key in keys])
        found.append(stops(present, window))
        if len(found) == 1:  # The others are of no use beyond the main pool.
            keys = keys[: max(found[0], default=0)]
    return found


def stops(present: Sequence[bool], window: int | None) -> set[int]:
    """It needs the last `window` pages before a stop, or with None all of them."""
    found, unbroken = set(), 0
    for stop, is_present in enumerate(present, 1):
        unbroken = unbroken + 1 if is_present else 0
        if unbroken >= min(stop, window or stop):
            found.add(stop)
    return found
