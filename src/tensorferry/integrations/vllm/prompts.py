"""Hashes of everything in a request that determines its keys and values.

vLLM's own hashes will not do: they depend on PYTHONHASHSEED, and need not resist collisions.
"""

import threading
from typing import Any

from tensorferry.kv.prefix_keys import digest
from tensorferry.tensors.bits import to_bits


class BlockHashes:
    """One for each `size` tokens, made as they are asked for. They are not chained. Thread-safe.

    A drafter's entry for a token depends on the `lookahead` tokens after it, so those count too.
    """

    def __init__(self, request: Any, size: int, lookahead: int) -> None:
        self._request, self._size, self._lookahead = request, size, lookahead
        self._hashes: list[bytes] = []
        self._lock = threading.Lock()

    def up_to(self, stop: int) -> list[bytes]:
        """Of the whole blocks before token `stop`. The request must have their lookahead."""
        count = stop // self._size
        with self._lock:
            if count > len(self._hashes):
                self._hashes += _hashes(
                    self._request, range(len(self._hashes), count), self._size, self._lookahead
                )
            return self._hashes[:count]


def prompt_digest(request: Any) -> bytes:
    return _hashes(request, range(1), request.num_prompt_tokens, 0)[0]


def _hashes(request: Any, blocks: range, size: int, lookahead: int) -> list[bytes]:
    tokens = request.all_token_ids
    parts = {number: slice(number * size, (number + 1) * size + lookahead) for number in blocks}
    facts: dict[int, list[object]] = {number: [tokens[part]] for number, part in parts.items()}
    if 0 in facts:
        adapter = request.lora_request
        facts[0] += request.cache_salt, adapter and (adapter.lora_name, adapter.lora_path)
    for media in request.mm_features or ():
        place = media.mm_position
        if (number := max(0, place.offset - lookahead) // size) in facts:
            facts[number].append((media.identifier, place.offset, place.length))
    if request.prompt_embeds is not None:
        rows = to_bits(request.prompt_embeds.cpu()).array
        for number, part in parts.items():
            facts[number].append(rows[part].tobytes())
    return list(map(digest, facts.values()))


def shorten(request: Any, length: int, hash_block_size: int, lookahead: int) -> bool:
    """Make a new request compute just its first tokens. False if its prompt cannot be cut there."""
    places = [media.mm_position for media in request.mm_features or ()]
    is_mixed = request.prompt_embeds is not None and request.prompt_token_ids is not None
    if is_mixed or any(place.offset + place.length > length for place in places):
        return False
    if request.prompt_token_ids is None:
        request.prompt_embeds = request.prompt_embeds[:length]
    else:
        request.prompt_token_ids = request.prompt_token_ids[:length]
    del request._all_token_ids[length:]
    request.num_prompt_tokens, request.max_tokens = length, 1
    request.truncate_block_hashes(hash_block_size, lookahead)
    return True
