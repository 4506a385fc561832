"""`WeightSync`: a trainer's ranks publish versions of a model, and engines open them."""

import contextlib
import functools
import time
from collections.abc import Mapping
from typing import Any

from tensorferry.arguments import integer, seconds
from tensorferry.errors import Missing
from tensorferry.files.weights import Weights
from tensorferry.limits import naming_limits
from tensorferry.store.client import Store
from tensorferry.store.locks import Locks
from tensorferry.store.protocol import check_copies
from tensorferry.tensors.frameworks import converter
from tensorferry.weights.packing import Packer, cast_to
from tensorferry.weights.publishing import Publication
from tensorferry.weights.reading import OpenVersion
from tensorferry.weights.versions import Versions

MAX_NAME_BYTES = 256
MAX_RANKS = 1 << 16
_MAX_VERSION = (1 << 63) - 1
_LOOK_SECONDS = 5  # A waiter lists again this often, in case its signal has come and gone.


class WeightSync:
    """Versions of a model's weights in a store, of which the newest `keep` remain. Thread-safe."""

    def __init__(self, store: Store, name: str, keep: int = 2, *, copies: int = 1) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"store must be a Store, not a {type(store).__name__}.")
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not a {type(name).__name__}.")
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise ValueError(f"name must have 1 to {MAX_NAME_BYTES} bytes, unlike {name[:40]!r}.")
        self.name = str.__str__(name)
        self._keep = integer("keep", keep, 1)
        self._store, self._versions = store, Versions(store, self.name, check_copies(copies, False))

    @naming_limits
    def publish(
        self,
        version: int,
        tensors: Mapping[str, Any],
        rank: int = 0,
        ranks: int = 1,
        dtype: object = None,
        *,
        stream: object = None,
    ) -> None:
        """Copy this rank's tensors, Shards or DTensors into the store. It waits for no other rank.

        The version appears once all `ranks` have published it. `dtype` casts floating tensors.
        Those on a GPU are read after the work on `stream`, or on their framework's current one.
        """
        version = integer("version", version, 0, _MAX_VERSION)
        ranks = integer("ranks", ranks, 1, MAX_RANKS)
        rank = integer("rank", rank, 0, ranks - 1)
        packer = Packer(tensors, cast_to(dtype), stream)
        with self._locks() as locks:
            Publication(self._versions, locks, packer, version, rank, ranks).run(self._keep)

    def versions(self) -> list[int]:
        """Those that are complete, oldest first."""
        listed = self._versions.listed().items()
        return [
            version for version, ranks in listed if self._versions.has_all_parts(version, ranks)
        ]

    @naming_limits
    def open(
        self,
        version: int | None = None,
        after: int | None = None,
        timeout: float | None = 0,
        *,
        framework: str = "numpy",
    ) -> Weights:
        """That version, or the newest if it is newer than `after`. It stays until it is closed.

        Raises Missing once `timeout` has passed.
        """
        if version is not None and after is not None:
            raise ValueError("Give version or after, not both.")
        wanted = None if version is None else integer("version", version, 0, _MAX_VERSION)
        oldest = wanted or (0 if after is None else integer("after", after, -1) + 1)
        converter(framework)
        limit = seconds("timeout", timeout)
        deadline = time.monotonic() + (float("inf") if limit is None else limit)
        signalled = None
        while True:
            listed = self._versions.listed()
            for number in reversed(listed):
                if number == wanted or (wanted is None and number >= oldest):
                    with contextlib.suppress(Missing):
                        return self._open(number, listed[number], framework)
            newest = max(listed, default=None)
            is_past = wanted is not None and newest is not None and newest > wanted
            is_replaced = wanted is None and newest is not None and newest >= oldest
            if is_replaced and self._versions.listed() != listed:
                continue
            if is_past or (left := deadline - time.monotonic()) <= 0:
                raise self._missing(wanted, after)
            signal, left = self._versions.keys.after(newest), min(left, _LOOK_SECONDS)
            if signal == signalled:  # The version that set it has been lost.
                time.sleep(min(left, 0.1))
            elif self._store.mget([signal], default=False, timeout=left)[0] is None:
                signalled = signal

    def delete(self) -> None:
        """Free every version, after which any number may come. Open ones stay until closed."""
        with self._locks() as locks:
            self._versions.free(locks, lambda _: True, even_listed=True)
        self._versions.delete(self._versions.under(self._versions.keys.signals))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(
            WeightSync, self._store, self.name, self._keep, copies=self._versions.copies
        ), ()

    def __repr__(self) -> str:
        return f"<WeightSync {self.name!r} at {self._store.address}>"

    def _locks(self) -> Locks:
        return Locks(self._store._own.get())

    def _open(self, version: int, ranks: int, framework: str) -> Weights:
        tensors = OpenVersion(self._versions, version, ranks, framework != "numpy")
        metadata = {"label": f"{self.name}/{version}/{tensors.identity}"}
        return Weights(
            self._versions.title(version), tensors, metadata, converter(framework), version
        )

    def _missing(self, version: int | None, after: int | None) -> Missing:
        which = f" {version}" if version is not None else "" if after is None else f" after {after}"
        has = f" It has {', '.join(map(str, whole))}." if (whole := self.versions()) else ""
        return Missing(f"{self.name!r} has no version{which}.{has}{self._versions.waiting_for()}")


def free_pending(sync: WeightSync) -> None:
    """Free the parts of versions that are not complete. No rank may be publishing."""
    with sync._locks() as locks:
        sync._versions.free(locks, lambda _: True)
