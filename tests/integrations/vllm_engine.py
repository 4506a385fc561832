"""The connector's two sides, with real endpoints and a real store, driven as vLLM drives them.

vLLM itself is too large for the default tests. tests/engines has the same on the real one.
"""

import dataclasses
import pickle
from collections import Counter
from types import SimpleNamespace

from tensorferry import KVLayout, PagedCache
from tensorferry.integrations.vllm import engine, settings
from tensorferry.integrations.vllm.caches import Layer, LayerKind, RankCaches
from tensorferry.integrations.vllm.scheduler import Scheduler
from tensorferry.integrations.vllm.worker import Worker
from tests.support import eventually

LAYOUT = KVLayout(2, 2, 4, 4, "int32", value_dim=0, encoding="packed")
PROMPT = list(range(100, 118))
REMOTE_DECODE = {"do_remote_decode": True}


def request(name="r", tokens=PROMPT, params=None, **more):
    facts = {"lora_request": None, "cache_salt": None, "mm_features": [], "prompt_embeds": None}
    return SimpleNamespace(
        request_id=name,
        all_token_ids=tokens,
        num_tokens=len(tokens),
        num_prompt_tokens=len(tokens),
        num_computed_tokens=0,
        num_in_flight_tokens=0,
        shared_prefix_boundary=0,
        skip_reading_external_kv=False,
        kv_transfer_params=params,
        resumable=False,
        status=SimpleNamespace(name="FINISHED_LENGTH_CAPPED"),
        **facts | more,
    )


class Pool:
    """Counts the connector's references to each block."""

    blocks, num_gpu_blocks, hash_block_size = range(16), 16, 4

    def __init__(self):
        self.held = Counter()

    def touch(self, blocks):
        self.held.update(blocks)

    def free_blocks(self, blocks):
        self.held.subtract(blocks)
        assert min(self.held.values(), default=0) >= 0
        self.held = +self.held


def rank_caches(cache, block_size, needs_zeroing):
    one = dataclasses.replace(cache.layout, layers=1)
    kind, each = LayerKind(0, block_size, one, one, ""), [{"keys": keys} for keys in cache.keys]
    layers = {str(number): Layer(kind, tensors, tensors) for number, tensors in enumerate(each)}
    return RankCaches(layers, lambda stage: [stage], needs_zeroing)


class Engine:
    """A token's keys are its id, plus 1,000 times the head."""

    def __init__(
        self,
        tp=1,
        split=1,
        mark=lambda: None,
        place=None,
        window=None,
        needs_zeroing=False,
        **options,
    ):
        config, self.split, self.pool = settings.parse(options), split, Pool()
        layout = dataclasses.replace(LAYOUT, tp_size=tp, window=window, chunk=window and 4 * split)
        layouts = [dataclasses.replace(layout, tp_rank=rank) for rank in range(tp)]
        framework = "torch" if needs_zeroing else "numpy"
        self.caches = [PagedCache.allocate(each, 16, framework=framework) for each in layouts]
        if place:
            self.caches = [
                PagedCache(c.layout, [place(k.copy()) for k in c.keys]) for c in self.caches
            ]
        self.workers = [
            Worker(
                settings.for_rank(config, rank),
                "m",
                rank_caches(cache, 4 * split, needs_zeroing),
                rank,
                mark,
            )
            for rank, cache in enumerate(self.caches)
        ]
        shared = engine.Engine([worker.rank_info for worker in self.workers], self.pool, 0)
        self.scheduler = Scheduler(config, "m", shared, produces=True, consumes=True)
        self.table = [5, 1, 3, 7, 2, 4, 6][: -(-7 // split)]
        self.outcomes = {}  # Whether each rank's fetch or load has failed, by request.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for side in (self.scheduler, *self.workers):
            side.close()

    def cells(self, count):
        for rank, cache in enumerate(self.caches):
            for token in range(count):
                block, slot = divmod(token, 4 * self.split)
                for keys in cache.keys:
                    cells = keys[self.table[block] * self.split + slot // 4, slot % 4]
                    for head, cell in enumerate(cells):
                        yield token, 1000 * (head + rank * 2 // len(self.caches)), cell

    def holds(self, start, stop):
        return all(
            (cell == (PROMPT[token] + head if token >= start else 0)).all()
            for token, head, cell in self.cells(stop)
        )

    def start_step(self, scheduled=None):
        transfers = self.scheduler.step(scheduled or {}, lambda _: (self.table,), {})
        for worker in self.workers:
            worker.start_step(pickle.loads(pickle.dumps(transfers)))

    def end_step(self):
        for worker in self.workers:
            worker.end_step()
            received = worker.poll()
            for name in received.ended:
                self.outcomes.setdefault(name, []).append(name in received.failed)
            ended = worker.take_ended_holds()
            self.scheduler.engine.holds.report({hold: [ended[hold]] for hold in ended})

    def step(self, scheduled=None):
        self.start_step(scheduled)
        self.end_step()

    def step_until(self, condition):
        eventually(lambda: self.step() or condition(), 30)

    def settle(self):
        """Waits until no block is held."""
        self.step_until(lambda: not self.scheduler.has_work)
        assert not self.pool.held

    def received(self):
        """Waits for each rank to report request r, and says whether any has failed."""
        self.step_until(lambda: len(self.outcomes.get("r", ())) == len(self.workers))
        return "failed" if any(self.outcomes.pop("r")) else "done"

    def available(self, each, computed=0):
        eventually(lambda: self.scheduler.available(each, computed) is not None, 30)
        return self.scheduler.available(each, computed)

    def admit(self, each, computed=0):
        self.scheduler.add(each)
        count = self.available(each, computed)
        self.scheduler.allocated(each, lambda: (self.table,), count)
        return count

    def finish(self, each):
        return self.scheduler.finish(each, (self.table,))

    def compute(self, each):
        """Starts the step that computes a prompt."""
        self.admit(each, len(PROMPT) - 1)
        for token, head, cell in self.cells(len(PROMPT)):
            cell[:] = PROMPT[token] + head
        self.start_step({each.request_id: len(PROMPT)})

    def prefill(self, each):
        """Returns the parameters for decode, or else waits for the saves."""
        self.compute(each)
        self.end_step()
        if (params := self.finish(each)) is None:
            self.settle()
        return params

    def matches(self, **more):
        self.scheduler.add(each := request("probe", **more))
        count = self.available(each)
        self.finish(each)
        return count

    def counters(self):
        return self.workers[0].take_counters() | self.scheduler.take_counters()
