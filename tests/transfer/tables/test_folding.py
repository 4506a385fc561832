"""A folded table makes the same copies, in far fewer numbers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry._native import Table, Walk
from tensorferry.net.wire import MAX_FRAME, frame
from tensorferry.transfer.tables.folding import plans_for
from tensorferry.transfer.tables.messages import Pull
from tensorferry.transfer.tables.registrations import Placed
from tensorferry.transfer.transports.base import PeerRegion

SIZE = 1 << 24


def side(start, on_gpu):
    """Regions with no gap between them."""
    return Placed([PeerRegion(start + n * SIZE, SIZE, False, gpu) for n, gpu in enumerate(on_gpu)])


def table_of(*columns):
    table = Table()
    table.add(*(np.ravel(each).tolist() for each in np.broadcast_arrays(*columns)))
    return table


def addresses(spans):
    return [byte for start, nbytes in spans for byte in range(start, start + nbytes)]


def bytes_moved(plans, source, destination):
    """Each byte's two addresses."""
    moved = []
    for route, plan in plans:
        there = Walk(source.table[source.on_gpu == route.from_gpu], plan.source)
        here = Walk(destination.table[destination.on_gpu == route.to_gpu], plan.destination)
        moved += zip(addresses(there.spans()), addresses(here.spans()), strict=True)
    return sorted(moved)


# Two regions, two offsets, a length, a count and two strides. Few values, so that they repeat.
_REGION, _OFFSET = st.integers(0, 2), st.sampled_from([100, 108, 164, 5000])
_STRIDE = st.sampled_from([-8, 0, 4, 8, 16])
_LOOPS = st.tuples(
    *(_REGION, _REGION, _OFFSET, _OFFSET),
    *(st.sampled_from([0, 3, 4, 8]), st.integers(1, 9), _STRIDE, _STRIDE),
)


@settings(max_examples=150)
@given(st.lists(_LOOPS, max_size=8), st.lists(st.booleans(), min_size=6, max_size=6))
def test_every_byte_goes_where_the_table_says(loops, on_gpu):
    source, destination = side(SIZE, on_gpu[:3]), side(9 * SIZE, on_gpu[3:])
    table, expected = Table(), []
    for there, here, start, end, nbytes, count, step, pace in loops:
        sources = [(1 + there) * SIZE + start + n * step for n in range(count)]
        destinations = [(9 + here) * SIZE + end + n * pace for n in range(count)]
        table.add(sources, destinations, [nbytes] * count)
        pairs = zip(sources, destinations, strict=True)
        expected += [(a + byte, b + byte) for a, b in pairs for byte in range(nbytes)]
    assert table.nbytes == len(expected)
    plans = plans_for(table, source, destination)
    assert bytes_moved(plans, source, destination) == sorted(expected)


@pytest.mark.parametrize("page", [1, 16])
def test_a_piece_for_each_token_and_layer_becomes_a_row_for_each_page(page):
    layers, pages = np.arange(64)[:, None, None], np.arange(128)[:, None] ** 2 % 251 * 2
    tokens = pages * page + np.arange(page)
    table = table_of((1 + layers) * SIZE + tokens * 2048, (99 + layers) * SIZE + tokens * 512, 512)
    [(_, plan)] = plans_for(table, side(SIZE, [False] * 64), side(99 * SIZE, [False] * 64))
    [source], [destination] = plan
    assert (len(source.offsets), len(source.rows), source.run) == (64, 128, 512)
    assert source.loops == ((16, 2048),) * (page > 1)
    assert (destination.loops, destination.run) == ((), page * 512)


def test_a_table_that_does_not_fold_is_cut_into_plans_that_fit_in_a_frame():
    count = 1 << 21
    offsets = np.random.default_rng(0).integers(SIZE - 1, size=count)
    only = side(SIZE, [False])
    plans = plans_for(table_of(SIZE + offsets, SIZE + offsets[::-1], 1), only, only)
    assert sum(plan.nbytes for _, plan in plans) == count
    assert all(len(frame(Pull("", "", *plan, 0, 0))) < MAX_FRAME for _, plan in plans)


@pytest.mark.parametrize("address", [SIZE - 1, 2 * SIZE - 4, 3 * SIZE - 7, 3 * SIZE])
def test_a_copy_outside_one_region_is_refused_with_its_side_and_address(address):
    both, inside = side(SIZE, [False, False]), [SIZE, SIZE + 8]
    for name, columns in [
        ("sender", ([SIZE, address], inside)),
        ("receiver", (inside, [SIZE, address])),
    ]:
        with pytest.raises(ValueError, match=f"the {name} has not .* 8 bytes at {address:#x}"):
            plans_for(table_of(*columns, 8), both, both)


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        (([1, 2], [1], [1, 1]), "a source, a destination and a length"),
        (([1, -2], [1, 2], [1, 1]), "negative"),
        (([1, 2], [1, 2], [1, -1]), "negative"),
        (([1, 2], [1, 2], [1 << 62, 1 << 62]), "overflow"),
    ],
)
def test_wrong_columns_add_nothing(columns, problem):
    table = Table()
    with pytest.raises(ValueError, match=problem):
        table.add(*columns)
    assert (len(table), table.nbytes) == (0, 0)
