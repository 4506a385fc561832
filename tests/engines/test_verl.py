"""The checkpoint engine, driven as verl's manager drives one."""

import asyncio

import pytest
import torch

from tensorferry import Store, WeightSync

pytestmark = pytest.mark.engines


def tensors(seed):
    torch.manual_seed(seed)
    shapes = {"z.embed": (50, 8), "layers.10.w": (8, 8), "layers.2.w": (8, 8), "a.norm": (8,)}
    return {name: torch.rand(shape).bfloat16() for name, shape in shapes.items()}


def gathered(seed, ends):
    """As a trainer's generator, which frees or reuses each tensor."""
    for name, tensor in tensors(seed).items():
        yield name, tensor
        tensor.zero_()
    ends.append(seed)


async def received(stream):
    return [(name, tensor.tolist()) async for name, tensor in stream]


def test_every_rollout_gets_each_steps_weights_in_order(closing):
    from verl.checkpoint_engine.base import CheckpointEngineRegistry, CheckpointEngineWithCache
    from verl.utils.import_utils import import_external_libs

    import_external_libs("tensorferry.integrations.verl")
    store, ends = closing(Store(capacity="16MiB")), []
    options = {"bucket_size": 1 << 20, "store": store.address, "timeout": 60}
    trainers = [
        CheckpointEngineRegistry.new("tensorferry", is_master=n == 0, **options) for n in range(3)
    ]
    rollouts = [CheckpointEngineRegistry.new("tensorferry", **options) for _ in range(2)]
    assert isinstance(rollouts[0], CheckpointEngineWithCache)

    async def update(seed, step):
        metadata = [engine.prepare() for engine in (*trainers, *rollouts)]
        topology = CheckpointEngineRegistry.get("tensorferry").build_topology(3, 2, metadata)
        for engines, arguments in zip((trainers, rollouts), topology, strict=True):
            for rank, engine in enumerate(engines):
                engine.init_process_group(**{name: each[rank] for name, each in arguments.items()})
        streams = [engine.receive_weights(global_steps=step) for engine in rollouts]
        waiting = asyncio.gather(*map(received, streams))
        for engine in trainers:
            await engine.send_weights(gathered(seed, ends), global_steps=step)
        results = await waiting
        for engine in *trainers, *rollouts:
            engine.finalize()
        return [*results, await received(rollouts[0].get_weights())]

    sync = WeightSync(store, "verl")
    sync.publish(7, {"of a run that died": torch.ones(1)}, 2, 3)
    for seed, (step, version) in enumerate([(7, 7), (20, 20), (None, 21), (5, 22)]):
        expected = [(name, tensor.tolist()) for name, tensor in tensors(seed).items()]
        assert asyncio.run(update(seed, step)) == [expected] * 3
        assert (sync.versions(), ends.count(seed)) == ([version], 3)
