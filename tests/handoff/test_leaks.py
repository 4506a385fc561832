"""Memory, descriptors and threads stay flat, whatever the other side does or fails to do."""

import gc
import pathlib
import time
import tracemalloc
import weakref

import pytest

from tensorferry import (
    KVEndpoint,
    LayoutMismatch,
    PagedCache,
    StoreFull,
    Timeout,
    Unavailable,
    make_ticket,
)
from tensorferry.handoff.receive import pending_writes
from tensorferry.handoff.send import pending_fetches
from tensorferry.kv.cache import memory_of
from tests.handoff.sides import (
    DESTINATION,
    LARGE,
    LAYOUT,
    SOURCE,
    TOKENS,
    Side,
    Spec,
    hand_over,
    join,
)
from tests.support import eventually, stop, usage


class Busy(Side):
    def receive_many(self, requests):
        for wave in range(requests.start, requests.stop, 100):
            names = map(str, range(wave, wave + 100))
            for incoming in [self.endpoint.expect(name, DESTINATION, 1) for name in names]:
                incoming.wait()

    def send_many(self, requests):
        for wave in range(requests.start, requests.stop, 100):
            names = map(str, range(wave, wave + 100))
            for sent in [self.link.write_cache(name, SOURCE, 1) for name in names]:
                sent.result(30)

    def cancel_many(self, requests, issuer):
        for name in map(str, requests):
            self.endpoint.expect(name, DESTINATION, TOKENS).cancel()
            self.endpoint.fetch([make_ticket(issuer, name)], DESTINATION, TOKENS).cancel()

    def offer_many(self, requests):
        made = [self.endpoint.offer(str(n), SOURCE, TOKENS, ttl=0.001) for n in requests]
        eventually(lambda: all(offer.done() for offer in made))


def assert_flat(worker, before, slack=3 << 20):
    eventually(lambda: usage(worker.process.pid)[:2] <= before[:2])
    assert usage(worker.process.pid)[2] < before[2] + slack


@pytest.mark.slow
@pytest.mark.host_only("tests/cuda has the rounds for GPU memory")
def test_fifty_thousand_small_transfers(spawn, transport):
    sides = prefill, decode = join(*(spawn(Busy, Spec(transport)) for _ in range(2)))
    for requests in (range(5000), range(5000, 50_000)):
        before = [usage(side.process.pid) for side in sides]
        decode.start("receive_many", requests)
        prefill.call("send_many", requests)
        decode.result()
    for side, start in zip(sides, before, strict=True):
        assert_flat(side, start)


def test_cancelled_receives_with_a_silent_sender_and_unfetched_offers(spawn, there, transport):
    prefill, decode = join(there(transport), spawn(Busy, Spec(transport)))
    decode.call("fetch", "r", prefill.call("offer", "r"))
    decode.call("wait", "r")
    [issuer] = prefill.call("issuers")
    stop(prefill)
    for requests in (range(5000), range(5000, 6000)):
        before = usage(decode.process.pid)
        decode.call("cancel_many", requests, issuer)
        decode.call("offer_many", requests)
    assert_flat(decode, before)


def test_a_sender_with_no_expect_cannot_grow_the_receiver(here, there):
    prefill, decode = join(here(), there())
    hand_over(prefill, decode, "first")  # So decode has finished setting up.
    before, blocks = usage(decode.process.pid), 1 << 17  # A table of 1 MiB.
    table = [0] * blocks
    refused = []
    for n in range(150):
        table[n] = 1
        prefill.write(str(n), table, blocks * 4)
        if n == 32:
            hand_over(prefill, decode, "r")  # Lets decode catch up.
        if n > pending_writes.MAX_WAITING_BYTES >> 20:
            with pytest.raises(StoreFull, match="waiting for the receiver's expect"):
                prefill.wait(str(n))
            refused.append(n)
    assert refused
    assert_flat(decode, before, slack=pending_writes.MAX_WAITING_BYTES * 1.3)
    prefill.link.close()
    hand_over(*join(prefill, decode), "r")


def test_the_layers_of_a_long_request_share_one_waiting_table(here, there):
    prefill, decode = join(here(), there())
    for _ in range(100):
        prefill.write("long", [0] * (1 << 17), 1 << 19, layer=0)
    hand_over(prefill, decode, "r")
    assert not any(sent.done() for sent in prefill.handles["long"])


def test_a_receiver_with_no_offer_cannot_grow_the_sender(here, there):
    prefill, decode = there(), here()
    [issuer] = prefill.call("issuers")
    first, *_, last = [
        decode.endpoint.fetch([make_ticket(issuer, "r")], DESTINATION, TOKENS)
        for _ in range(pending_fetches.MAX_EARLY + 1)
    ]
    with pytest.raises(StoreFull, match="waiting for the sender's offer"):
        first.wait()
    with pytest.raises(Timeout):
        last.wait(timeout=0)


def test_a_transfer_allocates_nothing_in_proportion_to_its_payload(here, transport):
    """Even cut into 2-byte pieces, 8 million of them."""
    prefill, decode = join(here(transport, LARGE), here(transport, LARGE, order=(3, 2, 1, 0)))
    decode.expect("warm", range(2), 128)  # Large enough for each TCP stream to get its buffer.
    prefill.write("warm", range(2), 128)
    decode.wait("warm", 60)
    tracemalloc.start()
    try:
        before = usage()[2]
        decode.expect("r", range(16), 1024)
        prefill.write("r", range(16), 1024)
        assert decode.wait("r", 60)[0].nbytes == 16 << 20
        assert tracemalloc.get_traced_memory()[1] < 256 << 10
        assert usage()[2] - before < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.host_only("CUDA keeps threads and descriptors; tests/cuda counts GPU memory")
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_ended_endpoint_gives_back_its_descriptors_threads_and_memory(there, transport, ending):
    decode = there(transport)
    gc.collect()
    gc.disable()  # Closing must not depend on a collection.
    try:
        before = usage()[:2]
        with PagedCache.allocate(LAYOUT, 16) as cache:
            endpoint = KVEndpoint(cache, transport=transport)
        decode.call("expect", "r")
        endpoint.connect(decode.call("addresses")).write_cache("r", SOURCE, TOKENS).result(10)
        endpoint.fetch(decode.call("offer", "s"), DESTINATION, TOKENS).wait()
        if ending == "close":
            endpoint.close()
        else:
            del endpoint
        eventually(lambda: usage()[0] <= before[0] and usage()[1] <= before[1])
    finally:
        gc.enable()


@pytest.mark.parametrize("failure", ["listen", "connect"])
def test_a_failed_set_up_does_not_keep_the_cache_until_a_collection(failure):
    with KVEndpoint(PagedCache.allocate(LAYOUT, 16), model="another") as other:
        gc.disable()
        try:
            with PagedCache.allocate(LAYOUT, 16) as cache:
                memory = weakref.ref(memory_of(cache).regions)
                if failure == "listen":
                    with pytest.raises(Unavailable, match="Cannot listen"):
                        KVEndpoint(cache, listen=other.address)
                else:
                    with pytest.raises(LayoutMismatch, match="another"):
                        KVEndpoint(cache).connect([other.address])
            eventually(lambda: memory() is None)
        finally:
            gc.enable()


@pytest.mark.host_only("CUDA has threads of its own, which wake")
def test_an_idle_endpoint_never_wakes(there, transport):
    sides = join(there(transport), there(transport))
    hand_over(*sides, "r")

    def switches():
        tasks = [t for s in sides for t in pathlib.Path(f"/proc/{s.process.pid}/task").iterdir()]
        lines = [line for task in tasks for line in (task / "status").read_text().splitlines()]
        return [line for line in lines if "ctxt_switches" in line]

    time.sleep(0.3)
    before = switches()
    time.sleep(1)
    assert switches() == before
