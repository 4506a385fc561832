import socket
import time

import pytest

from tensorferry import Aborted, LayoutMismatch, Missing, Timeout, Unauthorized, make_ticket
from tensorferry.handoff import tickets as ticket_module
from tensorferry.net.auth import Token
from tests.handoff.sides import DESTINATION, TOKENS


@pytest.fixture
def sides(here, there, transport):
    prefill = there(transport, tp=2)
    prefill.call("compute", "r")
    return prefill, here(transport, tp=2)


def test_a_fetch_skips_the_prefix_that_decode_has(sides):
    prefill, decode = sides
    decode.fetch("r", prefill.call("offer", "r", start=2)[::-1], start=7)
    decode.wait("r")
    assert decode.holds(("r", DESTINATION, TOKENS, 7))
    assert sum(report.nbytes for report in prefill.call("wait", "r")) == 11 * 512


def test_an_offer_ends_only_when_every_decode_rank_is_finished(sides):
    prefill, decode = sides
    tickets = prefill.call("offer", "r")
    for _ in range(2):
        decode.endpoints[0].fetch(tickets, DESTINATION, TOKENS).wait()
        decode.endpoints[0].release(tickets)
    assert not prefill.call("done", "r")
    decode.endpoints[1].release(tickets)
    assert prefill.call("wait", "r")[1].transport == "none"
    decode.fetch("r", tickets)
    with pytest.raises(Aborted, match="offer has ended"):
        decode.wait("r")


@pytest.mark.parametrize("how", ["cancel", "nothing wanted", "release and close"])
def test_an_unwanted_offer_is_freed(sides, how):
    prefill, decode = sides
    tickets = prefill.call("offer", "r")
    if how == "cancel":
        decode.fetch("r", tickets)
        decode.cancel("r")
    elif how == "nothing wanted":
        decode.fetch("r", tickets, start=TOKENS)
    else:
        decode.release(tickets)
        decode.__exit__()
    assert len(prefill.call("wait", "r")) == 2


def test_an_offer_expires_unless_it_is_renewed(here, there):
    prefill, decode = there(), here()
    decode.fetch("warm", prefill.call("offer", "warm"))
    decode.wait("warm")
    kept, dropped = (prefill.call("offer", request, ttl=1.5) for request in ("kept", "dropped"))
    for _ in range(20):
        decode.endpoint.renew(kept)
        time.sleep(0.1)
    assert not prefill.call("done", "kept")
    with pytest.raises(Timeout, match="expired"):
        prefill.call("wait", "dropped")
    prefill.call("offer", "dropped")  # The old ticket must not reach a new offer of the same id.
    decode.fetch("dropped", dropped)
    with pytest.raises(Aborted, match="offer has ended"):
        decode.wait("dropped")


def test_a_fetch_waits_for_the_offer_of_a_ticket_made_ahead(sides):
    prefill, decode = sides
    tickets = [make_ticket(issuer, "r") for issuer in prefill.call("issuers")]
    decode.fetch("r", tickets)
    time.sleep(0.2)
    assert not decode.done("r")
    with pytest.raises(ValueError, match="already being fetched"):
        decode.endpoint.fetch(tickets, DESTINATION, TOKENS)
    assert prefill.call("offer", "r", tickets=tickets) == tickets
    decode.wait("r")
    prefill.call("wait", "r")
    assert decode.has("r")
    with pytest.raises(ValueError, match="has been used"):
        prefill.call("offer", "r", tickets=tickets)
    with pytest.raises(ValueError, match="not this endpoint's"):
        prefill.call("offer", "other", tickets=tickets)


def test_a_release_may_come_before_the_offer(sides):
    prefill, decode = sides
    tickets = [make_ticket(issuer, "r") for issuer in prefill.call("issuers")]
    decode.release(tickets)
    decode.__exit__()
    prefill.call("offer", "r", tickets=tickets)
    assert [report.nbytes for report in prefill.call("wait", "r")] == [0, 0]


def test_a_genuine_ticket_with_another_prompt_is_refused_and_the_offer_stays(sides):
    prefill, decode = sides
    tickets = prefill.call("offer", "r", digest="prompt")
    decode.fetch("r", tickets, digest="another")
    for incoming in decode.handles["r"]:
        with pytest.raises(LayoutMismatch, match="digests"):
            incoming.wait()
    assert decode.holds()
    decode.fetch("r", tickets, digest=b"prompt")
    decode.wait("r")
    assert decode.has("r")


def test_a_fetch_of_more_than_was_offered_fails_at_once(sides):
    prefill, decode = sides
    decode.fetch("r", prefill.call("offer", "r", tokens=12))
    with pytest.raises(Missing, match=r"offers tokens \[0, 12\)"):
        decode.wait("r")
    assert decode.holds()


def test_a_forged_ticket_is_refused_before_its_address_is_dialled(here):
    decode = here()
    with socket.create_server(("127.0.0.1", 0)) as trap:
        ticket = ticket_module.Ticket(f"127.0.0.1:{trap.getsockname()[1]}", b"i", 1, 0, "r", b"o")
        forged, genuine = (ticket_module.seal(ticket, token) for token in (Token("x"), Token()))
        altered = [genuine[:i] + "~" + genuine[i + 1 :] for i in range(len(genuine))]
        for text in (forged, *altered, "", "é", genuine + "A", "tf1." + "A" * 10**6):
            for call in (decode.release, lambda tickets: decode.fetch("r", tickets)):
                with pytest.raises(Unauthorized):
                    call([text])
        trap.settimeout(0.1)
        with pytest.raises(TimeoutError):
            trap.accept()


def test_tickets_must_be_one_from_each_rank_for_one_request(here):
    prefill, decode = here(tp=2), here()
    a, b = prefill.offer("a"), prefill.offer("b")
    for tickets in ([], a[:1], [a[0], a[0]], [a[0], b[1]], prefill.issuers()):
        with pytest.raises(ValueError, match="ticket"):
            decode.fetch("r", tickets)
    with pytest.raises(ValueError, match="already on offer"):
        prefill.offer("a")
