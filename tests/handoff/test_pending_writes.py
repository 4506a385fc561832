"""What a receiver remembers of requests that it is not expecting, and when it forgets."""

import pytest

from tensorferry import Aborted
from tensorferry.handoff.receive import pending_writes
from tests.handoff.sides import Side, Spec, hand_over, join
from tests.support import eventually


def write_before_expect(prefill, decode, request):
    table = [1, 4, 5, 6, 8]  # Apart from the blocks that `hand_over` fills.
    prefill.compute(request, table)
    prefill.write(request, table)
    hand_over(prefill, decode, f"after {request}")  # So the write has arrived.
    decode.wipe()
    decode.expect(request)
    decode.wait(request)
    prefill.wait(request)
    assert decode.has(request)


def test_a_failed_request_refuses_writes_only_for_a_while(here, monkeypatch):
    prefill, decode = join(here(), here())
    decode.expect("r")
    decode.cancel("r")
    prefill.write("r")
    with pytest.raises(Aborted):
        prefill.wait("r")
    monkeypatch.setattr(pending_writes, "ENDING_SECONDS", 0)
    write_before_expect(prefill, decode, "r")


def test_writes_that_no_longer_wait_do_not_count_against_their_sender(here, monkeypatch):
    monkeypatch.setattr(pending_writes, "MAX_WAITING_BYTES", 2000)  # Room for three or four.
    prefill, decode = join(here(), here())
    for number in range(60):
        write_before_expect(prefill, decode, str(number))


def test_the_waiting_writes_of_a_killed_sender_are_forgotten(here, spawn):
    prefill, decode = join(spawn(Side, Spec()), here())
    pending = decode.endpoint._endpoint._receiver._pending
    prefill.call("write", "r")
    eventually(lambda: "r" in pending._waiting)
    prefill.process.kill()
    eventually(lambda: not (pending._waiting or pending._usage))


def test_only_the_latest_failed_requests_are_remembered(here, monkeypatch):
    monkeypatch.setattr(pending_writes, "MAX_ENDINGS", 2)
    prefill, decode = join(here(), here())
    for request in "first", "second", "third":
        decode.expect(request)
        decode.cancel(request)
    prefill.write("second")
    with pytest.raises(Aborted):
        prefill.wait("second")
    write_before_expect(prefill, decode, "first")
