"""How values get into the store: reserve space, fill it, and then commit or abort.

A client that maps the arena fills the reserved space itself. Any other sends the bytes at the
commit, so the node reserves only then. Small values go in a single request, with no reservation.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tensorferry import _native
from tensorferry.limits import naming_limits
from tensorferry.store import gpu, protocol
from tensorferry.store.arena_map import ArenaMap
from tensorferry.store.requests import next_id, release_after
from tensorferry.store.session import Session
from tensorferry.store.steps import MAY_WAIT, Copy, Steps, Stream
from tensorferry.tensors.aligned import ALIGNMENT, aligned_empty
from tensorferry.tensors.codec import Encoded
from tensorferry.tensors.dtypes import Array, carrier


class Placement:
    """Space for values of known sizes, which become visible together or not at all.

    `write` runs the whole sequence. Code that must return to its caller in between uses `reserve`,
    and then `commit` or `abort`. In between, fill the space through one of `copy_in`, `memory`,
    `buffers` and `drafts`. With no `arena_map`, that space is private until the commit.
    """

    def __init__(
        self,
        arena_map: ArenaMap | None,
        keys: list[str],
        sizes: list[int],
        ttl: float | None,
        cache: bool,
        copies: int = 1,
    ) -> None:
        self._arena_map, self._keys, self._sizes = arena_map, keys, sizes
        self._options = ttl, cache, copies
        self._id = next_id()
        self._offsets: list[int] = []  # In the arena.
        self._unsent: list[Encoded] = []
        self._has_drafts = False

    def write(self, fill: Callable[[], None], nbytes: int) -> Steps[None]:
        """Reserve, fill, and commit or abort. `nbytes` is the cost of `fill`, as for a Copy."""
        yield from self.reserve()
        try:
            yield Copy(fill, nbytes)
        except BaseException as error:
            if not isinstance(error, GeneratorExit):
                yield from self.abort()
            raise
        yield from self.commit()

    def reserve(self) -> Steps[None]:
        """If this fails, nothing stays reserved."""
        if self._arena_map:
            try:
                self._offsets = (yield protocol.Reserve(self._id, self._keys, self._sizes)).numbers
            except BaseException as error:
                yield from release_after(error, self._id)
                raise

    def copy_in(self, values: list[Encoded]) -> None:
        """From host memory, which must stay as it is until the commit: it may be sent only then."""
        if self._arena_map:
            self._arena_map.write(_walk(values), self._offsets, self._sizes)
        else:
            self._unsent = values

    def memory(self) -> tuple[Array, list[int]]:
        """Bytes that this library may write until the commit, and each value's offset in them."""
        if self._arena_map:
            return self._arena_map.writable, self._offsets
        *offsets, end = itertools.accumulate((n + -n % ALIGNMENT for n in self._sizes), initial=0)
        with naming_limits:
            memory = aligned_empty((end,), carrier("uint8"))
        self._unsent = [Encoded([each], len(each)) for each in self._slices(memory, offsets)]
        return memory, offsets

    def buffers(self) -> list[Array]:
        """As `memory`, with an array for each value, and with the pages mapped ahead."""
        if self._arena_map:
            self._arena_map.warm(self._offsets, self._sizes)
        return self._slices(*self.memory())

    def drafts(self) -> list[Array]:
        """An array for each value, which a user may keep: later writes never reach the store."""
        if not (arena_map := self._arena_map):
            return self.buffers()
        self._has_drafts = True
        return [
            arena_map.map_draft(arena_map.lookup.pin(arena_map, offset, size, 1))
            for offset, size in zip(self._offsets, self._sizes, strict=True)
        ]

    def commit(self) -> Steps[None]:
        """If this fails, nothing stays reserved."""
        number, keys, sizes = self._id, self._keys, self._sizes
        values, self._unsent = self._unsent, []
        if not self._arena_map and sum(sizes) <= protocol.INLINE_BYTES:
            return (yield from _put(keys, values, *self._options))
        try:
            self._seal_drafts()
            if not self._arena_map:
                yield protocol.Reserve(number, keys, sizes)
                yield Stream(lambda streams: streams.upload(number, _walk(values)))
            yield protocol.Commit(number, *self._options)
        except BaseException as error:
            yield from release_after(error, number)
            raise

    def abort(self) -> Steps[None]:
        self._unsent = []
        if self._arena_map:
            try:
                self._seal_drafts()
            finally:
                yield protocol.Release(self._id)

    def _seal_drafts(self) -> None:
        if self._arena_map and self._has_drafts:
            self._arena_map.seal(self._offsets)

    def _slices(self, memory: Array, offsets: list[int]) -> list[Array]:
        return [memory[at : at + size] for at, size in zip(offsets, self._sizes, strict=True)]


def write(
    session: Session,
    keys: list[str],
    values: list[Encoded],
    ttl: float | None,
    cache: bool,
    stream: object = None,
    copies: int = 1,
) -> Steps[None]:
    """Store encoded values. GPU tensors are read after the work queued on `stream` by now."""
    nbytes = 0
    for value in values:
        nbytes += value.nbytes
    is_small, on_gpu = nbytes <= protocol.INLINE_BYTES, gpu.has_tensors(values)
    if is_small and not on_gpu:
        return _put(keys, values, ttl, cache, copies)
    arena_map = None if is_small else session.arena_map
    placement = Placement(arena_map, keys, [value.nbytes for value in values], ttl, cache, copies)
    if on_gpu:
        after = gpu.marks(values, stream)
        return placement.write(lambda: gpu.download(values, placement.buffers(), after), MAY_WAIT)
    return placement.write(lambda: placement.copy_in(values), nbytes if arena_map else 0)


def _put(
    keys: list[str], values: list[Encoded], ttl: float | None, cache: bool, copies: int
) -> Steps[None]:
    number = next_id()
    try:
        yield protocol.Put(
            number, keys, [_native.join(v.parts) for v in values], ttl, cache, copies
        )
    except BaseException as error:
        yield from release_after(error, number)  # It may be waiting for room.
        raise


def _walk(values: list[Encoded]) -> _native.Walk:
    return _native.Walk.over([part for value in values for part in value.parts])
