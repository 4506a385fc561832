"""A TCP socket that speaks TLS.

`ssl.SSLSocket` will not do: it takes no flags, is unsafe between threads, and after a `shutdown`,
which is how any thread interrupts another here, it goes on in the clear.
"""

import collections
import contextlib
import select
import socket
import ssl
import threading
import time
from typing import Any

from tensorferry import _native
from tensorferry._native import Gate, Walk

_WINDOW = 256 << 10  # Of payload, at a time. It stays in the processor's cache.
_READ_BYTES = 32 << 10  # With the rest of a record, it is less than a `recv` of 64 KiB.


class EncryptedSocket(socket.socket):
    """Only the calls defined here may carry data. One thread at a time receives.

    A `recv` of 64 KiB leaves no whole record behind, so after one, polling tells the truth.
    """

    def __init__(self, plain: socket.socket, context: ssl.SSLContext) -> None:
        """Takes over the descriptor."""
        timeout = plain.gettimeout()
        super().__init__(plain.family, plain.type, plain.proto, plain.detach())
        self.settimeout(timeout)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        listens = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=listens)
        self._tls_lock = threading.RLock()  # For `_tls` and its buffers. Never held while waiting.
        self._sending = threading.Lock()
        self._queued: collections.deque[Any] = collections.deque()
        self._unsent = memoryview(b"")  # Encrypted already.
        self._accepted = 0  # How much of an unfinished `send` that stands for.

    def handshake(self) -> bytes:
        """Returns bytes that both ends of this connection have, and no other connection has."""
        deadline = self._deadline()
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                super().sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)
            except ssl.SSLError:
                with contextlib.suppress(OSError):  # The alert tells the peer why.
                    super().sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)
                raise
            if not self._read_records(_READ_BYTES, 0, deadline):
                raise ConnectionError("it closed the connection")
        super().sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)
        # The dialler's Finished message, which is a MAC of the whole handshake.
        if not (binding := self._tls.get_channel_binding()):
            raise ConnectionError("this Python's ssl module gives no channel binding")
        return binding

    def send(self, data: Any, flags: int = 0, /) -> int:
        """After BlockingIOError, the next call's data must start with this call's."""
        with self._sending:
            if not self._accepted:
                self._flush()
                self._accepted = self._encrypt(data[: 4 * _WINDOW])
            self._flush()
            accepted, self._accepted = self._accepted, 0
        return accepted

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        """Safe in a finalizer: a call that finds another under way leaves its data to that one."""
        self._queued.append(data)
        while self._queued and not self._sending.locked():
            with self._sending:
                while self._queued:
                    self._flush()
                    self._encrypt(self._queued.popleft())
                    self._flush()

    def recv(self, nbytes: int, flags: int = 0, /) -> bytes:
        """MSG_PEEK tells only whether anything has arrived, since its bytes are still encrypted."""
        if flags & socket.MSG_PEEK:
            return super().recv(nbytes, flags)
        data, deadline = memoryview(bytearray(nbytes)), self._deadline()
        while not (count := self._decrypt(data)) and self._read_records(
            _READ_BYTES, flags, deadline
        ):
            pass
        return bytes(data[:count])

    def send_walk(self, source: Walk) -> None:
        buffer, gate = memoryview(bytearray(min(_WINDOW, source.nbytes))), Gate()
        for at in range(0, source.nbytes, _WINDOW):
            window = buffer[: source.nbytes - at]
            _native.copy(source.part(at, len(window)), Walk.over([window]), gate)
            self.sendall(window)

    def receive_walk(self, destination: Walk, gate: Gate) -> None:
        """Bytes are decrypted aside, so only a short copy, never a wait, is inside the gate."""
        buffer = memoryview(bytearray(min(_WINDOW, destination.nbytes)))
        for at in range(0, destination.nbytes, _WINDOW):
            window = rest = buffer[: destination.nbytes - at]
            while rest := rest[self._decrypt(rest) :]:
                if not self._read_records(_WINDOW, 0, None):
                    raise ConnectionError("it closed the connection")
            _native.copy(Walk.over([window]), destination.part(at, len(window)), gate)

    def _encrypt(self, data: Any) -> int:
        rest = memoryview(data)
        with self._tls_lock:
            while rest:
                rest = rest[self._tls.write(rest) :]
            self._unsent = memoryview(self._outgoing.read())
        return len(data)

    def _flush(self) -> None:
        while self._unsent:
            self._unsent = self._unsent[super().send(self._unsent, socket.MSG_NOSIGNAL) :]
        self._unsent = memoryview(b"")  # An empty slice would keep the whole.

    def _decrypt(self, into: memoryview) -> int:
        """As many bytes as fit, of the records that have arrived whole."""
        read: Any = self._tls.read
        count, room = 0, len(into)
        with self._tls_lock, contextlib.suppress(ssl.SSLWantReadError):
            while count < room and (self._incoming.pending or self._tls.pending()):
                if not (more := read(room - count, into[count:])):
                    raise ConnectionError("it closed the connection")
                count += more
        return count

    def _deadline(self) -> float | None:
        """The timeout covers a whole call, or a peer could stretch it by sending single bytes."""
        timeout = self.gettimeout()
        return time.monotonic() + timeout if timeout else None

    def _read_records(self, nbytes: int, flags: int, deadline: float | None) -> bool:
        """False at the end of the stream."""
        if deadline is not None:
            self._await_bytes(deadline)
        data = super().recv(nbytes, flags)
        with self._tls_lock:
            self._incoming.write(data)
        return bool(data)

    def _await_bytes(self, deadline: float) -> None:
        arrivals = select.poll()
        arrivals.register(self, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            if arrivals.poll(min(left, 86_400) * 1000):
                return
        raise TimeoutError("timed out")
