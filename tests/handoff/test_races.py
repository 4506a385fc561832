"""Paused and cancelled peers. Nothing may ever be written late, or succeed with other bytes."""

import contextlib
import random
import time

import pytest

from tensorferry import Aborted, Timeout, make_ticket
from tests.handoff.sides import LARGE, hand_over, join
from tests.support import eventually, resume, stop

BLOCKS = list(range(16))
WHOLE = BLOCKS, 16 * LARGE.block_size


def test_cancelled_request_never_writes_its_reassigned_blocks(pair, there, transport):
    slow, decode = pair
    other, _ = join(there(transport), decode)
    slow.call("compute", "old")
    slow.call("write", "old", layer=0)
    stop(slow)
    slow.start("write", "old")
    decode.expect("old")
    decode.cancel("old")
    hand_over(other, decode, "new")
    resume(slow)
    slow.result()
    with pytest.raises(Aborted):
        slow.call("wait", "old")
    assert decode.has("new")
    hand_over(slow, decode, "next")  # Its stream is still in step.


def test_a_stopped_receiver_neither_holds_up_the_sender_nor_gets_other_bytes(
    here, there, transport
):
    prefill, decode = join(here(transport), there(transport))
    decode.call("expect", "r")
    stop(decode)
    prefill.compute("r")
    prefill.write("r", timeout=0.05)
    with pytest.raises(Timeout, match="was not read"):
        prefill.wait("r")
    prefill.compute("another request")
    resume(decode)
    with pytest.raises(Aborted, match="took back the blocks"):
        decode.call("wait", "r")


def test_a_stopped_receiver_with_a_full_socket_does_not_block_writes(here, there, transport):
    prefill, decode = join(here(transport), there(transport))
    stop(decode)
    for n in range(6000):
        prefill.write(f"{n:01000}", timeout=0.01)
    eventually(lambda: all(map(prefill.done, prefill.handles)))
    resume(decode)
    hand_over(prefill, decode, "r")


def test_an_offer_that_expires_during_a_slow_fetch_fails_it(here, there, transport):
    prefill, decode = here(transport), there(transport)
    tickets = [make_ticket(prefill.endpoint.issuer, "r")]
    decode.call("fetch", "r", tickets)
    decode.call("fetch", "later", prefill.offer("later"), [12], 1)
    decode.call("wait", "later")  # So the first fetch has arrived.
    stop(decode)
    prefill.compute("r")
    prefill.offer("r", tickets=tickets, ttl=0.05)
    with pytest.raises(Timeout):
        prefill.wait("r")
    prefill.compute("another request")
    resume(decode)
    with pytest.raises(Aborted):
        decode.call("wait", "r")


def test_cancelling_in_the_middle_of_a_copy_stops_it(here, there, transport):
    prefill, decode = join(there(transport, LARGE), here(transport, LARGE))
    prefill.call("compute", "r", *WHOLE)
    pause = random.Random(0).uniform
    for attempt in map(str, range(12)):
        prefill.call("write", attempt, *WHOLE)
        decode.expect(attempt, *WHOLE)
        time.sleep(pause(0, 0.002))
        decode.cancel(attempt)
        with decode.editing() as [pool]:
            # From the end, to get ahead of a copy that had not stopped.
            pool["values"].view("u2")[::-1] = 0xEEEE
        with contextlib.suppress(Aborted):
            prefill.call("wait", attempt)
        assert (decode.pools[0]["values"].view("u2") == 0xEEEE).all()


def test_blocks_reused_in_the_middle_of_a_copy_never_pass(here, there, transport):
    prefill, decode = join(here(transport, LARGE), there(transport, LARGE))
    prefill.compute("r", *WHOLE)
    last_layer = prefill.pools[0]["values"][-1].view("u2")
    right, pause, failures = last_layer.copy(), random.Random(0).uniform, 0
    for number in range(300):
        if number >= 12 and failures:  # On a busy machine, a copy often ends before the cancel.
            break
        attempt = str(number)
        with prefill.editing():
            last_layer[...] = right
        decode.call("expect", attempt, *WHOLE)
        prefill.write(attempt, *WHOLE)
        time.sleep(pause(0, 0.004) * (0 < number < 12))
        prefill.cancel(attempt)
        with prefill.editing():
            last_layer[...] = 0
        try:
            decode.call("wait", attempt)
        except Aborted:
            failures += 1
        else:
            assert decode.call("holds", ("r", *WHOLE))
    assert failures
