"""The contenders of benchmarks/queue.py. Each lives in a process of its own."""

import time

import numpy as np
import torch

import tensorferry

ROWS, SIZE = 1024, 64
FIELDS = {"prompt": "int64", "response": "int64", "log_probs": "float32", "values": "float32"}
LARGE_BYTES = 64 << 20


def samples(seed):
    """Batches of columns. Each field of a row has 8 to 24 KiB, and every round has new lengths."""
    chance = np.random.default_rng(seed)

    def row(dtype):
        count = chance.integers(8 << 10, 24 << 10) // np.dtype(dtype).itemsize
        return chance.integers(0, 50_000, count).astype(dtype)

    return [
        {field: [row(dtype) for _ in range(SIZE)] for field, dtype in FIELDS.items()}
        for _ in range(ROWS // SIZE)
    ]


class Side:
    """A producer calls `put`, and a consumer `take`. Each returns the seconds that it took."""

    def put(self, seed):
        batches = [{f: self.column(rows) for f, rows in b.items()} for b in samples(seed)]
        started = time.perf_counter()
        for batch in batches:
            self.put_batch(batch)
        return time.perf_counter() - started

    def take(self, seed):
        """Also the seconds for comparing every byte, in which views pay for being lazy."""
        seconds = reading = 0
        for expected in samples(seed):
            started = time.perf_counter()
            batch, free = self.take_batch()
            free()
            taken = time.perf_counter()
            for field, rows in expected.items():
                got = batch[field].unbind() if torch.is_tensor(batch[field]) else batch[field]
                assert len(got) == SIZE
                assert all(map(np.array_equal, got, rows))
            seconds, reading = seconds + taken - started, reading + time.perf_counter() - taken
        return seconds, reading

    def close(self):
        pass


class Tensorferry(Side):
    def __init__(self, address, framework):
        self.queue = tensorferry.Queue(tensorferry.Store(address), framework, tasks=["update"])
        self.convert = torch.from_numpy if framework == "torch" else np.asarray

    def column(self, rows):
        return list(map(self.convert, rows))

    def put_batch(self, batch):
        self.queue.put(batch)

    def take_batch(self):
        batch = self.queue.take("update", FIELDS, size=SIZE, timeout=0)
        return batch, batch.ack


class TransferQueue(Side):
    """It starts a Ray and a TransferQueue, or else joins those at `address`."""

    def __init__(self, backend, address=None):
        import ray
        import transfer_queue as tq
        from omegaconf import OmegaConf
        from tensordict import TensorDict

        import tensorferry.integrations.transfer_queue  # noqa: F401

        quiet = {"logging_level": "ERROR", "log_to_driver": False, "_node_ip_address": "127.0.0.1"}
        own = {"num_cpus": 4, "include_dashboard": False, "object_store_memory": 100 << 20}
        self.ray = ray.init(address or "local", **quiet, **({} if address else own))
        conf = {"controller": {"polling_mode": True}, "backend": {"storage_backend": backend}}
        tq.init(OmegaConf.create(conf))
        self.tq, self.client, self.tensordict = tq, tq.get_client(), TensorDict
        self.large = torch.rand(LARGE_BYTES // 4)

    def address(self):
        return self.ray.address_info["address"]

    def column(self, rows):
        return torch.nested.as_nested_tensor(list(map(torch.from_numpy, rows)), layout=torch.jagged)

    def put_batch(self, batch):
        self.client.put(self.tensordict(batch, batch_size=SIZE), partition_id="train")

    def take_batch(self):
        meta = self.client.get_meta(list(FIELDS), SIZE, "train", task_name="update")
        return self.client.get_data(meta), lambda: self.client.clear_samples(meta)

    def kv(self, job):
        marks = [time.perf_counter()]
        self.tq.kv_put("key", "large", {"value": self.large})
        marks.append(time.perf_counter())
        value = self.tq.kv_batch_get("key", "large")["value"].values()
        marks.append(time.perf_counter())
        value.sum()
        marks.append(time.perf_counter())
        assert torch.equal(value, self.large)
        self.tq.kv_clear("key", "large")
        start, end = {"put": (0, 1), "get": (1, 2), "get and sum": (1, 3)}[job]
        return marks[end] - marks[start]

    def close(self):
        import ray

        ray.shutdown()
