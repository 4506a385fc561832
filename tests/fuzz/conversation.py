"""Plays a peer whose every word is given, on socket pairs, and watches our threads for faults."""

import contextlib
import logging
import select
import socket
import threading
import time

import msgspec

from tensorferry import TensorferryError
from tensorferry.net.wire import Wire, frame


def script(*connections):
    """An input: the messages for the first connection, and for each sibling in turn."""
    return msgspec.msgpack.encode([list(map(_raw, messages)) for messages in connections])


def _raw(message):
    return msgspec.Raw(frame(message)[4:])


def streams(data):
    """The bytes for each connection. An input that is no script is itself the first one's."""
    try:
        connections = msgspec.msgpack.decode(data, type=list[list[msgspec.Raw]])
    except (msgspec.DecodeError, RecursionError):
        return [data]
    return [
        b"".join(len(body).to_bytes(4, "little") + bytes(body) for body in messages)
        for messages in connections
    ]


class Conversation(contextlib.ExitStack):
    """Leaving it raises whatever reached a thread's top or was logged as an error meanwhile."""

    def __init__(self, data, filler=b""):
        super().__init__()
        self._streams, self._filler, self._faults = iter(streams(data)), filler, []
        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda record: self._faults.append(
            record.exc_info[1] if record.exc_info else AssertionError(record.getMessage())
        )
        self.callback(self._raise_faults)
        logging.getLogger("tensorferry").addHandler(handler)
        self.callback(logging.getLogger("tensorferry").removeHandler, handler)
        self.callback(setattr, threading, "excepthook", threading.excepthook)
        threading.excepthook = lambda failure: self._faults.append(failure.exc_value)
        self.wire = self._connect(b"")
        self.wire.deadline = time.monotonic()  # All that the peer will say is there already.
        self.wire.open_sibling = self._sibling

    def begin(self, welcome):
        """Whether `welcome` took the wire over, as a listener's handler does, or refused it."""
        try:
            welcome(self.wire)
        except TensorferryError:
            return False
        return True

    def settle(self, reactor, is_busy=lambda: False):
        """Wait until every byte has been handled."""
        deadline, watch = time.monotonic() + 15, select.poll()
        while True:
            with reactor.lock:
                if self.wire.socket.fileno() < 0:
                    return
                watch.register(self.wire.socket, select.POLLIN)
                if not (watch.poll(0) or is_busy()):
                    return
            assert time.monotonic() < deadline, "it never finished with the peer's messages"
            time.sleep(0.0002)

    def _connect(self, filler):
        ours, self._theirs = map(self.enter_context, socket.socketpair())
        self._theirs.sendall(next(self._streams, b"") + filler, socket.MSG_DONTWAIT)
        return Wire(ours, "the fuzzer")

    def _sibling(self):
        wire = self._connect(self._filler)
        self._theirs.shutdown(socket.SHUT_WR)
        return wire

    def _raise_faults(self):
        if self._faults:
            raise self._faults[0]
