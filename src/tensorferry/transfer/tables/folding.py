"""From a table of copies to a plan for each route. No I/O."""

import numpy as np
from numpy.typing import NDArray

from tensorferry._native import Table
from tensorferry.transfer.plan import Pieces, Plan
from tensorferry.transfer.tables.messages import Route
from tensorferry.transfer.tables.registrations import Placed

_COPIES_PER_PLAN = 1 << 18  # Even if none of them fold, the plan fits in a frame.
_ROUTES = [Route(from_gpu, to_gpu) for from_gpu in (True, False) for to_gpu in (True, False)]


def plans_for(table: Table, source: Placed, destination: Placed) -> list[tuple[Route, Plan]]:
    """ValueError if a copy lies outside the regions of either side."""
    found: list[tuple[Route, Plan]] = []
    for begin in range(0, len(table), _COPIES_PER_PLAN):
        plans: dict[Route, Plan] = {}
        for pair in table.fold(begin, begin + _COPIES_PER_PLAN, source.table, destination.table):
            there, here = (_pieces(*side) for side in pair)
            routes = 2 * ~source.on_gpu[there.regions] + ~destination.on_gpu[here.regions]
            for route in set(routes.tolist()):
                plan = plans.setdefault(_ROUTES[route], Plan([], []))
                plan.source.append(_select(there, routes == route, source))
                plan.destination.append(_select(here, routes == route, destination))
        found += plans.items()
    return found


def _pieces(
    regions: bytes, offsets: bytes, rows: bytes, loops: tuple[tuple[int, int], ...], run: int
) -> Pieces:
    arrays = [np.frombuffer(each, np.int64) for each in (regions, offsets, rows)]
    return Pieces(arrays[0], arrays[1], arrays[2], loops, run)


def _select(pieces: Pieces, chosen: NDArray[np.bool_], placed: Placed) -> Pieces:
    regions = pieces.regions[chosen]
    offsets = pieces.offsets[chosen] + placed.starts[regions]
    return pieces._replace(regions=placed.numbers[regions], offsets=offsets)
