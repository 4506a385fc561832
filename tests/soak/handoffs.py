"""Prefill and decode workers, which find each other by the name of their `line`.

Each has all of its ranks in one process, and listens at the same addresses in every life.
"""

import ctypes

import numpy as np

import tensorferry as tf
from tests.soak.actor import Actor, payload

LAYERS, HEADS, DIM, TOKENS = 4, 4, 32, 120


def contents(name):
    """[keys and values of each layer, tokens, heads, dim]"""
    return payload(name, 2 * LAYERS * TOKENS * HEADS * DIM).reshape(-1, TOKENS, HEADS, DIM)


class Pool:
    """One rank's cache, which is all zeros between requests."""

    def __init__(self, block_size=16, tp_size=1, tp_rank=0):
        layout = tf.KVLayout(
            LAYERS, HEADS, DIM, block_size, "int32", tp_size=tp_size, tp_rank=tp_rank
        )
        self.block_size, self.needed = block_size, -(-TOKENS // block_size)
        self.cache = tf.PagedCache.allocate(layout, 3 * self.needed)
        self.tensors = [*self.cache.keys, *self.cache.values]
        first = tp_rank * HEADS // tp_size
        self.heads = slice(first, first + max(1, HEADS // tp_size))

    def table(self, draw):
        return draw.sample(range(3 * self.needed), self.needed)

    def _places(self, table, tokens):
        blocks, offsets = np.divmod(np.array(tokens, int), self.block_size)
        return np.array(table)[blocks], offsets

    def fill(self, table, words):
        places = self._places(table, range(TOKENS))
        for tensor, part in zip(self.tensors, words, strict=True):
            tensor[places] = part[:, self.heads]

    def check(self, table, words, tokens):
        """It has those tokens, and nothing else."""
        places = self._places(table, tokens)
        for tensor, part in zip(self.tensors, words, strict=True):
            wanted = np.zeros_like(tensor)
            wanted[places] = part[tokens.start : tokens.stop, self.heads]
            assert np.array_equal(tensor, wanted), "a wrong byte was reported as right"

    def wipe(self):
        for tensor in self.tensors:
            tensor[:] = 0

    def check_wiped(self):
        assert not any(map(np.any, self.tensors)), "a block was written after its request had ended"


class Side(Actor):
    """`slowness` stretches its time limits."""

    def __init__(self, *, line, transport, ranks, block_size, nics=None, slowness=1, **options):
        super().__init__(**options)
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # For hosts with Yama.
        self.line, self.slowness, self.failures = line, slowness, 0
        self.pools = [Pool(block_size, len(ranks), rank) for rank in range(len(ranks))]
        self.endpoints = [
            tf.KVEndpoint(pool.cache, listen=address, transport=transport, nics=nics)
            for pool, address in zip(self.pools, ranks, strict=True)
        ]

    def patience(self):
        """Often so short that it runs out while bytes are moving.

        Failures in a row lengthen it, so that a crowded machine does not pass for a hang.
        """
        ample = self.random.uniform(0.1, 0.4) * 1.4 ** min(self.failures, 8)
        return self.slowness * self.random.choice([self.random.uniform(0, 0.004), ample, ample])

    def step(self):
        try:
            self.hand_off(self.pools[0].table(self.random))
        except self.expected:
            self.failures += 1
            raise
        else:
            self.failures = 0
            return True
        finally:
            for pool in self.pools:
                pool.wipe()


class Prefill(Side):
    """It reuses its blocks as soon as it may."""

    def hand_off(self, table):
        addresses, request = self.take(f"{self.line}.wanted") or (
            None,
            f"{self.name}-{self.serial}",
        )
        links = [endpoint.connect(addresses) for endpoint in self.endpoints if addresses]
        for pool in self.pools:
            pool.fill(table, contents(request))
        patience = self.patience()
        if links:
            sent = [
                link.write_cache(request, table, TOKENS, layer=layer, timeout=patience)
                for layer in range(LAYERS)
                for link in links
            ]
            errors = [future.exception() for future in sent]
            for error in filter(None, errors):
                raise error
            return
        offers = [each.offer(request, table, TOKENS, ttl=patience) for each in self.endpoints]
        self.post(f"{self.line}.offered", ([offer.ticket for offer in offers], request))
        try:
            for offer in offers:
                offer.wait()
        finally:
            for offer in offers:
                offer.cancel()


class Decode(Side):
    def hand_off(self, table):
        for pool in self.pools:
            pool.check_wiped()
        start, arrivals = self.random.choice([0, 0, 21]), []
        tickets, request = self.take(f"{self.line}.offered") or (None, f"{self.name}-{self.serial}")
        try:
            for endpoint in self.endpoints:
                begin = endpoint.fetch if tickets else endpoint.expect
                arrivals.append(begin(tickets or request, table, TOKENS, start=start))
            if not tickets:
                self.post(f"{self.line}.wanted", ([e.address for e in self.endpoints], request))
            patience = self.patience()
            for pool, incoming in zip(self.pools, arrivals, strict=True):
                incoming.wait(timeout=patience)
                pool.check(table, contents(request), range(start, TOKENS))
        finally:
            for incoming in arrivals:
                incoming.cancel()
