"""A block as it is stored, and the copies between that and a cache.

Stored blocks are described as a cache of their own, in which a block's id is its address.
"""

import dataclasses

import msgspec

from tensorferry._native import Walk
from tensorferry.errors import Corrupt, LayoutMismatch
from tensorferry.kv.compatibility import check_convertible
from tensorferry.kv.geometry import Geometry, Location, Part, shards_of
from tensorferry.kv.heads import entries_of
from tensorferry.kv.layout import KVLayout, held_layers
from tensorferry.store.chains import Form
from tensorferry.tensors.dtypes import itemsize
from tensorferry.transfer.plan import Numbers
from tensorferry.transfer.planner import Planner
from tensorferry.transfer.regions import ADDRESS_SPACE, Place, Regions
from tensorferry.transfer.windows import copy_locally

# For each part: its dtype, and its axes from the outermost.
_Description = dict[str, tuple[str, str]]
_PAGED_AXES = "the"  # Token, head and element.
_STATE_AXES = "t012345"


class Blocks:
    """Blocks are stored in their cache's own order, so that the pieces stay large.

    A state is stored as a block of one token.
    """

    def __init__(self, geometry: Geometry, regions: Regions) -> None:
        self._geometry, self._regions = geometry, regions
        layout = geometry.layout
        self._is_paged = isinstance(layout, KVLayout)
        self._axes = _PAGED_AXES if self._is_paged else _STATE_AXES
        self._tokens = layout.block_size if self._is_paged else 1
        self._described = {name: (p.dtype, self._order(p)) for name, p in geometry.parts.items()}
        self._shards = shards_of(geometry)
        stored, _ = self._stored(self._described, held_layers(layout))
        self._outward = Planner(self._shards, shards_of(stored))
        self._forms: dict[range, Form] = {}
        self._inward: dict[tuple[bytes, range], Planner] = {}

    def form(self, stage: range) -> Form:
        """Of the blocks that a cache like this one stores, if it holds those layers."""
        if stage not in self._forms:
            _, nbytes = self._stored(self._described, stage)
            self._forms[stage] = Form.of(msgspec.json.encode(self._described), nbytes)
        return self._forms[stage]

    def gather(self, blocks: Numbers, addresses: Numbers) -> None:
        plan = self._outward.plan(blocks, addresses, range(len(blocks) * self._tokens))
        stored = Place(Walk(ADDRESS_SPACE, plan.destination))
        copy_locally(self._regions.resolve(plan.source), stored)

    def scatter(
        self, blocks: Numbers, addresses: Numbers, description: bytes, stage: range, skip: int
    ) -> None:
        """Copy the layers that we hold too. The first `skip` tokens of the first block stay."""
        tokens = range(skip, len(blocks) * self._tokens)
        plan = self._planner_from(description, stage).plan(addresses, blocks, tokens)
        stored = Place(Walk(ADDRESS_SPACE, plan.source))
        copy_locally(stored, self._regions.resolve(plan.destination))

    def _planner_from(self, description: bytes, stage: range) -> Planner:
        if (description, stage) not in self._inward:
            try:
                described = msgspec.json.decode(description, type=_Description)
                stored, _ = self._stored(described, stage)
            except (ValueError, KeyError) as error:
                raise Corrupt(f"A cached block's description is malformed: {error}.") from None
            try:
                check_convertible(stored, self._geometry, "the store")
            except LayoutMismatch:
                raise LayoutMismatch(
                    f"The stored blocks are {description!r}, which cannot become this cache's "
                    f"{self.form(stage).description!r}. Give one of the two another encoding or "
                    "version."
                ) from None
            self._inward[description, stage] = Planner(shards_of(stored), self._shards)
        return self._inward[description, stage]

    def _order(self, part: Part) -> str:
        strides = dict(zip(self._axes, part.layers[0].strides[1:], strict=False))
        return "".join(sorted(strides, key=lambda axis: -strides[axis]))

    def _stored(self, described: _Description, stage: range) -> tuple[Geometry, int]:
        """Parts, and within them layers, lie end to end. Also returns their size."""
        layout, parts, offset = self._geometry.layout, {}, 0
        entries = entries_of(layout)
        for name in self._geometry.parts:
            dtype, order = described[name]
            counts = dict(zip(self._axes, (self._tokens, *entries[name].shape), strict=False))
            axes, stride, nbytes = list(counts), {}, itemsize(dtype)
            for axis in reversed(order):
                stride[axis], nbytes = nbytes, nbytes * counts.pop(axis)
            strides = 1, *(stride[axis] for axis in axes)
            places = [Location(0, offset + n * nbytes, strides) for n in range(len(stage))]
            parts[name] = Part(dtype, places)
            offset += len(stage) * nbytes
        return Geometry(dataclasses.replace(layout, stage=stage), 0, parts), offset
