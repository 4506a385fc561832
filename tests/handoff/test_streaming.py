import asyncio
import concurrent.futures
import threading

import numpy as np
import pytest

from tensorferry import Aborted, LayoutMismatch, Timeout
from tests.handoff.sides import DESTINATION, SOURCE, TOKENS, hand_over, join
from tests.support import eventually


def test_writes_may_come_before_the_expect(pair, transport):
    prefill, decode = pair
    prefill.call("send", "r")
    assert not prefill.call("done", "r")
    decode.expect("r")
    [received], [sent] = decode.wait("r"), prefill.call("wait", "r")
    assert decode.has("r")
    assert (
        (sent.transport, sent.nbytes) == (received.transport, received.nbytes) == (transport, 9216)
    )
    assert received.seconds > 0


def test_each_layer_is_usable_before_the_next_is_written(pair):
    prefill, decode = pair
    prefill.call("compute", "r")
    decode.expect("r")
    for layer in range(4):
        assert not decode.done("r")
        assert (decode.pools[0]["keys"][layer].view(np.uint16) == 0xEEEE).all()
        prefill.call("write", "r", layer=layer)
        decode.wait_layer("r", layer)
        assert (decode.pools[0]["keys"][layer].view(np.uint16) != 0xEEEE).any()
    decode.wait("r")
    assert decode.has("r")


def test_what_decode_did_not_ask_for_is_not_moved(pair):
    prefill, decode = pair
    prefill.call("compute", "r")
    decode.expect("r", tokens=13, start=6)
    prefill.call("write", "r", tokens=15)
    assert decode.wait("r")[0].nbytes == 7 * 512
    prefill.call("write", "r", start=15)
    assert [report.nbytes for report in prefill.call("wait", "r")] == [7 * 512, 0]
    assert decode.holds(("r", DESTINATION, 13, 6))


def test_decode_that_has_the_whole_prompt_needs_nothing(pair):
    prefill, decode = pair
    decode.expect("r", start=TOKENS)
    assert decode.wait("r", 0)[0].transport == "none"
    prefill.call("send", "r")
    assert prefill.call("wait", "r")[0].nbytes == 0
    assert decode.holds()


def test_a_repeated_write_counts_once(pair):
    prefill, decode = pair
    prefill.call("compute", "r")
    decode.expect("r")
    for _ in range(4):
        prefill.call("write", "r", layer=0)
    assert sum(report.nbytes for report in prefill.call("wait", "r")) == 9216 // 4
    assert not decode.done("r")


def test_an_id_is_refused_while_live_and_usable_afterwards(pair):
    prefill, decode = pair
    decode.expect("r")
    with pytest.raises(ValueError, match="already expected"):
        decode.endpoint.expect("r", DESTINATION, TOKENS)
    decode.cancel("r")
    hand_over(prefill, decode, "r")
    decode.wipe()
    prefill.call("write", "r")
    decode.expect("r")
    decode.wait("r")
    assert decode.has("r")


def test_similar_and_odd_request_ids_are_distinct(here, there):
    prefill, decode = join(there(blocks=32), here(blocks=32))
    requests = {name: [2 * i, 2 * i + 1] for i, name in enumerate(["req120", "req201", "é\0/\n"])}
    for name, table in requests.items():
        prefill.call("compute", name, table, 8)
        prefill.call("write", name, table, 8)
    for name, table in reversed(requests.items()):
        decode.expect(name, table, 8)
        decode.wait(name)
    assert decode.holds(*((name, table, 8) for name, table in requests.items()))


@pytest.mark.parametrize("expect_first", [True, False])
def test_an_abort_after_half_the_layers_is_heard_at_once(pair, expect_first):
    prefill, decode = pair
    if expect_first:
        decode.expect("r")
    for layer in (0, 1):
        prefill.call("write", "r", layer=layer)
    prefill.call("abort", "r")
    assert prefill.call("done", "r")
    if not expect_first:
        hand_over(prefill, decode, "other")  # So the abort has arrived.
        decode.expect("r")
    with pytest.raises(Aborted, match="aborted request 'r'"):
        decode.wait_layer("r", 3)
    with pytest.raises(Aborted):
        decode.wait("r")


def test_a_request_aborted_by_all_ranks_can_be_sent_again(here, there):
    prefill, decode = join(there(tp=2), here(tp=2))
    prefill.call("abort", "r")
    prefill.call("send", "r")
    hand_over(prefill, decode, "other")
    prefill.call("compute", "r")
    decode.expect("r")
    decode.wait("r")
    assert decode.has("r")


def test_a_sender_hears_of_a_cancel_or_a_timeout(pair):
    prefill, decode = pair
    decode.expect("cancelled")
    decode.cancel("cancelled")
    decode.expect("late")
    with pytest.raises(Timeout, match="'late'"):
        decode.wait("late", 0)
    for request in ("cancelled", "late"):
        prefill.call("send", request)
        with pytest.raises(Aborted, match="The receiver gave up"):
            prefill.call("wait", request)
    assert decode.holds()


def test_a_write_with_no_expect_times_out_and_is_forgotten(pair):
    prefill, decode = pair
    prefill.call("write", "r", timeout=0.05)
    with pytest.raises(Timeout, match="call expect"):
        prefill.call("wait", "r")
    hand_over(prefill, decode, "other")
    hand_over(prefill, decode, "r")


@pytest.mark.parametrize(("sent", "wanted"), [("a", "b"), ("a", None), (None, b"b")])
def test_unequal_digests_fail_both_sides(pair, sent, wanted):
    prefill, decode = pair
    decode.expect("r", digest=wanted)
    prefill.call("write", "r", digest=sent)
    for side in (decode, prefill):
        with pytest.raises(LayoutMismatch, match="digests"):
            side.call("wait", "r")
    assert decode.holds()


@pytest.mark.parametrize("end", ["link", "endpoint"])
def test_closing_fails_writes_and_tells_decode(here, there, end):
    prefill, decode = join(here(), there())
    prefill.write("r")
    getattr(prefill, end).close()
    with pytest.raises(Aborted):
        prefill.wait("r", 0)
    with pytest.raises(ValueError, match="closed"):
        prefill.write("s")
    decode.call("expect", "r")
    with pytest.raises(Aborted):
        decode.call("wait", "r")


def test_cancelling_the_future_takes_the_blocks_back(here, there):
    prefill, decode = join(here(), there())
    sent = prefill.link.write_cache("r", SOURCE, TOKENS)
    assert sent.cancel()
    assert concurrent.futures.wait([sent], 0).done == {sent}
    decode.call("expect", "r")
    with pytest.raises((Timeout, Aborted)):
        decode.call("wait", "r", 0.1)


def test_callbacks_may_call_back_or_fail(here, there):
    prefill, decode = join(here(), there())
    prefill.compute("b")
    first, chained = prefill.link.write_cache("a", SOURCE, TOKENS), threading.Event()
    first.add_done_callback(lambda _: (prefill.write("b"), chained.set(), exit()))
    decode.call("expect", "a")
    assert chained.wait(10)
    decode.call("expect", "b")
    prefill.wait("b")
    assert decode.call("has", "b")


def test_asyncio_awaits_and_cancels(pair):
    prefill, decode = pair

    async def main():
        incoming = decode.endpoint.expect("r", DESTINATION, TOKENS)
        prefill.call("send", "r")
        report = await asyncio.wait_for(incoming, 10)
        silent = decode.endpoint.expect("s", DESTINATION, TOKENS)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(silent, 0.01)
        with pytest.raises(Aborted):
            await silent
        offer = decode.endpoint.offer("o", DESTINATION, TOKENS, ttl=0.01)
        with pytest.raises(Timeout, match="expired"):
            await offer
        return report

    assert asyncio.run(main()).nbytes == 9216
    assert decode.has("r")


def test_many_requests_from_many_peers_and_threads(here, there, transport):
    decode = here(transport, blocks=480)
    prefills = [join(there(transport, blocks=480, tp=tp), decode)[0] for tp in (1, 2, 4)]
    tables = np.random.default_rng(0).permutation(480).reshape(96, 5).tolist()
    requests = [(f"request-{n}", table, TOKENS) for n, table in enumerate(tables)]
    for n, request in enumerate(requests):
        prefills[n % 3].start("compute", *request)
        for layer in range(4):
            prefills[n % 3].start("write", *request, layer=layer)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda r: decode.endpoint.expect(*r).wait(timeout=30), requests))
    assert decode.holds(*requests)


def test_one_endpoint_sends_and_receives(here, there):
    a, b = join(here(), there())
    hand_over(a, b, "there")
    hand_over(*join(b, a), "back")


def test_a_closed_incoming_is_cancelled(here):
    with here().endpoint.expect("r", DESTINATION, TOKENS) as incoming:
        assert not incoming.done()
    eventually(incoming.done, 0)
    with pytest.raises(Aborted, match="cancelled"):
        incoming.wait()
