"""Pages of one of SGLang's host pools, and their copies into and out of the store."""

from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry.errors import Aborted, LayoutMismatch
from tensorferry.kv.prefix_keys import digest
from tensorferry.store import chains
from tensorferry.transfer.plan import Numbers, runs
from tensorferry.transfer.regions import ADDRESS_SPACE


class Pages:
    """Each lies in the same number of pieces, of the same sizes. `first` is their chain's place.

    SGLang may reuse them once `gate` has been closed.
    """

    def __init__(self, pool: Any, host_indices: Any, count: int, first: int) -> None:
        addresses, sizes = pool.get_page_buffer_meta(host_indices)
        sizes = np.ravel(sizes).tolist()  # An MXFP8 pool gives pairs, of a payload and its scales.
        self._sizes = sizes[: len(sizes) // max(count, 1)]
        if sizes != self._sizes * count:
            raise ValueError(f"host_indices must be those of {count} whole pages.")
        self._addresses = np.array(addresses, np.int64).reshape(count, len(self._sizes))
        self._first = first
        self.form = chains.Form.of(digest(self._sizes)[:16], sum(self._sizes))
        self.nbytes = sum(sizes)
        self.gate = _native.Gate()

    def gather(self, places: Numbers, stored: Numbers) -> None:
        self._copy(*self._walks(places, stored))

    def scatter(self, places: Numbers, stored: Numbers, description: bytes) -> None:
        if description != self.form.description:
            raise LayoutMismatch("A stored page is cut up in another way than this pool's.")
        self._copy(*reversed(self._walks(places, stored)))

    def _copy(self, source: _native.Walk, destination: _native.Walk) -> None:
        _native.copy(source, destination, self.gate)
        if self.gate.closed:
            raise Aborted("SGLang has taken its pages back.")

    def _walks(self, places: Numbers, stored: Numbers) -> tuple[_native.Walk, _native.Walk]:
        """Over the pages in the pool, and over their stored values."""
        pool, values, offset = [], [], 0
        for piece, size in enumerate(self._sizes):
            pool.append(runs(size, self._addresses[places - self._first, piece]))
            values.append(runs(size, stored + offset))
            offset += size
        return _native.Walk(ADDRESS_SPACE, pool), _native.Walk(ADDRESS_SPACE, values)
