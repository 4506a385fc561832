"""Each store behind the same calls. Peers run in a Worker, in their own virtual environment."""

import ctypes
import itertools
import time

import numpy as np

# Values in a call, bytes in a value, and calls in a round.
WORKLOADS = {
    "64 MiB": (1, 64 << 20, 2),
    "256 x 64 KiB": (256, 64 << 10, 4),
    "1 KiB": (1, 1024, 200),
}


class Side:
    """Writes use new keys, since Ray and Mooncake cannot replace a value. Deleting is not timed."""

    def __init__(self):
        self.numbers, self.values, self.outs = itertools.count(), {}, {}
        for name, (count, nbytes, _) in WORKLOADS.items():
            source, out = (self.memory(count * nbytes).reshape(count, -1) for _ in range(2))
            source[...], out[...] = np.random.default_rng(0).random(source.shape, "f4"), 0
            self.values[name], self.outs[name] = self.tensors(source), self.tensors(out)

    def memory(self, nbytes):
        return np.empty(nbytes // 4, "f4")

    def tensors(self, rows):
        return list(rows)

    def into(self, handles, outs):
        for out, value in zip(outs, self.read(handles, outs), strict=True):
            np.copyto(out, value)
        return outs

    def run(self, workload, job):
        """Mean seconds for a call. Each read is the first of a value that was just written."""
        values, outs, calls = self.values[workload], self.outs[workload], WORKLOADS[workload][2]
        batches = [[f"key-{next(self.numbers)}" for _ in values] for _ in range(calls)]
        started = time.perf_counter()
        written = [self.write(keys, values) for keys in batches]
        if job != "write":
            outs[-1][-1] = -1
            started = time.perf_counter()
            for handles in written:
                got = (self.into if job == "read into out" else self.read)(handles, outs)
                for value in got if job == "read and sum" else ():
                    value.sum()
        seconds = time.perf_counter() - started
        got = self.read(written[-1], outs) if job == "write" else got
        if not all(map(np.array_equal, got, values)):
            raise RuntimeError(f"{type(self).__name__} gave other bytes.")
        del got
        while written:
            self.delete(written.pop())
        return seconds / calls

    def close(self):
        pass


class Tensorferry(Side):
    def __init__(self, address, framework):
        import tensorferry

        self.store, self.framework = tensorferry.Store(address), framework
        super().__init__()

    def tensors(self, rows):
        if self.framework == "numpy":
            return list(rows)
        import torch

        return list(map(torch.from_numpy, rows))

    def write(self, keys, values):
        if len(keys) == 1:
            self.store.set(keys[0], values[0])
        else:
            self.store.mset(keys, values)
        return keys

    def read(self, keys, outs):
        return [self.store.get(keys[0])] if len(keys) == 1 else self.store.mget(keys)

    def into(self, keys, outs):
        return self.store.mget(keys, out=outs)

    def delete(self, keys):
        self.store.delete(*keys)


class Ray(Side):
    def __init__(self):
        import ray

        ray.init(
            num_cpus=1,
            object_store_memory=1 << 30,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            logging_level="ERROR",
        )
        self.ray = ray
        super().__init__()

    def write(self, keys, values):
        return list(map(self.ray.put, values))

    def read(self, references, outs):
        return self.ray.get(references)

    def delete(self, references):
        references.clear()

    def close(self):
        self.ray.shutdown()


class Redis(Side):
    def __init__(self, path):
        import redis

        self.client = redis.Redis(unix_socket_path=path, single_connection_client=True)
        super().__init__()

    def write(self, keys, values):
        data = [value.data.cast("B") for value in values]
        if len(keys) == 1:
            self.client.set(keys[0], data[0])
        else:
            self.client.mset(dict(zip(keys, data, strict=True)))
        return keys

    def read(self, keys, outs):
        data = [self.client.get(keys[0])] if len(keys) == 1 else self.client.mget(keys)
        return [np.frombuffer(each, "f4") for each in data]

    def delete(self, keys):
        self.client.delete(*keys)


class Mooncake(Side):
    """A client of the local daemon, with its buffers in their shared memory."""

    def __init__(self, daemon):
        from mooncake.store import MooncakeDistributedStore

        self.store = MooncakeDistributedStore()
        if self.store.setup_dummy(64 << 20, 64 << 20, daemon):
            raise RuntimeError("Cannot reach Mooncake's daemon.")
        self.located = {}
        super().__init__()

    def memory(self, nbytes):
        address = self.store.alloc_from_mem_pool(nbytes)
        self.store.register_buffer(address, nbytes)
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), "f4")

    def tensors(self, rows):
        tensors = list(rows)
        self.located[id(tensors)] = [t.ctypes.data for t in tensors], [t.nbytes for t in tensors]
        return tensors

    def write(self, keys, values):
        addresses, sizes = self.located[id(values)]
        if len(keys) == 1:
            self.store.put_from(keys[0], addresses[0], sizes[0])
        else:
            self.store.batch_put_from(keys, addresses, sizes)
        return keys

    def read(self, keys, outs):
        addresses, sizes = self.located[id(outs)]
        if len(keys) == 1:
            read = [self.store.get_into(keys[0], addresses[0], sizes[0])]
        else:
            read = self.store.batch_get_into(keys, addresses, sizes)
        if read != sizes:
            raise RuntimeError(f"Mooncake's read failed: {read[:3]}.")
        return outs

    into = read

    def delete(self, keys):
        self.store.batch_remove(keys, True)
