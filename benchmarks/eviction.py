"""Count the blocks that a real store finds, beside a simulation of LRU with the same room."""

import argparse
import contextlib
import itertools
import tempfile
from collections import OrderedDict
from typing import NamedTuple

from benchmarks import traffic
from tensorferry import KVLayout, PagedCache, PrefixCache, Store

CHUNK = 8  # Blocks of a prompt that are computed, and saved, at a time.
SYNTHETIC_PROMPTS = 8000


class Result(NamedTuple):
    hits: int
    lru_hits: int
    room: int  # In blocks.


def uses(prompts, decode):
    """Each prompt and whether it is new. With `decode`, its generation ends that many later."""
    for number, prompt in enumerate(prompts):
        yield prompt, True
        if decode and number >= decode:
            yield prompts[number - decode], False


def lru_hits(prompts, room, decode=0):
    """Tails go before their heads."""
    held, hits = OrderedDict(), 0
    for prompt, is_new in uses(prompts, decode):
        hits += is_new * sum(1 for _ in itertools.takewhile(held.__contains__, prompt))
        for block in reversed(prompt if is_new else list(filter(held.__contains__, prompt))):
            held[block] = None
            held.move_to_end(block)
        while len(held) > room:
            held.popitem(last=False)
    return hits


def prefix_caches(store, ranks, blocks):
    """A block is one token, so counts of tokens are counts of blocks."""
    layouts = (KVLayout(1, ranks, 1, 1, "float16", tp_size=ranks, tp_rank=r) for r in range(ranks))
    return [PrefixCache(store, PagedCache.allocate(each, blocks), model="m") for each in layouts]


def block_bytes(ranks):
    with Store(capacity="1MiB") as store:
        for cache in prefix_caches(store, ranks, 1):
            cache.save([0], [0])
        return store.stats()["used"]


def replay(prompts, room, *, ranks=1, decode=0, disk=False):
    """With `disk`, memory has an eighth of the room. LRU gets the most that the store ever held."""
    with contextlib.ExitStack() as stack:
        nbytes = room * block_bytes(ranks)
        if disk:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            store = Store(capacity=nbytes // 8, dir=folder, disk_capacity=nbytes)
        else:
            store = Store(capacity=nbytes)
        stack.enter_context(store)
        table = list(range(max(map(len, prompts))))
        caches, hits, most = prefix_caches(store, ranks, len(table)), 0, 0
        for prompt, is_new in uses(prompts, decode):
            found = min(cache.load(prompt, table) for cache in caches) if is_new else 0
            hits += found
            starts = range(found, len(prompt), CHUNK) if is_new else [len(prompt)]
            for start, cache in itertools.product(starts, caches):
                cache.save(prompt[: start + CHUNK], table, start=start)
            if disk:
                most = max(most, store.stats()["keys"] // ranks)
    room = most or room
    return Result(hits, lru_hits(prompts, room, decode), room)


def main():
    kinds = {kind.__name__: kind for kind in traffic.KINDS}
    parser = argparse.ArgumentParser("python -m benchmarks.eviction", description=__doc__)
    add = parser.add_argument
    add("traffic", nargs="+", help=f"a Mooncake trace's path, or one of {', '.join(kinds)}")
    add("--blocks", type=int, nargs="+", default=[500, 1500, 4000], help="the store's sizes")
    add("--ranks", type=int, default=1, help="the TP size")
    add("--decode", type=int, default=0, help="use each chain in a save, this many prompts later")
    add("--disk", action="store_true", help="keep most of the blocks in a disk tier")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Traffic | Room, blocks | LRU | Ours | Ratio |\n|---|--:|--:|--:|--:|")
    for name, room in itertools.product(options.traffic, options.blocks):
        kind = kinds.get(name)
        prompts = kind(SYNTHETIC_PROMPTS, options.seed) if kind else traffic.trace(name)
        hits, lru, room = replay(
            prompts, room, ranks=options.ranks, decode=options.decode, disk=options.disk
        )
        total, ratio = sum(map(len, prompts)), f"{hits / lru:.3f}" if lru else ""
        print(
            f"| {name} | {room:,} | {lru / total:.1%} | {hits / total:.1%} | {ratio} |", flush=True
        )


if __name__ == "__main__":
    main()
