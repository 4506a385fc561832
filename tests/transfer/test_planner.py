"""The planner against plain numpy slicing."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorferry import _native
from tensorferry.tensors.shard import UNBOUNDED, Paging, Shard
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.planner import Planner, Slice
from tensorferry.transfer.regions import locate

SENTINEL = 0


def slices(box):
    return tuple(slice(axis.start, axis.stop) for axis in box)


def boxes_in(shape):
    def axis(length):
        ends = st.tuples(st.integers(0, length), st.integers(0, length))
        return st.just(range(length)) | ends.map(lambda pair: range(*sorted(pair)))

    return st.tuples(*map(axis, shape))


@st.composite
def views(draw, shape, dtype):
    """Full of sentinels, with its axes in any order, some of them reversed or with gaps."""
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    memory = np.full([max(1, shape[n] * abs(steps[n])) for n in order], SENTINEL, dtype)
    stepped = memory.transpose(np.argsort(order))[tuple(slice(None, None, n) for n in steps)]
    return stepped[tuple(map(slice, shape))]


class Side:
    """Shards, and the arrays that they describe. With a block size they are paged, by one table."""

    def __init__(self, draw, length):
        self.draw, self.length = draw, length
        self.block_size = draw(st.sampled_from([None, 1, 2, 3, 8]))
        self.blocks = -(-length // (self.block_size or 1)) + 1
        self.table = np.array(draw(st.permutations(range(self.blocks))), np.int64)
        self.held = []

    def add(self, tensor, box, dtype):
        shape = tuple(map(len, box))
        if self.block_size:
            box, shape = (range(self.length), *box[1:]), (self.blocks, self.block_size, *shape[1:])
        array = self.draw(views(shape, dtype))
        self.held.append((tensor, box, array))
        return box, array

    def index(self, box):
        """Where a shard's elements are in its array."""
        if not self.block_size:
            return ...
        block, slot = np.divmod(np.array(box[0], int), self.block_size)
        return self.table[block], slot

    def shards(self):
        self.regions, places = locate([array for *_, array in self.held])
        shards = []
        for ((name, layer), box, array), place in zip(self.held, places, strict=True):
            strides, paging = array.strides, None
            if self.block_size:
                box, paging = (
                    (UNBOUNDED, *box[1:]),
                    Paging(self.block_size, strides[0], self.blocks),
                )
                strides = strides[1:]
            shards.append(Shard(name, box, array.itemsize, *place, strides, paging, layer))
        return shards


def cut_up(draw, shape, axes):
    """Disjoint boxes, which may leave some of the shape out."""
    edges = [
        sorted({0, length} | (draw(st.sets(st.integers(0, length), max_size=1)) if cut else set()))
        for length, cut in zip(shape, axes, strict=True)
    ]
    grid = itertools.product(*([range(*p) for p in itertools.pairwise(each)] for each in edges))
    return [box for box in grid if draw(st.integers(0, 5)) < 5]


@settings(max_examples=250)
@given(st.data())
def test_a_plan_copies_what_numpy_slicing_would(data):
    draw = data.draw
    shape = draw(st.integers(1, 12)), *draw(st.lists(st.integers(1, 4), max_size=2))
    source, destination, wholes = Side(draw, shape[0]), Side(draw, shape[0]), {}
    for number, tensor in enumerate([("a", 0), ("a", 1), ("b", 0)][: draw(st.integers(1, 3))]):
        dtype, size = draw(st.sampled_from(["u2", "u2", "u8"])), math.prod(shape)
        values = np.arange(1 + number * size, 1 + (number + 1) * size, dtype=dtype).reshape(shape)
        wholes[tensor] = np.full_like(values, SENTINEL)  # What the sources have of it.
        for given_box in cut_up(draw, shape, [not source.block_size] + [True] * len(shape[1:])):
            box, array = source.add(tensor, given_box, dtype)
            array[source.index(box)] = wholes[tensor][slices(box)] = values[slices(box)]
        for box in draw(st.lists(boxes_in(shape), min_size=1, max_size=2)):
            destination.add(tensor, box, dtype)

    planner, tables = (
        Planner(source.shards(), destination.shards()),
        (source.table, destination.table),
    )
    box, numbers = draw(boxes_in(shape)), range(len(destination.held))
    if draw(st.booleans()):
        box = (box[0], *map(range, shape[1:]))
        plan = planner.plan(*tables, box[0])
    else:
        plan, numbers = Plan([], []), draw(st.frozensets(st.sampled_from(numbers), min_size=1))
        planner.extend(plan, Slice(box, numbers), *tables)
    walks = source.regions.resolve(plan.source), destination.regions.resolve(plan.destination)
    _native.copy(walks[0].walk, walks[1].walk, _native.Gate())

    copied = 0
    for number, (tensor, held, array) in enumerate(destination.held):
        wanted, expected = np.full_like(wholes[tensor], SENTINEL), np.full_like(array, SENTINEL)
        if number in numbers:
            wanted[slices(box)] = wholes[tensor][slices(box)]
        expected[destination.index(held)] = wanted[slices(held)]
        assert np.array_equal(array, expected)
        assert np.count_nonzero(array.base) == np.count_nonzero(expected)  # Nothing in the gaps.
        copied += np.count_nonzero(expected) * array.itemsize
    assert walks[0].walk.nbytes == copied


def pool(layers, heads, width, block_size, heads_first):
    head, token = (block_size * width, width) if heads_first else (width, heads * width)
    box, block = (UNBOUNDED, range(heads), range(width)), block_size * heads * width
    paging = Paging(block_size, block, 1 << 10)
    return [Shard("k", box, 1, n, 0, (token, head, 1), paging, n) for n in range(layers)]


@pytest.mark.parametrize(("layers", "heads", "width"), [(1, 2, 2), (80, 64, 1 << 12)])
def test_a_plan_grows_with_the_block_table_and_not_with_the_payload(layers, heads, width):
    sides = pool(layers, heads, width, 16, True), pool(layers, heads, width, 32, False)
    planner, table = Planner(*sides), np.arange(100)
    for [pieces] in planner.plan(table, table, range(1600)):
        assert (len(pieces.offsets), len(pieces.rows)) == (layers, 100)
    everything = Slice((range(1600), range(heads), range(width)), frozenset(range(layers)))
    assert planner.nbytes(everything) == 1600 * layers * heads * width


def test_neighbouring_source_blocks_are_read_as_one_whatever_their_order_in_the_table():
    shards = pool(1, 2, 4, 16, True)
    plan = Planner(shards, shards).plan(np.array([5, 3, 4]), np.array([0, 1, 2]), range(48))
    assert _native.Walk(np.array([[0, 1 << 20]]), plan.source).spans() == [(3 * 128, 3 * 128)]
