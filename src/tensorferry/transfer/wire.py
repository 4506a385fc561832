"""Typed messages on a socket: a 4-byte little-endian length, then a msgpack struct."""

import contextlib
import functools
import os
import socket
import ssl
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from tensorferry import _native, errors
from tensorferry.errors import Corrupt, PeerLost, TensorferryError
from tensorferry.transfer.encrypted import EncryptedSocket

MAX_FRAME = 32 << 20
RECV_BYTES = 64 << 10
_HEADER = struct.Struct("<I")


# The kernel notices a silent host, so an idle endpoint never wakes. Probes give up 5 s after the
# last packet. A message sent just before that starts a second wait of 4.5 s: under 10 s in all.
_LIVENESS = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 4500),
)


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True, gc=False):
    """Later versions may append fields that have defaults; other changes need a new protocol."""


class Refusal(Message, frozen=True):
    """An error, on its way to the other side."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: TensorferryError) -> "Refusal":
        return cls(type(error).__name__, str(error))

    def error(self) -> TensorferryError:
        return _ERRORS.get(self.kind, TensorferryError)(self.text)


_ERRORS = {kind.__name__: kind for kind in errors.TensorferryError.__subclasses__()}
_M = TypeVar("_M", bound=Message)
_encode = msgspec.msgpack.Encoder(enc_hook=np.ndarray.tobytes).encode  # Arrays are int64.


def frame(message: Message) -> bytes:
    body = _encode(message)
    return _HEADER.pack(len(body)) + body


@functools.cache
def _decoder(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kinds, dec_hook=lambda _, data: np.frombuffer(data, np.int64))


def _decode(body: bytes | bytearray, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Corrupt(f"The peer sent a malformed message: {error}.") from error


def _body_size(header: bytes | bytearray, limit: int) -> int:
    size: int = _HEADER.unpack_from(header)[0]
    if size > limit:
        raise Corrupt(f"The peer sent a frame of {size:,} bytes; the limit is {limit:,}.")
    return size


class Inbox:
    """Cuts a stream of bytes into messages of the given kinds."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = _decoder(kinds)
        self._rest = bytearray()

    def add(self, data: bytes) -> list[Any]:
        """The messages that one `recv` of at most RECV_BYTES completes."""
        rest, messages = self._rest, []
        if not rest and len(data) > 4 and _HEADER.unpack_from(data)[0] == len(data) - 4:
            return [_decode(data[4:], self._decoder)]  # The usual case: one whole frame.
        rest += data
        while len(rest) >= 4 and len(rest) >= (end := 4 + _body_size(rest, MAX_FRAME)):
            messages.append(_decode(rest[4:end], self._decoder))
            del rest[:end]
        return messages

    def clear(self) -> None:
        self._rest.clear()


class Wire:
    """A connection in blocking use. One thread owns it; any thread may `interrupt` it."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.socket = close_on_fork(connection)
        self.peer = peer  # For messages.
        self.is_local = connection.family == socket.AF_UNIX
        self.tls_is_on = False  # On this side. Even then, a Unix socket is not encrypted.
        self.deadline: float | None = None
        self.open_sibling: Callable[[], Wire] | None = None
        self._closing = threading.Lock()
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def encrypt(self, context: ssl.SSLContext) -> bytes:
        """Speak TLS from here on. Returns bytes that only this connection's two ends have."""
        with self._io():
            with self._closing:
                self.socket = encrypted = EncryptedSocket(self.socket, context)
                close_on_fork(encrypted)
            return encrypted.shake_hands()

    def send(self, message: Message) -> None:
        with self._io():
            self.socket.sendall(frame(message), socket.MSG_NOSIGNAL)

    def receive(self, kind: type[_M], *, limit: int = MAX_FRAME) -> _M:
        """The next message, which must be of this kind. A Refusal in its place is raised."""
        message = _decode(self._read(_body_size(self._read(4), limit)), _decoder(kind | Refusal))
        if isinstance(message, kind):
            return message
        raise message.error()

    def send_payload(self, source: _native.Walk) -> None:
        """The bare bytes. OSError if the peer has gone."""
        if isinstance(self.socket, EncryptedSocket):
            self.socket.send_walk(source)
        else:
            _native.send(self.socket.fileno(), source)

    def receive_payload(self, destination: _native.Walk, gate: _native.Gate) -> None:
        """What arrives after the gate has closed is discarded, so the stream stays in step."""
        if isinstance(self.socket, EncryptedSocket):
            self.socket.receive_walk(destination, gate)
        else:
            _native.receive(self.socket.fileno(), destination, gate)

    def send_fds(self, fds: Sequence[int]) -> None:
        with self._io():
            for fd in fds:
                socket.send_fds(self.socket, [b"\0"], [fd])

    def receive_fds(self, count: int) -> list[int]:
        fds: list[int] = []
        with self._io(), contextlib.ExitStack() as on_failure:
            for _ in range(count):
                _, arrived, _, _ = socket.recv_fds(self.socket, 1, 1)
                if not arrived:
                    raise ConnectionError("no descriptor arrived")
                on_failure.callback(os.close, arrived[0])
                os.set_inheritable(arrived[0], False)
                fds += arrived
            on_failure.pop_all()
        return fds

    def watch_liveness(self) -> None:
        for option in () if self.is_local else _LIVENESS:
            self.socket.setsockopt(*option)

    def lane(self) -> "Wire":
        """Another connection to the same peer. Both sides ask for it, while they set up."""
        assert self.open_sibling
        return self.open_sibling()

    def interrupt(self) -> None:
        with self._closing, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self.socket.close()

    def lost(self, cause: OSError) -> PeerLost:
        return PeerLost(f"Lost the peer at {self.peer}: {cause.strerror or cause}.")

    def _read(self, nbytes: int) -> bytearray:
        data = bytearray()
        while len(data) < nbytes:
            with self._io():
                part = self.socket.recv(min(nbytes - len(data), 1 << 18))
                if not part:
                    raise ConnectionError("it closed the connection")
            data += part
        return data

    @contextlib.contextmanager
    def _io(self) -> Iterator[None]:
        try:
            if self.deadline is not None:
                self.socket.settimeout(max(self.deadline - time.monotonic(), 1e-6))
            elif self.socket.gettimeout() is not None:
                self.socket.settimeout(None)
            yield
        except OSError as error:
            raise self.lost(error) from error


_sockets: weakref.WeakValueDictionary[int, socket.socket] = weakref.WeakValueDictionary()


def close_on_fork(connection: socket.socket) -> socket.socket:
    """A forked child must not keep the socket open, or peers would not see its parent die."""
    _sockets[id(connection)] = connection
    return connection


def _close_inherited() -> None:
    for connection in list(_sockets.values()):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
