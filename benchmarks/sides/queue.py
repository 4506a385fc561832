"""Each sample queue behind the same calls."""

import itertools
import threading

import numpy as np

from benchmarks.sides import Side, check, native_copier, noise, timed

BATCH = 64
FIELDS = {"prompt": "int64", "response": "int64", "log_probs": "float32", "values": "float32"}
LARGE_BYTES = 64 << 20


class Client:
    """A producer calls `put`, and a consumer `take`. Each returns the seconds that it took."""

    def __init__(self):
        self.source = noise(LARGE_BYTES, seed=0)

    def draw(self, count, seed):
        """Batches of columns. A row's field is 8 to 24 KiB of `source`, other in every round."""
        random, shape = np.random.default_rng(seed), (count // BATCH, len(FIELDS), BATCH)
        starts = 64 * random.integers(0, (LARGE_BYTES - (24 << 10)) // 64, shape)
        spans = np.stack([starts, starts + 8 * random.integers(1 << 10, 3 << 10, shape)], -1)
        self.batches = [
            {
                field: [self.source[start:stop].view(dtype) for start, stop in column]
                for (field, dtype), column in zip(FIELDS.items(), batch, strict=True)
            }
            for batch in spans.tolist()
        ]

    def convert(self):
        self.ready = [{f: self.column(rows) for f, rows in b.items()} for b in self.batches]

    def put(self):
        return sum(timed(self.put_batch, batch)[0] for batch in self.ready)

    def take(self, compare):
        """With `compare`, views pay for being lazy."""

        def take_all():
            for expected in self.batches:
                self.last = self.take_batch()
                if compare:
                    self.compare(self.last, expected)

        return timed(take_all)[0]

    def verify(self):
        self.compare(self.last, self.batches[-1])

    def compare(self, batch, expected):
        for field, rows in expected.items():
            got = self.rows(batch[field])
            check(len(got) == BATCH and all(map(np.array_equal, got, rows)))

    def column(self, rows):
        return rows

    def rows(self, column):
        return column

    def tidy(self):
        self.ready = self.last = None


class Tensorferry(Client):
    """With no address, it has an embedded node."""

    def __init__(self, framework, address=None):
        from tensorferry import Queue, Store

        super().__init__()
        self.store = Store(address) if address else Store(capacity="2GiB")
        self.queue = Queue(self.store, "train", tasks=["update"])
        self.tensor = __import__("torch").from_numpy if framework == "torch" else np.asarray

    def address(self):
        return self.store.address

    def column(self, rows):
        return list(map(self.tensor, rows))

    def put_batch(self, batch):
        self.queue.put(batch)

    def take_batch(self):
        batch = self.queue.take("update", FIELDS, size=BATCH, timeout=0)
        batch.ack()
        return batch


class BareCopy(Client):
    """Producer and consumer in one: a native copy of each column into warm memory, then views."""

    def __init__(self, count):
        super().__init__()
        self.copy, self.waiting = native_copier(), []
        self.slots = itertools.cycle(
            np.ones((count // BATCH * len(FIELDS), BATCH * 24 << 10), "u1")
        )

    def put_batch(self, batch):
        stored = {}
        for field, rows in batch.items():
            ends = list(itertools.accumulate(map(len, rows)))
            slot = next(self.slots).view(FIELDS[field])
            self.copy(rows, [slot[: ends[-1]]])
            stored[field] = slot, ends
        self.waiting.append(stored)

    def take_batch(self):
        return {
            field: [slot[start:stop] for start, stop in itertools.pairwise([0, *ends])]
            for field, (slot, ends) in self.waiting.pop(0).items()
        }


def start_transfer_queue(backend, address=None):
    """Start a Ray and a TransferQueue, or else join those at `address`. Returns Ray's address."""
    import ray
    import transfer_queue
    from omegaconf import OmegaConf

    quiet = {"logging_level": "ERROR", "log_to_driver": False, "_node_ip_address": "127.0.0.1"}
    own = {"num_cpus": 4, "include_dashboard": False, "object_store_memory": 100 << 20}
    context = ray.init(address or "local", **quiet, **({} if address else own))
    conf = {"controller": {"polling_mode": True}, "backend": {"storage_backend": backend}}
    transfer_queue.init(OmegaConf.create(conf))
    return context.address_info["address"]


class TransferQueue(Client):
    def __init__(self, address=None):
        import torch
        import transfer_queue
        from tensordict import TensorDict

        super().__init__()
        self.ray_address = start_transfer_queue("SimpleStorage", address)
        self.torch, self.client, self.tensordict = torch, transfer_queue.get_client(), TensorDict

    def address(self):
        return self.ray_address

    def column(self, rows):
        tensors = list(map(self.torch.from_numpy, rows))
        return self.torch.nested.as_nested_tensor(tensors, layout=self.torch.jagged)

    def rows(self, column):
        return column.unbind()

    def put_batch(self, batch):
        self.client.put(self.tensordict(batch, batch_size=BATCH), partition_id="train")

    def take_batch(self):
        meta = self.client.get_meta(list(FIELDS), BATCH, "train", task_name="update")
        batch = self.client.get_data(meta)
        self.client.clear_samples(meta)
        return batch


class KeyValueCalls(Side):
    """TransferQueue's own calls on one large value, over a backend."""

    def __init__(self, backend):
        import torch
        import transfer_queue

        import tensorferry.integrations.transfer_queue  # noqa: F401

        start_transfer_queue(backend)
        self.tq, self.value = transfer_queue, torch.rand(LARGE_BYTES // 4)

    def put(self):
        self.tq.kv_put("key", "large", {"value": self.value})

    def get(self):
        self.got = self.tq.kv_batch_get("key", "large")["value"].values()
        return self.got

    def prepare(self, job):
        self.value += 1
        if job != "put":
            self.put()

    def run(self, job):
        calls = {"put": self.put, "get": self.get, "get and sum": lambda: self.get().sum()}
        return [timed(calls[job])[0]]

    def verify(self, job):
        check(self.value.equal(self.get() if job == "put" else self.got))

    def tidy(self, job):
        self.got = None
        self.tq.kv_clear("key", "large")


class Probe:
    """Another client, which puts, takes and acknowledges a row on the queue that is being saved."""

    def __init__(self, address):
        from tensorferry import Queue, Store

        self.queue = Queue(Store(address), "train")

    def begin(self):
        self.longest, self.stop = 0, threading.Event()
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def run(self):
        while not self.stop.wait(0.005):
            put, [row] = timed(self.queue.put, {"probe": [0]})
            take, batch = timed(self.queue.take, "update", ["probe"], size=1)
            self.longest = max(self.longest, put, take, timed(batch.ack)[0])
            check(batch.rows == [row])

    def end(self):
        self.stop.set()
        self.thread.join()
        return self.longest
