"""The keys of cached blocks. docs/formats.md is the spec, since a disk tier keeps them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tensorferry.kv.layout import KVLayout, head_range, value_dim
from tensorferry.kv.selection import MAX_BLOCKS, integers

Hashes = Sequence[bytes | str | int]


def digest(*facts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(facts)).digest()


def family(model: str, version: str | None, layout: KVLayout) -> str:
    """What the keys of all ranks start with."""
    shape = layout.layers, layout.kv_heads, layout.head_dim, value_dim(layout), layout.block_size
    return f"prefix/1/{digest(model, version, shape, layout.dtype, layout.encoding)[:16].hex()}/"


def share(layout: KVLayout) -> str:
    """A rank goes by its heads, so ranks that hold the same ones share their blocks."""
    heads = head_range(layout)
    return f"/{heads.start}-{heads.stop}"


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
