"""The processes of the soak. Each repeats one step for ever, and dies of any wrong byte.

They share only a folder, so that one that is stopped or killed holds up no other.
"""

import collections
import contextlib
import ctypes
import os
import pathlib
import random
import sys
import time
import zlib

import numpy as np

import tensorferry as tf

LAYOUT = tf.KVLayout(layers=4, kv_heads=2, head_dim=64, block_size=16, dtype="int32")
BLOCKS, POOL = 8, 32
TOKENS = BLOCKS * LAYOUT.block_size
KEYS = 6  # Of each store client.
# What a peer that is killed, stopped or restarted may cause.
EXPECTED = tf.PeerLost, tf.Timeout, tf.Aborted, tf.StoreFull


def payload(name, count):
    """Words that only this name gives, and that differ from place to place."""
    return np.arange(count, dtype=np.int32) * np.int32(zlib.crc32(name.encode()) >> 1 | 1) + 1


class Actor:
    def __init__(self, folder, name, seed, transport):
        self.folder, self.name, self.transport = pathlib.Path(folder), name, transport
        self.random = random.Random(seed)
        self.serial = time.time_ns()  # Above that of any earlier life.

    def note(self, suffix, *lines):
        with open(self.folder / f"{self.name}.{suffix}", "a") as file:
            file.write("".join(f"{line}\n" for line in lines))

    def post(self, name, text):
        (draft := self.folder / f"{self.name}.draft").write_text(text)
        draft.replace(self.folder / name)

    def claim(self, name):
        """Take what another has posted, if it has."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).replace(self.folder / f"{self.name}.claimed").read_text()
        return None

    def run(self):
        while True:
            self.serial += 1
            try:
                done = self.step()
            except EXPECTED:
                done = False
            with open(self.folder / f"{self.name}.steps", "a") as file:
                file.write("+" if done else "-")
            time.sleep(0.02 if done else 0.05)


class Side(Actor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # For hosts with Yama.
        self.cache = tf.PagedCache.allocate(LAYOUT, POOL)
        self.endpoint = tf.KVEndpoint(self.cache, transport=self.transport)
        self.tensors = [*self.cache.keys, *self.cache.values]

    def table(self):
        return self.random.sample(range(POOL), BLOCKS)

    def contents(self, request):
        shape = len(self.tensors), BLOCKS, *self.tensors[0].shape[1:]
        return payload(request, np.prod(shape)).reshape(shape)


class Prefill(Side):
    """It gives up quickly, and reuses its blocks at once."""

    def step(self):
        wanted, table = self.claim(f"{self.transport}.wanted"), self.table()
        address, request = wanted.split() if wanted else (None, f"{self.name}-{self.serial}")
        for tensor, words in zip(self.tensors, self.contents(request), strict=True):
            tensor[table] = words
        patience = self.random.choice([0.002, 0.3, 0.3])
        try:
            if address:
                link = self.endpoint.connect([address])
                sent = [
                    link.write_cache(request, table, TOKENS, layer=layer, timeout=patience)
                    for layer in range(LAYOUT.layers)
                ]
                return not any([future.exception() for future in sent])  # noqa: C419 - Waits for all.
            offer = self.endpoint.offer(request, table, TOKENS, ttl=patience)
            self.post(f"{self.transport}.offered", f"{offer.ticket} {request}")
            return offer.wait()
        finally:
            for tensor in self.tensors:
                tensor[table] = -1


class Decode(Side):
    def step(self):
        for tensor in self.tensors:
            assert not tensor.any(), "a block was written after its request had ended"
        table = self.table()
        if offered := self.claim(f"{self.transport}.offered"):
            ticket, request = offered.split()
            incoming = self.endpoint.fetch([ticket], table, TOKENS)
        else:
            incoming = self.endpoint.expect(request := f"{self.name}-{self.serial}", table, TOKENS)
            self.post(f"{self.transport}.wanted", f"{self.endpoint.address} {request}")
        try:
            incoming.wait(timeout=self.random.choice([0.002, 0.5, 0.5]))
            assert np.array_equal([t[table] for t in self.tensors], self.contents(request)), request
            return True
        finally:
            for tensor in self.tensors:
                tensor[table] = 0


class Client(Actor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.store = self.queue = None

    def step(self):
        self.store = self.store or tf.Store(self.folder / "node", transport=self.transport)
        return self.use()


class Storer(Client):
    """It writes its own keys, reads everyone's, and keeps some views for a while."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.views = collections.deque(maxlen=4)
        self.flushed = flushed_serials(self.folder / f"{self.name}.flushed")

    def use(self):
        store, key = self.store, f"{self.name}/{self.random.randrange(KEYS)}"
        found = store.mget([key], default=(None, 0, None))[0]
        assert found[1] >= self.flushed.get(key, 0), f"{key} has lost its flushed value"
        count = self.random.choice([1, 300, 20_000, 300_000])
        store.set(key, (key, self.serial, payload(f"{key}{self.serial}", count)))
        others = store.keys("storer")
        self.views.extend(
            filter(None, store.mget(self.random.sample(others, min(2, len(others))), default=None))
        )
        for name, serial, words in self.views:
            assert np.array_equal(words, payload(f"{name}{serial}", len(words))), name
        store.set(f"filler/{self.serial % 40}", payload("", 200_000), cache=True, ttl=5)
        if self.random.random() < 0.2:
            store.flush()
            # The node may have restarted since the write, and flushed without it.
            if store.mget([key], default=found)[0][1] == self.serial:
                self.flushed[key] = self.serial
                self.note("flushed", f"{key} {self.serial}")
        return True


def flushed_serials(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {key: int(serial) for key, serial in map(str.split, lines)}


class Producer(Client):
    def use(self):
        queue = self.queue = self.queue or tf.Queue(self.store, "soak")
        names = [f"{self.name}-{self.serial}-{n}" for n in range(4)]
        words = [payload(name, self.random.randrange(1, 9000)) for name in names]
        if (self.folder / "no more rows").exists():
            return True
        rows = queue.put({"name": names, "words": words}, timeout=0.5)
        self.store.flush()
        with contextlib.suppress(
            tf.Missing
        ):  # Consumed already, or lost by a restart before the flush.
            queue.get(rows, ["name"])
            self.note("put", *names)
        return True


class Consumer(Client):
    def use(self):
        queue = self.queue = self.queue or tf.Queue(self.store, "soak")
        size = 1 if (self.folder / "no more rows").exists() else 12
        with queue.take("train", ["name", "words"], size=size, timeout=0.5) as batch:
            for name, words in zip(batch["name"], batch["words"], strict=True):
                assert np.array_equal(words, payload(name, len(words))), name
            self.note("taken", *batch["name"])
        return True


if __name__ == "__main__":
    os.nice(1)
    globals()[sys.argv[1]](*sys.argv[2:]).run()
