"""A call that fails or is interrupted leaves its connection usable, and nothing held."""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorferry import PeerLost, Queue, Store
from tensorferry.net import pool
from tests.store.clients import MIB, is_patterned, patterned
from tests.store.test_stopped_node import LIMIT, main_threads_connection, stopped
from tests.support import eventually

TOO_MANY_FOR_THE_SOCKET = [f"{n:04}" * 1000 for n in range(1000)]


@pytest.fixture
def node(serve):
    return serve(capacity="64MiB")


@pytest.fixture
def client(node, closing):
    return closing(Store(node.address, io_timeout=LIMIT))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_an_interrupt_after_any_step_of_a_call_leaves_the_store_usable(client):
    def interrupt(frame, event, _):  # These are the places where Python runs signal handlers.
        is_ours = "tensorferry/net/" in frame.f_code.co_filename
        if event in ("call", "c_return") and is_ours and next(events) == chosen:
            raise KeyboardInterrupt

    client.set("k", 0)
    for chosen in itertools.count():
        events = itertools.count()
        with contextlib.suppress(KeyboardInterrupt), client.mcreate(["k"], [(MIB, "uint8")]):
            sys.setprofile(interrupt)
            raise KeyboardInterrupt  # So that it sends a message that has no reply.
        with contextlib.suppress(KeyboardInterrupt):
            client.delete("absent")
        sys.setprofile(None)
        client.set("k", chosen)
        if next(events) <= chosen:
            break


def test_tasks_that_overfill_the_socket_of_a_stopped_node_leave_nothing_reserved(node, client):
    async def main():
        await client.aio.stats()
        with stopped(node.pid):
            calls = client.aio.set("k", patterned(1)), client.aio.delete(*TOO_MANY_FOR_THE_SOCKET)
            errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(error) for error in errors] == [PeerLost] * 2
        await client.aio.stats()

    asyncio.run(main())
    eventually(lambda: client.stats()["used"] == 0)


def test_threads_that_overfill_the_socket_of_a_stopped_node_leave_nothing_reserved(
    node, client, monkeypatch
):
    monkeypatch.setattr(pool, "MAX_SHARED", 1)
    connections = client._sessions.own.get()._connections
    with ThreadPoolExecutor(2) as threads:
        threads.submit(client.stats).result(20)
        with stopped(node.pid):
            write = threads.submit(client.set, "k", patterned(1))
            eventually(lambda: any(each._reading.locked() for each in connections))
            delete = threads.submit(client.delete, *TOO_MANY_FOR_THE_SOCKET)
            assert [type(call.exception(20)) for call in (write, delete)] == [PeerLost] * 2
        threads.submit(client.stats).result(20)
    eventually(lambda: client.stats()["used"] == 0)


def test_a_block_that_ends_while_the_node_cannot_be_dialled_leaves_nothing_reserved(node, client):
    block = client.mcreate(["k"], [(MIB, "uint8")])
    block.__enter__()
    main_threads_connection(client).close()
    with stopped(node.pid), pytest.raises(PeerLost):
        block.__exit__(None, None, None)
    eventually(lambda: client.stats()["used"] == 0)


def test_a_remote_take_whose_download_times_out_returns_its_rows(node, closing, monkeypatch):
    client = closing(Store(node.address, transport="tcp", io_timeout=LIMIT))
    queue = closing(Queue(client, "q", tasks=["t"]))
    queue.put({"x": [patterned(1)]})
    streams = main_threads_connection(client).payloads
    download = streams.download

    def stop_and_download(*arguments):
        with stopped(node.pid):
            return download(*arguments)

    monkeypatch.setattr(streams, "download", stop_and_download)
    with pytest.raises(PeerLost):
        queue.take("t", ["x"], size=1)
    assert is_patterned(queue.take("t", ["x"], size=1, timeout=5)["x"][0], 1)


def test_an_interrupt_of_a_send_to_a_stopped_node_stays_an_interrupt(node, client, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(main_threads_connection(client), "_poll", interrupt)
    with stopped(node.pid), pytest.raises(KeyboardInterrupt):
        client.mget(TOO_MANY_FOR_THE_SOCKET, timeout=30)


def test_a_node_that_dies_during_a_call_leaves_no_mapping(node, client, no_collector):
    mapping = weakref.ref(client._sessions.own.get().arena_map)
    threading.Timer(0.2, os.kill, [node.pid, signal.SIGKILL]).start()
    with contextlib.suppress(PeerLost):
        client.get("never", timeout=30)
    client.close()
    assert mapping() is None


@pytest.mark.parametrize("call", ["pop", "get"])
def test_a_failed_coroutine_keeps_no_pin(node, client, no_collector, call):
    async def fail():
        view = await client.aio.get("k")
        with contextlib.suppress(PeerLost):
            await (client.aio.pop("k") if call == "pop" else client.aio.get("never", timeout=30))
        assert is_patterned(view, 1)

    async def main():
        await client.aio.set("k", patterned(1))
        with stopped(node.pid):
            await fail()

    asyncio.run(main())
    eventually(lambda: client.stats()["pinned"] == 0)


def test_a_cancelled_copy_keeps_no_pin(client, no_collector):
    async def main():
        out = patterned(0, 2 * MIB)
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        with pytest.raises(asyncio.CancelledError):
            await client.aio.get("k", out=out)

    client.set("k", patterned(1, 2 * MIB))
    asyncio.run(main())
    eventually(lambda: client.stats()["pinned"] == 0)


def test_a_dial_that_nobody_awaits_any_more_fails_quietly(node, client, caplog):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.aio.stats(), 0.1)

    with stopped(node.pid):
        asyncio.run(main())
    gc.collect()
    assert "never retrieved" not in caplog.text
