"""Small look-ups in the directory, which the reactor sends and reads with no other thread.

They may overtake the member's operations. After any failure the caller asks through the member
instead, which reports the error if there is one.
"""

import collections
import contextlib
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any

import msgspec

from tensorferry.errors import Unavailable
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import RECV_BYTES
from tensorferry.node.cluster.directory import Directory

_WINDOW_BYTES = 8 << 10  # Of requests under way. A socket takes that much without waiting.
_SILENCE_SECONDS = 0.5
_REDIAL_SECONDS = 1

_decode = msgspec.msgpack.Decoder(list[Any]).decode

Then = Callable[[list[Any] | None], None]


class Lookups:
    """Used under the reactor's lock, for one epoch. It connects when it is first needed."""

    def __init__(self, reactor: Reactor, directory: Directory) -> None:
        self._reactor, self._directory = reactor, directory
        self._head = directory.command_head("look")
        self._connection: Any = None
        self._socket: socket.socket | None = None
        self._next_dial = 0.0
        self._waiting: collections.deque[tuple[Then, int, float]] = collections.deque()
        self._room = _WINDOW_BYTES
        self._received = b""
        self._is_timing = False

    def look(self, keys: list[str], then: Then) -> bool:
        """Whether it was sent. If so, `then` later gets the result of `look`, or None."""
        if not self._socket:
            self._dial_soon()
            return False
        arguments = msgspec.msgpack.encode([keys])
        command = b"%b$%d\r\n%b\r\n" % (self._head, len(arguments), arguments)
        if len(command) > self._room:
            return False
        try:
            if self._socket.send(command) < len(command):
                raise BlockingIOError
        except OSError:
            self.disconnect()
            return False
        self._room -= len(command)
        self._waiting.append((then, len(command), time.monotonic()))
        if not self._is_timing:
            self._is_timing = True
            self._reactor.call_later(_SILENCE_SECONDS, self._time_silence)
        return True

    def disconnect(self) -> None:
        if not self._socket:
            return
        self._reactor.forget(self._socket)
        self._connection.disconnect()
        waiting, self._waiting = self._waiting, collections.deque()
        self._socket, self._received, self._room = None, b"", _WINDOW_BYTES
        for then, _, _ in waiting:
            then(None)

    def _dial_soon(self) -> None:
        if time.monotonic() >= self._next_dial:
            with contextlib.suppress(Unavailable):
                self._reactor.spawn("lookups", self._dial)
                self._next_dial = float("inf")

    def _dial(self) -> None:
        opened = self._directory.another_connection()
        with self._reactor.lock:
            self._next_dial = time.monotonic() + _REDIAL_SECONDS
            if opened and self._directory.closed:
                opened[0].disconnect()
            elif opened:
                self._connection, self._socket = opened
                self._reactor.watch(self._socket, self._on_ready)

    def _on_ready(self, events: int) -> None:
        assert self._socket
        try:
            data = self._socket.recv(RECV_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError:
            data = b""
        if not data:
            return self.disconnect()
        self._received += data
        while self._received:
            try:
                if (result := self._take_result()) is None:
                    return
                then, nbytes, _ = self._waiting.popleft()
            except (ValueError, IndexError, msgspec.DecodeError):
                return self.disconnect()
            self._room += nbytes
            then(result)

    def _take_result(self) -> list[Any] | None:
        """The next bulk string's content, once it is whole. ValueError for any other reply."""
        head, found, rest = self._received.partition(b"\r\n")
        if not head.startswith(b"$"):
            raise ValueError
        if not found or len(rest) < (size := int(head[1:])) + 2:
            return None
        self._received = rest[size + 2 :]
        return _decode(rest[:size])

    def _time_silence(self) -> None:
        left = self._waiting[0][2] + _SILENCE_SECONDS - time.monotonic() if self._waiting else 0
        self._is_timing = left > 0
        if self._is_timing:
            self._reactor.call_later(left, self._time_silence)
        elif self._waiting:
            self.disconnect()
