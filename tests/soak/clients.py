"""Clients of a *site*: one node alone, or the nodes of a cluster.

The board counts each site's `lives`: how often each of its servers has been killed. A count goes up
after the kill and before the restart. So a client that finds the same counts before one call and
after another knows that nothing was lost in between.
"""

import tensorferry as tf
from tests.soak.actor import Actor, payload
from tests.soak.handoffs import DIM, HEADS, LAYERS, TOKENS, Pool, contents


class Client(Actor):
    def __init__(self, *, site, nodes, transport, **options):
        super().__init__(**options)
        self.site, self.nodes, self.transport = site, nodes, transport
        self.clustered = len(nodes) > 1
        self.expected += (tf.StoreFull, tf.Unavailable) if self.clustered else (tf.StoreFull,)
        self._stores = {}

    def any_node(self):
        return self.random.randrange(len(self.nodes))

    def store(self, node):
        if node not in self._stores:
            self._stores[node] = tf.Store(self.nodes[node], transport=self.transport)
        return self._stores[node]

    def lives(self):
        return self.read(f"{self.site}.lives")


class Engine(Client):
    """It saves and loads prefixes, and races the other engines for the entries of a KVBuffer."""

    PROMPTS = 64  # More than a node has room for.

    def __init__(self, **options):
        super().__init__(**options)
        self.pool = Pool()

    def step(self):
        store = self.store(self.any_node())
        self.pass_an_entry(store)
        return self.reuse_a_prefix(store)

    def reuse_a_prefix(self, store):
        pool, prompt = self.pool, self.random.randrange(self.PROMPTS)
        tokens, words = [prompt % 4] * 32 + [prompt] * (TOKENS - 32), contents(f"prompt {prompt}")
        words[:, :32] = contents(f"opening {prompt % 4}")[:, :32]
        prefixes, table = tf.PrefixCache(store, pool.cache, model="soak"), pool.table(self.random)
        pool.wipe()
        loaded = prefixes.load(tokens, table)
        pool.check(table, words, range(loaded))
        pool.fill(table, words)
        prefixes.save(tokens[: self.random.randrange(TOKENS + 1)], table)
        return loaded > 0

    def pass_an_entry(self, store):
        def entry(request):
            key, value = contents(request)[:, :8].reshape(2, LAYERS, 8, HEADS, DIM)
            return key, value, payload(request, 8)

        buffer, tokens = tf.KVBuffer(store, ttl=3), list(range(8))
        request, lives = self.read(f"{self.site}.inserted", (None, None))
        try:
            *tensors, _ = buffer.drop_select(tokens, None, request or "none")
        except tf.Missing:
            request, lives = f"{self.name}-{self.serial}", self.lives()
            buffer.insert(tokens, None, *entry(request), request)
            self.post(f"{self.site}.inserted", (request, lives))
            return
        assert all((a == b).all() for a, b in zip(tensors, entry(request), strict=True)), request
        if self.lives() == lives:
            self.note("selected", request)
