"""The keys of cached blocks. docs/formats.md is the spec, since a disk tier keeps them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tensorferry.kv.heads import entries_of
from tensorferry.kv.layout import Layout, StateLayout, keeps_every_token, value_dim
from tensorferry.kv.selection import MAX_BLOCKS, integers

Hashes = Sequence[bytes | str | int]


def digest(*facts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(facts)).digest()


def family(model: str, version: str | None, layout: Layout, group: str, step: int) -> str:
    """What the keys of all ranks start with. Prefixes are named every `step` tokens."""
    facts: list[object] = [model, version]
    if isinstance(layout, StateLayout):
        tensors = [(n, t.shape, t.dtype, t.axis, t.segments) for n, t in layout.tensors.items()]
        facts += layout.layers, tensors, group, step
    else:
        shape = layout.layers, layout.kv_heads, layout.head_dim, value_dim(layout)
        facts += (*shape, layout.block_size), layout.dtype, layout.encoding
        if group or not keeps_every_token(layout):
            facts += layout.window, layout.chunk, group, step
    return f"prefix/1/{digest(*facts)[:16].hex()}/"


def share(layout: Layout) -> str:
    """A rank goes by its heads, so ranks that hold the same ones share their blocks."""
    held = [elements for entry in entries_of(layout).values() for _, elements in entry.segments]
    if not isinstance(layout, StateLayout):
        del held[1:]  # Keys, values and scales have the same heads.
    return "/" + ",".join(f"{each.start}-{each.stop}" for each in held)


def stage_suffix(layout: Layout, stage: range) -> str:
    return "" if len(stage) == layout.layers else f"/{stage.start}-{stage.stop}"


def chain(
    tokens: Any, hashes: Hashes | None, salt: str | bytes | None, size: int, stream: object = None
) -> list[str]:
    """A name for each whole block, which covers the salt and every block up to it."""
    if (tokens is None) == (hashes is None):
        raise TypeError("Pass either tokens or hashes.")
    if not isinstance(salt, str | bytes | None):
        raise TypeError(f"salt must be str, bytes or None, not {type(salt).__name__}.")
    state = digest("tokens" if hashes is None else "hashes", salt)
    blocks = _token_blocks(tokens, size, stream) if hashes is None else _hash_blocks(hashes)
    names = []
    for block in blocks:
        state = hashlib.sha256(state + block).digest()
        names.append(state[:20].hex())
    return names


def _token_blocks(tokens: Any, size: int, stream: object) -> list[bytes]:
    ids = integers("tokens", tokens, stream)
    count = _within_limit(len(ids) // size)
    return list(map(np.ndarray.tobytes, ids[: count * size].astype("<i8").reshape(count, size)))


def _hash_blocks(hashes: Hashes) -> list[bytes]:
    if isinstance(hashes, str | bytes):
        raise TypeError("hashes must be a sequence with an entry for each block, not one hash.")
    _within_limit(len(hashes))
    return list(map(_hash_bytes, hashes))


def _hash_bytes(value: bytes | str | int) -> bytes:
    if isinstance(value, bytes):
        return b"b" + value
    if isinstance(value, str):
        return b"s" + value.encode()
    if isinstance(value, int | np.integer):
        return b"i%x" % value
    raise TypeError(f"A block's hash is bytes, str or int, not {type(value).__name__}.")


def _within_limit(blocks: int) -> int:
    if blocks > MAX_BLOCKS:
        raise ValueError(f"A prefix has at most {MAX_BLOCKS:,} blocks, not {blocks:,}.")
    return blocks
