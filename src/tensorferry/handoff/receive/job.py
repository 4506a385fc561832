"""One request on its way into this process's blocks, whether it was expected or fetched."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from tensorferry.errors import Aborted, LayoutMismatch, TensorferryError, Unavailable
from tensorferry.handoff.job import Job
from tensorferry.handoff.messages import Selection
from tensorferry.handoff.receive.coverage import RequestCoverage, Slices
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Refusal
from tensorferry.transfer.memory import Writing


class Receive(Job):
    """It succeeds once its coverage is complete. `layers` has the numbers of each one's shards."""

    def __init__(
        self,
        reactor: Reactor,
        selection: Selection,
        layers: dict[int, frozenset[int]],
        coverage: RequestCoverage,
        writing: Writing,
        on_end: Callable[["Receive"], None],
    ) -> None:
        super().__init__(reactor, selection.request, None)
        self.spans = selection.spans
        self.tables = [span.blocks for span in selection.spans]
        self.positions = selection.positions
        self.digest = selection.digest
        self.layers = layers
        self.coverage = coverage
        self.writing = writing
        self.wanted_by_layer = False
        self.copies = 0  # How many threads have begun a copy to its blocks, and not finished it.
        self.refusal: Refusal | None = None  # What senders are told once it has failed.
        self._on_end = on_end
        self._layer_arrivals: dict[int, Future[bool]] = {}

    def arrive(self, claims: Iterable[Slices] = ()) -> None:
        """Record bytes that are in place and verified, and complete whatever they complete."""
        for each in claims:
            self.coverage.arrive(each)
        if self.coverage.complete:
            self.end()
        else:
            self._report_layers()

    def layer_arrival(self, layer: int) -> Future[bool]:
        """Gives True once the layer is in place, or False if the request has failed."""
        self.wanted_by_layer = True
        arrival = self._layer_arrivals.setdefault(layer, Future())
        self._report_layers()
        return arrival

    def flush(self, layer: int | None = None) -> bool:
        """As `Writing.flush`, and without the lock."""
        return self.writing.flush(self.spans, layer)

    def complete_future(self) -> None:
        """First waits for any write that is running, which is why it must not have the lock."""
        self.writing.gate.close()
        super().complete_future()

    def _report_layers(self) -> None:
        for layer in list(self._layer_arrivals):
            if self.ended or self.coverage.has(self.layers[layer]):
                report = self._layer_arrivals.pop(layer).set_result
                self.reactor.lock.defer(functools.partial(report, self.refusal is None))

    def _complete_soon(self) -> None:
        if self.copies:
            # The thread that ended it may be the reactor's, which other requests need meanwhile.
            with contextlib.suppress(Unavailable):
                return self.reactor.spawn("drain", self.complete_future)
        super()._complete_soon()

    def _clean_up(self, error: TensorferryError | None) -> None:
        self.writing.gate.begin_close()
        if error:
            self.writing.abandon()
            if not isinstance(error, LayoutMismatch):
                error = Aborted(f"The receiver gave up: {error}")
            self.refusal = Refusal.of(error)
        self._report_layers()
        self._on_end(self)
