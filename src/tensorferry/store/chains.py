"""Chains of cache values of one size, which the caller copies straight into and out of the arena.

A block is useless without those before it, so each call tells the node which keys form the chain.
A value is the pair of a description, in the caller's terms, and a tensor of bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorferry._native import address_of
from tensorferry.errors import Corrupt, LayoutMismatch, StoreFull
from tensorferry.net.reactor import log
from tensorferry.store import calls, protocol
from tensorferry.store.placement import Placement
from tensorferry.store.requests import next_id
from tensorferry.store.session import Session
from tensorferry.store.steps import Copy, Steps
from tensorferry.store.values import Source
from tensorferry.tensors import codec
from tensorferry.tensors.aligned import ALIGNMENT
from tensorferry.transfer.plan import Numbers

_BATCH_BYTES = 64 << 20
_BATCH_KEYS = 4096

# Gets the blocks' places in the chain, and the address of each one's bytes.
Gather = Callable[[Numbers, Numbers], None]
Scatter = Callable[[Numbers, Numbers, bytes], None]  # Also the description that they have.


class Form(NamedTuple):
    description: bytes
    nbytes: int  # Of the tensor.
    header: bytes
    stored_bytes: int

    @classmethod
    def of(cls, description: bytes, nbytes: int) -> Form:
        encoded = codec.encode((description, np.broadcast_to(np.uint8(0), nbytes)))
        header, total = encoded.parts[0], encoded.nbytes
        assert isinstance(header, bytes)
        return cls(description, nbytes, header, total)

    @property
    def batch(self) -> int:
        return min(max(1, _BATCH_BYTES // self.stored_bytes), _BATCH_KEYS)


def present(session: Session, keys: list[str]) -> Steps[list[bool]]:
    """This does not count as a use of them."""
    found = []
    for start in range(0, len(keys), _BATCH_KEYS):
        found += yield from calls.present(session, keys[start : start + _BATCH_KEYS])
    return found


def leading(session: Session, keys: list[str]) -> Steps[int]:
    """How many of the first keys are present. This does not count as a use of them."""
    for start in range(0, len(keys), _BATCH_KEYS):
        found = yield from calls.present(session, keys[start : start + _BATCH_KEYS])
        if not all(found):
            return start + found.index(False)
    return len(keys)


def save(session: Session, keys: list[str], first: int, form: Form, gather: Gather) -> Steps[int]:
    """Store the absent blocks from `first` on, and return how many those were.

    The tail goes first, so of a chain that is longer than the store, the head stays.
    """
    yield from _touch(session, keys, "saving")
    written, stop, batch = 0, len(keys), form.batch
    while stop > first:
        places = range(stop - 1, max(first, stop - batch) - 1, -1)
        found = yield from calls.present(session, [keys[place] for place in places])
        absent = [place for place, present in zip(places, found, strict=True) if not present]
        try:
            if absent:
                fill = functools.partial(gather, np.array(absent, np.int64))
                yield from _write(session, [keys[place] for place in absent], form, fill)
        except StoreFull:
            if len(absent) == 1:
                yield from _touch(session, keys, "saved")
                raise
            batch = len(absent) // 2
            continue
        written, stop = written + len(absent), places[-1]
    if written:
        yield from _touch(session, keys, "saved")
    return written


def load(session: Session, keys: list[str], first: int, form: Form, scatter: Scatter) -> Steps[int]:
    """Copy out blocks from `first` up to the first absent one, and return the place of that."""
    stop = first + (yield from leading(session, keys[first:]))
    if first < stop:  # So that they are not evicted while they are read.
        yield from _touch(session, keys[:stop], "load")
    while first < stop:
        batch = keys[first : min(first + form.batch, stop)]
        try:
            sources, _ = yield from calls.fetch(session, batch, 0, False)
        except Corrupt as error:  # Otherwise no save would ever replace it.
            log.warning("Dropping %d cached blocks: %s", len(batch), error)
            yield from calls.delete(session, *batch)
            break
        count = next((i for i, source in enumerate(sources) if source is None), len(batch))
        copy_out = functools.partial(_copy_out, sources[:count], first, form, scatter)
        yield Copy(copy_out, count * form.nbytes)
        del sources, copy_out
        first += count
        if count < len(batch):
            break
    yield from _touch(session, keys[:first], "load")
    return first


def clear(session: Session, prefix: str) -> Steps[int]:
    keys = yield from calls.keys(session, prefix)
    for start in range(0, len(keys), _BATCH_KEYS):
        yield from calls.delete(session, *keys[start : start + _BATCH_KEYS])
    return len(keys)


def _touch(session: Session, keys: list[str], step: protocol.Step) -> Steps[None]:
    for stop in range(len(keys), 0, -_BATCH_KEYS):
        start = max(0, stop - _BATCH_KEYS - 1)
        chain = protocol.Chain(step, has_head=start == 0)
        yield protocol.Has(next_id(), keys[start:stop][::-1], True, chain)


def _write(
    session: Session, keys: list[str], form: Form, fill: Callable[[Numbers], None]
) -> Steps[None]:
    size, header = form.stored_bytes, form.header
    placement = Placement(session.arena_map, keys, [size] * len(keys), ttl=None, cache=True)

    def fill_in() -> None:
        memory, offsets = placement.memory()
        data = memory.data
        for offset in offsets:
            data[offset + size - ALIGNMENT : offset + size] = bytes(ALIGNMENT)  # The padding.
            data[offset : offset + len(header)] = header
        fill(np.array(offsets, np.int64) + address_of(memory) + len(header))

    return placement.write(fill_in, size * len(keys))


def _copy_out(sources: list[Source | None], first: int, form: Form, scatter: Scatter) -> None:
    groups: dict[bytes, list[tuple[int, int]]] = {}
    for place, source in enumerate(sources, first):
        assert source is not None
        description, offset = _parse(source, form)
        groups.setdefault(description, []).append((place, address_of(source) + offset))  # type: ignore[arg-type]
    for description, blocks in groups.items():
        places, addresses = np.array(blocks, np.int64).T.copy()
        scatter(places, addresses, description)


def _parse(source: Source, form: Form) -> tuple[bytes, int]:
    """The description, and where `form.nbytes` bytes lie."""
    start = memoryview(source)[: len(form.header)].tobytes()  # type: ignore[arg-type]
    if start == form.header and source.nbytes == form.stored_bytes:
        return form.description, len(form.header)
    match codec.decode(source, lambda frame: frame):
        case (bytes(description), codec.Frame() as frame):
            if frame.view(source).nbytes == form.nbytes:
                return description, frame.offset
            raise LayoutMismatch(
                f"A stored block is {description!r}, of another size than {form.description!r}."
            )
    raise Corrupt("Another kind of value has been stored under a cached block's key.")
