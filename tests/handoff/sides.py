"""A prefill or decode worker for tests, in this process or a Worker, with a plain numpy oracle."""

import contextlib
import ctypes
import dataclasses
import os
import time
import zlib

import numpy as np

from tensorferry import KVEndpoint, KVLayout, PagedCache
from tensorferry.tensors.dtypes import numpy_dtype
from tensorferry.transfer import shared_memory
from tests.cuda.machine import ON_GPU, Mirrored
from tests.support import random_bits

SENTINEL = 0xEE
LAYOUT = KVLayout(layers=4, kv_heads=4, head_dim=8, block_size=4, dtype="float16")
LARGE = KVLayout(
    layers=4, kv_heads=8, head_dim=128, block_size=64, dtype="float16"
)  # 1 MiB a block
SOURCE, DESTINATION, TOKENS = [7, 2, 3, 9, 0], [4, 11, 1, 5, 6], 18


@dataclasses.dataclass
class Spec:
    """`order` is the physical order of block, token, head and element, outermost first."""

    transport: str | None = None
    layout: KVLayout = LAYOUT
    tp: int = 1
    blocks: int = 16
    order: tuple = (0, 2, 1, 3)
    scales: str | None = None
    shared: bool | None = None
    gpu: bool | None = None
    endpoint: dict = dataclasses.field(default_factory=dict)


def parts(spec):
    layout = spec.layout
    value_dim = layout.head_dim if layout.value_dim is None else layout.value_dim
    found = {"keys": (layout.head_dim, layout.dtype)}
    found |= {"values": (value_dim, layout.dtype)} if value_dim else {}
    return found | {f"{name[:-1]}_scales": (1, spec.scales) for name in found if spec.scales}


def heads_of(layout):
    """As the design states it."""
    each, rank = layout.kv_heads // layout.tp_size, layout.tp_rank
    if each:
        return list(range(rank * each, (rank + 1) * each))
    return [rank // (layout.tp_size // layout.kv_heads)]


def model_cache(spec, request, tokens):
    """What the whole model computes for a request: [tokens, layers, heads, dim] of each part."""
    layout = spec.layout
    return {
        name: random_bits(
            (tokens, layout.layers, layout.kv_heads, width),
            numpy_dtype(dtype),
            zlib.crc32(f"{request} {name}".encode()),
        )
        for name, (width, dtype) in parts(spec).items()
    }


def pool(spec, layout, shared):
    """[layers, blocks, tokens, heads, dim] of each part, filled with the sentinel."""
    arrays = {}
    for name, (width, dtype) in parts(spec).items():
        logical = (spec.blocks, layout.block_size, len(heads_of(layout)), width)
        physical = (layout.layers, *(logical[axis] for axis in spec.order))
        nbytes = int(np.prod(physical)) * numpy_dtype(dtype).itemsize
        memory = shared_memory.allocate(nbytes) if shared else np.empty(nbytes, np.uint8)
        memory[:] = SENTINEL
        axes = 1 + np.argsort(spec.order)
        arrays[name] = memory.view(numpy_dtype(dtype)).reshape(physical).transpose(0, *axes)
    return arrays


def place(arrays, layout, computed, table, tokens):
    for name, array in arrays.items():
        for token in tokens:
            block, slot = table[token // layout.block_size], token % layout.block_size
            array[:, block, slot] = computed[name][token][:, heads_of(layout)]


class Side:
    """All the ranks of one worker. It keeps each call's handles by request id."""

    def __init__(self, spec):
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # For hosts with Yama.
        self.spec, self.handles = spec, {}
        self.layouts = [
            dataclasses.replace(spec.layout, tp_size=spec.tp, tp_rank=r) for r in range(spec.tp)
        ]
        gpu = ON_GPU in os.environ if spec.gpu is None else spec.gpu
        shared = spec.transport in (None, "shm") if spec.shared is None else spec.shared
        self._pools = [pool(spec, layout, shared and not gpu) for layout in self.layouts]
        self.mirrors = []  # With a GPU, `_pools` is the host's copy of these.
        self.endpoints = [
            KVEndpoint(self._cache(layout, arrays, gpu), transport=spec.transport, **spec.endpoint)
            for layout, arrays in zip(self.layouts, self._pools, strict=True)
        ]
        self.endpoint = self.endpoints[0]

    def _cache(self, layout, arrays, gpu):
        tensors = {name: a[..., 0] if "scales" in name else a for name, a in arrays.items()}
        for name in tensors if gpu else ():
            self.mirrors.append(Mirrored(arrays[name].base))
            tensors[name] = self.mirrors[-1].like(tensors[name])
        return PagedCache(layout, **tensors)

    @property
    def pools(self):
        for mirror in self.mirrors:
            mirror.pull()
        return self._pools

    @contextlib.contextmanager
    def editing(self, stream=None):
        """With a stream, the changes are only queued on it."""
        yield self.pools
        for mirror in self.mirrors:
            mirror.push(stream)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for endpoint in self.endpoints:
            endpoint.close()

    def call(self, method, *args, **options):
        """As a Worker has, so that a test reads the same wherever the side runs."""
        return getattr(self, method)(*args, **options)

    def addresses(self):
        return [endpoint.address for endpoint in self.endpoints]

    def issuers(self):
        return [endpoint.issuer for endpoint in self.endpoints]

    def connect(self, addresses):
        self.links = [endpoint.connect(addresses) for endpoint in self.endpoints]
        self.link = self.links[0]

    def compute(self, request, table=SOURCE, tokens=TOKENS, stream=None):
        computed = model_cache(self.spec, request, tokens)
        with self.editing(stream) as pools:
            for layout, arrays in zip(self.layouts, pools, strict=True):
                place(arrays, layout, computed, table, range(tokens))

    def wipe(self, stream=None):
        with self.editing(stream) as pools:
            for array in (array for arrays in pools for array in arrays.values()):
                array.view(f"u{array.itemsize}")[...] = int("EE" * array.itemsize, 16)

    def holds(self, *requests):
        """Whether the pools hold just these (request, table, tokens, start), and else sentinels."""
        for layout, arrays in zip(self.layouts, self.pools, strict=True):
            expected = pool(self.spec, layout, shared=False)
            for request, table, tokens, *start in requests:
                computed = model_cache(self.spec, request, tokens)
                place(expected, layout, computed, table, range(*start, tokens))
            if any(arrays[name].tobytes() != expected[name].tobytes() for name in arrays):
                return False
        return True

    def has(self, request):
        return self.holds((request, DESTINATION, TOKENS))

    def write(self, request, table=SOURCE, tokens=TOKENS, **options):
        sent = [link.write_cache(request, table, tokens, **options) for link in self.links]
        self.handles.setdefault(request, []).extend(sent)

    def send(self, request):
        self.compute(request)
        self.write(request)

    def expect(self, request, table=DESTINATION, tokens=TOKENS, **options):
        self.handles[request] = [
            e.expect(request, table, tokens, **options) for e in self.endpoints
        ]

    def offer(self, request, table=SOURCE, tokens=TOKENS, tickets=None, **options):
        self.handles[request] = [
            endpoint.offer(request, table, tokens, ticket=ticket, **options)
            for endpoint, ticket in zip(
                self.endpoints, tickets or [None] * self.spec.tp, strict=True
            )
        ]
        return [offer.ticket for offer in self.handles[request]]

    def fetch(self, request, tickets, table=DESTINATION, tokens=TOKENS, **options):
        self.handles[request] = [e.fetch(tickets, table, tokens, **options) for e in self.endpoints]

    def release(self, tickets):
        for endpoint in self.endpoints:
            endpoint.release(tickets)

    def abort(self, request):
        for link in self.links:
            link.abort(request)

    def cancel(self, request):
        for handle in self.handles[request]:
            handle.cancel()

    def done(self, request):
        return all(handle.done() for handle in self.handles[request])

    def wait(self, request, timeout=10):
        return [
            (handle.wait if hasattr(handle, "wait") else handle.result)(timeout=timeout)
            for handle in self.handles.pop(request)
        ]

    def wait_layer(self, request, layer):
        for incoming in self.handles[request]:
            incoming.wait_layer(layer, timeout=10)

    def forbid_tracing(self):
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE

    def fork_and_idle(self, seconds):
        if not (pid := os.fork()):
            time.sleep(seconds)
            os._exit(0)
        return pid


def join(prefill, decode):
    prefill.call("connect", decode.call("addresses"))
    return prefill, decode


def hand_over(prefill, decode, request):
    """One whole, checked transfer. Returns the first decode rank's report."""
    decode.call("wipe")
    decode.call("expect", request)
    prefill.call("send", request)
    report = decode.call("wait", request)[0]
    prefill.call("wait", request)
    assert decode.call("has", request)
    return report


class Host:
    """A process in which sides come and go, for tests with many cases."""

    side = None

    def open(self, spec):
        if self.side:
            self.side.__exit__()
        self.side = Side(spec)

    def __getattr__(self, name):
        return getattr(self.side, name)
