import sys

from benchmarks.contender import Contender
from benchmarks.sides import check


class BareSockets(Contender):
    """On loopback, unless `places` is overridden."""

    def __init__(self, job, nbytes, pool_bytes, *, streams, calls):
        super().__init__(job)
        self.shape, self.calls, self.offset = (nbytes, pool_bytes, streams), calls, 0

    def places(self):
        """The sender's address, and the prefixes of the sender's and the receiver's commands."""
        return "127.0.0.1", [], []

    def start(self):
        host, *prefixes = self.places()
        [self.sender], [self.receiver] = (
            self.workers((f"sockets:{end}", *self.shape), python=[*prefix, sys.executable])
            for end, prefix in zip(("Sender", "Receiver"), prefixes, strict=True)
        )
        self.receiver.call("connect", self.sender.call("listen", host))

    def prepare(self, job):
        nbytes, pool_bytes, _ = self.shape
        self.offset = (self.offset + nbytes) % pool_bytes
        self.receiver.call("spoil", self.offset)

    def run(self, job):
        return self.receiver.call("read", self.offset, self.calls)

    def verify(self, job):
        check(self.sender.call("digest", self.offset) == self.receiver.call("digest", self.offset))
