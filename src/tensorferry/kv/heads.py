"""Which tensor-parallel rank holds which heads of a layout's tensors, and which one sends them."""

from typing import NamedTuple

from tensorferry.handoff.ranks import Rank
from tensorferry.kv.layout import KVLayout, Layout, StateLayout, value_dim
from tensorferry.tensors.shard import overlap


class Entry(NamedTuple):
    """What one rank holds in one tensor of one layer, for a token or as a request's state."""

    shape: tuple[int, ...]
    dtype: str | None  # None for scales, which a cache may lack or have in any dtype.
    axis: int  # That which TP splits.
    segments: list[tuple[int, range]]  # Each one's heads in the model, and this rank's elements.


def entries_of(layout: Layout) -> dict[str, Entry]:
    if isinstance(layout, StateLayout):
        return {
            name: _entry(layout, list(t.shape), t.dtype, t.axis, list(t.segments or ()))
            for name, t in layout.tensors.items()
        }
    widths = {"keys": layout.head_dim, "values": value_dim(layout)}
    kinds = {name: (width, layout.dtype) for name, width in widths.items() if width}
    kinds |= {f"{name[:-1]}_scales": (1, None) for name in kinds}
    return {
        name: _entry(layout, [layout.kv_heads, width], dtype, 0, [(layout.kv_heads, 1)])
        for name, (width, dtype) in kinds.items()
    }


def _entry(
    layout: Layout, shape: list[int], dtype: str | None, axis: int, segments: list[tuple[int, int]]
) -> Entry:
    held = [
        (heads, range(ours.start * width, ours.stop * width))
        for heads, width in segments
        for ours in [_heads(heads, layout.tp_size, layout.tp_rank)]
    ]
    shape[axis] = sum(len(elements) for _, elements in held)
    return Entry(tuple(shape), dtype, axis, held)


def head_range(layout: KVLayout) -> range:
    """The model's KV heads that this rank holds. Ranks share a head when they outnumber heads."""
    return _heads(layout.kv_heads, layout.tp_size, layout.tp_rank)


def _heads(heads: int, tp_size: int, tp_rank: int) -> range:
    first = tp_rank * heads // tp_size
    return range(first, first + max(1, heads // tp_size))


def serves(sender: Rank, receiver: Rank, heads: int) -> bool:
    """Whether the one gives the other any of a segment's heads, in the layers that both hold.

    Of several senders with the same head, exactly one serves each receiver.
    """
    replicas = max(1, sender.tp_size // heads)
    sent, held = (_heads(heads, rank.tp_size, rank.tp_rank) for rank in (sender, receiver))
    return sender.tp_rank % replicas == receiver.tp_rank % replicas and bool(overlap(sent, held))
