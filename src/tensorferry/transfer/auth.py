"""The token, and the exchange in which each side proves that it has it without sending it."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from tensorferry.errors import Corrupt, Unauthorized, Unavailable
from tensorferry.transfer.wire import Message, Refusal, Wire

PROTOCOL = 1
_FRAME_LIMIT = 1024  # All that a stranger can make us hold.


class Token:
    """The shared secret. It stays out of reprs and tracebacks."""

    def __init__(self, token: str | bytes | None = None) -> None:
        if token is None:
            token = os.environ.get("TENSORFERRY_TOKEN") or _read(_token_file())
        if not isinstance(token, str | bytes):
            raise TypeError(f"token must be str or bytes, not {type(token).__name__}.")
        self._key = os.fsencode(token.strip()) if isinstance(token, str) else token
        if not self._key:
            raise ValueError("The token is empty.")

    def reveal(self) -> bytes:
        """For a child process of ours, over a private socket."""
        return self._key

    def sign(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self._key, purpose + b"\0" + data, "sha256")

    def verify(self, purpose: bytes, data: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(purpose, data), signature)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Unauthorized(f"Cannot read the token in {path}: {error}.") from error


def _token_file() -> Path:
    if named := os.environ.get("TENSORFERRY_TOKEN_FILE"):
        return Path(named).expanduser()
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(config, "tensorferry", "token")
    try:
        if not path.exists():
            _create(path)
    except OSError as error:
        raise Unauthorized(
            f"Cannot create a token in {path}: {error.strerror}. Set TENSORFERRY_TOKEN instead."
        ) from error
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise Unauthorized(f"Other users can use the token in {path}. Delete it to get a new one.")
    return path


def _create(path: Path) -> None:
    """The file appears whole, and the first of several racing processes wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


class Challenge(Message, frozen=True):
    protocol: int
    nonce: bytes


class Answer(Message, frozen=True):
    nonce: bytes
    proof: bytes


class Welcome(Message, frozen=True):
    incarnation: bytes
    proof: bytes


def admit(wire: Wire, token: Token, incarnation: bytes) -> None:
    """The listener's half. It proves itself second, so a stranger learns nothing."""
    nonce = secrets.token_bytes(16)
    wire.send(Challenge(PROTOCOL, nonce))
    answer = wire.receive(Answer, limit=_FRAME_LIMIT)
    nonces = nonce + answer.nonce
    if not token.verify(b"dial", nonces, answer.proof):
        error = Unauthorized("The peer refused the token. Give both the same TENSORFERRY_TOKEN.")
        wire.send(Refusal.of(error))
        raise error
    wire.send(Welcome(incarnation, token.sign(b"listen", nonces + incarnation)))


def present(wire: Wire, token: Token) -> bytes:
    """The dialler's half. Returns the listener's incarnation."""
    try:
        challenge = wire.receive(Challenge, limit=_FRAME_LIMIT)
    except Corrupt as error:
        raise Corrupt(f"What listens at {wire.peer} is not tensorferry.") from error
    if challenge.protocol != PROTOCOL:
        raise Unavailable(
            f"The peer at {wire.peer} speaks protocol {challenge.protocol}, and this process "
            f"speaks {PROTOCOL}. Install the same tensorferry on both sides."
        )
    nonce = secrets.token_bytes(16)
    nonces = challenge.nonce + nonce
    wire.send(Answer(nonce, token.sign(b"dial", nonces)))
    welcome = wire.receive(Welcome, limit=_FRAME_LIMIT)
    if not token.verify(b"listen", nonces + welcome.incarnation, welcome.proof):
        raise Unauthorized(f"The peer at {wire.peer} could not prove that it has the token.")
    return welcome.incarnation
