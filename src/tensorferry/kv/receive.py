"""One request on its way into this process's blocks."""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from tensorferry.cuda.streams import Event
from tensorferry.errors import Aborted, LayoutMismatch, TensorferryError
from tensorferry.kv.coverage import BlockCoverage, Box, Coverage
from tensorferry.kv.job import Job
from tensorferry.kv.layout import KVLayout, head_range
from tensorferry.kv.selection import Selection
from tensorferry.transfer.reactor import Reactor
from tensorferry.transfer.staging import gate_for
from tensorferry.transfer.wire import Refusal


def digest_mismatch(request: str) -> LayoutMismatch:
    return LayoutMismatch(
        f"The two sides' digests of request {request!r} differ, so the cache is for another "
        "prompt, adapter or weight version."
    )


class Receive(Job):
    def __init__(
        self,
        reactor: Reactor,
        layout: KVLayout,
        device: int | None,
        selection: Selection,
        after: Event | None,
        on_end: Callable[["Receive"], None],
    ) -> None:
        super().__init__(reactor, selection.request, Future())
        self.layers = layout.layers
        self.blocks = selection.blocks
        self.tokens = range(selection.start, selection.end)
        self.digest = selection.digest
        wanted = Box(head_range(layout), self.tokens)
        self.coverage = (
            Coverage(layout.layers, wanted)
            if layout.encoding is None
            else BlockCoverage(layout.layers, wanted, layout.block_size)
        )
        self.wanted_by_layer = False
        self.gate = gate_for(device)
        self.after = after  # The caller's GPU work, which may still use the blocks.
        self.refusal: Refusal | None = None  # What senders are told once it has failed.
        self._on_end = on_end
        self._layer_arrivals: dict[int, Future[bool]] = {}

    def arrive(self, claims: list[tuple[Box, list[int]]]) -> None:
        """Record bytes that are in place and verified, and complete whatever they complete."""
        for box, layers in claims:
            self.coverage.arrive(box, layers)
        if self.coverage.complete:
            self.end()
        else:
            self._announce_layers()

    def layer_arrival(self, layer: int) -> Future[bool]:
        """Gives True once the layer is in place, or False if the request has failed."""
        self.wanted_by_layer = True
        arrival = self._layer_arrivals.setdefault(layer, Future())
        self._announce_layers()
        return arrival

    def _announce_layers(self) -> None:
        for layer in list(self._layer_arrivals):
            if self.ended or self.coverage.has_layer(layer):
                settle = self._layer_arrivals.pop(layer).set_result
                self.reactor.lock.defer(functools.partial(settle, self.refusal is None))

    def _let_go(self, error: TensorferryError | None) -> None:
        self.gate.close()
        if isinstance(error, LayoutMismatch):
            self.refusal = Refusal.of(error)
        elif error:
            self.refusal = Refusal.of(Aborted(f"The receiver gave up: {error}"))
        self._announce_layers()
        self._on_end(self)
