"""Whom TLS lets in, and what the others are told."""

import contextlib
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorferry import Store, Unauthorized, Unavailable
from tensorferry.net import address, auth, listener
from tensorferry.net.dial import probe
from tensorferry.net.tls import Tls
from tensorferry.net.wire import Refusal, Wire
from tensorferry.transfer.transports.rdma import Rdma
from tests.handoff.sides import hand_over, join
from tests.net.tap import Tap, has_hung_up


def test_peers_that_disagree_about_tls_fail_and_never_fall_back(tls, here, closing):
    secure = here()
    tls()
    plain = here()
    tap = closing(Tap(plain.endpoint.address))
    with pytest.raises(Unauthorized, match="requires TLS, but this process has it off"):
        join(plain, secure)
    with pytest.raises(Unauthorized, match="has TLS off, but this process has it on"):
        secure.connect([tap.address])
    assert not tap.saw(b"Answer")


def test_a_listener_refuses_a_true_proof_in_the_clear(tls, here):
    wire = Wire(address.connect(here().endpoint.address, 5), "the endpoint")
    with contextlib.closing(wire):
        wire.deadline = time.monotonic() + 30
        nonce = wire.receive(auth.Challenge).nonce
        wire.send(auth.Answer(b"n", auth.Token().sign(b"dial", nonce + b"n")))
        assert has_hung_up(wire.socket, 30)
        with contextlib.suppress(ConnectionError):
            assert b"Welcome" not in wire.socket.recv(1000)


def test_a_proof_cannot_be_relayed_even_with_a_trusted_certificate(tls, here):
    target, settings = here().endpoint.address, Tls.from_environment()

    def relay():
        caller = Wire(server.accept()[0], "the caller")
        listener = Wire(address.connect(target, 5), "the listener")
        with contextlib.closing(caller), contextlib.closing(listener):
            caller.deadline = listener.deadline = time.monotonic() + 30
            caller.send(listener.receive(auth.Challenge))
            caller.encrypt(settings.listening())
            listener.encrypt(settings.dialling())
            listener.send(caller.receive(auth.Answer))
            with pytest.raises(Unauthorized) as refused:
                listener.receive(auth.Welcome)
            caller.send(Refusal.of(refused.value))

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as thread:
        server.settimeout(30)
        relaying = thread.submit(relay)
        with pytest.raises(Unauthorized, match="refused the token"):
            probe(f"127.0.0.1:{server.getsockname()[1]}", auth.Token())
        relaying.result(30)


def test_a_wrong_token_or_an_untrusted_certificate_is_refused(node, tls, files):
    with pytest.raises(Unauthorized, match="refused the token"):
        Store(node.address, token="wrong")
    tls(ca=files["stranger"][0])
    with pytest.raises(Unauthorized, match=r"certificate .* is not trusted"):
        Store(node.address)


def test_a_renewed_certificate_is_used_without_a_restart(tls, files, here, tmp_path):
    def install(name):
        with open(tmp_path / name, "w") as both:
            for path in files[name]:
                with open(path) as part:
                    shutil.copyfileobj(part, both)
        os.replace(tmp_path / name, tmp_path / "both.pem")

    install("stranger")
    tls(tmp_path / "both.pem")
    target = here().endpoint.address
    assert probe(target, auth.Token())
    install("issued")
    tls(ca=files["ca"][0])
    assert probe(target, auth.Token())
    (tmp_path / "both.pem").unlink()
    with pytest.raises(Unavailable, match="cannot use its TLS certificate"):
        probe(target, auth.Token())


def test_wrong_files_are_named_at_the_start(tls, files, here, node):
    (cert, key), other_key = files["issued"], files["stranger"][1]
    for paths, error, text in [
        (("/nonexistent.pem", key), Unavailable, "/nonexistent.pem"),
        ((cert, other_key), Unavailable, "matching pair"),
        ((cert,), Unavailable, "matching pair"),
        ((None, key), ValueError, "TENSORFERRY_TLS_CERT is not"),
        ((None, None, cert), Unavailable, "needs TENSORFERRY_TLS_CERT"),
    ]:
        tls(*paths)
        with pytest.raises(error, match=text):
            here()
    tls(ca=key)
    with pytest.raises(Unavailable, match="must name certificates"):
        Store(node.address)


def test_a_unix_socket_stays_plain(tls, here, tmp_path):
    decode = here(endpoint={"listen": str(tmp_path / "kv.sock")})
    tls()
    assert hand_over(*join(here(), decode), "r").transport == "shm"


def test_rdma_is_skipped_and_the_report_says_why(tls, here, monkeypatch):
    monkeypatch.setattr("tensorferry.net.dial.local_name", lambda _: "\0on another host")
    report = hand_over(*join(here(), here()), "r")
    assert report.transport == "tcp"
    assert "TLS is on, and RDMA is not encrypted" in report.skipped["rdma"]


def test_rdma_is_tried_when_it_is_demanded(tls, here, monkeypatch):
    monkeypatch.setattr(Rdma, "obstacle", lambda *_: "its NICs were looked at")
    with pytest.raises(Unavailable, match="its NICs were looked at"):
        join(here("rdma"), here())


@pytest.mark.parametrize("stage", ["no TLS", "handshake", "encrypted"])
@pytest.mark.parametrize("drip", [b"", b"\0"], ids=["silent", "dripping"])
def test_a_stranger_is_dropped_when_its_time_is_up(tls, here, monkeypatch, stage, drip):
    if stage == "no TLS":
        tls()
    monkeypatch.setattr(listener, "DIAL_SECONDS", 0.3)
    wire = Wire(address.connect(here().endpoint.address, 5), "the endpoint")
    wire.deadline = time.monotonic() + 30
    start = {"no TLS": b"\0\4\0\0", "handshake": b"\x16\3\1\4\0", "encrypted": b"\x17\3\3\4\0"}
    with contextlib.closing(wire):
        with contextlib.suppress(ConnectionError):  # On a busy machine, it is up even sooner.
            wire.receive(auth.Challenge)
            if stage == "encrypted":
                wire.encrypt(Tls.from_environment().dialling())
            os.write(wire.socket.fileno(), start[stage])  # It promises 1,024 bytes.
            for _ in range(400):
                if has_hung_up(wire.socket, 0.05):
                    break
                os.write(wire.socket.fileno(), drip)
        assert has_hung_up(wire.socket, 1)


def test_strangers_in_a_handshake_are_limited_in_number(tls, here, closing, monkeypatch):
    monkeypatch.setattr(listener, "MAX_UNAUTHENTICATED", 4)
    monkeypatch.setattr(listener, "DIAL_SECONDS", 100)
    decode = here("tcp")
    strangers = [closing(address.connect(decode.endpoint.address, 5)) for _ in range(8)]
    assert [has_hung_up(each, 30) for each in strangers[:4]] == [True] * 4
    assert not any(has_hung_up(each, 0) for each in strangers[4:])
    hand_over(*join(here("tcp"), decode), "r")
