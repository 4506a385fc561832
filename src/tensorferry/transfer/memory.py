"""A caller's tensors, made ready for a transfer to read or write them.

All that depends on their device is here: the order with a GPU's streams, the kind of gate, and the
host mirror of an accelerator that no transport can reach.
"""

import threading
from collections.abc import Sequence

from tensorferry._native import Gate
from tensorferry.cuda.streams import Event, callers_stream, mark
from tensorferry.tensors.autograd import VersionCounters
from tensorferry.tensors.device import DeviceArray
from tensorferry.transfer.mirror import MirroredLayers, Span
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.windows import gate_for


class Writing:
    """One transfer's access to write the regions: through `gate`, and once `after` is done."""

    def __init__(self, gate: Gate, after: Event | None) -> None:
        self.gate = gate
        self.after = after

    def flush(self, spans: Sequence[Span], layer: int | None = None) -> bool:
        """Make what was written to one layer, or to all, visible in the caller's tensors.

        Call it on the caller's thread. False if it is too late for that, after `abandon`.
        """
        return True

    def abandon(self) -> None:
        """The transfer has failed, so no `flush` that begins from now on writes. Never waits."""


class _MirrorWriting(Writing):
    def __init__(self, mirrors: Sequence[MirroredLayers]) -> None:
        super().__init__(Gate(), None)
        self._mirrors = mirrors
        self._unflushed = {layer for each in mirrors for layer in each.layers}
        self._abandoned = False
        self._lock = threading.Lock()

    def flush(self, spans: Sequence[Span], layer: int | None = None) -> bool:
        with self._lock:  # Even once abandoned, it waits for another thread's copy.
            if self._abandoned:
                return False
            layers = self._unflushed & (self._unflushed if layer is None else {layer})
            for each in self._mirrors:
                each.mirror.to_device(spans[each.table], each.among(layers))
            self._unflushed -= layers
            return True

    def abandon(self) -> None:
        self._abandoned = True


class Memory:
    """It keeps the tensors' memory alive. Call its methods on the caller's thread, unlocked.

    With `mirrors`, the regions are theirs, and not the tensors' own.
    """

    def __init__(
        self, regions: Regions, versions: VersionCounters, mirrors: Sequence[MirroredLayers] = ()
    ) -> None:
        self.regions = regions
        self.versions = versions
        self.mirrors = mirrors

    @staticmethod
    def empty() -> "Memory":
        return Memory(Regions([]), VersionCounters())

    def begin_read(
        self, spans: Sequence[Span], stream: object, layer: int | None = None
    ) -> Event | None:
        """The regions hold the spans of one layer, or of all, once the event is done."""
        queued = self._queued(stream)
        for each in self.mirrors:
            layers = each.among(each.layers if layer is None else [layer])
            each.mirror.to_host(spans[each.table], layers)
        return queued

    def begin_write(self, stream: object) -> Writing:
        self.versions.increment()
        queued = self._queued(stream)
        if self.mirrors:
            return _MirrorWriting(self.mirrors)
        return Writing(gate_for(self.regions.device), queued)

    def _queued(self, stream: object) -> Event | None:
        """The caller's unfinished work on a GPU, if any."""
        if self.mirrors and stream is not None:
            stream.synchronize()  # type: ignore[attr-defined]  # Its copies follow the current one.
        if self.regions.device is None:
            return None
        tensor = self.regions.all[0].owner
        assert isinstance(tensor, DeviceArray)
        event = mark(tensor.device, callers_stream(tensor, stream))
        return None if event.done() else event
