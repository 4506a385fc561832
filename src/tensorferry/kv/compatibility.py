"""Whether one cache can become another. TP size, stage, block size and strides may differ."""

from typing import Any

import msgspec

from tensorferry.errors import Corrupt, LayoutMismatch
from tensorferry.handoff.messages import Hello
from tensorferry.handoff.peer import PeerInfo
from tensorferry.kv.geometry import Geometry, Part
from tensorferry.kv.groups import Groups
from tensorferry.kv.heads import entries_of, serves
from tensorferry.kv.layout import KVLayout, StateLayout, held_layers, is_encoded, value_dim

_MAX_NUMBER = 1 << 47  # More than any memory, and small enough for a plan's 64-bit arithmetic.


class _Described(msgspec.Struct):
    """A Geometry in a Hello. It has one of the two layouts."""

    paged: KVLayout | None
    state: StateLayout | None
    blocks: int
    parts: dict[str, Part]


def encode(geometries: dict[str, Geometry]) -> msgspec.Raw:
    described = {
        name: _Described(g.layout, None, g.blocks, g.parts)
        if isinstance(g.layout, KVLayout)
        else _Described(None, g.layout, g.blocks, g.parts)
        for name, g in geometries.items()
    }
    return msgspec.Raw(msgspec.msgpack.encode(described, enc_hook=lambda r: (r.start, r.stop)))


def check_peer(ours: Groups, model: str | None, hello: Hello) -> PeerInfo:
    """What the hand-off needs to know of a peer. Both sides run this, and reach one verdict."""
    theirs, peer = _decode(hello), hello.address
    if hello.model != model:
        sent, held = (hello.model, model) if hello.sends else (model, hello.model)
        raise LayoutMismatch(
            f"The sender's model is {sent!r}, but the receiver's is {held!r} "
            f"(peer at {peer}). A KV cache is valid only for the weights that made it."
        )
    source, destination = (theirs, ours.geometries) if hello.sends else (ours.geometries, theirs)
    if list(source) != list(destination):
        sent, held = (str(list(filter(None, side)) or "none") for side in (source, destination))
        raise LayoutMismatch(
            f"The sender's groups are {sent}, but the receiver's are {held} (peer at {peer})."
        )
    for name in source:
        check_convertible(source[name], destination[name], peer, name)
    try:
        other = Groups(theirs)
    except ValueError as error:
        raise _described_wrongly(peer, error) from None
    sender, receiver = (other.rank, ours.rank) if hello.sends else (ours.rank, other.rank)
    shards = other.shards(
        lambda layer, heads: (
            not ours.rank.absent_layers >> layer & 1 and serves(sender, receiver, heads)
        )
    )
    return PeerInfo(other.rank, shards, str(other))


def _decode(hello: Hello) -> dict[str, Geometry]:
    try:
        described = msgspec.msgpack.decode(
            hello.geometry, type=dict[str, _Described], dec_hook=lambda _, ends: range(*ends)
        )
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise _described_wrongly(hello.address, error) from error
    geometries = {}
    for name, each in described.items():
        if not (layout := each.paged or each.state):
            raise _described_wrongly(hello.address, "a group has no layout")
        geometries[name] = Geometry(layout, each.blocks, each.parts)
        if problem := _problem_of(geometries[name]):
            raise _described_wrongly(hello.address, problem)
    return geometries


def _problem_of(geometry: Geometry) -> str | None:
    """A peer's description of its cache must be one that plans can be made from."""
    layout, parts = geometry.layout, geometry.parts
    numbers = [geometry.blocks, layout.block_size, layout.tp_size, layout.layers]
    for part in parts.values():
        numbers += (n for each in part.layers for n in (each.region, each.offset, *each.strides))
    if geometry.blocks < 0 or max(map(abs, numbers)) > _MAX_NUMBER:
        return "a size or offset is out of range"
    entries = entries_of(layout) if held_layers(layout) else {}
    if not {n for n, entry in entries.items() if entry.dtype} <= parts.keys() <= entries.keys():
        return "its tensors are not those of its layout"
    for name, (dtype, layers) in parts.items():
        if len(layers) != len(held_layers(layout)):
            return "its tensors have another number of layers than its layout"
        if any(len(each.strides) != 2 + len(entries[name].shape) for each in layers):
            return "its tensors have other axes than its layout"
        if entries[name].dtype not in (None, dtype):
            return "its tensors have another dtype than its layout"
    return None


def _described_wrongly(peer: str, problem: object) -> Corrupt:
    return Corrupt(f"The peer at {peer} described its cache wrongly: {problem}.")


def check_convertible(source: Geometry, destination: Geometry, peer: str, group: str = "") -> None:
    sent, held = _meaning(source), _meaning(destination)
    where = f" in group {group!r}" if group else ""
    for name in sent:
        if sent[name] != held.get(name, sent[name]):
            raise LayoutMismatch(
                f"The sender's {name}{where} is {sent[name]!r}, but the receiver's is "
                f"{held[name]!r} (peer at {peer}). Start both engines with the same {name}.\n"
                f"  sender:   {source.layout}\n  receiver: {destination.layout}"
            )


def _meaning(geometry: Geometry) -> dict[str, Any]:
    """All that must be equal on both sides, where both know it. The rest is converted."""
    layout, parts = geometry.layout, geometry.parts
    meaning: dict[str, Any] = {"kind of cache": type(layout).__name__, "layers": layout.layers}
    if isinstance(layout, StateLayout):
        return meaning | {"state": layout.tensors}
    opaque = is_encoded(layout)
    meaning |= {
        "kv_heads": layout.kv_heads,
        "head_dim": layout.head_dim,
        "value_dim": value_dim(layout),
        "dtype": layout.dtype,
        "window": layout.window,
        "chunk": layout.chunk,
        "encoding": layout.encoding,
        "block_size, under an encoding": layout.block_size if opaque else None,
    }
    if not parts:  # A stage with none of these layers.
        return meaning
    entries = entries_of(layout)
    return meaning | {
        "key_scales dtype": parts["key_scales"].dtype if "key_scales" in parts else None,
        "value_scales dtype": parts["value_scales"].dtype if "value_scales" in parts else None,
        # Transposing a cell whose bytes only a kernel understands would scramble it.
        "order within an encoded cell": sorted(
            {
                f"{name}: {'tokens' if p.strides[1] > p.strides[3] else 'elements'} outermost"
                for name, part in parts.items()
                for p in part.layers
                if opaque and entries[name].shape[1] > 1 and layout.block_size > 1
            }
        ),
    }
