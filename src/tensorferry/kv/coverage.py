"""Which of a request's (layer, head, token) are still to come. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple

from tensorferry.kv.layout import overlap


class Box(NamedTuple):
    heads: range
    tokens: range


class Coverage:
    """Each cell is claimed by the first write that has it, so nothing is ever written twice."""

    def __init__(self, layers: int, wanted: Box) -> None:
        cells = len(wanted.heads) * len(wanted.tokens)
        self._unclaimed: list[tuple[Box, ...]] = [(wanted,) if cells else ()] * layers
        self._awaited = [cells] * layers

    def claim(self, layers: Iterable[int], offered: Box) -> dict[Box, list[int]]:
        """The parts of `offered` that nothing has claimed yet, each with its layers."""
        claims: dict[Box, list[int]] = {}
        before = None
        for layer in layers:
            if self._unclaimed[layer] is not before:  # Layers are mostly in the same state.
                before = self._unclaimed[layer]
                taken, left = _split(before, offered)
                lists = [claims.setdefault(box, []) for box in taken]
            self._unclaimed[layer] = left
            for claimed_layers in lists:
                claimed_layers.append(layer)
        return claims

    def arrive(self, box: Box, layers: Iterable[int]) -> None:
        """Record that a claim's bytes are in place."""
        cells = len(box.heads) * len(box.tokens)
        for layer in layers:
            self._awaited[layer] -= cells

    def has_layer(self, layer: int) -> bool:
        return not self._awaited[layer]

    @property
    def complete(self) -> bool:
        return not any(self._awaited)

    def lacks(self, layers: Iterable[int], box: Box) -> bool:
        """Whether any of it is unclaimed."""
        return any(_split(self._unclaimed[layer], box)[0] for layer in layers)


class BlockCoverage(Coverage):
    """For encoded caches: a block is claimed whole, by the write that completes its tokens."""

    def __init__(self, layers: int, wanted: Box, block_size: int) -> None:
        super().__init__(layers, wanted)
        self._announced = Coverage(layers, wanted)
        self._block_size = block_size

    def claim(self, layers: Iterable[int], offered: Box) -> dict[Box, list[int]]:
        claims: dict[Box, list[int]] = {}
        heads, tokens = offered
        first, last = self._block_of(tokens.start), self._block_of(tokens.stop - 1)
        for layer in layers if tokens else ():
            self._announced.claim([layer], offered)
            start = first.stop if self._announced.lacks([layer], Box(heads, first)) else first.start
            stop = last.start if self._announced.lacks([layer], Box(heads, last)) else last.stop
            for box in super().claim([layer], Box(heads, range(start, stop))):
                claims.setdefault(box, []).append(layer)
        return claims

    def _block_of(self, token: int) -> range:
        start = token - token % self._block_size
        return range(start, start + self._block_size)


def _split(boxes: tuple[Box, ...], offered: Box) -> tuple[list[Box], tuple[Box, ...]]:
    """The parts of the boxes that are inside `offered`, and those that are outside it."""
    inside, outside = [], []
    for box in boxes:
        heads, tokens = overlap(box.heads, offered.heads), overlap(box.tokens, offered.tokens)
        if not (heads and tokens):
            outside.append(box)
            continue
        inside.append(Box(heads, tokens))
        if inside[-1] != box:
            around = (
                Box(range(box.heads.start, heads.start), box.tokens),
                Box(range(heads.stop, box.heads.stop), box.tokens),
                Box(heads, range(box.tokens.start, tokens.start)),
                Box(heads, range(tokens.stop, box.tokens.stop)),
            )
            outside += [part for part in around if part.heads and part.tokens]
    return inside, tuple(outside)
