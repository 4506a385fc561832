"""A rank of SGLang with Llama-3-8B's shapes, as its transfer engine sees it."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks.sides import digest, noise

POOLS, HEADS, HEAD_BYTES = 64, 8, 256  # K and V of 32 layers, in bfloat16.
PAGE, PAGES, POOL_PAGES = 64, 32, 64  # A prompt of 2,048 tokens.
THREADS = 3  # The most that SGLang gives a chunk by default.


class Work(NamedTuple):
    """From prefill's first rank to decode's first. A fresh pool gives pages in order."""

    prefill_tp: int
    decode_tp: int
    is_fresh: bool = False

    @property
    def token_bytes(self):
        """What the two ranks have in common, of each token in a pool."""
        return HEADS // max(self.prefill_tp, self.decode_tp) * HEAD_BYTES

    @property
    def nbytes(self):
        return POOLS * PAGES * PAGE * self.token_bytes

    def pages(self, seed):
        """Prefill's and decode's."""
        draw = np.arange if self.is_fresh else np.random.default_rng(seed).permutation
        return draw(POOL_PAGES)[:PAGES], draw(POOL_PAGES)[:PAGES]

    def calls(self, seed, sources, destinations):
        """The lists of each call of `batch_transfer_sync`, given the pools' addresses.

        tests/engines/test_sglang_tables.py compares them with those of SGLang's own code.
        """
        (there, here), bases = self.pages(seed), np.array([sources, destinations])[..., None]
        if self.prefill_tp == self.decode_tp:  # One call, with a copy for each run of pages.
            starts = np.flatnonzero(np.r_[True, (np.diff(there) != 1) | (np.diff(here) != 1)])
            size = PAGE * self.token_bytes
            columns = bases + size * np.array([[there[starts]], [here[starts]]])
            lengths = np.tile(size * np.diff(np.r_[starts, PAGES]), POOLS)
            return [[each.ravel().tolist() for each in (*columns, lengths)]]
        # A call for each pool, with a copy for each token.
        tokens = [(pages[:, None] * PAGE + np.arange(PAGE)).ravel() for pages in (there, here)]
        ours = bases[0] + tokens[0] * (HEADS // self.prefill_tp * HEAD_BYTES)
        theirs = bases[1] + tokens[1] * (HEADS // self.decode_tp * HEAD_BYTES)
        lengths = [self.token_bytes] * (PAGES * PAGE)
        return [[a.tolist(), b.tolist(), lengths] for a, b in zip(ours, theirs, strict=True)]


class Rank:
    """Its pools are ordinary memory, each an allocation of its own."""

    def __init__(self, work, is_prefill):
        self.work, self.is_prefill = work, is_prefill
        heads = HEADS // (work.prefill_tp if is_prefill else work.decode_tp)
        shape = POOL_PAGES, PAGE, heads * HEAD_BYTES
        self.pools = [noise(int(np.prod(shape))).reshape(shape) for _ in range(POOLS)]
        self.addresses = [pool.ctypes.data for pool in self.pools]
        self.sizes = [pool.nbytes for pool in self.pools]

    def send(self, seed, session, addresses):
        """Making the lists is SGLang's work, whatever its engine, and so is not timed."""
        calls = self.work.calls(seed, self.addresses, addresses)
        started = time.perf_counter()
        if self.transfer(session, calls):
            raise RuntimeError("The transfer failed.")
        return time.perf_counter() - started

    def digest(self, seed):
        pages = self.work.pages(seed)[not self.is_prefill]
        return digest(pool[pages, :, : self.work.token_bytes] for pool in self.pools)


class Ours(Rank):
    def __init__(self, work, is_prefill, transport):
        from tensorferry.integrations.sglang.engine import TransferEngine
        from tensorferry.transfer.tables.settings import Settings

        super().__init__(work, is_prefill)
        self.engine = TransferEngine(Settings(transport=transport))
        self.engine.batch_register(self.addresses, self.sizes)
        self.engine.endpoint.expected.expect("request")

    def describe(self):
        return self.engine.get_session_id(), self.addresses

    def transfer(self, session, calls):
        """As the plug-in runs a chunk's calls."""
        engine = self.engine
        engine.chunk.requests = {session: "request"}
        return engine.together(lambda: min(engine.batch_transfer_sync(session, *c) for c in calls))


class Mooncake(Rank):
    def __init__(self, work, is_prefill):
        from mooncake.engine import TransferEngine

        super().__init__(work, is_prefill)
        self.engine, self.threads = TransferEngine(), ThreadPoolExecutor(THREADS)
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("The Transfer Engine did not start.")
        self.engine.batch_register_memory(self.addresses, self.sizes)

    def describe(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.addresses

    def transfer(self, session, calls):
        write = self.engine.batch_transfer_sync_write
        return min(self.threads.map(lambda columns: write(session, *columns), calls))
