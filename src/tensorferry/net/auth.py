"""The token, and the exchange in which each side proves that it has it without sending it."""

import contextlib
import hmac
import os
import secrets
import ssl
import tempfile
from pathlib import Path

from tensorferry.arguments import path_variable
from tensorferry.errors import Corrupt, PeerLost, Unauthorized, Unavailable
from tensorferry.net.reactor import log
from tensorferry.net.tls import CA, CERT, Tls
from tensorferry.net.wire import Message, Refusal, Wire

PROTOCOL = 6
_FRAME_LIMIT = 1024  # All that a caller without the token can make us hold.


class CallerOfOtherProtocol(Unavailable):
    """For the listener to log."""


class Token:
    """The shared secret, which stays out of reprs and tracebacks, and the TLS that it goes with."""

    def __init__(self, token: str | bytes | None = None) -> None:
        if token is None:
            token = os.environ.get("TENSORFERRY_TOKEN", "").strip() or _read(_token_file())
        if not isinstance(token, str | bytes):
            raise TypeError(f"token must be str or bytes, not {type(token).__name__}.")
        self._key = os.fsencode(token.strip()) if isinstance(token, str) else token
        if not self._key:
            raise ValueError("token is empty. Pass None to use TENSORFERRY_TOKEN or the file.")
        self.tls = Tls.from_environment()

    def reveal(self) -> bytes:
        """For a child process of ours, over a private socket."""
        return self._key

    def sign(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self._key, purpose + b"\0" + data, "sha256")

    def verify(self, purpose: bytes, data: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.sign(purpose, data), signature)


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Unauthorized(f"Cannot read the token in {path}: {error}.") from error
    if not text.strip():
        raise ValueError(f"The token in {path} is empty.")
    return text


def _token_file() -> Path:
    if named := path_variable("TENSORFERRY_TOKEN_FILE"):
        return Path(named)
    config = path_variable("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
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
    """With `tls`, all that follows is encrypted. It is not an offer: both sides must agree."""

    protocol: int
    nonce: bytes
    tls: bool = False


class Answer(Message, frozen=True):
    nonce: bytes
    proof: bytes


class OtherProtocol(Message, frozen=True):
    """A dialler's last word to a listener of another version, so that both can name the two.

    It comes in the clear, in place of an Answer or a TLS handshake. It and Challenge never change.
    """

    protocol: int


class Welcome(Message, frozen=True):
    incarnation: bytes
    proof: bytes


def admit(wire: Wire, token: Token, incarnation: bytes) -> None:
    """The listener's half. It proves itself second, so a stranger learns nothing."""
    nonce = secrets.token_bytes(16)
    context = None
    if tls := _tls_for(wire, token):
        try:
            context = tls.listening()
        except Unavailable as cause:  # The files were good at the start, and have been changed.
            log.warning("Cannot accept a connection: %s", cause)
            wire.send(Refusal.of(Unavailable("The peer cannot use its TLS certificate any more.")))
            raise
    wire.send(Challenge(PROTOCOL, nonce, context is not None))
    if wire.is_next(OtherProtocol):
        theirs = wire.receive(OtherProtocol, limit=_FRAME_LIMIT).protocol
        raise CallerOfOtherProtocol(_mismatch(wire, theirs))
    tie = _encrypt(wire, context)
    answer = wire.receive(Answer, limit=_FRAME_LIMIT)
    nonces = nonce + answer.nonce
    if not token.verify(b"dial" + tie, nonces, answer.proof):
        error = Unauthorized("The peer refused the token. Give both the same TENSORFERRY_TOKEN.")
        wire.send(Refusal.of(error))
        raise error
    wire.send(Welcome(incarnation, token.sign(b"listen" + tie, nonces + incarnation)))


def present(wire: Wire, token: Token) -> bytes:
    """The dialler's half. Returns the listener's incarnation."""
    try:
        challenge = wire.receive(Challenge, limit=_FRAME_LIMIT)
    except Corrupt as error:
        raise Corrupt(f"What listens at {wire.peer} is not tensorferry.") from error
    if challenge.protocol != PROTOCOL:
        with contextlib.suppress(PeerLost):
            wire.send(OtherProtocol(PROTOCOL))
        raise Unavailable(_mismatch(wire, challenge.protocol))
    tls = _tls_for(wire, token)
    if challenge.tls != bool(tls):
        which = (
            "requires TLS, but this process" if challenge.tls else "has TLS off, but this process"
        )
        raise Unauthorized(
            f"The peer at {wire.peer} {which} has it {'on' if tls else 'off'}. "
            f"Set {CERT} or {CA} on both sides, or on neither."
        )
    tie = _encrypt(wire, tls.dialling() if tls else None)
    nonce = secrets.token_bytes(16)
    nonces = challenge.nonce + nonce
    wire.send(Answer(nonce, token.sign(b"dial" + tie, nonces)))
    welcome = wire.receive(Welcome, limit=_FRAME_LIMIT)
    if not token.verify(b"listen" + tie, nonces + welcome.incarnation, welcome.proof):
        raise Unauthorized(f"The peer at {wire.peer} could not prove that it has the token.")
    return welcome.incarnation


def _mismatch(wire: Wire, theirs: int) -> str:
    older = "the peer" if theirs < PROTOCOL else "this process"
    return (
        f"The peer at {wire.peer} speaks wire version {theirs}, and this process speaks "
        f"{PROTOCOL}. Upgrade tensorferry in {older}."
    )


def _tls_for(wire: Wire, token: Token) -> Tls | None:
    wire.tls_is_on = token.tls is not None
    return None if wire.is_local else token.tls


def _encrypt(wire: Wire, context: ssl.SSLContext | None) -> bytes:
    """Returns what ties a proof to this connection, so that it is worthless on any other.

    That goes in a proof's purpose, since its data has parts whose length the peer chooses.
    """
    if context is None:
        return b""
    try:
        return b" over TLS " + wire.encrypt(context).hex().encode()
    except PeerLost as error:
        if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
            raise Unauthorized(
                f"The TLS certificate of the peer at {wire.peer} is not trusted: "
                f"{cause.verify_message}. {CA} must hold it or its issuer."
            ) from cause
        raise
