import pytest

from tensorferry import Unauthorized
from tensorferry.net.auth import Token
from tensorferry.net.tls import CA, CERT, KEY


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


def test_blank_variables_are_unset(no_token, monkeypatch):
    default = Token()
    for name in ("TENSORFERRY_TOKEN", "TENSORFERRY_TOKEN_FILE", CERT, KEY, CA):
        monkeypatch.setenv(name, " \n")
    assert same(Token(), default)
    assert Token().tls is None


def test_paths_in_variables_may_be_padded_and_start_at_home(no_token, tmp_path, monkeypatch):
    default = Token()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", "~\n")
    monkeypatch.chdir(no_token.parent)
    assert same(Token(), default)
    (tmp_path / "secret").write_text("s3cret")
    monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", " ~/secret\r\n")
    monkeypatch.setenv(CA, "~/ca.pem ")
    assert same(Token(), Token("s3cret"))
    assert Token().tls.ca == f"{tmp_path}/ca.pem"


def test_a_token_as_text_is_stripped_and_one_as_bytes_is_exact(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TOKEN", " a b\n")
    assert Token().reveal() == Token("a b\r\n").reveal() == b"a b"
    assert Token(b" a b\n").reveal() == b" a b\n"


def test_an_empty_token_file_is_named(no_token, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("\n")
    monkeypatch.setenv("TENSORFERRY_TOKEN_FILE", str(tmp_path / "secret"))
    with pytest.raises(ValueError, match="/secret is empty"):
        Token()
