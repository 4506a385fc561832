"""One end of a hybrid model's hand-off, and a bare copy of the bytes that it needs."""

import math
import time

import numpy as np

from benchmarks.sides import Side, check, digest, noise, timed
from tensorferry import (
    KVEndpoint,
    KVLayout,
    PagedCache,
    StateCache,
    StateLayout,
    StateTensor,
    _native,
)
from tensorferry.kv.cache import grouped
from tensorferry.kv.layout import first_needed
from tensorferry.kv.selection import select
from tensorferry.tensors.dtypes import itemsize
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.planner import Planner

TOKENS, SLOTS = 4096, 4
_DELTA_NET = {
    "conv": StateTensor((3, 8192), "bfloat16", axis=1, segments=[(16, 128), (16, 128), (32, 128)]),
    "ssm": StateTensor((32, 128, 128), "float32"),
}
MODELS = {
    "Gemma 3": {  # 4B
        "full": KVLayout(5, 4, 256, 16, "bfloat16"),
        "sliding": KVLayout(29, 4, 256, 16, "bfloat16", window=1023),
    },
    "Qwen3-Next": {  # 80B
        "full": KVLayout(12, 2, 256, 16, "bfloat16"),
        "state": StateLayout(36, _DELTA_NET),
    },
}


def needed_bytes(model):
    def of_a_layer(layout):
        if isinstance(layout, StateLayout):
            tensors = layout.tensors.values()
            return sum(math.prod(each.shape) * itemsize(each.dtype) for each in tensors)
        tokens = TOKENS - first_needed(layout, TOKENS)
        return 2 * tokens * layout.kv_heads * layout.head_dim * itemsize(layout.dtype)

    return sum(layout.layers * of_a_layer(layout) for layout in MODELS[model].values())


def _needed_blocks(layout):
    return TOKENS // layout.block_size - first_needed(layout, TOKENS) // layout.block_size


class Pools:
    """Of random bytes, with twice the blocks that a request needs."""

    def __init__(self, model):
        self.caches, self.tensors = {}, {}
        for name, layout in MODELS[model].items():
            if isinstance(layout, StateLayout):
                cache = StateCache.allocate(layout, SLOTS)
                tensors = [layer for layers in cache.tensors.values() for layer in layers]
            else:
                cache = PagedCache.allocate(layout, 2 * _needed_blocks(layout))
                tensors = [*cache.keys, *cache.values]
            self.caches[name] = cache
            self.tensors[name] = [each.view(f"u{each.itemsize}") for each in tensors]
            for each in self.tensors[name]:
                each[...] = noise(each.nbytes).view(each.dtype).reshape(each.shape)
        self.draw()

    def draw(self):
        """New blocks for a request."""
        self.tables, shuffled = {}, np.random.default_rng().permutation
        for name, cache in self.caches.items():
            if isinstance(cache, StateCache):
                self.tables[name] = shuffled(SLOTS)[:1]
                continue
            table, count = np.full(TOKENS // cache.layout.block_size, -1), cache.blocks // 2
            table[-count:] = shuffled(cache.blocks)[:count]
            self.tables[name] = table

    def digest(self):
        return digest(
            tensor[self._needed(name)]
            for name, tensors in self.tensors.items()
            for tensor in tensors
        )

    def _needed(self, name):
        layout, table = self.caches[name].layout, self.tables[name]
        if isinstance(layout, StateLayout):
            return table
        index, slot = np.divmod(np.arange(first_needed(layout, TOKENS), TOKENS), layout.block_size)
        return table[index], slot


class Rank(Pools):
    """Its times are comparable across processes."""

    def __init__(self, model):
        super().__init__(model)
        self.endpoint = KVEndpoint(self.caches, transport="shm")

    def address(self):
        return self.endpoint.address

    def connect(self, address):
        self.link = self.endpoint.connect([address])

    def expect(self, request):
        self.draw()
        self.incoming = self.endpoint.expect(request, self.tables, TOKENS)

    def wait(self):
        self.incoming.wait()
        return time.monotonic()

    def write(self, request):
        self.draw()
        started = time.monotonic()
        self.link.write_cache(request, self.tables, TOKENS).result()
        return started


class BareCopy(Side):
    """The same pieces, copied natively on all cores within one process."""

    def __init__(self, model):
        self.pools = Pools(model), Pools(model)
        self.memories = [grouped(each.caches) for each in self.pools]

    def prepare(self, job):
        for each in self.pools:
            each.draw()
        spans = (
            select(memory.groups, "r", each.tables, TOKENS, 0, None).spans
            for each, memory in zip(self.pools, self.memories, strict=True)
        )
        plan = Plan([], [])
        for table, (there, here) in enumerate(zip(*spans, strict=True)):
            shards = ([s for s in m.groups.shards() if s.table == table] for m in self.memories)
            part = Planner(*shards).plan(there.blocks, here.blocks, here.positions)
            plan.source.extend(part.source)
            plan.destination.extend(part.destination)
        source, destination = (memory.regions.table for memory in self.memories)
        self.walks = _native.Walk(source, plan.source), _native.Walk(destination, plan.destination)

    def run(self, job):
        return [timed(_native.copy, *self.walks, _native.Gate())[0]]

    def verify(self, job):
        check(self.pools[0].digest() == self.pools[1].digest())
