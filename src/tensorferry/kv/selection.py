"""The arguments that `expect`, `write_cache`, `offer` and `fetch` share, checked once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry._native import first_outside
from tensorferry.arguments import integer
from tensorferry.cuda.copies import on_host
from tensorferry.handoff.messages import MAX_TEXT, NO_SPAN, Selection, Span, check_request_id
from tensorferry.kv.geometry import Geometry, tokens_in_block
from tensorferry.kv.groups import UNNAMED, Groups
from tensorferry.kv.layout import KVLayout, Layout, StateLayout, first_needed, is_encoded
from tensorferry.tensors.dtypes import Array

MAX_BLOCKS = 1 << 20  # Of one request.
_MAX_STATE_TOKENS = 1 << 40


def select(
    groups: Groups,
    request_id: str,
    block_ids: Any,
    num_tokens: int,
    start: int,
    digest: str | bytes | None,
    stream: object = None,
    *,
    only: str | None = None,
    to_write: bool = False,
) -> Selection:
    """With `only`, the other groups' tables are not looked at."""
    tables, spans = groups.tables(block_ids), []
    for name, geometry in groups.geometries.items():
        if geometry.parts and only in (None, name):
            ids = table_of(tables, name, stream)
            spans.append(span_of(geometry, ids, start, num_tokens, name, to_write=to_write))
        else:
            spans.append(NO_SPAN)
    return Selection(check_request_id(request_id), tuple(spans), _digest(digest))


def table_of(tables: Mapping[str, Any], group: str, stream: object) -> Array:
    if group not in tables:
        raise ValueError(f"block_ids has no table for group {group!r}.")
    return integers(_argument(group), tables[group], stream)


def span_of(
    geometry: Geometry,
    ids: Array,
    start: int,
    num_tokens: int,
    group: str = UNNAMED,
    *,
    to_write: bool = False,
) -> Span:
    """What a group moves of tokens [start, num_tokens).

    The table's other entries are ignored: later ones may be an engine's padding, and those before
    a window its freed blocks.
    """
    layout, size = geometry.layout, tokens_in_block(geometry.layout)
    end = integer("num_tokens", num_tokens, 0, min(MAX_BLOCKS * size, _MAX_STATE_TOKENS))
    start, first = integer("start", start, 0, end), first_needed(layout, end)
    if len(ids) != (needed := -(-end // size)):
        _check_length(layout, ids, end, group)
    table = ids[:needed].astype(np.int64, copy=bool(first))
    if first:
        table[: first // size if first < end else None] = 0
    if (worst := first_outside(data := table.tobytes(), geometry.blocks)) >= 0:
        whose = f"group {group!r}'s" if group else "this cache's"
        raise ValueError(f"Block id {ids[worst]} is outside {whose} 0 to {geometry.blocks - 1}.")
    if to_write and isinstance(layout, KVLayout):
        _check_destination(layout, table[first // size :].tolist(), first, start, end, group)
    return Span(data, max(start, first), end)


def _check_length(layout: Layout, ids: Array, num_tokens: int, group: str) -> None:
    if isinstance(layout, StateLayout):
        if len(ids) != 1:
            raise ValueError(
                f"{_argument(group)} has {len(ids)} entries, but a request's state has one slot."
            )
    elif len(ids) < (needed := -(-num_tokens // layout.block_size)):
        raise ValueError(
            f"{_argument(group)} has {len(ids)} blocks, but {num_tokens} tokens need {needed} "
            f"blocks of {layout.block_size}. Pass the request's table from token 0."
        )


def _check_destination(
    layout: KVLayout, blocks: list[int], first: int, start: int, end: int, group: str
) -> None:
    """Writing must touch no other token, the skipped prefix included. `blocks` begin at `first`."""
    if start % layout.block_size and is_encoded(layout) and start < end:
        raise ValueError(
            f"Blocks in encoding {layout.encoding!r} move whole, so start must be a multiple of "
            f"{layout.block_size}, not {start}."
        )
    skipped = max(start, first) // layout.block_size - first // layout.block_size
    seen = set(blocks[:skipped])
    if len(seen) + len(blocks) - skipped == len(set(blocks)):
        return
    for block in blocks[skipped:]:
        if block in seen:
            raise ValueError(
                f"Block id {block} is repeated in the destination's {_argument(group)}."
            )
        seen.add(block)


def _argument(group: str) -> str:
    return f"block_ids[{group!r}]" if group else "block_ids"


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
