"""One request on its way into this process's blocks, whether it was expected or fetched."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from tensorferry.errors import Aborted, LayoutMismatch, TensorferryError, Unavailable
from tensorferry.handoff.job import Job, Report, uncancellable_future
from tensorferry.handoff.messages import Key, Selection
from tensorferry.handoff.receive.coverage import RequestCoverage, Slices
from tensorferry.handoff.receive.dispatcher import Dispatcher
from tensorferry.net.reactor import Reactor
from tensorferry.net.wire import Refusal
from tensorferry.transfer.memory import Writing

_numbers = itertools.count()


class Receive(Job):
    """It succeeds once all of it is in place. `layers` has the numbers of each one's shards.

    At first the dispatcher's `expectation` grants its claims. Once that has been withdrawn, because
    a sender needs Python or has done something unusual, `coverage` does.
    """

    def __init__(
        self,
        reactor: Reactor,
        dispatcher: Dispatcher,
        keys: list[Key],
        selection: Selection,
        layers: dict[int, frozenset[int]],
        writing: Writing,
        on_end: Callable[["Receive"], None],
    ) -> None:
        super().__init__(reactor, selection.request)
        self.future = uncancellable_future()
        self.number = next(_numbers)
        self.spans = selection.spans
        self.positions = selection.positions
        self.digest = selection.digest
        self.layers = layers
        self.coverage: RequestCoverage | None = None
        self.writing = writing
        self.wanted_by_layer = False
        self.copies = 0  # How many threads have begun a submitted copy, and not finished it.
        self.refusal: Refusal | None = None  # What senders are told once it has failed.
        self.reported: dict[int, int] = {}  # By sender, announcements that the dispatcher copied.
        self._dispatcher = dispatcher
        self._on_end = on_end
        self._layer_arrivals: dict[int, Future[bool]] = {}
        self.expectation = dispatcher.native.expect(self.number, keys, selection, writing.gate)

    @property
    def is_being_written(self) -> bool:
        return bool(self.copies) or self.writing.gate.has_writers

    def withdraw(self) -> None:
        self._dispatcher.native.withdraw(self.expectation)

    def unreported(self) -> list[int]:
        """The senders with announcements that the dispatcher has taken, and not yet reported."""
        taken = self._dispatcher.native.taken(self.expectation)
        return [sender for sender, count in taken.items() if self.reported.get(sender, 0) < count]

    def advance(self, layer: int | None, limit: float | None) -> None:
        """As the dispatcher's, and without the lock."""
        if not (self.ended or self.coverage):
            self._dispatcher.advance(self.expectation, layer, limit)
        elif self.ended and isinstance(self._outcome, Report) and not self.future.done():
            self.complete_future()  # Whoever ended it may have been interrupted.

    def arrive(self, claims: Iterable[Slices] = ()) -> None:
        """Record bytes that are in place and verified, and complete whatever they complete."""
        if self.ended:
            return
        if coverage := self.coverage:
            for each in claims:
                coverage.arrive(each)
            is_complete = coverage.complete and not self.unreported()
        else:
            is_complete = self._nbytes >= self.expectation.nbytes
        if is_complete:
            self.end()
        elif self._layer_arrivals:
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
            if self.ended or self._has(layer):
                report = self._layer_arrivals.pop(layer).set_result
                self.reactor.lock.defer(functools.partial(report, self.refusal is None))

    def _has(self, layer: int) -> bool:
        if self.coverage and not self.unreported():
            return self.coverage.has(self.layers[layer])
        return self._dispatcher.native.has(self.expectation, layer)

    def _report(self) -> Report:
        self._nbytes = self.expectation.nbytes  # After an interrupt, a copy may have counted twice.
        self.started = self.started or self.expectation.started or None
        return super()._report()

    def _complete_soon(self) -> None:
        if self.is_being_written:
            # The thread that ended it may be the reactor's, which other requests need meanwhile.
            with contextlib.suppress(Unavailable):
                return self.reactor.spawn("drain", self.complete_future)
        super()._complete_soon()

    def _clean_up(self, error: TensorferryError | None) -> None:
        self.writing.gate.begin_close()
        self.withdraw()
        if error:
            self.writing.abandon()
            if not isinstance(error, LayoutMismatch):
                error = Aborted(f"The receiver gave up: {error}")
            self.refusal = Refusal.of(error)
        self._report_layers()
        self._on_end(self)
