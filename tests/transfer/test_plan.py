import itertools
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorferry import _native
from tensorferry.tensors.shard import Shard
from tensorferry.transfer.plan import Pieces
from tensorferry.transfer.planner import Planner
from tensorferry.transfer.regions import locate, region_table
from tests.support import random_bits, run_python


def pieces(offsets=(0,), rows=(0,), loops=(), run=1, region=0):
    offsets, rows = np.array(offsets, np.int64), np.array(rows, np.int64)
    return Pieces(np.full_like(offsets, region), offsets, rows, loops, run)


def walk(array, *groups):
    return _native.Walk(locate([array])[0].table, groups)


def test_contiguous_axes_become_one_run():
    box = range(16), range(8), range(128)
    shards = ([Shard("", box, 2, 0, 0, strides)] for strides in ((256, 4096, 2), (2048, 256, 2)))
    [source], [destination] = Planner(*shards).plan()
    assert (source.loops, source.run) == ((), 32768)
    assert (destination.loops, destination.run) == (((8, 256), (16, 2048)), 256)


def test_adjacent_pieces_merge_across_rows_and_groups():
    groups = [pieces(rows=[0, 8, 32], run=8), pieces(rows=[40, 100], run=4)]
    spans = _native.Walk(region_table([(1000, 200)]), groups).spans()
    assert spans == [(1000, 16), (1032, 12), (1100, 4)]


@given(
    st.lists(st.integers(400, 600), min_size=1, max_size=3),
    st.lists(st.integers(-50, 50), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 4), st.integers(-20, 20)), max_size=3),
    st.integers(0, 9),
)
def test_a_walk_visits_what_nested_loops_would(offsets, rows, loops, run):
    steps = [[index * stride for index in range(count)] for count, stride in loops]
    expected = list(map(sum, itertools.product(offsets, rows, *steps, range(run))))
    spans = _native.Walk(region_table([(0, 1000)]), [pieces(offsets, rows, loops, run)]).spans()
    assert [at for start, size in spans for at in range(start, start + size)] == expected


@pytest.mark.parametrize(
    "group",
    [
        pieces(offsets=[-1]),
        pieces(offsets=[100]),
        pieces(run=101),
        pieces(run=-1),
        pieces(rows=[0, 100]),
        pieces(loops=((2, 100),)),
        pieces(loops=((2, -1),)),
        pieces(loops=((-1, 1),)),
        pieces(loops=((1, 1),) * 65),
        pieces(loops=((5, 1 << 62),)),
        pieces(loops=((1 << 40, 0), (1 << 40, 0))),
        pieces(offsets=[2**63 - 1], rows=[2**63 - 1]),
        pieces(region=1),
        pieces(region=-1),
    ],
)
def test_pieces_outside_their_region_are_refused(group):
    with pytest.raises(ValueError, match="the plan"):
        _native.Walk(region_table([(4096, 100)]), [group])


def test_sides_of_different_size_are_refused():
    array = np.zeros(10, np.uint8)
    with pytest.raises(ValueError, match="differ in size"):
        _native.copy(walk(array, pieces(run=3)), walk(array, pieces(run=4)), _native.Gate())


def through_a_socket(source, destination, gate):
    """Whatever the gate does, the receiver must take all that was sent, and no more."""
    ours, theirs = socket.socketpair()
    with ThreadPoolExecutor(2) as threads, ours, theirs:
        try:
            received = threads.submit(_native.receive, ours.fileno(), destination, gate, 30)
            threads.submit(_native.send, theirs.fileno(), source, 30).result(30)
            theirs.send(b"next")
            received.result(30)
            assert ours.recv(8, socket.MSG_DONTWAIT) == b"next"
        finally:
            ours.shutdown(socket.SHUT_RDWR)


METHODS = {
    "streaming": _native.copy,
    "portable": lambda *args: _native.copy(*args, portable=True),
    "process": lambda *args: _native.read_process(os.getpid(), *args),
    "socket": through_a_socket,
}


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=25)
@given(run=st.sampled_from([3, 64, 100, 256, 1031, 4096, 70_001]), shift=st.integers(0, 64))
@example(run=1040, shift=0)  # Pieces that start and end at each quarter of a cache line.
def test_threaded_scatter_matches_numpy_at_any_alignment(method, run, shift):
    count = 1_200_000 // run
    source = random_bits((count + 5, run), np.uint8)
    rows = np.random.default_rng(run).permutation(count + 5)[:count]
    memory = np.full(shift + count * (run + 64), 0xEE, np.uint8)
    expected = memory.copy()
    expected[shift:].reshape(count, -1)[:, :run] = source[rows]
    there = walk(source, pieces(rows=rows * run, run=run))
    here = walk(memory, pieces([shift], loops=((count, run + 64),), run=run))
    METHODS[method](there, here, _native.Gate())
    assert np.array_equal(memory, expected)


@pytest.mark.parametrize("run", [16 << 10, 17_000, 33_792])
def test_a_streamed_copy_is_right_at_any_distance_within_a_page(run):
    """The distance from source to destination decides how a piece is cut into lanes."""
    count, stride = 256, 10 * 4096
    source = random_bits((count, stride), np.uint8)
    memory = np.full(count * (stride + 16), 0xEE, np.uint8)
    expected = memory.copy()
    expected.reshape(count, -1)[:, :run] = source[:, :run]
    there = walk(source, pieces(loops=((count, stride),), run=run))
    here = walk(memory, pieces(loops=((count, stride + 16),), run=run))
    _native.copy(there, here, _native.Gate())
    assert np.array_equal(memory, expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("run", [1 << 10, 1 << 21])
def test_a_closed_gate_lets_nothing_through(method, run):
    source, destination, gate = np.ones(1 << 21, "u1"), np.zeros(1 << 21, "u1"), _native.Gate()
    gate.close()
    whole = pieces(rows=range(0, 1 << 21, run), run=run)
    METHODS[method](walk(source, whole), walk(destination, whole), gate)
    assert not destination.any()


def test_copy_threads_follow_the_cpu_affinity():
    code = """
import os, numpy as np
from tensorferry import _native
a, b, zero = np.ones(1 << 23, "u1"), np.zeros(1 << 23, "u1"), np.zeros(1, np.int64)
walks = [_native.Walk(np.array([[x.ctypes.data, x.size]]), [(zero, zero, zero, (), x.size)])
         for x in (a, b)]
allowed = sorted(os.sched_getaffinity(0))
for cpus in (allowed[:1], allowed[:2]):
    os.sched_setaffinity(0, cpus)
    before = set(os.listdir("/proc/self/task"))
    _native.copy(*walks, _native.Gate())
    helpers = set(os.listdir("/proc/self/task")) - before
    assert b.all() and len(helpers) == len(cpus) - 1
    assert all(os.sched_getaffinity(int(helper)) == set(cpus) for helper in helpers)
print("ok")
"""
    assert run_python(code) == "ok\n"
