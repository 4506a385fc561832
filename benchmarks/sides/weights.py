"""The ranks of a trainer and of an engine, which pass Qwen3-0.6B's tensors in several ways."""

import functools
import pathlib
import re
import time
import tracemalloc

import numpy as np

from benchmarks.sides import check, digest, native_copier, noise

TRAINERS, ENGINES = [0, 1], [2, 3]
_LAYER = {
    "self_attn.q_proj": (2048, 1024),
    "self_attn.k_proj": (1024, 1024),
    "self_attn.v_proj": (1024, 1024),
    "self_attn.o_proj": (1024, 2048),
    "self_attn.q_norm": (128,),
    "self_attn.k_norm": (128,),
    "mlp.gate_proj": (3072, 1024),
    "mlp.up_proj": (3072, 1024),
    "mlp.down_proj": (1024, 3072),
    "input_layernorm": (1024,),
    "post_attention_layernorm": (1024,),
}
SHAPES = {"model.embed_tokens.weight": (151_936, 1024), "model.norm.weight": (1024,)} | {
    f"model.layers.{n}.{name}.weight": shape for n in range(28) for name, shape in _LAYER.items()
}
NBYTES = 2 * sum(map(int, map(np.prod, SHAPES.values())))


def whole(name):
    """Its bits."""
    shape = SHAPES[name]
    return noise(2 * int(np.prod(shape)), list(name.encode())).view("i2").reshape(shape)


def engine_axis(name):
    """Along which TP splits it."""
    return None if len(SHAPES[name]) == 1 else int("o_proj" in name or "down_proj" in name)


def half(array, axis, rank):
    return array if axis is None else np.split(array, 2, axis)[rank]


def _memory(field):
    return (
        int(re.search(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
    )


class Rank:
    """Trainers hold FSDP2's shards, and engines TP's. Each method gives when it began and ended."""

    def __init__(self, rank, folder, address):
        import torch
        import torch.distributed as dist
        from torch.distributed import checkpoint
        from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

        from tensorferry import Store, WeightSync

        self.torch, self.dist, self.rank = torch, dist, rank
        self.checkpoint, self.path = checkpoint, f"{folder}/checkpoint"
        dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=4, rank=rank)
        groups = [dist.new_group(ranks) for ranks in (TRAINERS, ENGINES, [0, *ENGINES])]
        self.group, self.receivers = groups[rank in ENGINES], groups[2]
        mesh, self.tensors, self.arrays = DeviceMesh.from_group(self.group, "cpu"), {}, {}
        for name, shape in SHAPES.items():
            axis = engine_axis(name) if rank in ENGINES else 0
            self.arrays[name] = half(whole(name), axis, rank % 2).copy()
            local = torch.from_numpy(self.arrays[name]).view(torch.bfloat16)
            placement, strides = Replicate() if axis is None else Shard(axis), (*shape[1:], 1)
            self.tensors[name] = DTensor.from_local(
                local, mesh, [placement], shape=shape, stride=strides
            )
        self.expected = digest(self.arrays.values())
        self.sync, self.version = WeightSync(Store(address), "bench", keep=1), 0
        self.copier, self.buffer = (
            native_copier(),
            noise(sum(a.nbytes for a in self.arrays.values())),
        )
        self.publish_bare()
        self.received = torch.zeros(max(map(np.prod, SHAPES.values())), dtype=torch.bfloat16)

    def timed(self, method):
        started = time.monotonic()
        getattr(self, method)()
        return started, time.monotonic()

    def wipe(self):
        for array in self.arrays.values():
            array.fill(0)

    def verify(self):
        check(digest(self.arrays.values()) == self.expected)

    def extra_memory(self, method):
        """How far the call raises the process's peak, less the store's pages that it maps.

        Small allocations reuse pages and so raise nothing. It is at least what Python traces.
        """
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = _memory("VmRSS") - _memory("RssShmem")
        tracemalloc.start()
        getattr(self, method)()
        _, traced = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return max(traced, _memory("VmHWM") - _memory("RssShmem") - before)

    def publish_tensorferry(self):
        self.version += 1
        self.sync.publish(self.version, self.tensors, self.rank, 2)

    def load_tensorferry(self):
        with self.sync.open() as weights:
            weights.copy_to(self.tensors)

    def publish_bare(self):
        self.copier(list(self.arrays.values()), [self.buffer])

    def load_bare(self):
        self.copier([self.buffer], list(self.arrays.values()))

    def publish_checkpoint(self):
        self.checkpoint.save(self.tensors, checkpoint_id=self.path, process_group=self.group)

    def load_checkpoint(self):
        self.checkpoint.load(self.tensors, checkpoint_id=self.path, process_group=self.group)

    def start_ray(self, address):
        import ray

        options = {"_node_ip_address": "127.0.0.1", "logging_level": "ERROR"}
        if not address:
            options |= {
                "num_cpus": 1,
                "object_store_memory": 2.3 * NBYTES,
                "include_dashboard": False,
            }
        self.ray = ray
        context = ray.init(address or "local", namespace="bench", **options)

        @ray.remote(num_cpus=0)
        class References:
            """Each trainer rank's latest. They are in lists, or Ray would fetch their values."""

            def __init__(self):
                self.by_rank = {}

            def set(self, rank, references):
                self.by_rank[rank] = references

            def all(self):
                return [self.by_rank[rank][0] for rank in (0, 1)]

        self.references = References.options(name="references", get_if_exists=True).remote()
        ray.get(self.references.set.remote(self.rank, []))
        return context.address_info["gcs_address"]

    def publish_ray(self):
        self.ray.get(self.references.set.remote(self.rank, [self.ray.put(self.arrays)]))

    def free_ray(self):
        self.ray.get(self.references.set.remote(self.rank, []))

    def load_ray(self):
        shards = self.ray.get(self.ray.get(self.references.all.remote()))
        for name, out in self.arrays.items():
            if (axis := engine_axis(name)) == 0:
                out[...] = shards[self.rank % 2][name]
            else:
                for rows, shard in zip(np.split(out, 2), shards, strict=True):
                    rows[...] = half(shard[name], axis, self.rank % 2)

    def broadcast(self):
        for name, tensor in self.tensors.items():
            if self.rank in TRAINERS:
                full = tensor.full_tensor()
            else:
                full = self.received[: tensor.numel()].view(tensor.shape)
            if self.rank != 1:
                self.dist.broadcast(full, 0, self.receivers)
            if self.rank in ENGINES:
                self.arrays[name][...] = half(
                    full.view(self.torch.int16).numpy(), engine_axis(name), self.rank % 2
                )


class Host:
    """A trainer's host, or that of an engine of TP 2."""

    def __init__(self, address):
        from tensorferry import Store, WeightSync

        self.sync = WeightSync(Store(address), "bench")

    @functools.cached_property
    def tensors(self):
        return {name: whole(name) for name in SHAPES}

    def publish(self, version):
        self.sync.delete()
        for rank in 0, 1:
            self.sync.publish(
                version, {n: _shard(a, 0, rank) for n, a in self.tensors.items()}, rank, 2
            )
        return digest(self.tensors.values())

    def fetch(self):
        """The destinations are never written, so they take no memory."""
        blank = {name: np.empty(shape, "i2") for name, shape in SHAPES.items()}
        started, self.weights = time.monotonic(), self.sync.open()
        self.weights.fetch({name: _halves(name, array) for name, array in blank.items()})
        return started, time.monotonic()

    def digest(self):
        def load(name):
            self.weights.copy_to({name: _halves(name, array := np.empty(SHAPES[name], "i2"))})
            return array

        with self.weights:
            return digest(map(load, SHAPES))


def _shard(array, axis, rank):
    from tensorferry import Shard

    offset = [rank * length // 2 * (n == axis) for n, length in enumerate(array.shape)]
    return Shard(half(array, axis, rank), array.shape, offset)


def _halves(name, array):
    axis = engine_axis(name)
    return [_shard(array, axis, rank) for rank in range(1 if axis is None else 2)]
