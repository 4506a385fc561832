"""The exchange in which each side proves that it has the token, without sending it."""

import contextlib
import secrets
import ssl

from tensorferry.errors import Corrupt, PeerLost, Unauthorized, Unavailable
from tensorferry.net.reactor import log
from tensorferry.net.tls import CA, CERT, CLIENT_CA, Tls
from tensorferry.net.tokens import Token as Token
from tensorferry.net.wire import Message, Refusal, Wire

PROTOCOL = 6
_FRAME_LIMIT = 1024  # All that a caller without the token can make us hold.


class CallerOfOtherProtocol(Unavailable):
    """For the listener to log."""


class UntrustedCertificate(Unauthorized):
    """A listener logs this too: an expired certificate is for its operator to hear of."""


class Challenge(Message, frozen=True):
    """With `tls`, all that follows is encrypted. It is not an offer: both sides must agree."""

    protocol: int
    nonce: bytes
    tls: bool = False
    wants_certificate: bool = False


class Answer(Message, frozen=True):
    nonce: bytes
    proof: bytes


class OtherProtocol(Message, frozen=True):
    """A dialler's last word to a listener of another version, so that both can name the two.

    It comes in the clear, in place of an Answer or a TLS handshake. It never changes, and nor does
    the start of a Challenge.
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
    wire.send(Challenge(PROTOCOL, nonce, bool(tls), bool(tls and tls.client_ca)))
    if wire.is_next(OtherProtocol):
        theirs = wire.receive(OtherProtocol, limit=_FRAME_LIMIT).protocol
        raise CallerOfOtherProtocol(_mismatch(wire, theirs))
    tie = _encrypt(wire, context, CLIENT_CA)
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
    if tls and challenge.wants_certificate and not tls.cert:
        raise Unauthorized(f"The peer at {wire.peer} requires a client certificate. Set {CERT}.")
    tie = _encrypt(wire, tls.dialling(challenge.wants_certificate) if tls else None, CA)
    nonce = secrets.token_bytes(16)
    nonces = challenge.nonce + nonce
    wire.send(Answer(nonce, token.sign(b"dial" + tie, nonces)))
    try:
        welcome = wire.receive(Welcome, limit=_FRAME_LIMIT)
    except PeerLost as error:  # In TLS 1.3, the verdict on a client comes after its handshake.
        if challenge.wants_certificate and "ALERT" in (alert := _reason(error)):
            raise Unauthorized(
                f"The peer at {wire.peer} refused this process's certificate ({alert}). It must "
                f"be valid now and for clients, and the peer's {CLIENT_CA} must hold it or its "
                "issuer."
            ) from error.__cause__
        raise
    if not token.verify(b"listen" + tie, nonces + welcome.incarnation, welcome.proof):
        raise Unauthorized(f"The peer at {wire.peer} could not prove that it has the token.")
    return welcome.incarnation


def _mismatch(wire: Wire, theirs: int) -> str:
    older = "the peer" if theirs < PROTOCOL else "this process"
    return (
        f"The peer at {wire.peer} speaks wire version {theirs}, and this process speaks "
        f"{PROTOCOL}. Upgrade tensorferry in {older}."
    )


def _reason(error: PeerLost) -> str:
    return str(error.__cause__.reason) if isinstance(error.__cause__, ssl.SSLError) else ""


def _tls_for(wire: Wire, token: Token) -> Tls | None:
    wire.tls_is_on = token.tls is not None
    return None if wire.is_local else token.tls


def _encrypt(wire: Wire, context: ssl.SSLContext | None, trusted: str) -> bytes:
    """Returns what ties a proof to this connection, so that it is worthless on any other.

    That goes in a proof's purpose, since its data has parts whose length the peer chooses.
    `trusted` is the variable with the certificates that the peer's is checked against.
    """
    if context is None:
        return b""
    try:
        return b" over TLS " + wire.encrypt(context).hex().encode()
    except PeerLost as error:
        if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
            raise UntrustedCertificate(
                f"The TLS certificate of the peer at {wire.peer} is not trusted: "
                f"{cause.verify_message}. {trusted} must hold it or its issuer."
            ) from cause
        raise
