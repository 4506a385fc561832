"""An engine's process, as far as tables go: pools that it registers by address."""

import logging
import threading
import time

import numpy as np

from tensorferry._native import Table, address_of
from tensorferry.errors import LayoutMismatch
from tensorferry.transfer import ends, shared_memory
from tensorferry.transfer.tables.endpoint import TableEndpoint
from tensorferry.transfer.tables.settings import Settings

LAYERS, PAGES, PAGE, TOKEN = 4, 64, 16, 256  # The last is in bytes.
SHAPE = LAYERS + 1, PAGES, PAGE, TOKEN  # The last pool is always in host memory, as metadata is.


def contents(seed):
    return np.random.default_rng(seed).integers(256, size=SHAPE, dtype=np.uint8)


class Side(logging.Handler):
    def __init__(self, seed, transport=None, on_gpu=False, timeout=10):
        super().__init__()
        self.records, self.counts, self.model = [], [], ""
        logging.getLogger("tensorferry").addHandler(self)
        logging.getLogger("tensorferry").setLevel(logging.INFO)
        self.host = contents(seed)
        if transport == "shm":
            self.host = shared_memory.allocate(self.host.nbytes).reshape(SHAPE)
            self.host[:] = contents(seed)
        self.bases = [address_of(pool) for pool in self.host]
        self.mirror = None
        if on_gpu:
            from tests.cuda.machine import Mirrored

            self.mirror = Mirrored(self.host[:LAYERS])
            start = self.mirror.memory.address
            self.bases[:LAYERS] = [start + n * self.host[0].nbytes for n in range(LAYERS)]
        self.endpoint = TableEndpoint(
            Settings(
                device=0 if on_gpu else None,
                transport=transport,
                timeout=timeout,
                check_model=self._check_model,
                on_sent=lambda *count: self.counts.append(count),
                on_received=lambda *count: self.counts.append(count),
            )
        )
        self.register(range(LAYERS + 1))
        self._reading, self._may_read = threading.Event(), threading.Event()

    def emit(self, record):
        self.records.append(record.getMessage())

    def get(self, name):
        return getattr(self, name)

    def set(self, name, value):
        setattr(self, name, value)

    def describe(self):
        return self.endpoint.address, self.bases

    def register(self, pools):
        self.endpoint.register((self.bases[n], self.host[n].nbytes) for n in pools)

    def deregister(self, pools):
        self.endpoint.deregister(self.bases[n] for n in pools)

    def expect(self, *requests):
        for request in requests:
            self.endpoint.expected.expect(request)

    def end(self, request):
        self.endpoint.expected.end(request)

    def memory(self):
        if self.mirror:
            self.mirror.pull()
        return np.array(self.host)

    def send(self, peer, request, pages, pools=range(LAYERS + 1)):
        """The second half of each token, into the first. `pages` maps ours to the peer's."""
        address, bases = peer
        tokens = np.array(list(pages.items())).T[..., None] * PAGE + np.arange(PAGE)
        ours, theirs = tokens.reshape(2, -1) * TOKEN
        table, half = Table(), TOKEN // 2
        for n in pools:
            columns = self.bases[n] + ours + half, bases[n] + theirs, np.full_like(ours, half)
            table.add(*(column.tolist() for column in columns))
        self.endpoint.send(address, table, request, self.model)

    def send_at_once(self, peer, requests):
        threads = [threading.Thread(target=self.send, args=(peer, *r)) for r in requests.items()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(30)

    def probe(self, address):
        self.endpoint.probe(address)

    def pause_reads(self):
        """They wait just before their first byte, when every check has been passed."""
        read = ends.Reader.read

        def paused(*arguments):
            self._reading.set()
            self._may_read.wait(30)
            return read(*arguments)

        ends.Reader.read = paused

    def await_read(self):
        assert self._reading.wait(30)

    def resume_reads(self):
        self._may_read.set()
        time.sleep(0.2)  # For a read that must write nothing.

    def _check_model(self, model):
        if model != self.model:
            raise LayoutMismatch(f"{model} is not {self.model}")


def after(pages, pools=range(LAYERS + 1)):
    """What a receiver with seed 2 holds after that `send` from seed 1."""
    source, expected = contents(1), contents(2)
    for n in pools:
        expected[n, list(pages.values()), :, : TOKEN // 2] = source[n, list(pages), :, TOKEN // 2 :]
    return expected
