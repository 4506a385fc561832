"""How values go from node to node: many at once, in stripes, or in the answer to a guess."""

import asyncio
import contextlib
import itertools
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tensorferry import Missing, PeerLost, Unavailable
from tensorferry.net.reactor import Monitor
from tensorferry.node.cluster.stripes import Stripes, cut
from tests.support import eventually, random_bits, resume, stop

MIB = 1 << 20
_numbers = itertools.count()


def sockets(host, *selection):
    command = [*host.enter, "ss", "-Htin", *selection]
    return subprocess.check_output(command, text=True, timeout=30)


def make_guess(cluster, reader, holder):
    """Make the reader guess that the next value is on the holder."""

    def can_look_up():
        reader.store.mget(["absent"], default=None)
        return len(cluster.directory.ports_of(reader)) == 2

    eventually(can_look_up)
    keys = [f"earlier-{next(_numbers)}" for _ in range(6)]
    holder.store.mset(keys, keys)
    assert list(map(reader.store.get, keys)) == keys


def test_a_large_fetch_is_spread_over_four_streams(cluster):
    a, b, _ = cluster.nodes

    def received():
        rows = sockets(b.host, "dst", a.address)
        return dict(re.findall(r":(\d+) +\S+ *\n.*bytes_received:(\d+)", rows))

    values = [random_bits((nbytes,), "u1", nbytes) for nbytes in (5 * MIB + 1, 7, 3 * MIB - 9)]
    a.store.mset(["x", "y", "z"], values)
    before = received()
    assert all(map(np.array_equal, b.store.mget(["x", "y", "z"]), values))
    shares = [int(now) - int(before.get(port, 0)) for port, now in received().items()]
    assert [share // MIB for share in sorted(shares)[-5:]] == [0, 2, 2, 2, 2]


@pytest.mark.parametrize("dies", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fetches_are_all_in_flight_before_the_first_is_answered(cluster, dies):
    a, b, _ = cluster.nodes
    keys = [f"{n:01000}" for n in range(30)]
    values = [random_bits((1 + 9000 * n,), "u1", n) for n in range(30)]
    a.store.mset(keys, values)
    make_guess(cluster, b, a)
    used = b.store.stats()["used"]

    def unread():
        return max(map(int, re.findall(r"ESTAB +(\d+)", sockets(a.host, "dst", b.host.address))))

    async def read():
        reads = asyncio.gather(*map(b.store.aio.get, keys), return_exceptions=True)
        await asyncio.to_thread(eventually, lambda: unread() > 30 * 1000, 3)
        a.kill() if dies else resume(a)
        return await asyncio.wait_for(reads, 30)

    stop(a)
    try:
        found = asyncio.run(read())
    finally:
        if a.process:
            resume(a)
    if dies:
        assert {type(each) for each in found} == {Unavailable}
        assert b.store.stats()["used"] == used
    else:
        assert all(map(np.array_equal, found, values))


@pytest.mark.parametrize("cache", [False, True], ids=["plain", "cache"])
def test_a_guessed_holder_that_is_out_of_date_is_not_believed(cluster, cache):
    a, b, c = cluster.nodes
    a.store.mset(["replaced", "deleted"], ["old", "old"], cache=cache)
    for key, expected in (("replaced", "new"), ("deleted", None)):
        make_guess(cluster, b, a)
        reads = a.store.stats()["reads"]
        a.host.block(cluster.directory.host, arrivals_only=True)  # So it hears no notice.
        c.store.set(key, expected, cache=cache) if expected else c.store.delete(key)
        assert b.store.mget([key], default=None) == [expected]
        a.host.unblock()
        eventually(lambda reads=reads: a.store.stats()["reads"] == reads + 1)


def test_the_right_holders_older_version_is_not_believed(cluster):
    a, b, _ = cluster.nodes
    a.store.set("key", "old")
    make_guess(cluster, b, a)

    def entry():
        return cluster.directory.client.hget("tensorferry:1:entries", "key")

    old = entry()
    with ThreadPoolExecutor(2) as threads:
        # The write takes effect, but its node does not hear so, and keeps the old value.
        a.host.block(cluster.directory.host, arrivals_only=True)
        write = threads.submit(a.store.set, "key", "new")
        with contextlib.suppress(AssertionError):  # It may be behind an unanswered heartbeat.
            eventually(lambda: entry() != old, 0.3)
        allowed = {"new"} if entry() != old else {"old", "new"}
        read = threads.submit(b.store.get, "key")
        wait([read], 0.05)
        a.host.unblock()
        write.result(30)
        assert read.result(30) in allowed


def test_a_guessed_value_is_fetched_once_and_kept_until_it_is_replaced(cluster):
    a, b, _ = cluster.nodes
    value, out = random_bits((256,), "f4"), np.full(256, 7, "f4")
    a.store.mset(["shared", "into"], [value] * 2, cache=True)
    a.store.set("popped", value)
    make_guess(cluster, b, a)
    sent = a.store.stats()["reads"]
    assert b.store.get("into", out=out).tobytes() == value.tobytes()
    assert b.store.pop("popped").tobytes() == value.tobytes()

    async def read():
        return await asyncio.wait_for(asyncio.gather(*map(b.store.aio.get, ["shared"] * 8)), 30)

    assert {each.tobytes() for each in asyncio.run(read())} == {value.tobytes()}
    assert b.store.get("into").tobytes() == value.tobytes()
    assert a.store.stats()["reads"] == sent + 3
    with pytest.raises(Missing):
        a.store.get("popped")
    a.store.set("into", 1, cache=True)
    eventually(lambda: np.array_equal(b.store.get("into"), 1))


def test_a_read_that_races_its_own_nodes_write_is_never_a_miss(cluster):
    a, b, _ = cluster.nodes
    keys = [f"moved-{n}" for n in range(60)]
    a.store.mset(keys, [1] * 60, cache=True)
    make_guess(cluster, b, a)

    async def race():
        aio = b.store.aio
        for key in keys:
            write = asyncio.ensure_future(aio.set(key, 2, cache=True))
            await asyncio.sleep(0)
            assert set(await asyncio.gather(*map(aio.get, [key] * 8))) <= {1, 2}
            await write

    asyncio.run(asyncio.wait_for(race(), 30))


def test_reads_go_on_when_the_directory_closes_their_connection(cluster):
    a, b, _ = cluster.nodes
    a.store.set("key", 1)
    make_guess(cluster, b, a)
    kept, closed = cluster.directory.ports_of(b)
    cluster.directory.client.client_kill(f"{b.host.address}:{closed}")
    assert b.store.get("key") == 1
    assert cluster.directory.ports_of(b)[0] == kept  # It has not had to join again.


@pytest.mark.parametrize("streams", [1, 3, 64])
@pytest.mark.parametrize("sizes", [[1], [2 * MIB - 1], [3, 9 * MIB, 5], [70 * MIB + 1] * 3])
def test_stripes_cover_each_byte_once(sizes, streams):
    moves = [(nbytes, n << 32, (n << 40) + 5) for n, nbytes in enumerate(sizes)]
    stripes = cut(moves, streams)
    assert len(stripes) >= min(streams, sum(sizes) // MIB)
    assert all(sum(move[0] for move in stripe) <= 32 * MIB for stripe in stripes)
    joined = []
    for nbytes, theirs, ours in itertools.chain(*stripes):
        if joined and (theirs, ours) == tuple(start + joined[-1][0] for start in joined[-1][1:]):
            joined[-1] = (joined[-1][0] + nbytes, *joined[-1][1:])
        else:
            joined.append((nbytes, theirs, ours))
    assert joined == moves


def test_a_failed_copy_ends_only_once_no_stream_writes():
    lock, may_end, outcomes = Monitor(), threading.Event(), []

    class Stream:
        def __init__(self, fails):
            self.fails, self.reads = fails, 0

        def download_into(self, memory, moves):
            self.reads += 1
            if self.fails:
                raise PeerLost("It has gone.")
            assert may_end.wait(30)

        def close(self):
            pass

    broken, slow = streams = [Stream(True), Stream(False)]
    stripes = Stripes(lock, streams)
    with lock:
        stripes.copy(None, [(200 * MIB, 0, 0)], outcomes.append)
        stripes.copy(None, [(1, 0, 0)], outcomes.append)
    eventually(lambda: outcomes)  # The second copy, whose turn came after the first failure.
    with lock:
        stripes.close(PeerLost("It is closed."))
    assert len(outcomes) == 1
    may_end.set()
    eventually(lambda: len(outcomes) == 2)
    assert [type(each) for each in outcomes] == [PeerLost] * 2
    assert (broken.reads, slow.reads) == (2, 1)
