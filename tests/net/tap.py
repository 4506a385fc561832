"""A proxy on loopback that records what passes, and can hold it back or alter it."""

import contextlib
import select
import socket
import threading

from tensorferry.net import address


class Tap:
    """Once `allowance` bytes have come from the target, `then` gets each later chunk."""

    def __init__(self, target):
        self.target = target
        self.streams = []  # One for each direction of each connection.
        self.allowance, self.then = float("inf"), None
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self._sockets, self._threads = [self._server], []
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._server)
        self._threads[0].join(10)
        _hang_up(*self._sockets)
        for thread in self._threads:
            thread.join(10)
        for each in self._sockets:
            each.close()

    def saw(self, data):
        return any(data in stream for stream in self.streams)

    def _start(self, work, *args):
        self._threads.append(threading.Thread(target=work, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller = self._server.accept()[0]
                self._sockets.append(caller)
                target = address.connect(self.target, 10)
                target.settimeout(None)
                self._sockets.append(target)
                self._start(self._carry, caller, target, False)
                self._start(self._carry, target, caller, True)

    def _carry(self, source, destination, counted):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.streams.append(stream := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                stream += data
                if counted and len(stream) > self.allowance:
                    data = self.then(data)
                destination.sendall(data)
        _hang_up(source, destination)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def has_hung_up(connection, seconds):
    """Waits that long for it, without reading."""
    watch = select.poll()
    watch.register(connection, select.POLLRDHUP)
    return bool(watch.poll(seconds * 1000))
