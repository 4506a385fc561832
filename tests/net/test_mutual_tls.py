"""Listeners that require a client's certificate, and certificates that are replaced."""

import pathlib
import re
import shutil

import pytest

from tensorferry import Store, Unauthorized, Unavailable
from tensorferry.net import auth
from tensorferry.net.dial import probe
from tensorferry.net.tls import CLIENT_CA, Tls
from tests.handoff.sides import hand_over, join
from tests.net import certificates
from tests.support import eventually


@pytest.fixture
def mutual(tls, files):
    tls(*files["issued"], files["ca"][0], client_ca=files["ca"][0])


def test_endpoints_and_nodes_with_trusted_certificates_meet(mutual, here):
    assert hand_over(*join(here("tcp"), here("tcp")), "r").transport == "tcp"
    with Store(capacity="1MiB", transport="tcp") as store:
        store.set("key", bytes(100_000))
        assert store.get("key") == bytes(100_000)


def test_the_token_alone_is_not_enough(mutual, tls, files, here):
    target = here().endpoint.address
    tls(ca=files["ca"][0])
    with pytest.raises(Unauthorized, match="requires a client certificate"):
        probe(target, auth.Token())


def test_a_caller_that_withholds_its_certificate_is_refused(mutual, here, monkeypatch):
    target, dialling = here().endpoint.address, Tls.dialling
    monkeypatch.setattr(Tls, "dialling", lambda self, _: dialling(self, False))
    with pytest.raises(Unauthorized, match="CERTIFICATE_REQUIRED"):
        probe(target, auth.Token())


def test_a_certificate_alone_is_not_enough(mutual, here):
    with pytest.raises(Unauthorized, match="refused the token"):
        probe(here().endpoint.address, auth.Token("wrong"))


@pytest.mark.parametrize(
    ("options", "alert", "logged"),
    [
        ({"issuer": None}, "UNKNOWN_CA", "self.signed"),
        ({"days": -1}, "CERTIFICATE_EXPIRED", "has expired"),
        ({"usage": "serverAuth"}, "UNSUPPORTED_CERTIFICATE", "purpose"),
    ],
)
def test_both_sides_say_why_a_certificate_is_refused(
    mutual, tls, files, here, tmp_path, caplog, options, alert, logged
):
    target = here().endpoint.address
    tls(*certificates.make(tmp_path, "caller", **{"issuer": files["ca"]} | options), files["ca"][0])
    with pytest.raises(Unauthorized, match=f"refused this process's certificate .*{alert}"):
        probe(target, auth.Token())
    eventually(lambda: re.search(f"not trusted: .*{logged}.*{CLIENT_CA}", caplog.text))


def test_wrong_settings_are_named_at_the_start(tls, files, here):
    tls(ca=files["ca"][0], client_ca=files["ca"][0])
    with pytest.raises(ValueError, match=f"{CLIENT_CA} is set, but TENSORFERRY_TLS_CERT is not"):
        here()
    tls(*files["issued"], client_ca=files["issued"][1])
    with pytest.raises(Unavailable, match=f"{CLIENT_CA} must name certificates"):
        here()


def test_the_issuer_is_replaced_one_file_at_a_time_and_no_connection_is_refused(
    tls, files, here, tmp_path, caplog
):
    new_ca = certificates.make(tmp_path, "new-ca")
    new = certificates.make(tmp_path, "new", new_ca)
    sides = {}
    for name in ("caller", "listener"):
        sides[name] = cert, key, ca = [tmp_path / f"{name}.{part}" for part in ("crt", "key", "ca")]
        for old, path in zip((*files["issued"], files["ca"][0]), sides[name], strict=True):
            shutil.copy(old, path)
        tls(cert, key, ca, client_ca=ca)
        if name == "caller":
            token, prefill = auth.Token(), here("tcp")
    _, decode = join(prefill, here("tcp"))
    assert probe(decode.endpoint.address, token)
    steps = [(2, [files["ca"][0], new_ca[0]]), (0, new[:1]), (1, new[1:]), (2, new_ca[:1])]
    for number, (part, contents) in enumerate(steps):
        for name, paths in sides.items():
            paths[part].write_text("".join(pathlib.Path(each).read_text() for each in contents))
            assert probe(decode.endpoint.address, token)
            assert probe(decode.endpoint.address, auth.Token())
            hand_over(prefill, decode, f"{name} {number}")
    assert caplog.text.count("Keeping the TLS files that were read before") == 3
    tls(*files["issued"], new_ca[0])
    with pytest.raises(Unauthorized, match="refused this process's certificate"):
        probe(decode.endpoint.address, auth.Token())
