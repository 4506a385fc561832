"""The arguments that `expect`, `write_cache`, `offer` and `fetch` share, checked once."""

from typing import Any, NamedTuple

import numpy as np

from tensorferry.arguments import integer
from tensorferry.cuda.copies import on_host
from tensorferry.kv.geometry import Geometry
from tensorferry.kv.layout import KVLayout
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Numbers

MAX_TEXT = 1024  # Bytes of a request id or a digest.
MAX_BLOCKS = 1 << 20  # Of one request.


class Selection(NamedTuple):
    """Tokens [start, end) of a request, with its block table from token 0 as int64 bytes."""

    request: str
    table: bytes
    start: int
    end: int
    digest: bytes

    @property
    def blocks(self) -> Numbers:
        return np.frombuffer(self.table, np.int64)


def select(
    geometry: Geometry,
    request_id: str,
    block_ids: Any,
    num_tokens: int,
    start: int,
    digest: str | bytes | None,
    stream: object = None,
) -> Selection:
    block_size = geometry.layout.block_size
    end = integer("num_tokens", num_tokens, 0, MAX_BLOCKS * block_size)
    start = integer("start", start, 0, end)
    table = _table(block_ids, end, geometry, stream)
    return Selection(check_request_id(request_id), table.tobytes(), start, end, _digest(digest))


def check_destination(selection: Selection, layout: KVLayout) -> None:
    """Writing the selection must not touch any other token, the skipped prefix included."""
    blocks = selection.blocks.tolist()
    first, slot = divmod(selection.start, layout.block_size)
    if slot and layout.encoding is not None and selection.start < selection.end:
        raise ValueError(
            f"Blocks in encoding {layout.encoding!r} move whole, so start must be a multiple of "
            f"{layout.block_size}, not {selection.start}."
        )
    seen = set(blocks[:first])
    if len(seen) + len(blocks) - first == len(set(blocks)):
        return
    for block in blocks[first:]:
        if block in seen:
            raise ValueError(f"Block id {block} is repeated in the destination's block_ids.")
        seen.add(block)


def check_request_id(request_id: str) -> str:
    if not isinstance(request_id, str):
        raise TypeError(f"request_id must be a str, not {type(request_id).__name__}.")
    if not 0 < len(request_id.encode()) <= MAX_TEXT:
        raise ValueError(f"request_id must be 1 to {MAX_TEXT} bytes long.")
    return str(request_id)


def integers(
    name: str, values: Any, stream: object = None, error: type[Exception] = TypeError
) -> Array:
    """A list, or any framework's tensor on any device, as a flat array of integers."""
    foreign = hasattr(values, "__dlpack__") and type(values) is not np.ndarray
    ids = on_host(values, stream) if foreign else np.asarray(values)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise error(
            f"{name} must be a flat sequence of integers, not {ids.dtype} of shape {ids.shape}."
        )
    return ids


def _digest(digest: str | bytes | None) -> bytes:
    if digest is None:
        return b""
    if not isinstance(digest, str | bytes):
        raise TypeError(f"digest must be str, bytes or None, not {type(digest).__name__}.")
    data = digest.encode() if isinstance(digest, str) else bytes(digest)
    if len(data) > MAX_TEXT:
        raise ValueError(f"digest must be at most {MAX_TEXT} bytes long.")
    return data


def _table(block_ids: Any, num_tokens: int, geometry: Geometry, stream: object) -> Numbers:
    """The entries that cover the tokens. Later ones may be an engine's padding."""
    ids = integers("block_ids", block_ids, stream)
    needed = -(-num_tokens // geometry.layout.block_size)
    if len(ids) < needed:
        raise ValueError(
            f"block_ids has {len(ids)} blocks, but {num_tokens} tokens need {needed} blocks of "
            f"{geometry.layout.block_size}. Pass the request's table from token 0."
        )
    table = ids[:needed].astype(np.int64, copy=False)
    unsigned = table.view(np.uint64)  # A negative id becomes a huge one.
    if needed and unsigned[worst := unsigned.argmax()] >= geometry.blocks:
        raise ValueError(
            f"Block id {ids[worst]} is outside this cache's 0 to {geometry.blocks - 1}."
        )
    return table
