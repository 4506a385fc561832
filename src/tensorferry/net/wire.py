"""Typed messages on a socket: a 4-byte little-endian length, then a msgpack struct."""

import array
import contextlib
import errno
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
from tensorferry.errors import Corrupt, Exhausted, PeerLost, TensorferryError
from tensorferry.limits import exhausted
from tensorferry.net.tls_socket import EncryptedSocket

MAX_FRAME = 32 << 20
RECV_BYTES = 64 << 10
_MALFORMED = msgspec.DecodeError, ValueError, RecursionError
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


_ERRORS: dict[str, type[TensorferryError]] = {
    kind.__name__: kind for kind in (*errors.TensorferryError.__subclasses__(), Exhausted)
}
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
    except _MALFORMED as error:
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
        self.rest = bytearray()  # The start of a frame. It stays the same object.

    def add(self, data: bytes) -> list[Any]:
        """The messages that one `recv` of at most RECV_BYTES completes."""
        rest, messages = self.rest, []
        if not rest and len(data) > 4 and _HEADER.unpack_from(data)[0] == len(data) - 4:
            try:  # The usual case: one whole frame.
                return [self._decoder.decode(data[4:])]
            except _MALFORMED:
                pass  # The general case says what is wrong.
        rest += data
        while len(rest) >= 4 and len(rest) >= (end := 4 + _body_size(rest, MAX_FRAME)):
            messages.append(_decode(rest[4:end], self._decoder))
            del rest[:end]
        return messages

    def clear(self) -> None:
        self.rest.clear()


class Wire:
    """A connection in blocking use. One thread owns it; any thread may `interrupt` it."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.socket = close_on_fork(connection)
        self.peer = peer  # For messages.
        self.is_local = connection.family == socket.AF_UNIX
        self.tls_is_on = False  # On this side. Even then, a Unix socket is not encrypted.
        self.deadline: float | None = None
        self.io_timeout: float | None = None  # The longest silence, while there is no deadline.
        self.open_sibling: Callable[[], Wire] | None = None
        self.ring: _native.Ring | None = None  # Shared memory that carries some of the messages.
        self.closing = threading.RLock()  # A signal handler may close it during a close.
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def is_encrypted(self) -> bool:
        return isinstance(self.socket, EncryptedSocket)

    def encrypt(self, context: ssl.SSLContext) -> bytes:
        """Speak TLS from here on. Returns bytes that only this connection's two ends have."""
        with self._io():
            with self.closing:
                self.socket = encrypted = EncryptedSocket(self.socket, context)
                close_on_fork(encrypted)
            return encrypted.handshake()

    def send(self, message: Message) -> None:
        with self._io():
            self.socket.sendall(frame(message), socket.MSG_NOSIGNAL)

    def receive(self, kind: type[_M], *, limit: int = MAX_FRAME) -> _M:
        """The next message, which must be of this kind. A Refusal in its place is raised."""
        message = _decode(self._read(_body_size(self._read(4), limit)), _decoder(kind | Refusal))
        if isinstance(message, kind):
            return message
        if message.kind == Exhausted.__name__:
            raise Exhausted(f"The peer at {self.peer} is at a limit. {message.text}")
        raise message.error()

    def is_next(self, kind: type[Message]) -> bool:
        """Whether the next bytes, which stay unread, start a short message of this kind."""
        with self._io():
            start = self.socket.recv(64, socket.MSG_PEEK)
        return start.startswith(_encode(kind.__name__), _HEADER.size + 1)

    def send_now(self, data: bytearray) -> int:
        """As much as a socket that never blocks takes. Getting the GIL back can take 5 ms."""
        if self.ring:
            return self.ring.send(self.socket.fileno(), data)
        if type(self.socket) is EncryptedSocket or len(data) > RECV_BYTES:
            return self.socket.send(data, socket.MSG_NOSIGNAL)
        return _native.send_now(self.socket.fileno(), data)

    def send_payload(self, source: _native.Walk) -> None:
        """The bare bytes. OSError if the peer has gone."""
        if isinstance(self.socket, EncryptedSocket):
            self.socket.send_walk(source)
        else:
            _native.send(self.socket.fileno(), source, self.io_timeout or 0)

    def receive_payload(self, destination: _native.Walk, gate: _native.Gate) -> None:
        """What arrives after the gate has closed is discarded, so the stream stays in step."""
        if isinstance(self.socket, EncryptedSocket):
            self.socket.receive_walk(destination, gate)
        else:
            _native.receive(self.socket.fileno(), destination, gate, self.io_timeout or 0)

    def send_fds(self, fds: Sequence[int]) -> None:
        with self._io():
            for fd in fds:
                send_with_fds(self.socket, b"\0", [fd])

    def receive_fds(self, count: int) -> list[int]:
        fds: list[int] = []
        with self._io(), contextlib.ExitStack() as on_failure:
            for _ in range(count):
                _, arrived = receive_with_fds(self.socket, 1)
                if not arrived:
                    raise ConnectionError("no descriptor arrived")
                on_failure.callback(os.close, arrived[0])
                fds += arrived
            on_failure.pop_all()
        return fds

    def watch_liveness(self) -> None:
        for option in () if self.is_local else _LIVENESS:
            self.socket.setsockopt(*option)

    def sibling(self) -> "Wire":
        """Another connection to the same peer. Both sides ask for it, while they set up."""
        assert self.open_sibling
        return self.open_sibling()

    def interrupt(self) -> None:
        with self.closing, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self.closing:
            self.socket.close()
            self.ring = None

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
            elif self.socket.gettimeout() != self.io_timeout:
                self.socket.settimeout(self.io_timeout)
            yield
        except OSError as error:
            raise exhausted(error) or self.lost(error) from error


def send_with_fds(connection: socket.socket, byte: bytes, fds: Sequence[int]) -> None:
    """`socket.send_fds` ignores its flags, and so may raise SIGPIPE."""
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)
    connection.sendmsg([byte], [rights], socket.MSG_NOSIGNAL)


def receive_with_fds(
    connection: socket.socket, count: int, flags: int = 0
) -> tuple[bytes, list[int]]:
    """A byte, and the descriptors that came with it. EMFILE if the kernel had to drop any."""
    fds = array.array("i")
    data, controls, outcome, _ = connection.recvmsg(
        1, socket.CMSG_LEN(count * fds.itemsize), flags | socket.MSG_CMSG_CLOEXEC
    )
    for level, kind, payload in controls:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(payload)
    if outcome & socket.MSG_CTRUNC and len(fds) < count:
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return data, list(fds)


_sockets: weakref.WeakValueDictionary[int, socket.socket] = weakref.WeakValueDictionary()


def close_on_fork(connection: socket.socket) -> socket.socket:
    """A forked child must not keep the socket open, or peers would not see its parent die."""
    _sockets[id(connection)] = connection
    return connection


def _close_inherited() -> None:
    for connection in list(_sockets.values()):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
