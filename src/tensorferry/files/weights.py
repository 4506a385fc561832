"""`Weights`: named tensors to look up, or to copy in part, from a checkpoint or from a store."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorferry._native import address_of
from tensorferry.cuda import copies
from tensorferry.errors import Missing
from tensorferry.files.header import TensorInfo
from tensorferry.lifetime import Closing
from tensorferry.limits import naming_limits
from tensorferry.tensors import accelerators
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.dtypes import Array, carrier, itemsize
from tensorferry.tensors.frameworks import converter
from tensorferry.tensors.survey import OTHER_DEVICE, Survey, dense_strides
from tensorferry.transfer.boxes import BoxCopy, Located, copy_boxes, distance
from tensorferry.transfer.catalog import Catalog, Move

Convert = Callable[[Array, str], Any]


class Sources(NamedTuple):
    moves: list[tuple[Move, Located]]  # They may be cut finer than those that were asked for.
    owner: object  # Keeps the memory alive.


class Tensors(Protocol):
    """Where the tensors of a Weights are."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def catalog(self) -> Catalog: ...

    def info(self, name: str) -> TensorInfo: ...

    def view(self, name: str) -> tuple[Array, str] | None:
        """Its bits and dtype, if it lies in one piece in this host's memory."""

    def locate(self, moves: list[Move]) -> Sources: ...

    def fetch(self, moves: list[Move] | None) -> None:
        """Bring these, or all, to this host, and keep them until `close`."""

    def close(self) -> None: ...


class Weights(Closing, Mapping[str, Any]):
    """From `load` or `WeightSync.open`. A tensor is made when asked for, and outlives this."""

    def __init__(
        self,
        title: str,
        tensors: Tensors,
        metadata: dict[str, str],
        convert: Convert,
        version: int | None = None,
    ) -> None:
        self.metadata = metadata
        self.version = version
        self._title = title
        self._tensors: Tensors | None = tensors
        self._convert = convert

    def info(self, name: str) -> TensorInfo:
        """A tensor's dtype, shape and size, without touching its bytes."""
        return self._having(name).info(name)

    def __getitem__(self, name: str) -> Any:
        tensors = self._having(name)
        try:
            return self._convert(*(tensors.view(name) or self._assemble(tensors, name)))
        except TypeError as error:
            raise TypeError(f"Cannot load tensor {name!r} of {self._title}: {error}") from None

    def copy_to(self, destinations: Mapping[str, Any], *, stream: object = None) -> None:
        """Fill each tensor, Shard, list of Shards or DTensor with its slice of the named tensor.

        Nothing is written until all have been checked and their bytes are on this host. Those on
        a GPU are written after the work queued on `stream`, or on their framework's current one.
        """
        tensors, survey = self._open(), Survey(destinations, to_write=True)
        sources = tensors.locate(tensors.catalog.plan(survey, self._title))
        for event in copies.marks(survey.on_gpus(), stream):
            event.synchronize()
        survey.increment_versions()
        _fill(survey, sources)

    def fetch(self, destinations: Mapping[str, Any] | None = None) -> None:
        """Check as `copy_to` does, and bring its bytes to this host, but write nothing.

        With no destinations, it brings every tensor. The bytes stay until `close`.
        """
        tensors, moves = self._open(), None
        if destinations is not None:
            moves = tensors.catalog.plan(Survey(destinations, to_write=True), self._title)
        tensors.fetch(moves)

    def __contains__(self, name: object) -> bool:
        return name in self._open().names

    def __iter__(self) -> Iterator[str]:
        return iter(self._open().names)

    def __len__(self) -> int:
        return len(self._open().names)

    def __repr__(self) -> str:
        state = "closed" if self._tensors is None else f"{len(self)} tensors"
        return f"<Weights of {self._title!r}: {state}>"

    def close(self) -> None:
        tensors, self._tensors = self._tensors, None
        if tensors is not None:
            tensors.close()

    def _open(self) -> Tensors:
        if self._tensors is None:
            raise ValueError(f"The weights of {self._title} are closed.")
        return self._tensors

    def _having(self, name: str) -> Tensors:
        if name not in (tensors := self._open()).names:
            raise Missing(f"{self._title} has no tensor {name!r}.")
        return tensors

    def _assemble(self, tensors: Tensors, name: str) -> tuple[Array, str]:
        catalog = tensors.catalog
        dtype, shape, _ = catalog.families[catalog.find(name)[0]]
        with naming_limits:
            array = aligned_empty(shape, carrier(dtype))
        survey = Survey({name: array}, to_write=True)
        survey.forms = [form._replace(dtype=dtype) for form in survey.forms]
        _fill(survey, tensors.locate(catalog.plan(survey, self._title)))
        return array, dtype


def _fill(survey: Survey, sources: Sources) -> None:
    direct = []
    addresses: dict[int, Any] = {}  # The moves from a family's boxes share their entries.
    for move, source in sources.moves:
        form, entries = move.form, move.entries
        if form.device == OTHER_DEVICE:
            _assign(survey, move, source)
            continue
        if id(entries) not in addresses:
            addresses[id(entries)] = survey.addresses[entries]
        offset = distance(form.box, move.box, form.strides)
        destination = Located(addresses[id(entries)], offset, form.strides, form.device)
        direct.append(BoxCopy(tuple(map(len, move.box)), itemsize(form.dtype), source, destination))
    copy_boxes(direct)


def _assign(survey: Survey, move: Move, source: Located) -> None:
    """Through host memory, one box at a time."""
    form, extent = move.form, tuple(map(len, move.box))
    size, framework = itemsize(form.dtype), str(form.framework)
    starts = [inner.start - outer.start for inner, outer in zip(move.box, form.box, strict=True)]
    within = tuple(slice(at, at + count) for at, count in zip(starts, extent, strict=True))
    for place, entry in enumerate(move.entries.tolist()):
        array = aligned_empty(extent, carrier(form.dtype))
        one = source._replace(addresses=source.addresses[place : place + 1])
        staged = Located(np.array([address_of(array)]), 0, dense_strides(extent, size))
        copy_boxes([BoxCopy(extent, size, one, staged)])
        out = survey.tensors[entry]
        if math.prod(extent) < math.prod(form.extent):
            out = out.detach()[within]
        accelerators.assign(out, converter(framework)(array, form.dtype), framework)
