import contextlib
import json
import socket
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorferry import make_ticket
from tests.engines.servers import connector, prompt, router, vllm
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PROMPTS = [
    prompt(n, words) for n, words in enumerate([0, 3, 12, 15, 30, 60, 90, 120, 200, 400] * 2)
]
TTL = 20


@pytest.fixture(scope="module")
def running():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="module")
def engines(running, smollm):
    options = [], connector(ttl=TTL), connector(ttl=TTL)
    return [each.ready() for each in [running(vllm(smollm, *option)) for option in options]]


@pytest.fixture(scope="module")
def expected(engines):
    """From one server with no connector."""
    return texts(engines[0], PROMPTS)


@pytest.fixture
def prefill(engines):
    return fresh(engines[1])


@pytest.fixture
def decode(engines):
    return fresh(engines[2])


def fresh(server):
    eventually(server.is_idle, 3 * TTL)
    server.forget()
    return server


def texts(server, prompts):
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(server.text, prompts))


def test_two_servers_behind_the_router_answer_as_one(closing, prefill, decode, expected):
    before = decode.counter("fetches"), decode.counter("failed_fetches")
    assert texts(closing(router(prefill, decode)).ready(), PROMPTS) == expected
    eventually(lambda: decode.counter("fetches") == before[0] + len(PROMPTS))
    assert decode.counter("failed_fetches") == before[1]
    eventually(lambda: prefill.is_idle() and decode.is_idle())
    eventually(lambda: prefill.counter("sent_bytes") == decode.counter("fetched_bytes") > 0)
    assert prefill.counter("unclaimed_offers") == 0


def test_decode_skips_what_it_holds(prefill, decode, expected):
    moved = []
    for _ in range(2):
        before = decode.counter("fetched_bytes")
        assert decode.text(PROMPTS[9], kv_transfer_params=prefill.offer(PROMPTS[9])) == expected[9]
        moved.append(decode.counter("fetched_bytes") - before)
    assert moved[1] <= 32 * 46_080 < moved[0] / 10


def test_several_samples_of_one_prompt_share_its_tickets(prefill, decode):
    failures, params = decode.counter("failed_fetches"), prefill.offer(PROMPTS[5])
    reply = decode.complete(PROMPTS[5], n=3, temperature=1, kv_transfer_params=params)
    assert (len(reply["choices"]), decode.counter("failed_fetches")) == (3, failures)


def test_a_killed_prefill_is_survived(closing, smollm, decode, expected):
    doomed = closing(vllm(smollm, *connector())).ready()
    front = closing(router(doomed, decode)).ready()
    assert texts(front, PROMPTS[:6]) == expected[:6]

    fresh(decode)
    failures, params = decode.counter("failed_fetches"), doomed.offer(PROMPTS[7])
    with ThreadPoolExecutor(1) as threads:
        under_way = threads.submit(front.text, prompt(99, 1200), timeout=120)
        time.sleep(0.5)  # Its prefill takes several seconds.
        doomed.kill()
        with pytest.raises(urllib.error.HTTPError):
            under_way.result()
    assert decode.text(PROMPTS[7], kv_transfer_params=params, timeout=60) == expected[7]
    assert decode.counter("failed_fetches") == failures + 1
    eventually(decode.is_idle)


def test_clients_that_hang_up_leave_no_blocks_held(closing, prefill, decode, expected):
    front = closing(router(prefill, decode)).ready()
    for number in range(12):
        body = {"model": "m", "prompt": prompt(50 + number, 45), "max_tokens": 900, "stream": True}
        data = json.dumps(body | {"ignore_eos": True})
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        with socket.create_connection(("127.0.0.1", front.port), timeout=10) as client:
            client.sendall(f"{head}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
            time.sleep(number * 0.08)
    eventually(lambda: prefill.is_idle() and decode.is_idle(), 3 * TTL)
    assert front.text(PROMPTS[4]) == expected[4]


def test_unclaimed_and_rejected_requests_free_their_blocks(prefill, decode):
    unclaimed, params = prefill.counter("unclaimed_offers"), prefill.offer(PROMPTS[6])
    assert not prefill.is_idle()
    with pytest.raises(urllib.error.HTTPError, match="400"):
        decode.complete(PROMPTS[6], max_tokens=9999, kv_transfer_params=params)
    eventually(prefill.is_idle, TTL / 2)
    assert prefill.counter("unclaimed_offers") == unclaimed
    prefill.offer(PROMPTS[6])
    eventually(prefill.is_idle, 3 * TTL)
    eventually(lambda: prefill.counter("unclaimed_offers") == unclaimed + 1)


def test_forged_parameters_are_refused(prefill, decode, expected):
    from tensorferry import KVEndpoint, KVLayout, PagedCache

    with socket.create_server(("127.0.0.1", 0)) as bait:
        address = f"127.0.0.1:{bait.getsockname()[1]}"
        cache = PagedCache.allocate(KVLayout(1, 1, 1, 1, "int8"), 1)
        with KVEndpoint(cache, advertise=address, token="a stranger's") as stranger:
            forged = make_ticket(stranger.issuer, "r", token="a stranger's")
        genuine = prefill.offer(PROMPTS[3])
        [ticket] = genuine["tensorferry_tickets"]
        attempts = [forged], [ticket[:-2]], [ticket, ticket], [], None, 7, {"a": 1}, [[ticket]]
        fetches, failures = decode.counter("fetches"), decode.counter("failed_fetches")
        for tickets in attempts:
            decode.forget()
            params = genuine | {"tensorferry_tickets": tickets}
            assert decode.text(PROMPTS[3], kv_transfer_params=params) == expected[3]
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    decode.forget()
    assert decode.text(PROMPTS[13], kv_transfer_params=genuine) == expected[13]
    decode.text(PROMPTS[3], kv_transfer_params=genuine, cache_salt="another tenant")
    assert decode.counter("failed_fetches") == failures + len(attempts) + 2
    assert decode.counter("fetches") == fetches
    # None of that has spent the offer.
    assert decode.text(PROMPTS[3], kv_transfer_params=genuine) == expected[3]
    assert decode.counter("fetches") == fetches + 1
