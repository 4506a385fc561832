"""Builds vLLM's KV events for the blocks of the prefix cache."""

from collections.abc import Hashable
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import (
    maybe_convert_block_hash,
    resolve_block_hashes,
    to_event_extra_keys,
)


class VllmEventFormat:
    """They match vLLM's own events for `group`, but for their medium."""

    def __init__(self, pool: Any, group: int, block_size: int) -> None:
        self._pool, self._group, self.block_size = pool, group, block_size

    def hashes(self, request: Any, count: int) -> list[Hashable]:
        hashes = resolve_block_hashes(
            request.block_hashes, self._pool.hash_block_size, self.block_size
        )
        return [maybe_convert_block_hash(hashes[n]) for n in range(min(count, len(hashes)))]

    def stored(self, request: Any, hashes: list[Hashable], first: int) -> Any:
        pool, size, adapter = self._pool, self.block_size, request.lora_request
        ends, extra_keys, media = range((first + 1) * size, (len(hashes) + 1) * size, size), [], 0
        for end in ends:
            keys, media = pool.generate_event_extra_keys(request, end - size, end, media)
            extra_keys.append(keys)
        lookahead = [pool.get_lookahead_token_ids(request, end) for end in ends]
        return BlockStored(
            block_hashes=hashes[first:],
            parent_block_hash=hashes[first - 1] if first else None,
            token_ids=request.all_token_ids[first * size : ends[-1]],
            block_size=size,
            lora_id=adapter.adapter_id if adapter else None,
            medium=MEDIUM_CPU,
            lora_name=adapter.name if adapter else None,
            extra_keys=to_event_extra_keys(extra_keys),
            group_idx=self._group,
            lookahead_token_ids=lookahead if pool.num_hash_lookahead_tokens else None,
        )

    def removed(self, hashes: list[Hashable]) -> Any:
        return BlockRemoved(block_hashes=hashes, medium=MEDIUM_CPU, group_idx=self._group)
