"""What the parts of the connector's scheduler side share."""

import math
from collections import Counter
from typing import Any

from tensorferry.integrations.vllm.holds import Holds
from tensorferry.integrations.vllm.metadata import Group, RankInfo, StepTransfers, Tables
from tensorferry.kv.layout import StateLayout

BlockIds = tuple[list[int], ...]  # A request's table in each of vLLM's groups.


class Engine:
    """`pool` is vLLM's BlockPool. A drafter's entries depend on the next `lookahead` tokens."""

    def __init__(self, ranks: list[RankInfo], pool: Any, lookahead: int) -> None:
        self.ranks, self.pool, self.lookahead = ranks, pool, lookahead
        self.groups: dict[int, Group] = ranks[0].groups
        self.states = [n for n, g in self.groups.items() if isinstance(g.layout, StateLayout)]
        self.alignment = math.lcm(*(group.block_size for group in self.groups.values()))
        self.holds = Holds(pool, len(ranks))
        self.transfers = StepTransfers()  # Those of the next step.
        self.counters: Counter[str] = Counter()

    def reusable(self, num_tokens: int) -> int:
        """How many of these tokens need no computing, given their blocks. The last gives logits."""
        return max(0, num_tokens - max(1, self.lookahead))

    def tables(self, block_ids: BlockIds, stop: int) -> Tables:
        return {n: group.table(block_ids[n], stop) for n, group in self.groups.items()}

    def moved(self, tables: Tables, start: int, stop: int) -> list[int]:
        return [
            block for n, ids in tables.items() for block in self.groups[n].moved(ids, start, stop)
        ]
