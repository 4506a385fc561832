"""Every way of learning that a receive has succeeded first copies it from the host mirror."""

import asyncio
import dataclasses

import pytest
import torch

from tensorferry import KVEndpoint, KVLayout, PagedCache
from tests.cuda.test_frameworks import OnNpu
from tests.support import eventually

LAYOUT = KVLayout(layers=2, kv_heads=2, head_dim=8, block_size=4, dtype="float16")


@pytest.fixture
def hand_over(closing):
    """Six tokens, from blocks 0 and 1 to the same. Returns once they have reached the mirror."""

    def start(layout=LAYOUT):
        pools = torch.ones(2, 2, 3, 4, 2, 8).half(), torch.zeros(2, 2, 3, 4, 2, 8).half()
        prefill, decode = (
            closing(KVEndpoint(PagedCache(layout, *pool.as_subclass(OnNpu)), transport="tcp"))
            for pool in pools
        )
        incoming = decode.expect("r", [0, 1], 6)
        prefill.connect([decode.address]).write_cache("r", [0, 1], 6).result(30)
        eventually(incoming._job.future.done)
        assert not pools[1].any()
        return incoming, pools[1].view(2, 2, 12, 2, 8)

    return start


async def awaited(incoming):
    await incoming


_WAYS = {
    "wait": lambda incoming: incoming.wait(),
    "done": lambda incoming: incoming.done(),
    "await": lambda incoming: asyncio.run(awaited(incoming)),
    "a cancel that comes too late": lambda incoming: incoming.cancel(),
    "wait_layer": lambda incoming: [incoming.wait_layer(layer) for layer in range(2)],
}


@pytest.mark.parametrize("way", _WAYS.values(), ids=_WAYS)
def test_received_tokens_reach_the_device_once(hand_over, way):
    incoming, tokens = hand_over()
    way(incoming)
    assert tokens[:, :, :6].all()
    assert not tokens[:, :, 6:].any()
    tokens.zero_()  # The blocks go to another request.
    way(incoming)
    assert not tokens.any()


def test_encoded_blocks_cross_whole(hand_over):
    incoming, tokens = hand_over(dataclasses.replace(LAYOUT, encoding="kernel-a"))
    incoming.wait()
    assert tokens[:, :, :8].all()
    assert not tokens[:, :, 8:].any()
