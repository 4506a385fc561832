"""PrefixCache beside the bare copy, and vLLM's time to first token with and without it."""

import time

from huggingface_hub import snapshot_download

from benchmarks.timing import interleave, medians
from tensorferry import PrefixCache, Store
from tensorferry.cli.trial import WORKLOADS, BareCopy, _pool
from tests.engines.servers import connector, vllm


def timed(call, *arguments, **options):
    started = time.monotonic()
    result = call(*arguments, **options)
    return time.monotonic() - started, result


def copies():
    work = WORKLOADS["KV"]
    source, destination = (_pool(work.layout, work.pool, shared=True) for _ in range(2))
    tokens, seeds = list(range(work.tokens)), iter(range(1000))
    with Store(capacity="1GiB") as store:
        saver, loader = (PrefixCache(store, each, model="m") for each in (source, destination))
        tables = []

        def save():
            saver.clear()
            tables[:] = work.tables(next(seeds))
            seconds, count = timed(saver.save, tokens, tables[0])
            assert count == work.tokens
            return seconds

        def load():
            seconds, count = timed(loader.load, tokens, tables[1])
            assert count == work.tokens
            pairs = zip(
                source.keys + source.values, destination.keys + destination.values, strict=True
            )
            assert all(a[tables[0]].tobytes() == b[tables[1]].tobytes() for a, b in pairs)
            return seconds

        found = medians(interleave({"bare": BareCopy(work).run, "save": save, "load": load}, 15))
    for name, seconds in found.items():
        share = found["bare"] / seconds
        print(f"{name}: {work.nbytes / seconds / 1e9:.1f} GB/s, {share:.0%} of the bare copy")


def first_token():
    patterns = ["*.json", "*.safetensors", "*.txt"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    tokens = [100 + 37 * number % 40_000 for number in range(1900)]
    with (
        Store(capacity="1GiB") as store,
        vllm(model, *connector(store=store.address), OMP_NUM_THREADS="2") as cached,
        vllm(model, OMP_NUM_THREADS="2") as plain,
    ):
        texts = set()

        def run(server):
            server.forget()
            seconds, text = timed(server.text, tokens, max_tokens=1)
            texts.add(text)
            return seconds

        cached.ready(), plain.ready()
        found = medians(interleave({"plain": lambda: run(plain), "cached": lambda: run(cached)}, 5))
        assert len(texts) == 1
        loaded = cached.figure("loaded_tokens")
    print(f"First token, recomputed: {found['plain']:.2f} s; stored: {found['cached']:.3f} s")
    print(f"{found['plain'] / found['cached']:.1f}x, with {loaded:.0f} tokens loaded in all")


if __name__ == "__main__":
    copies()
    first_token()
