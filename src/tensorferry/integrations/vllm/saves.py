"""Decides what the workers save to the prefix cache, and when.

Blocks that keep every token are saved as the prompt's chunks complete them, and once more when the
request ends. Windows and states are large, so they are saved only where another request is likely
to go on from: the prompt's end, the point where it leaves a shared prefix, and the reply's end.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorferry.integrations.vllm.engine import BlockIds, Engine
from tensorferry.integrations.vllm.metadata import NULL_BLOCK, Prefix, Tables
from tensorferry.integrations.vllm.prompts import BlockHashes
from tensorferry.kv.layout import keeps_every_token

_MAX_SAVES = 1024
_POOL_SHARE = 0.25  # Of vLLM's blocks, that unfinished saves may hold.


@dataclass
class Saved:
    """How far one request's saving has come, under one version of the weights."""

    request: Any
    hashes: BlockHashes
    version: str | None
    tokens: int = 0
    windows: set[int] = field(default_factory=set)  # The tokens before which they end.
    has_prompt: bool = False


OnStored = Callable[[Saved, int], None]  # Gets the token before which all blocks are stored.


class Saves:
    """`step` is the tokens for each hash."""

    def __init__(self, engine: Engine, step: int, on_stored: OnStored | None) -> None:
        self._engine, self._step, self._on_stored = engine, step, on_stored
        groups = engine.groups
        self._full = [number for number in groups if keeps_every_token(groups[number].layout)]
        self._windows = [number for number in groups if number not in self._full + engine.states]
        self._backlog: dict[str, int] = {}  # The blocks of each unfinished save, by its hold.
        self._final_states: list[tuple[Saved, int]] = []

    @property
    def has_work(self) -> bool:
        return bool(self._final_states)

    def unfinished_holds(self) -> list[str]:
        return list(self._backlog)

    def after_prompt_chunk(
        self, saved: Saved, computed: int, blocks: Callable[[], BlockIds]
    ) -> None:
        """After this step, the request has the blocks of its first `computed` tokens."""
        request, engine = saved.request, self._engine
        length = request.num_prompt_tokens
        saved.has_prompt = computed >= length
        self._save_blocks(saved, min(computed, length - engine.lookahead), blocks)
        for point in request.shared_prefix_boundary, engine.reusable(length):
            if self._aligned(point) <= min(computed, length - engine.lookahead):
                self._save_windows(saved, self._aligned(point), blocks)

    def save_states(self, saved: Saved, states: list[tuple[int, int, int]]) -> None:
        """Each is a group, a block, and the tokens that its state covers once this step has run."""
        by_stop: dict[int, Tables] = {}
        for group, block, stop in states:
            by_stop.setdefault(stop, {})[group] = [block]
        for stop, tables in by_stop.items():
            if stop == self._aligned(stop) <= saved.request.num_tokens - self._engine.lookahead:
                self._start(saved, tables, 0, stop)

    def finish(self, saved: Saved, block_ids: BlockIds) -> None:
        """Before vLLM frees the request's blocks."""
        request = saved.request
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        stop = min(computed, self._engine.reusable(request.num_tokens))
        self._save_blocks(saved, stop, lambda: block_ids)
        self._save_windows(saved, end := self._aligned(stop), lambda: block_ids)
        if self._engine.states and end > request.num_prompt_tokens:
            self._final_states.append((saved, end))

    def save_final_states(self) -> None:
        """vLLM says which block has a reply's last state only by caching it, as it frees them."""
        pool, groups = self._engine.pool, self._engine.states
        while self._final_states:
            saved, stop = self._final_states.pop()
            for block_hash in saved.request.block_hashes[stop // pool.hash_block_size - 1 :][:1]:
                blocks = zip(groups, pool.get_cached_block(block_hash, groups) or (), strict=False)
                self.save_states(saved, [(group, each.block_id, stop) for group, each in blocks])

    def forget_final_states(self) -> None:
        self._final_states.clear()

    def _aligned(self, tokens: int) -> int:
        return tokens - tokens % self._engine.alignment

    def _save_blocks(self, saved: Saved, stop: int, blocks: Callable[[], BlockIds]) -> None:
        stop -= stop % self._step
        if self._full and stop > saved.tokens:
            tables = self._tables(self._full, blocks(), stop)
            on_end = functools.partial(self._on_blocks_saved, saved, saved.tokens, stop)
            if self._start(saved, tables, saved.tokens, stop, on_end):
                saved.tokens = stop

    def _on_blocks_saved(self, saved: Saved, start: int, stop: int, succeeded: bool) -> None:
        if not succeeded:
            saved.tokens = min(saved.tokens, start)  # The request's next save fills the gap.
        elif self._on_stored:
            self._on_stored(saved, stop)

    def _save_windows(self, saved: Saved, stop: int, blocks: Callable[[], BlockIds]) -> None:
        if self._windows and stop and stop not in saved.windows:
            saved.windows.add(stop)
            tables = self._tables(self._windows, blocks(), stop)
            if NULL_BLOCK not in self._engine.moved(tables, 0, stop):
                self._start(saved, tables, 0, stop)

    def _tables(self, groups: list[int], block_ids: BlockIds, stop: int) -> Tables:
        return {n: self._engine.groups[n].table(block_ids[n], stop) for n in groups}

    def _start(
        self,
        saved: Saved,
        tables: Tables,
        start: int,
        stop: int,
        on_end: Callable[[bool], None] = lambda succeeded: None,
    ) -> bool:
        """False if it is dropped. One save alone never is, however long its prompt."""
        engine, backlog = self._engine, self._backlog
        if not (blocks := engine.moved(tables, start, stop)):
            return True
        room = engine.pool.num_gpu_blocks * _POOL_SHARE - sum(backlog.values())
        if backlog and (len(blocks) > room or len(backlog) >= _MAX_SAVES):
            engine.counters["dropped_saves"] += 1
            return False

        def end(succeeded: bool) -> None:
            del backlog[hold]
            on_end(succeeded)

        hold = engine.holds.take(blocks, end)
        backlog[hold] = len(blocks)
        engine.transfers.saves[hold] = Prefix(
            saved.version, saved.hashes.up_to(stop), tables, start
        )
        return True
