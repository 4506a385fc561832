import socket

import pytest

from tensorferry import Unauthorized
from tensorferry.transfer import address
from tensorferry.transfer.auth import Token


def same(a, b):
    return a.verify(b"test", b"data", b.sign(b"test", b"data"))


@pytest.fixture
def no_token(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORFERRY_TOKEN", "")
    monkeypatch.delenv("TENSORFERRY_TOKEN_FILE", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "tensorferry" / "token"


def test_with_no_token_set_one_user_shares_a_private_random_one(no_token):
    first = Token()
    assert same(first, Token())
    assert no_token.stat().st_mode & 0o777 == 0o600
    assert list(no_token.parent.iterdir()) == [no_token]
    no_token.unlink()
    assert not same(first, Token())


def test_a_default_token_that_others_can_read_is_refused(no_token):
    Token()
    no_token.chmod(0o644)
    with pytest.raises(Unauthorized, match="Other users"):
        Token()


@pytest.mark.parametrize("content", [b"s3cret", b"s3cret\n", b"\xef\xbb\xbfs3cret\r\n"])
def test_a_token_file_works_as_editors_save_it(no_token, tmp_path, monkeypatch, content):
    (tmp_path / "secret").write_bytes(content)
    monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", str(tmp_path / "secret"))
    assert same(Token(), Token("s3cret"))


def test_a_missing_or_empty_token_is_an_error(no_token, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", "/nonexistent/token")
    with pytest.raises(Unauthorized, match="/nonexistent/token"):
        Token()
    with pytest.raises(ValueError, match="empty"):
        Token(" ")


@pytest.mark.parametrize("text", ["localhost", "host:port", ":1", "h:70000", "tcp://h:1", ""])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(ValueError, match="host:port"):
        address.check(text)


def test_a_socket_may_be_named_without_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert address.check("node.sock") == address.check("./node.sock") == str(tmp_path / "node.sock")


@pytest.mark.parametrize(
    ("advertise", "expected"),
    [(None, "127.0.0.1:{}"), ("a", "a:{}"), ("a:0", "a:{}"), ("a:9", "a:9"), ("::1", "[::1]:{}")],
)
def test_advertise_may_leave_the_port_to_the_listener(advertise, expected):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert address.advertised(server, advertise) == expected.format(server.getsockname()[1])
