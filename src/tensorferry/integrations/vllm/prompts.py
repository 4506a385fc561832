"""Digests of all that decides a request's keys and values."""

from typing import Any

from tensorferry.kv.prefix_keys import digest
from tensorferry.tensors.bits import to_bits


def block_hashes(request: Any, size: int) -> list[bytes]:
    """One for each block of the prompt, the last even if it is partial. They are not chained.

    vLLM's own hashes will not do: they depend on PYTHONHASHSEED, and need not resist collisions.
    """
    tokens = request.all_token_ids[: request.num_prompt_tokens]
    facts: list[list[object]] = [[tokens[i : i + size]] for i in range(0, len(tokens), size)]
    adapter = request.lora_request
    facts[0] += request.cache_salt, adapter and (adapter.lora_name, adapter.lora_path)
    for media in request.mm_features or ():
        place = media.mm_position
        facts[place.offset // size].append((media.identifier, place.offset, place.length))
    if request.prompt_embeds is not None:
        rows = to_bits(request.prompt_embeds.cpu()).array
        for number, block in enumerate(facts):
            block.append(rows[number * size : (number + 1) * size].tobytes())
    return [digest(block) for block in facts]
