"""A trainer of real gloo ranks, and an engine of TP 1 and 2. Run with a store's address."""

import datetime
import multiprocessing
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from tensorferry import Store, WeightSync

PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}


def make(seed):
    """Five rows, and two, leave some of three or four ranks with less, or with nothing."""
    torch.manual_seed(seed)
    net = torch.nn.Module()
    net.embed, net.head = torch.nn.Embedding(5, 6), torch.nn.Linear(6, 5, bias=False)
    net.up, net.down, net.gate = (
        torch.nn.Linear(6, 10),
        torch.nn.Linear(10, 6),
        torch.nn.Linear(6, 2),
    )
    net.head.weight = net.embed.weight
    net.register_buffer("scale", torch.rand(3))
    return net


def shardings(ranks):
    yield lambda net: fully_shard(net, mesh=init_device_mesh("cpu", (ranks,)))
    if ranks == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        yield lambda net: parallelize_module(net, mesh["tp"], PLAN)
        yield lambda net: fully_shard(parallelize_module(net, mesh["tp"], PLAN), mesh=mesh["dp"])
        yield lambda net: fully_shard(net, mesh=mesh)


def train(sync, rank, ranks):
    for number, shard in enumerate(shardings(ranks)):
        shard(net := make(version := 10 * ranks + number))
        sync.publish(version, net.state_dict(), rank, ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    with pytest.raises(ValueError, match=r"tensor 'sum': .* Partial"):
        sync.publish(99, {"sum": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, rank, ranks)
    uneven = DTensor.from_local(torch.ones(1), mesh, [Shard(0)], shape=(2 * ranks,), stride=(1,))
    with pytest.raises(ValueError, match=r"tensor 'w': .* shape \(2,\), but it holds \(1,\)"):
        sync.publish(99, {"w": uneven}, rank, ranks)
    tensors = make(version := 10 * ranks + 9).state_dict()
    lone = [_StridedShard(0, split_factor=2)]  # A rank holds two boxes.
    tensors["up.weight"] = distribute_tensor(tensors["up.weight"], mesh, lone, src_data_rank=None)
    sync.publish(version, tensors, rank, ranks)


def serve(sync, rank, ranks):
    net = parallelize_module(make(0), init_device_mesh("cpu", (ranks,)), PLAN)
    for version in sync.versions():
        with sync.open(version) as weights:
            weights.copy_to(net.state_dict())
        for name, expected in make(version).state_dict().items():
            found = net.state_dict()[name]
            assert torch.equal(
                found.full_tensor() if isinstance(found, DTensor) else found, expected
            )


def _rank(work, address, meeting, rank, ranks):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{meeting}", timeout, ranks, rank)
    with Store(address) as store:
        work(WeightSync(store, "policy", keep=99), rank, ranks)
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("fork")  # So that torch is imported once.
    for work, count in (train, 3), (train, 4), (serve, 1), (serve, 2):
        with tempfile.TemporaryDirectory() as folder:
            facts = work, sys.argv[1], f"{folder}/meeting"
            group = [
                context.Process(target=_rank, args=(*facts, n, count), daemon=True)
                for n in range(count)
            ]
            for process in group:
                process.start()
            for process in group:
                process.join(90)
                assert process.exitcode == 0
