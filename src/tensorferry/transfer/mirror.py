"""A host copy of paged tensors on an accelerator that only torch can reach.

Transfers use the copy. Blocks cross on the caller's own thread, and so on its current stream.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorferry.errors import Unavailable
from tensorferry.tensors.bits import view_bits
from tensorferry.tensors.dlpack import OtherAccelerator
from tensorferry.tensors.frameworks import framework_of
from tensorferry.tensors.shard import whole_blocks
from tensorferry.transfer.plan import Numbers


class Span(Protocol):
    """Some positions of paged tensors, and their block table from position 0."""

    @property
    def blocks(self) -> Numbers: ...

    @property
    def positions(self) -> range: ...


def needs_mirror(tensors: Any) -> bool:
    for tensor in tensors[:1] if isinstance(tensors, Sequence) else [tensors]:
        try:
            view_bits(tensor)
        except OtherAccelerator:
            if framework_of(tensor) != "torch":
                raise Unavailable("A cache on this accelerator must be of torch tensors.") from None
            return True
    return False


def _bits(tensor: Any) -> Any:
    """Accelerators index integers of any width, but not every kind of float."""
    return tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))


class Mirror:
    """`given` has, under each name, a [blocks, block_size, ...] tensor for each layer.

    Without a `block_size`, they are [blocks, ...], and every position is all of the first block.
    `host` has the same form. Only the blocks that have crossed take any memory.
    """

    def __init__(self, given: dict[str, Any], block_size: int | None, whole: bool) -> None:
        self._block_size = block_size
        self._whole = whole  # As in Paging.
        self._torch = torch = sys.modules["torch"]
        self.host = {
            name: [
                torch.empty_like(tensor, device="cpu").as_subclass(torch.Tensor)
                for tensor in tensors
            ]
            for name, tensors in given.items()
        }
        self._pairs = [
            [(_bits(there), _bits(here)) for there, here in zip(given[name], host, strict=True)]
            for name, host in self.host.items()
        ]

    def to_host(self, span: Span, layers: Iterable[int]) -> None:
        where = self._where(span)
        for there, here in self._of(layers):
            here[where] = there[where].cpu()

    def to_device(self, span: Span, layers: Iterable[int]) -> None:
        where, there = self._where(span), None
        for there, here in self._of(layers):
            there[where] = here[where].to(there.device)
        if there is not None:
            there[:1, :1].cpu()  # Waits for those copies, so that any stream may use the blocks.

    def _of(self, layers: Iterable[int]) -> list[tuple[Any, Any]]:
        return [pairs[layer] for layer in layers for pairs in self._pairs]

    def _where(self, span: Span) -> tuple[Any, ...]:
        positions = span.positions
        if self._block_size is None:
            return (self._torch.tensor(span.blocks[: len(positions)]),)
        if self._whole:
            positions = whole_blocks(positions, self._block_size)
        index, slot = np.divmod(np.arange(positions.start, positions.stop), self._block_size)
        return tuple(map(self._torch.from_numpy, (span.blocks[index], slot)))


class MirroredLayers(NamedTuple):
    """A mirror's place among the layers and block tables of a transfer."""

    mirror: Mirror
    layers: range
    table: int

    def among(self, layers: Iterable[int]) -> list[int]:
        """Those that are this mirror's, as it numbers them."""
        return [layer - self.layers.start for layer in layers if layer in self.layers]
