"""The limit of TCP: contiguous bytes over kept connections, each with a share of them."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.sides import digest, noise, timed


class End:
    """A read moves `nbytes` from an offset in the sender's pool to the same in the receiver's."""

    def __init__(self, nbytes, pool_bytes, streams):
        self.nbytes, self.pool, self.streams = nbytes, noise(pool_bytes), streams

    def share(self, offset, number):
        return self.pool[offset : offset + self.nbytes].reshape(self.streams, -1)[number]

    def digest(self, offset):
        return digest([self.pool[offset : offset + self.nbytes]])


class Sender(End):
    def listen(self, host):
        server = socket.create_server((host, 0))
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if host == "127.0.0.1":  # As we do.
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        for _ in range(self.streams):
            threading.Thread(target=self._answer, args=[server], daemon=True).start()
        return server.getsockname()

    def _answer(self, server):
        line, _ = server.accept()
        while asked := line.recv(16, socket.MSG_WAITALL):
            line.sendall(self.share(*np.frombuffer(asked, np.int64)))


class Receiver(End):
    def connect(self, address):
        self.lines = [socket.create_connection(address) for _ in range(self.streams)]
        self.threads = ThreadPoolExecutor(self.streams)

    def spoil(self, offset):
        """Make each page differ from the sender's, whatever earlier reads have left here."""
        self.pool[offset : offset + self.nbytes].reshape(-1, 1024)[:, -1] = 0xFF

    def read(self, offset, calls):
        return [timed(self._read, offset)[0] for _ in range(calls)]

    def _read(self, offset):
        others = [self.threads.submit(self._receive, offset, n) for n in range(1, self.streams)]
        self._receive(offset, 0)
        for other in others:
            other.result()

    def _receive(self, offset, number):
        share = self.share(offset, number)
        self.lines[number].send(np.array([offset, number], np.int64))
        while len(share):
            count = self.lines[number].recv_into(
                share, min(len(share), 1 << 30), socket.MSG_WAITALL
            )
            if not count:
                raise ConnectionError("The sender has closed the connection.")
            share = share[count:]
