"""A block as it is stored, and the copies between that and a paged cache.

A stored block is a cache of its own, whose block id is its address, so a Route plans the copy.
"""

import msgspec

from tensorferry import _native
from tensorferry.cuda import copies
from tensorferry.errors import Corrupt, LayoutMismatch
from tensorferry.kv.coverage import Box
from tensorferry.kv.geometry import Geometry, Part, Placement
from tensorferry.kv.layout import KVLayout, head_range
from tensorferry.kv.memory import Memory
from tensorferry.kv.reshard import Route, check_convertible
from tensorferry.store.alike import ADDRESS_SPACE, Form
from tensorferry.tensors.dtypes import itemsize
from tensorferry.transfer.plan import Numbers, Pieces, Plan

# For each part: its dtype, and its axes (token, head, element) from the outermost.
_Description = dict[str, tuple[str, str]]
_AXES = "the"


class Blocks:
    """Blocks are stored in their cache's own order, so that the pieces stay large."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        geometry = memory.geometry
        described = {name: (part.dtype, _order(part)) for name, part in geometry.parts.items()}
        stored, nbytes = _stored(geometry, described)
        self.form = Form.of(msgspec.json.encode(described), nbytes)
        self._outward = Route(geometry, stored)
        self._inward = {self.form.description: Route(stored, geometry)}

    def gather(self, blocks: Numbers, addresses: Numbers) -> None:
        plan = _plan(self._outward, blocks, addresses, 0)
        self._copy(plan.source, plan.destination, inward=False)

    def scatter(self, blocks: Numbers, addresses: Numbers, description: bytes, skip: int) -> None:
        """The first `skip` tokens of the first block stay as they are."""
        plan = _plan(self._route_from(description), addresses, blocks, skip)
        self._copy(plan.destination, plan.source, inward=True)

    def _copy(self, in_cache: list[Pieces], in_store: list[Pieces], *, inward: bool) -> None:
        cached, gpu = self.memory.regions.resolve(in_cache)
        stored = _native.Walk(ADDRESS_SPACE, in_store)
        if gpu is not None:
            return copies.move(gpu, cached, stored, to_gpu=inward)
        source, destination = (stored, cached) if inward else (cached, stored)
        _native.copy(source, destination, _native.Gate())

    def _route_from(self, description: bytes) -> Route:
        if description not in self._inward:
            ours = self.memory.geometry
            try:
                described = msgspec.json.decode(description, type=_Description)
                stored, _ = _stored(ours, described)
            except (ValueError, KeyError) as error:
                raise Corrupt(f"A cached block's description is malformed: {error}.") from None
            try:
                check_convertible(stored, ours, "the store")
            except LayoutMismatch:
                raise LayoutMismatch(
                    f"The stored blocks are {description!r}, which cannot become this cache's "
                    f"{self.form.description!r}. Give one of the two another encoding or version."
                ) from None
            self._inward[description] = Route(stored, ours)
        return self._inward[description]


def _order(part: Part) -> str:
    strides = dict(zip(_AXES, part.layers[0].strides[1:], strict=True))
    return "".join(sorted(_AXES, key=lambda axis: -strides[axis]))


def _stored(cache: Geometry, described: _Description) -> tuple[Geometry, int]:
    """Parts, and within them layers, lie end to end. Also returns their size."""
    layout: KVLayout = cache.layout
    parts, offset = {}, 0
    for name, ours in cache.parts.items():
        dtype, order = described[name]
        counts = {"t": layout.block_size, "h": len(head_range(layout)), "e": ours.width}
        stride, nbytes = {}, itemsize(dtype)
        for axis in reversed(order):
            stride[axis], nbytes = nbytes, nbytes * counts.pop(axis)
        strides = 1, stride["t"], stride["h"], stride["e"]
        places = [Placement(0, offset + n * nbytes, strides) for n in range(layout.layers)]
        parts[name] = Part(dtype, ours.width, places)
        offset += layout.layers * nbytes
    return Geometry(layout, 0, parts), offset


def _plan(route: Route, source: Numbers, destination: Numbers, skip: int) -> Plan:
    layout, plan = route.destination.layout, Plan([], [])
    box = Box(route.heads, range(skip, len(source) * layout.block_size))
    route.extend(plan, source, destination, box, list(range(layout.layers)))
    return plan
