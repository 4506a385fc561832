"""A host copy of a cache that is on an accelerator which only torch can reach.

Transfers use the copy. Tokens cross on the caller's own thread, and so on its current stream.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorferry.errors import Unavailable
from tensorferry.kv.layout import KVLayout
from tensorferry.kv.selection import Selection
from tensorferry.tensors.bits import view_bits
from tensorferry.tensors.dlpack import OtherAccelerator
from tensorferry.tensors.frameworks import framework_of

Arrival = Callable[[int | None, Callable[[], object]], None]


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
    """`host` is like `given`. Only the blocks that have crossed take any memory."""

    def __init__(self, layout: KVLayout, given: dict[str, Any]) -> None:
        self._layout = layout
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

    def to_host(self, selection: Selection, layer: int | None = None) -> None:
        where = self._where(selection)
        for there, here in self._of(range(self._layout.layers) if layer is None else [layer]):
            here[where] = there[where].cpu()

    def _to_device(self, selection: Selection, layers: Iterable[int]) -> None:
        where, there = self._where(selection), None
        for there, here in self._of(layers):
            there[where] = here[where].to(there.device)
        if there is not None:
            there[:1, :1].cpu()  # Waits for those copies, so that any stream may use the blocks.

    def _of(self, layers: Iterable[int]) -> list[tuple[Any, Any]]:
        return [part[layer] for layer in layers for part in self._pairs]

    def _where(self, selection: Selection) -> tuple[Any, ...]:
        size, start, end = self._layout.block_size, selection.start, selection.end
        if self._layout.encoding is not None and start < end:
            start, end = start - start % size, end + -end % size
        index, slot = np.divmod(np.arange(start, end), size)
        return tuple(map(self._torch.from_numpy, (selection.blocks[index], slot)))

    def arrival(self, selection: Selection) -> Arrival:
        """What passes a received layer, or with None all of them, on to the device, once.

        Once `failed` says so it copies nothing, but still waits for another thread's copy.
        """
        left, lock = set(range(self._layout.layers)), threading.Lock()

        def pass_on(layer: int | None, failed: Callable[[], object]) -> None:
            with lock:
                if failed():
                    return
                layers = left.intersection(left if layer is None else [layer])
                self._to_device(selection, layers)
                left.difference_update(layers)

        return pass_on
