import asyncio
import collections
import concurrent.futures
import contextlib
import multiprocessing
import sys
import threading
import time

import numpy as np
import pytest

from tensorferry import Missing, Store, TensorferryError
from tensorferry.store import protocol
from tests.store.clients import Client, is_patterned, patterned
from tests.support import eventually


def test_the_verbs(store, transport):
    value = {"step": 3, "rewards": [0.5, None], ("odd", 1): (b"\0", "é", True)}
    store.set("a/1", value)
    store.mset(["a/2", "b", "b"], [patterned(1), "first", "last"])
    assert store.get("a/1") == value
    assert is_patterned(store.get("a/2"), 1)
    assert store.mget(["b", "c", "b"], default=None) == ["last", None, "last"]
    assert (store.keys(), store.keys("a/")) == (["a/1", "a/2", "b"], ["a/1", "a/2"])
    assert (store.pop("b"), "b" in store, "a/1" in store) == ("last", False, True)
    for call in (store.get, store.pop, lambda key: store.mget(["a/1", key])):
        with pytest.raises(Missing, match="no key 'b'"):
            call("b")
    assert store.delete("a/1", "a/1", "never") == 1
    store.flush()
    assert (store.mget([]), store.mset([], []), store.delete()) == ([], None, 0)
    stats = store.stats()
    assert (stats["keys"], stats["capacity"], stats["transport"]) == (1, 64 << 20, transport)
    assert 1 << 20 < stats["used"] < 1.01 * (1 << 20)


def test_keys_are_any_text_and_all_distinct(store):
    keys = ["", "../x", "a\0b", "a\0c", "é", "e\u0301", "k" * 4096, "req120", "req201"]
    keys += [f"request-{n}" for n in range(10_000)]
    store.mset(keys, list(range(len(keys))))
    assert store.mget(keys) == list(range(len(keys)))
    assert store.keys() == sorted(keys)


def test_a_long_listing_comes_in_pages(embedded):
    store, keys = embedded(), [f"{n:04000}" for n in range(6000)]
    for half in (keys[::2], keys[1::2]):
        store.mset(half, [0] * len(half))
    assert store.keys() == keys


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.set(1, 1), "key must be a str"),
        (lambda s: s.get(b"a"), "key must be a str"),
        (lambda s: s.get("\ud800"), "surrogates"),
        (lambda s: s.set("k" * 4097, 1), "at most 4,096 bytes"),
        (lambda s: s.mget(["a"] * (protocol.MAX_BATCH + 1)), "at most 262,144 keys"),
        (lambda s: s.mget(["k" * 4096] * 5000), "16 MiB"),
        (lambda s: s.mget("a"), "not the single"),
        (lambda s: s.mset(["a", "b"], [2]), "2 keys, but 1 values"),
        (lambda s: s.mset(["a", "b"], [2, {1}]), "it is a set"),
        (lambda s: s.set("a", 2, ttl=-1), "ttl"),
        (lambda s: s.get("a", timeout="1"), "timeout"),
        (lambda s: s.get("a", framework="tensorflow"), "Unknown framework"),
        (lambda s: s.pop("a", framework="tensorflow"), "Unknown framework"),
        (lambda s: Store(s.address, capacity="1GiB"), "for a new node"),
        (lambda s: Store(capacity="big"), "such as '4GiB'"),
        (lambda s: Store(capacity=0), "from 4KiB"),
        (lambda s: Store(disk_capacity="1GiB"), "needs a dir"),
        (lambda s: Store(transport="process"), "'shm', 'rdma' or 'tcp'"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(embedded, call, cause):
    store = embedded()
    store.set("a", 1)
    with pytest.raises((TypeError, ValueError), match=cause):
        call(store)
    assert (store.keys(), store.get("a")) == (["a"], 1)


def test_a_value_expires_and_its_space_returns(store):
    store.set("brief", patterned(0), ttl=0.5)
    store.set("renewed", 1, ttl=0.5)
    store.set("renewed", 2)
    assert "brief" in store
    time.sleep(0.5)
    assert (store.mget(["brief", "renewed"], default=None), store.keys()) == (
        [None, 2],
        ["renewed"],
    )
    assert store.stats()["used"] < 1000


def test_a_batch_expires_at_one_moment(store):
    keys = list(np.arange(2000).astype(str))
    for _ in range(5):
        store.mset(keys, [1] * len(keys), ttl=0.03)
        while (values := set(store.mget(keys, default=None))) == {1}:
            pass
        assert values == {None}


def test_a_wait_wakes_on_a_set_and_holds_up_no_one(store, spawn):
    writer = spawn(Client, store)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        both = threads.submit(store.mget, ["a", "b"], timeout=20)
        popped = threads.submit(store.pop, "c", timeout=None)
        store.set("a", 1)
        assert store.get("a") == 1
        assert not concurrent.futures.wait([both, popped], 0.1).done
        writer.call("mset", ["b", "c"], [2, patterned(3)])
        assert both.result(10) == [1, 2]
        assert is_patterned(popped.result(10), 3)
    with pytest.raises(Missing):
        store.get("never", timeout=0.05)
    assert store.mget(["a", "never"], timeout=0.05, default=0) == [1, 0]


def test_closing_ends_a_wait_in_another_thread(store, closing):
    client = Store(store.address, transport=store.stats()["transport"])
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(client.get, "never", timeout=20)
        time.sleep(0.1)
        client.close()
        assert isinstance(waiting.exception(5), TensorferryError | ValueError)
    with pytest.raises(ValueError, match="closed"):
        client.get("a")


def _echo(store):
    store.set("answer", store.get("question") + 1)


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_store_can_be_passed_to_a_worker_process(embedded, transport, method):
    store = embedded(token="a token of its own", transport=transport)
    store.set("question", 41)
    worker = multiprocessing.get_context(method).Process(target=_echo, args=[store])
    worker.start()
    worker.join(30)
    assert (worker.exitcode, store.get("answer")) == (0, 42)


def test_aio_has_the_same_calls(store):
    async def main(aio):
        await aio.set("big", patterned(1, 4 << 20))
        await aio.mset(["a", "b"], [1, collections.OrderedDict(x=2)])
        async with aio.mcreate(["made"], [(3, "int32")]) as [tensor]:
            tensor[:] = 7
        out = np.zeros(1 << 19, np.int64)
        assert await aio.get("big", out=out) is out
        assert is_patterned(out, 1)
        assert (await aio.pop("made")).tolist() == [7, 7, 7]
        assert await aio.mget(["a", "b"]) == [1, {"x": 2}]
        assert (await aio.delete("big"), await aio.contains("big")) == (1, False)
        with pytest.raises(Missing):
            await aio.get("big", timeout=0.01)
        await aio.flush()
        return await aio.keys(), (await aio.stats())["keys"]

    for _ in range(2):  # Each run has a new loop.
        assert asyncio.run(main(store.aio)) == (["a", "b"], 2)


def test_a_thousand_coroutines_wait_without_a_thread_each(store):
    async def main():
        keys = list(map(str, range(1000)))
        waits = [asyncio.ensure_future(store.aio.get(key, timeout=30)) for key in keys]
        await asyncio.sleep(0.3)
        assert threading.active_count() <= threads + 2
        assert (await store.aio.stats())["connections"] == 2
        for wait in waits[::2]:
            wait.cancel()
        await store.aio.mset(keys, [patterned(n, 64) for n in range(1000)])
        values = await asyncio.gather(*waits[1::2])
        assert [value[0] for value in values] == list(range(1, 1000, 2))
        await store.aio.delete(*keys)

    threads = threading.active_count()
    asyncio.run(main())
    eventually(lambda: store.stats()["used"] == 0)


def test_a_cancelled_write_leaves_no_reservation(store):
    async def main():
        for pause in range(12):
            write = asyncio.ensure_future(store.aio.set("k", patterned(pause, 16 << 20)))
            await asyncio.sleep(pause / 2000)
            write.cancel()
            await asyncio.wait([write])
            [value] = await store.aio.mget(["k"], default=None)
            assert value is None or is_patterned(value)
            del value
        await store.aio.delete("k")
        assert (await store.aio.stats())["used"] == 0

    asyncio.run(main())


@pytest.mark.parametrize("cancels", [1, 3])
def test_cancelled_aio_pop_returns_its_value_or_leaves_it(store, cancels):
    aio, keys = store.aio, [f"{n:02}" for n in range(20)]

    async def consume(taken):
        for key in keys:
            taken.append(await aio.pop(key))
        await asyncio.sleep(30)

    async def main():
        for turns in range(40):
            await aio.mset(keys, keys)
            consumer = asyncio.ensure_future(consume(taken := []))
            for _ in range(turns // 2):
                await (aio.flush() if turns % 2 else asyncio.sleep(0))
            before = len(taken)
            for _ in range(cancels):
                consumer.cancel()
                await asyncio.sleep(0)
            await asyncio.wait([consumer], timeout=10)
            assert consumer.cancelled()
            assert len(taken) <= before + 1
            assert taken + await aio.keys() == keys

    asyncio.run(main())


def test_aio_pop_under_a_time_limit_returns_its_value_or_leaves_it(store):
    async def in_a_block(call, seconds):
        async with asyncio.timeout(seconds):
            return await call

    async def main(limited):
        with contextlib.suppress(asyncio.CancelledError):  # One that the task has outlived.
            asyncio.current_task().cancel()
            await asyncio.sleep(10)
        for n in range(50):
            await store.aio.set("k", n)
            try:
                assert await limited(store.aio.pop("k"), n * 2e-5) == n
            except asyncio.TimeoutError:
                assert await store.aio.get("k") == n

    asyncio.run(main(asyncio.wait_for))
    if sys.version_info >= (3, 11):
        asyncio.run(main(in_a_block))
