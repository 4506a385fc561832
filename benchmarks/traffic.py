"""Prompts for the eviction benchmark. Each is a list of blocks' hashes, and each kind is seeded."""

import heapq
import itertools
import json
import lzma
import random

TRACE_BLOCK_TOKENS = 512


def trace(path):
    """A Mooncake trace. Its last hash may be that of a partial block, which no cache stores."""
    with (lzma.open if str(path).endswith(".xz") else open)(path, "rt") as lines:
        requests = map(json.loads, lines)
        return [r["hash_ids"][: r["input_length"] // TRACE_BLOCK_TOKENS] for r in requests]


def document(number):
    """From 4 to 28 blocks, and 16 on average."""
    return [number * 32 + place for place in range(4 + number * 7919 % 25)]


def recency(count, seed):
    """A prompt's chance of coming again depends only on how many others have come since."""
    chance, stack, prompts = random.Random(seed), [], []
    for new in range(count):
        depth = int(chance.expovariate(1 / 150))
        is_new = depth >= len(stack) or chance.random() < 0.3
        stack.append(new if is_new else stack.pop(-1 - depth))
        prompts.append(document(stack[-1]))
    return prompts


def zipf(count, seed, documents=5000):
    weights = [rank**-0.9 for rank in range(1, documents + 1)]
    return list(map(document, random.Random(seed).choices(range(documents), weights, k=count)))


def shifting(count, seed):
    """A working set of 200 documents, which is replaced every 1,000 prompts."""
    chance = random.Random(seed)
    return [document(n // 1000 * 200 + chance.randrange(200)) for n in range(count)]


def scans(count, seed):
    """Popular documents, and in every 1,000 prompts a run of 300 that never come again."""
    popular = zipf(count, seed, 1000)
    return [document(1000 + n) if n % 1000 >= 700 else popular[n] for n in range(count)]


def loop(count, seed):
    return [document(seed + n % 300) for n in range(count)]


def twice(count, seed):
    """Each prompt comes once more, after a while, so earlier reuse predicts that none follows."""
    chance = random.Random(seed)
    starts = range(count // 2)
    times = [(n + wait, n) for n in starts for wait in (0, chance.expovariate(1 / 100))]
    return [document(n) for _, n in sorted(times)]


def chats(count, seed, stays=lambda turn: 0.3 if turn == 1 else 0.7, systems=1):
    """Conversations that grow by turns. `stays` is the chance that a user takes another turn."""
    chance, hashes = random.Random(seed), itertools.count()
    openings = [list(itertools.islice(hashes, 1 if systems == 1 else 8)) for _ in range(systems)]
    weights = [1 / rank for rank in range(1, systems + 1)]
    waiting, prompts = [], []
    for now in range(count):
        if waiting and waiting[0][0] <= now:
            _, turn, prompt = heapq.heappop(waiting)
        else:
            turn, [prompt] = 1, chance.choices(openings, weights)
        added = chance.randint(4, 20) if turn == 1 else chance.randint(1, 3)
        prompts.append(prompt := [*prompt, *itertools.islice(hashes, added)])
        if chance.random() < stays(turn):
            heapq.heappush(waiting, (now + chance.lognormvariate(5.3, 0.8), turn + 1, prompt))
    return prompts


def short_chats(count, seed):
    """Every user leaves after the third turn."""
    return chats(count, seed, lambda turn: turn < 3)


def system_prompts(count, seed):
    return chats(count, seed, lambda _: 0.4, systems=200)


def changing(count, seed):
    """Traffic that rewards counting reuse, and then traffic that punishes it, twice over."""
    phases = enumerate([zipf, twice, chats, shifting])
    return [[4 * h + n for h in prompt] for n, kind in phases for prompt in kind(count // 4, seed)]


KINDS = recency, zipf, shifting, scans, loop, twice, chats, short_chats, system_prompts, changing
