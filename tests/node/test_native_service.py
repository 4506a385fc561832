"""Small writes and deletes that native code answers leave the node as Python would have."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tensorferry import Corrupt, Store
from tensorferry.net.wire import frame
from tensorferry.store import embedded
from tensorferry.store.protocol import Delete, Put
from tests.fuzz import changes
from tests.node.test_eviction import save
from tests.store.clients import is_patterned, patterned
from tests.store.test_stopped_node import main_threads_connection, stopped
from tests.support import eventually

# Makes a node give, as its `reads`, the number of Puts and Deletes that Python has handled.
_COUNTING = """
from tensorferry.node.service import StoreService
def counted(handler):
    def count(self, *arguments):
        self._lender.reads += 1
        return handler(self, *arguments)
    return count
StoreService._put, StoreService._delete = map(counted, (StoreService._put, StoreService._delete))
run_embedded()"""


@pytest.fixture
def start(closing):
    def start(**options):
        store = closing(Store(capacity="8MiB", **options))
        store.set("first", 0)
        return store

    return start


def pid(store):
    return store._sessions.node.process.pid


def test_python_handles_none_and_the_figures_count_them(start, monkeypatch):
    monkeypatch.setattr(embedded, "_RUN", embedded._RUN.replace("run_embedded()", _COUNTING))
    store = start()
    first = store.stats()
    for n in range(50):
        store.set(f"k{n}", n, ttl=60 if n % 2 else None, cache=n % 3 == 0)
    store.mset(["a", "b"], [1, 2])
    assert store.delete("a", "b", "a") == 2
    stats = store.stats()
    assert (stats["reads"], stats["writes"], stats["keys"]) == (1, 53, 51)
    assert stats["written_bytes"] == 53 * first["written_bytes"]
    assert store.mget([f"k{n}" for n in range(50)]) == list(range(50))


def test_replaced_values_are_reused_and_the_index_grows(closing):
    store = closing(Store(capacity="128MiB"))
    store.set("k", patterned(0, 30_000))
    held = store.get("k")
    for n in range(1500):
        store.set("k", patterned(n, 30_000))
        store.set(str(n), n)
    assert store.stats()["allocated"] == 32 << 20
    assert is_patterned(held, 0)
    assert store.mget(list(map(str, range(1500)))) == list(range(1500))


def test_a_waiter_gets_a_value_that_the_next_request_deletes(start):
    async def main():
        await store.aio.set("first", 1)
        waiting = asyncio.create_task(store.aio.get("k", timeout=10))
        await asyncio.sleep(0)
        await store.aio.stats()
        with stopped(pid(store)):
            calls = asyncio.gather(store.aio.set("k", 7), store.aio.delete("k"))
            await asyncio.sleep(0.01)
        assert await calls == [None, 1]
        assert await waiting == 7

    store = start()
    asyncio.run(main())


def test_an_expired_value_is_freed_and_is_not_counted_as_deleted(start):
    store = start()
    store.set("k", 1, ttl=0)
    assert store.delete("k") == 0
    eventually(lambda: store.stats()["keys"] == 1)


def test_a_block_that_is_replaced_by_a_plain_value_is_not_evicted(start):
    store = start()
    save(store, ["block"])
    store.set("block", 1)
    for number in range(10):
        save(store, [str(number)], nbytes=1 << 20)
    assert store.stats()["evictions"]
    assert store.get("block") == 1


def test_a_flush_beside_a_stream_of_writes_saves_what_came_before(start, tmp_path):
    store = start(dir=tmp_path)
    store.mset(["replaced", "deleted"], [1, 1])
    store.flush()
    store.set("replaced", 2)
    store.set("new", 2)
    store.delete("deleted")
    with ThreadPoolExecutor(1) as threads:
        flush, deadline = threads.submit(store.flush), time.monotonic() + 30
        while not flush.done():
            store.set("first", 1)
            assert time.monotonic() < deadline
        flush.result()
    os.kill(pid(store), signal.SIGKILL)
    store._sessions.node.process.wait(30)
    assert start(dir=tmp_path).mget(["replaced", "new", "deleted"], default=0) == [2, 2, 0]


def test_the_rest_of_a_frame_is_not_taken_for_a_request(start):
    store = start()
    inner = frame(Delete(1 << 50, ["first"], None))
    outer, connection = (
        frame(Put(1 << 51, ["k"], [inner], None, False)),
        main_threads_connection(store),
    )
    cut = outer.index(inner)
    with Store(store.address) as other:
        for part in outer[:cut], outer[cut:]:
            connection.wire.socket.sendall(part)
            other.stats()
        assert other.keys() == ["first", "k"]
        with pytest.raises(Corrupt):
            other.get("k")


def test_a_client_that_reads_late_gets_every_reply(start):
    async def main():
        await store.aio.set("first", 1)
        calls = [store.aio.set(f"k{n % 100}", n) for n in range(2000)]
        await asyncio.wait_for(asyncio.gather(*calls), 30)

    store = start()
    asyncio.run(main())
    assert store.mget([f"k{n}" for n in range(100)]) == list(range(1900, 2000))


def test_a_node_sleeps_after_a_run_of_writes(start):
    store = start()
    for n in range(200):
        store.set("k", n)
    threads = [psutil.Process(thread.id) for thread in psutil.Process(pid(store)).threads()]
    eventually(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))


def test_the_parser_takes_the_usual_forms_and_no_cut_or_longer_one():
    for seed in changes.seeds():
        assert changes.check(seed)
        assert not changes.check(seed + b"\xc0")
        assert not any(changes.check(seed[:size]) for size in range(len(seed) - 12, len(seed)))
