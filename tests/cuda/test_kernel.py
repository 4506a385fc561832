"""The gather kernel and the staging loop, against numpy."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorferry import KVEndpoint, KVLayout, PagedCache, _native
from tensorferry.cuda import copies, kernel, lanes, staging
from tensorferry.tensors.bits import view_bits
from tensorferry.tensors.device import walk_over
from tests.cuda.machine import Mirrored, count
from tests.support import random_bits

ROOM = 1 << 16


def walk(mirror, views):
    return walk_over(view_bits(mirror.like(view)).array for view in views)


@st.composite
def layouts(draw):
    """Ways to cut strided views, which do not overlap, out of some bytes."""
    shapes = st.lists(st.sampled_from([1, 2, 3, 8, 17]), min_size=1, max_size=3)
    return [
        (
            draw(st.sampled_from([0, 1, 2, 4, 8, 16])),
            draw(st.sampled_from(["u1", "u2", "u4", "u8", "c16"])),
            shape := draw(shapes),
            [slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape],
            draw(st.permutations(range(len(shape)))),
        )
        for _ in range(draw(st.integers(1, 4)))
    ]


def cut(memory, layout):
    return [
        np.ndarray(shape, dtype, memory, 2 * ROOM * n + shift * np.dtype(dtype).itemsize)[
            tuple(steps)
        ].transpose(order)
        for n, (shift, dtype, shape, steps, order) in enumerate(layout)
    ]


def test_any_part_of_any_walk_reaches_any_other_and_nothing_else_changes(gpu):
    source, destination = (Mirrored(random_bits((8 * ROOM,), "u1", seed)) for seed in (1, 2))

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(layouts(), layouts(), st.data())
    def check(there, here, data):
        expected = destination.host.copy()
        host_walks = (
            _native.Walk.over(cut(*pair)) for pair in [(source.host, there), (expected, here)]
        )
        gpu_walks = (
            walk(source, cut(source.host, there)),
            walk(destination, cut(destination.host, here)),
        )
        most = min(side.nbytes for side in gpu_walks)
        nbytes = data.draw(st.just(most) | st.integers(0, most))
        starts = [data.draw(st.integers(0, side.nbytes - nbytes)) for side in gpu_walks]
        sent = b"".join(view.tobytes() for view in cut(source.host, there))
        stream = bytearray(b"".join(view.tobytes() for view in cut(expected, here)))
        stream[starts[1] : starts[1] + nbytes] = sent[starts[0] : starts[0] + nbytes]
        _native.copy(
            *(w.part(at, nbytes) for w, at in zip(host_walks, starts, strict=True)), _native.Gate()
        )
        assert b"".join(view.tobytes() for view in cut(expected, here)) == stream
        with lanes.borrow(0) as lane:
            lane.gather(*(w.part(at, nbytes) for w, at in zip(gpu_walks, starts, strict=True)))
        assert (destination.pull() == expected).all()

    check()


def test_a_table_larger_than_the_first_is_moved_whole(gpu):
    source, destination = Mirrored(np.arange(50_000, dtype="i8")), Mirrored(np.zeros(50_000, "i8"))
    order, zero = np.random.default_rng(0).permutation(50_000), np.zeros(1, "i8")
    region = np.array([[source.memory.address, source.memory.nbytes]])
    with lanes.borrow(0) as lane:
        scattered = _native.Walk(region, [(zero, zero, order * 8, (), 8)])
        lane.gather(scattered, walk(destination, [destination.host]))
    assert (destination.pull().view("i8") == order).all()


@pytest.mark.parametrize("cap", ["1", "3"])
def test_a_capped_grid_moves_every_tile(gpu, monkeypatch, cap):
    monkeypatch.setenv(kernel.GRID_CAP, cap)
    source, destination = (Mirrored(random_bits((8 * ROOM,), "u1", seed)) for seed in (1, 2))

    def views(memory):
        rows = memory.reshape(-1, 1024)
        return [rows[:400, 16:1008], rows[400:, 1:334]]  # Tiles of wide accesses, and of bytes.

    expected = destination.host.copy()
    for there, here in zip(views(source.host), views(expected), strict=True):
        here[...] = there
    with lanes.borrow(0) as lane:
        lane.gather(*(walk(side, views(side.host)) for side in (source, destination)))
    assert (destination.pull() == expected).all()


@pytest.mark.parametrize(("cap", "blocks"), [("3", 3), (" ", 32), ("1000", 40)])
def test_the_grid_stops_at_the_cap_and_stores_each_byte_once(double_gpu, monkeypatch, cap, blocks):
    monkeypatch.setenv(kernel.GRID_CAP, cap)
    sides = [Mirrored(np.zeros(40 << 16, "u1")) for _ in range(2)]
    launched, stored = count("thread blocks"), count(16)
    with lanes.borrow(0) as lane:
        lane.gather(*(walk(side, [side.host]) for side in sides))
    assert (count("thread blocks") - launched, count(16) - stored) == (blocks, 40 << 12)


@pytest.mark.parametrize("cap", ["0", "-1", "many", "2.5", str(2**31)])
def test_an_endpoint_refuses_a_cap_that_is_no_grid_size(double_gpu, monkeypatch, cap):
    monkeypatch.setenv(kernel.GRID_CAP, cap)
    cache = PagedCache.allocate(KVLayout(1, 1, 64, 16, "float16"), 2, device="cuda")
    with pytest.raises(ValueError, match=f"{kernel.GRID_CAP} must be a number from 1"):
        KVEndpoint(cache)


def test_aligned_pieces_move_sixteen_bytes_at_a_time_even_beside_ragged_ones(double_gpu):
    source, destination = (Mirrored(random_bits((ROOM,), "u1", seed)) for seed in (1, 2))

    def views(mirror):
        grid = mirror.host.reshape(-1, 256)
        return walk(mirror, [grid[0, 4:8], grid[1:101, 32:96], grid[200, :35]])

    before = [count(width) for width in (1, 4, 16)]
    with lanes.borrow(0) as lane:
        lane.gather(views(source), views(destination))
    assert [count(width) - n for width, n in zip((1, 4, 16), before, strict=True)] == [3, 1, 402]


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "scattered"])
def test_staging_is_bounded_and_keeps_the_bytes_in_order(gpu, step):
    mirror = Mirrored(random_bits((step * 5000, 1021), "u4"))
    view = mirror.host.view("u4").reshape(-1, 1021)[::step]
    chunks, slots = [], set()

    def read(chunk, start):
        assert start == sum(map(len, chunks))
        chunks.append(chunk.tobytes())
        slots.add(chunk.ctypes.data)

    staging.download(0, walk(mirror, [view]), read)
    assert b"".join(chunks) == view.tobytes()
    assert (len(chunks), len(slots)) == (3, lanes.SLOTS)
    fresh = random_bits(view.shape, "u4", 1)
    copies.move(0, walk(mirror, [view]), _native.Walk.over([fresh]), to_gpu=True)
    view[...] = fresh
    assert mirror.host.tobytes() == mirror.pull().tobytes()


def test_closing_a_gate_waits_for_queued_writes_and_drops_later_ones(gpu):
    mirror, gate = Mirrored(np.zeros(3 * lanes.SLOT_BYTES, "u1")), lanes.DeviceGate()
    seen = []

    def write(chunk, start):
        chunk[:] = 1
        if start == lanes.SLOT_BYTES:
            gate.close()
            seen.append(int(mirror.pull().sum()))
        seen.append(start)

    staging.upload(0, walk(mirror, [mirror.host]), write, gate)
    assert seen == [0, lanes.SLOT_BYTES, lanes.SLOT_BYTES, 2 * lanes.SLOT_BYTES]
    assert mirror.pull().sum() == lanes.SLOT_BYTES


def test_a_closed_gate_launches_no_kernel(gpu):
    source, destination = Mirrored(np.ones(256, "u1")), Mirrored(np.zeros(512, "u1"))
    gate = lanes.DeviceGate()
    with lanes.borrow(0, gate) as lane:
        gate.close()
        lane.gather(walk(source, [source.host]), walk(destination, [destination.host[::2]]))
    assert not destination.pull().any()
