"""Prefill and decode workers, which find each other by the name of their `line`.

Each has all of its ranks in one process, and listens at the same addresses in every life.
"""

import ctypes
import dataclasses

import numpy as np

import tensorferry as tf
from tests.soak.actor import Actor, payload

LAYERS, HEADS, DIM, TOKENS = 4, 4, 32, 120
WINDOW = 50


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

    def block_ids(self, table):
        return table

    def layers(self):
        return range(LAYERS)

    def table(self, draw):
        return draw.sample(range(3 * self.needed), self.needed)

    def _places(self, table, tokens):
        blocks, offsets = np.divmod(np.array(tokens, int), self.block_size)
        return np.array(table)[blocks], offsets

    def fill(self, table, words):
        places = self._places(table, range(TOKENS))
        for tensor, part in zip(self.tensors, words, strict=True):
            tensor[places] = part[:, self.heads]

    def check(self, table, words, asked):
        """It has those tokens, and nothing else."""
        for tensor, part, tokens in zip(self.tensors, words, self._moved(asked), strict=True):
            places = self._places(table, tokens)
            wanted = np.zeros_like(tensor)
            wanted[places] = part[tokens.start : tokens.stop, self.heads]
            assert np.array_equal(tensor, wanted), "a wrong byte was reported as right"

    def _moved(self, tokens):
        """Those that each tensor receives."""
        return [tokens] * 2 * LAYERS

    def wipe(self):
        for tensor in self.tensors:
            tensor[:] = 0

    def check_wiped(self):
        assert not any(map(np.any, self.tensors)), "a block was written after its request had ended"


class HybridPool(Pool):
    """The same tensors, as two layers of full attention, one with a window, and a state.

    The state's slot is the place of the last token.
    """

    def __init__(self, *args):
        super().__init__(*args)
        layout, keys, values = self.cache.layout, self.cache.keys, self.cache.values
        state, last = tf.StateTensor((HEADS, DIM), "int32"), (TOKENS - 1) % self.block_size
        place = {"tp_size": layout.tp_size, "tp_rank": layout.tp_rank}
        window = dataclasses.replace(layout, layers=1, window=WINDOW)
        self.cache = {
            "full": tf.PagedCache(dataclasses.replace(layout, layers=2), keys[:2], values[:2]),
            "window": tf.PagedCache(window, keys[2:3], values[2:3]),
            "state": tf.StateCache(
                tf.StateLayout(1, {"a": state, "b": state}, **place),
                {"a": [keys[3][:, last]], "b": [values[3][:, last]]},
            ),
        }

    def block_ids(self, table):
        return {"full": table, "window": table, "state": table[-1:]}

    def layers(self):
        return [("full", 0), ("window", 0), ("state", 0), ("full", 1)]

    def _moved(self, tokens):
        return [tokens, tokens, tokens[-WINDOW:], tokens[-1:]] * 2


class Side(Actor):
    """`slowness` stretches its time limits."""

    def __init__(
        self, *, line, transport, ranks, block_size, hybrid=False, nics=None, slowness=1, **options
    ):
        super().__init__(**options)
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # For hosts with Yama.
        self.line, self.slowness, self.failures = line, slowness, 0
        kind = HybridPool if hybrid else Pool
        self.pools = [kind(block_size, len(ranks), rank) for rank in range(len(ranks))]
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
        patience, ids = self.patience(), self.pools[0].block_ids(table)
        if links:
            sent = [
                link.write_cache(request, ids, TOKENS, layer=layer, timeout=patience)
                for layer in self.pools[0].layers()
                for link in links
            ]
            errors = [future.exception() for future in sent]
            for error in filter(None, errors):
                raise error
            return
        offers = [each.offer(request, ids, TOKENS, ttl=patience) for each in self.endpoints]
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
        start, arrivals, ids = self.random.choice([0, 0, 21]), [], self.pools[0].block_ids(table)
        tickets, request = self.take(f"{self.line}.offered") or (None, f"{self.name}-{self.serial}")
        try:
            for endpoint in self.endpoints:
                begin = endpoint.fetch if tickets else endpoint.expect
                arrivals.append(begin(tickets or request, ids, TOKENS, start=start))
            if not tickets:
                self.post(f"{self.line}.wanted", ([e.address for e in self.endpoints], request))
            patience = self.patience()
            for pool, incoming in zip(self.pools, arrivals, strict=True):
                incoming.wait(timeout=patience)
                pool.check(table, contents(request), range(start, TOKENS))
        finally:
            for incoming in arrivals:
                incoming.cancel()
