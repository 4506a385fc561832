"""Each store behind the same calls."""

import ctypes
import itertools
import os
import socket
import time
from typing import NamedTuple

import numpy as np

from benchmarks.sides import Side, check, native_copier, noise


class Values(NamedTuple):
    """A call moves `count` values of `nbytes`, and a round makes `calls` calls."""

    count: int
    nbytes: int
    calls: int

    @property
    def size(self):
        return self.count * self.nbytes

    @property
    def capacity(self):
        return max(256 << 20, 2 * self.calls * self.size)


class Client(Side):
    """Writes use new keys, since Ray and Mooncake cannot replace a value. Deleting is not timed.

    Every word changes before each write that is to be read, so stale bytes never pass as new.
    """

    def __init__(self, work):
        self.work, self.numbers = work, itertools.count()
        source, out = (self.memory(work.size).reshape(work.count, -1) for _ in range(2))
        self.words = source.view(np.uint32)
        source.view(np.uint8).ravel()[:], out[...] = noise(work.size, seed=0), 0
        self.values, self.outs = self.tensors(source), self.tensors(out)

    def memory(self, nbytes):
        return np.empty(nbytes // 4, "f4")

    def tensors(self, rows):
        return list(rows)

    def into(self, handles):
        for out, value in zip(self.outs, self.read(handles), strict=True):
            np.copyto(out, value)
        return self.outs

    def read_and_sum(self, handles):
        values = self.read(handles)
        for value in values:
            value.sum()
        return values

    def prepare(self, job, write=True):
        """Without `write`, it only keeps in step with another process that does."""
        self.batches = []
        for _ in range(self.work.calls):
            keys = [f"key-{next(self.numbers)}" for _ in self.values]
            self.words += 1
            self.batches.append(self.write(keys) if write and job != "write" else keys)

    def run(self, job):
        """Each read is the first of its value, and lets go of what the one before returned."""
        reads = {"read": self.read, "read and sum": self.read_and_sum, "read into out": self.into}
        call, clock, seconds = reads.get(job, self.write), time.perf_counter, []
        for number, batch in enumerate(self.batches):
            started = clock()
            got = call(batch)
            seconds.append(clock() - started)
            if job == "write":
                self.batches[number] = got
        self.got = got
        return seconds

    def verify(self, job):
        got = self.read(self.got) if job == "write" else self.got
        check(len(got) == len(self.values) and all(map(np.array_equal, got, self.values)))

    def tidy(self, job, delete=True):
        self.got = None
        for batch in self.batches if delete else ():
            self.delete(batch)


class Tensorferry(Client):
    """With no address, it has an embedded node."""

    def __init__(self, work, framework, address=None):
        from tensorferry import Store

        self.store = Store(address) if address else Store(capacity=work.capacity)
        self.convert = __import__("torch").from_numpy if framework == "torch" else np.asarray
        super().__init__(work)

    def tensors(self, rows):
        return list(map(self.convert, rows))

    def write(self, keys):
        if len(keys) == 1:
            self.store.set(keys[0], self.values[0])
        else:
            self.store.mset(keys, self.values)
        return keys

    def read(self, keys):
        return [self.store.get(keys[0])] if len(keys) == 1 else self.store.mget(keys)

    def into(self, keys):
        if len(keys) == 1:
            self.store.get(keys[0], out=self.outs[0])
        else:
            self.store.mget(keys, out=self.outs)
        return self.outs

    def delete(self, keys):
        self.store.delete(*keys)


class TensorferryCache(Tensorferry):
    """Its values may be evicted, as all of Mooncake's may."""

    def write(self, keys):
        self.store.mset(keys, self.values, cache=True)
        return keys


class Ray(Client):
    def __init__(self, work):
        import ray

        ray.init(
            "local",
            num_cpus=1,
            object_store_memory=work.capacity,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            logging_level="ERROR",
        )
        self.ray = ray
        super().__init__(work)

    def write(self, keys):
        return list(map(self.ray.put, self.values))

    def read(self, references):
        return self.ray.get(references)

    def delete(self, references):
        references.clear()


class Redis(Client):
    def __init__(self, work, path):
        import redis

        options = {"single_connection_client": True, "socket_timeout": 100}
        self.client = redis.Redis(unix_socket_path=path, **options)
        super().__init__(work)
        self.data = [value.data.cast("B") for value in self.values]

    def write(self, keys):
        if len(keys) == 1:
            self.client.set(keys[0], self.data[0])
        else:
            self.client.mset(dict(zip(keys, self.data, strict=True)))
        return keys

    def read(self, keys):
        data = [self.client.get(keys[0])] if len(keys) == 1 else self.client.mget(keys)
        return [np.frombuffer(each, "f4") for each in data]

    def delete(self, keys):
        self.client.delete(*keys)


class Mooncake(Client):
    """Its fastest calls take addresses in registered memory, so each read is into `out`."""

    def __init__(self, work, *settings):
        from mooncake.store import MooncakeDistributedStore

        self.store = MooncakeDistributedStore()
        if self.set_up(*settings):
            raise RuntimeError("The client could not join its store.")
        super().__init__(work)
        self.sources, self.targets = (
            [row.ctypes.data for row in rows] for rows in (self.values, self.outs)
        )
        self.sizes = [work.nbytes] * work.count

    def write(self, keys):
        if len(keys) == 1:
            statuses = [self.store.put_from(keys[0], self.sources[0], self.sizes[0])]
        else:
            statuses = self.store.batch_put_from(keys, self.sources, self.sizes)
        if any(statuses):
            raise RuntimeError(f"A write failed with status {min(statuses)}.")
        return keys

    def read(self, keys):
        if len(keys) == 1:
            sizes = [self.store.get_into(keys[0], self.targets[0], self.sizes[0])]
        else:
            sizes = self.store.batch_get_into(keys, self.targets, self.sizes)
        if sizes != self.sizes:
            raise RuntimeError(f"A read failed with status {min(sizes)}.")
        return self.outs

    into = read

    def delete(self, keys):
        self.store.batch_remove(keys, True)


class LocalMooncake(Mooncake):
    """A client of the host's daemon, with its buffers in their shared memory."""

    def set_up(self, daemon):
        return self.store.setup_dummy(16 << 20, 16 << 20, daemon)

    def memory(self, nbytes):
        address = self.store.alloc_from_mem_pool(nbytes)
        self.store.register_buffer(address, nbytes)
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), "f4")


class RemoteMooncake(Mooncake):
    """A client with no daemon between it and the network. It lends `segment` bytes."""

    def set_up(self, host, master, segment):
        return self.store.setup(host, "P2PHANDSHAKE", segment, 16 << 20, "tcp", "", master)

    def memory(self, nbytes):
        array = super().memory(nbytes)
        self.store.register_buffer(array.ctypes.data, nbytes)
        return array


class BareCopy(Client):
    """One native copy into warm memory, and one out of it."""

    def __init__(self, work):
        super().__init__(work)
        self.copy = native_copier()
        self.slots = itertools.cycle(np.ones((work.calls, work.count, work.nbytes // 4), "f4"))

    def write(self, keys):
        slot = [next(self.slots)]
        self.copy(self.values, slot)
        return slot

    def read(self, slot):
        self.copy(slot, self.outs)
        return self.outs

    into = read

    def delete(self, slot):
        pass


class BareSocket(Client):
    """One round trip on a Unix socket, to a process that keeps the value."""

    def __init__(self, work):
        super().__init__(work)
        self.line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not os.fork():
            self.line.close()
            while data := theirs.recv(work.nbytes):
                if len(data) > 1:
                    kept = data
                theirs.send(b"k" if len(data) > 1 else kept)
            os._exit(0)

    def write(self, keys):
        self.line.send(self.values[0])
        self.line.recv(1)
        return keys

    def read(self, keys):
        self.line.send(b"?")
        self.line.recv_into(self.outs[0])
        return self.outs

    into = read

    def delete(self, keys):
        pass
