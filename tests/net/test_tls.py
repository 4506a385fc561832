"""What TLS hides, and that every guarantee holds under it."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

from tensorferry import Aborted, PeerLost, Queue, Store, Timeout
from tensorferry.store import protocol
from tests.handoff.sides import LARGE, Side, Spec, hand_over
from tests.net.tap import Tap
from tests.support import eventually, random_bits, usage

TOKEN = os.environ["TENSORFERRY_TOKEN"].encode()
VALUE = random_bits((3 << 20) + 5, "uint8")


@pytest.fixture
def client(node, tls, files, closing):
    """A remote client, which has no certificate, and the tap that it goes through."""
    tls(ca=files["ca"][0])
    tap = closing(Tap(node.address))
    return closing(Store(tap.address, transport="tcp")), tap


def tapped_pair(here, closing, **options):
    prefill, decode = here("tcp", **options), here("tcp", **options)
    tap = closing(Tap(decode.endpoint.address))
    prefill.connect([tap.address])
    return prefill, decode, tap


@pytest.mark.parametrize("on", [True, False])
def test_a_hand_off_is_hidden_by_tls_and_its_token_always(tls, here, closing, on):
    if not on:
        tls()
    prefill, decode, tap = tapped_pair(here, closing)
    assert hand_over(prefill, decode, "a secret request").transport == "tcp"
    payload = decode.pools[0]["keys"][0, 4, 0, 0].tobytes()
    assert (tap.saw(b"a secret request"), tap.saw(payload)) == (not on, not on)
    assert not tap.saw(TOKEN)
    assert not tap.saw(TOKEN.hex().encode())


def test_a_large_fetch_between_processes_is_whole(tls, here, spawn):
    shape = {"layout": LARGE, "order": (0, 1, 2, 3)}
    prefill, decode = spawn(Side, Spec("tcp", tp=2, **shape)), here("tcp", layout=LARGE)
    prefill.call("compute", "r", tokens=300)
    decode.fetch("r", prefill.call("offer", "r", tokens=300), tokens=300)
    decode.wait("r", 60)
    assert decode.holds(("r", [4, 11, 1, 5, 6], 300))


def test_a_stores_keys_uploads_and_downloads_are_hidden(client):
    store, tap = client
    store.mset(["a secret key", "small"], [VALUE, "text"])
    store.set("inline", VALUE[:100])
    assert np.array_equal(store.get("a secret key"), VALUE)
    assert store.mget(["small"]) == ["text"]
    assert store.stats()["transport"] == "tcp"
    assert sum(map(len, tap.streams)) > 2 * VALUE.nbytes
    for secret in (b"a secret key", VALUE[:32].tobytes(), VALUE[-32:].tobytes(), TOKEN):
        assert not tap.saw(secret)


def test_coroutines_share_a_connection_with_more_than_its_buffers_hold(client):
    store, tap = client
    keys = [f"{number:04}" * 500 for number in range(3000)]

    async def work():
        waiting = asyncio.ensure_future(store.aio.get("late", timeout=60))
        await asyncio.gather(*(store.aio.set(f"v{n}", VALUE[n:][:30_000]) for n in range(300)))
        await store.aio.mset(keys, range(len(keys)))
        await store.aio.set("late", VALUE)
        return await waiting, await store.aio.keys("0"), await store.aio.get("v299")

    late, listed, last = asyncio.run(asyncio.wait_for(work(), 90))
    assert np.array_equal(late, VALUE)
    assert listed == keys[:1000]
    assert np.array_equal(last, VALUE[299:][:30_000])
    assert not tap.saw(VALUE[1000:1032].tobytes())


def test_threads_may_send_on_one_connection_at_once(client):
    """As the finalizers of a queue's batches do."""
    session = client[0]._sessions.own.get()
    connection = session.connect()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(connection.tell, map(protocol.Release, range(1000)), timeout=60))
    assert connection.ask(protocol.Has(1000, ["absent"], False), 60).numbers == [0]
    connection.close()


def test_a_closed_queue_returns_its_batches(client):
    with Queue(client[0], "rows", tasks=["t"]) as queue:
        queue.put({"x": [1, 2]})
        with Queue(client[0], "rows") as other:
            assert other.take("t", ["x"], size=1, timeout=30)["x"] == [1]
        with queue.take("t", ["x"], size=1, timeout=30) as batch:
            first = batch["x"]
        with queue.take("t", ["x"], size=1, timeout=30) as batch:
            assert sorted(first + batch["x"]) == [1, 2]


def test_a_closed_client_leaves_no_thread_or_descriptor_on_the_node(tls):
    with Store(capacity="16MiB") as owner:
        pid = owner._sessions.node.process.pid
        descriptors, threads, _ = usage(pid)
        for _ in range(3):
            with Store(owner.address, transport="tcp") as store:
                store.set("k", VALUE[:100_000])
        assert owner.stats()["transport"] == "shm"
        eventually(lambda: usage(pid)[0] <= descriptors and usage(pid)[1] <= threads)


def test_an_altered_byte_is_an_error(client):
    store, tap = client
    store.set("k", VALUE)
    tap.allowance, tap.then = 1 << 20, lambda data: data[:-1] + bytes([data[-1] ^ 1])
    with pytest.raises(PeerLost):
        store.get("k")


def test_a_cancel_waits_for_no_peer_and_nothing_is_written_after_it(tls, here, closing):
    prefill, decode = here("tcp", layout=LARGE), here("tcp", layout=LARGE)
    tap = closing(Tap(prefill.endpoint.address))
    running = prefill.endpoint._endpoint
    running.issuer = msgspec.structs.replace(running.issuer, address=tap.address)
    stalled, resumed = threading.Event(), threading.Event()

    def stall(data):
        stalled.set()
        resumed.wait(60)
        return data

    tap.allowance, tap.then = 1 << 20, stall
    prefill.compute("r", tokens=320)
    decode.fetch("r", prefill.offer("r", tokens=320), tokens=320)
    assert stalled.wait(30)
    decode.cancel("r")
    with pytest.raises(Aborted):
        decode.wait("r")
    decode.wipe()
    resumed.set()
    prefill.compute("next")
    decode.fetch("next", prefill.offer("next"))  # On the same stream, after the cancelled bytes.
    decode.wait("next", 60)
    assert decode.has("next")


def test_a_silent_node_is_a_timeout(client, monkeypatch):
    monkeypatch.setattr("tensorferry.store.steps._GRACE_SECONDS", 0.1)
    store, tap = client
    tap.allowance, tap.then = 0, lambda data: b""
    with pytest.raises(Timeout, match="not answering"):
        store.get("never", timeout=0.1)
