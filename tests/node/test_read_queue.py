"""Reads whose answers are large wait their turn, however many one connection has under way."""

import asyncio

import psutil
import pytest

from tensorferry import Store
from tests.store.clients import MIB, is_patterned, patterned


@pytest.fixture
def pinned_full(serve, closing, tmp_path, transport):
    """A node whose memory is all pinned, and a client. Keys 0 to 7 have 16 MiB on disk."""
    node = serve("--dir", tmp_path, capacity="20MiB")
    local = closing(Store(node.address))
    for n in range(9):
        local.set(str(n), patterned(n, 16 * MIB))
    held = local.get("8")
    yield node, closing(Store(node.address, transport=transport))
    del held


def test_reads_from_disk_that_find_no_memory_take_turns(pinned_full):
    node, store = pinned_full
    process, sizes = psutil.Process(node.pid), []

    async def read(n):
        assert is_patterned(await store.aio.get(str(n)), n)
        sizes.append(process.memory_info().rss)

    async def main():
        cancelled = [asyncio.create_task(store.aio.get(str(n))) for n in range(3)]
        reads = asyncio.gather(*map(read, range(8)))
        await asyncio.sleep(0.02)
        for task in cancelled:
            task.cancel()
        await asyncio.wait_for(reads, 60)

    before = process.memory_info().rss
    asyncio.run(main())
    assert max(sizes) - before < 100 * MIB


@pytest.mark.parametrize("transport", ["shm"])
def test_many_long_listings_at_once_all_arrive(store):
    keys = [f"{n:04}" * 1000 for n in range(3000)]
    store.mset(keys, [0] * len(keys))

    async def main():
        listings = asyncio.gather(*(store.aio.keys() for _ in range(8)))
        return await asyncio.wait_for(listings, 60)

    assert asyncio.run(main()) == [keys] * 8
