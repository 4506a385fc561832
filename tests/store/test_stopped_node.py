"""`io_timeout`: no call waits for ever on a stopped node, and none gives up on a live one."""

import asyncio
import contextlib
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tensorferry import Missing, PeerLost, Queue, Store
from tensorferry.net import pool
from tests.store.clients import MIB, is_patterned, patterned
from tests.support import eventually, run_python

LIMIT = 1


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def main_threads_connection(store):
    slot = store._sessions.own.get().enter()
    slot.leave()
    return slot.get()


@pytest.fixture
def node(serve, tmp_path):
    return serve("--dir", tmp_path, capacity="64MiB")


@pytest.fixture
def client(node, closing, transport):
    return closing(Store(node.address, transport=transport, io_timeout=LIMIT))


def test_every_call_ends_and_leaves_nothing_held(node, client, closing):
    queue = closing(Queue(client, "q", tasks=["t"]))
    queue.put({"x": [1, 2]})
    batch, used = queue.take("t", ["x"], size=1), client.stats()["used"]

    async def on_a_loop():
        await client.aio.stats()
        ready.set()
        assert await asyncio.to_thread(go.wait, 30)
        calls = client.aio.set("k", patterned(1)), queue.aio.take("t", ["absent"])
        return await asyncio.gather(*calls, return_exceptions=True)

    calls = [
        lambda: client.set("k", patterned(1)),
        lambda: client.get("never", timeout=None),
        lambda: client.mcreate(["k"], [(MIB, "uint8")]).__enter__() and client.flush(),
        lambda: client.pop("never", timeout=None),
        lambda: client.delete("never"),
        client.keys,
        client.flush,
        lambda: queue.put({"x": [3]}),
        lambda: queue.take("t", ["absent"]),
        lambda: Store(node.address, io_timeout=LIMIT),
        batch.release,
    ]
    ready, go = threading.Event(), threading.Event()
    with ThreadPoolExecutor(len(calls) + 1) as threads:
        tasks = threads.submit(asyncio.run, on_a_loop())
        assert ready.wait(30)
        with stopped(node.pid):
            go.set()
            errors = [each.exception(20) for each in list(map(threads.submit, calls))]
            errors += tasks.result(20)
            with pytest.raises(PeerLost, match=f"silent for {LIMIT} s"):
                client.set("k", patterned(1))
    assert [type(error) for error in errors] == [PeerLost] * (len(calls) + 2)
    eventually(lambda: client.stats()["used"] == used)
    assert client.keys("k") == []
    assert queue.stats()["tasks"]["t"]["waiting_takes"] == 0


def test_a_request_too_large_for_the_socket_ends_and_never_runs(node, client):
    client.set("kept", 1)
    keys = ["kept", *(f"{n:04}" * 1000 for n in range(4000))]
    with stopped(node.pid), pytest.raises(PeerLost):
        client.delete(*keys)
    assert client.get("kept") == 1


@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_payload_ends_when_the_node_stops_in_the_middle(node, client, monkeypatch, direction):
    client.set("k", patterned(1, 24 * MIB))
    connection = main_threads_connection(client)
    move = getattr(connection.payloads, direction)

    def stop_and_move(*arguments):
        with stopped(node.pid):
            return move(*arguments)

    monkeypatch.setattr(connection.payloads, direction, stop_and_move)
    with pytest.raises(PeerLost, match="timed out"):
        client.get("k") if direction == "download" else client.set("k", patterned(2, 24 * MIB))
    assert is_patterned(client.get("k"), 1)


def test_a_long_wait_on_a_live_node_is_no_silence(client):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(asyncio.run, client.aio.get("never", timeout=2.5 * LIMIT))
        with pytest.raises(Missing):
            client.get("never", timeout=2.5 * LIMIT)
        assert isinstance(waiting.exception(30), Missing)


def test_a_pause_of_the_client_is_not_taken_for_the_nodes(client):
    async def main():
        waiting = asyncio.create_task(client.aio.get("late", timeout=30))
        await client.aio.stats()
        for _ in range(2):
            time.sleep(1.2 * LIMIT)  # The whole loop stands still.
            await asyncio.sleep(0.01)
        await client.aio.set("late", 1)
        return await waiting

    assert asyncio.run(main()) == 1


def test_closing_ends_and_an_embedded_node_still_flushes(tmp_path, caplog):
    store = Store(dir=tmp_path, io_timeout=LIMIT)
    queue, process = Queue(store, "q", tasks=["t"]), store._sessions.node.process
    queue.put({"x": [1]})
    batch = queue.take("t", ["x"], size=1)
    store.set("k", 1)
    with stopped(process.pid), ThreadPoolExecutor(1) as threads:
        for each in (batch, queue, store):
            threads.submit(each.close).result(20)
    assert "is silent" in caplog.text
    assert process.wait(30) == 0
    with Store(dir=tmp_path) as reopened:
        assert reopened.get("k") == 1


def test_closing_waits_for_a_last_flush_that_outlasts_the_limit(tmp_path):
    script = """
import sys
from tensorferry import Store
from tensorferry.store import embedded
embedded._RUN = embedded._RUN.replace("run_embedded()", '''
import time
from tensorferry.node.daemon import Node
stop = Node.stop
Node.stop = lambda node: (time.sleep(2.5), stop(node))
run_embedded()''')
with Store(dir=sys.argv[1], io_timeout=1) as store:
    store.set("k", 1)
    process = store._sessions.node.process
print(process.returncode)
"""
    assert run_python(script, tmp_path) == "0\n"


def test_the_limit_is_checked_and_passes_to_other_processes(client):
    with pickle.loads(pickle.dumps(client)) as copy:
        assert copy._sessions.target.io_timeout == LIMIT
    for wrong, error in (0, ValueError), (-1, ValueError), ("soon", TypeError):
        with pytest.raises(error, match="io_timeout"):
            Store(client.address, io_timeout=wrong)


def test_many_waiting_threads_share_a_few_connections(client):
    keys = [f"k{n}" for n in range(64)]
    with ThreadPoolExecutor(len(keys)) as threads:
        waits = [threads.submit(client.get, key, timeout=60) for key in keys]
        session = client._sessions.own.get()
        eventually(lambda: sum(len(c._waiting) for c in list(session._connections)) == 64, 30)
        assert client.stats()["connections"] <= pool.MAX_SHARED + 1
        for n in reversed(range(len(keys))):
            client.set(keys[n], np.full(20_000, n))
        assert all((wait.result(30) == n).all() for n, wait in enumerate(waits))


def test_a_signal_handler_may_use_the_store_during_a_call(client):
    before = signal.signal(signal.SIGUSR1, lambda *_: client.set("k", 7))
    try:
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
        assert client.get("k", timeout=30) == 7
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("transport", ["shm"])
def test_an_interrupt_in_the_middle_of_a_reply_frees_the_reservation(client, monkeypatch):
    connection = main_threads_connection(client)

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(connection, "_deliver", interrupt)
    with pytest.raises(KeyboardInterrupt):
        client.set("k", patterned(1))
    eventually(lambda: client.stats()["used"] == 0)
    client.set("k", patterned(2))
    assert is_patterned(client.get("k"), 2)
