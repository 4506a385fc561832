"""The store's calls, each written once as steps. `Store` and `store.aio` both run these."""

from __future__ import annotations  # Or each nested function would build its types on every call.

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorferry.arguments import seconds
from tensorferry.errors import Missing
from tensorferry.store import protocol
from tensorferry.store.destinations import Destinations
from tensorferry.store.placement import write
from tensorferry.store.protocol import check_copies, check_key, check_keys
from tensorferry.store.requests import next_id, release_after
from tensorferry.store.session import Session
from tensorferry.store.steps import MAY_WAIT, Copy, Steps, Stream
from tensorferry.store.values import Source, check_framework, unpack, unpack_all
from tensorferry.tensors.aligned import aligned_copy, aligned_empty
from tensorferry.tensors.codec import encode, encode_all
from tensorferry.tensors.dtypes import Array, carrier

_T = TypeVar("_T")
# The library's own keys lie in these folders. Only a prefix that names a folder lists its keys.
_OWN_FOLDERS = ".queue", ".weights"
_DELETED_AT_ONCE = protocol.MAX_BATCH_KEY_BYTES // protocol.MAX_KEY_BYTES


def mset(
    session: Session,
    keys: Sequence[str],
    values: Sequence[Any],
    *,
    ttl: float | None = None,
    cache: bool = False,
    copies: int = 1,
    stream: object = None,
) -> Steps[None]:
    """Store all of the values at once, or none. With `cache`, they may be evicted to make room."""
    keys, ttl, values = check_keys(keys), seconds("ttl", ttl), list(values)
    if len(values) != len(keys):
        raise ValueError(f"There are {len(keys)} keys, but {len(values)} values.")
    return write(
        session, keys, encode_all(values), ttl, bool(cache), stream, check_copies(copies, cache)
    )


def set(
    session: Session,
    key: str,
    value: Any,
    *,
    ttl: float | None = None,
    cache: bool = False,
    copies: int = 1,
    stream: object = None,
) -> Steps[None]:
    """Store a value, in place of any earlier one. With `cache`, it may be evicted to make room.

    In a cluster, it returns once `copies` nodes hold the value.
    GPU tensors are read after the work queued on `stream`, or on their framework's current one.
    """
    ttl = None if ttl is None else seconds("ttl", ttl)
    return write(
        session,
        [check_key(key)],
        [encode(value)],
        ttl,
        bool(cache),
        stream,
        check_copies(copies, cache),
    )


def mget(
    session: Session,
    keys: Sequence[str],
    *,
    default: Any = ...,
    out: Sequence[Any] | None = None,
    timeout: float | None = 0,
    framework: str | None = None,
    copy: bool | None = None,
    stream: object = None,
) -> Steps[list[Any]]:
    """One snapshot of the keys. It waits up to `timeout` for all; `default` fills in the absent.

    `out` has an entry for each key. The other options are those of `get`.
    """
    keys = check_keys(keys)
    check_framework(framework)
    if out is not None and len(out) != len(keys):
        raise ValueError(f"There are {len(keys)} keys, but out has {len(out)} entries.")
    sources, _ = yield from fetch(session, keys, seconds("timeout", timeout), default is ...)

    def unpacked() -> list[Any]:
        return unpack_all(sources, default, framework, copy)

    if out is None:
        results: list[Any] = yield Copy(unpacked, _bytes_to_copy(sources, framework, copy))
        return results
    destinations = Destinations()
    results = destinations.match_all(keys, sources, list(out), default)
    on_gpu = destinations.follow(stream)
    yield Copy(destinations.fill, MAY_WAIT if on_gpu else _bytes_to_copy(sources, out))
    return destinations.build(results, default)


def get(
    session: Session,
    key: str,
    *,
    out: Any = None,
    timeout: float | None = 0,
    framework: str | None = None,
    copy: bool | None = None,
    stream: object = None,
) -> Steps[Any]:
    """The value, or Missing once `timeout` has passed. Tensors stay valid while referenced.

    numpy gets read-only views. Other frameworks get a copy-on-write mapping, or a copy where that
    is cheaper; `copy` insists on one or the other. `out` has the value's structure, and is checked
    whole before any of its tensors is written. Those on a GPU are written after the work queued on
    `stream`, or on their framework's current one.
    """
    outs = None if out is None else [out]
    [value] = yield from mget(
        session, [key], out=outs, timeout=timeout, framework=framework, copy=copy, stream=stream
    )
    return value


def pop(
    session: Session,
    key: str,
    *,
    timeout: float | None = 0,
    framework: str | None = None,
    copy: bool | None = None,
) -> Steps[Any]:
    """Get a value and delete it. Of several callers, exactly one gets it."""
    check_framework(framework)
    return take(session, key, timeout, lambda source: unpack(source, framework, copy))


def take(
    session: Session, key: str, timeout: float | None, read: Callable[[Source], _T]
) -> Steps[_T]:
    """Delete a value only once `read` has accepted it, and return what that gave."""
    keys, left = [check_key(key)], seconds("timeout", timeout)
    deadline = None if left is None else time.monotonic() + left
    while True:
        [source], [version] = yield from fetch(session, keys, left, True)
        assert source is not None
        value = read(source)
        if (yield protocol.Delete(next_id(), keys, version)).numbers[0]:
            return value
        del source, value
        left = None if deadline is None else max(0, deadline - time.monotonic())


def delete(session: Session, *keys: str) -> Steps[int]:
    """Delete those of the keys that are present, all at once. Returns how many were."""
    count: int = (yield protocol.Delete(next_id(), check_keys(keys), None)).numbers[0]
    return count


def delete_all(session: Session, keys: list[str]) -> Steps[int]:
    """As `delete`, for any number of keys, but not at one moment."""
    count = 0
    for start in range(0, len(keys), _DELETED_AT_ONCE):
        count += yield from delete(session, *keys[start : start + _DELETED_AT_ONCE])
    return count


def contains(session: Session, key: str) -> Steps[bool]:
    """Whether the key is present. This does not count as a use of it."""
    [found] = yield from present(session, [check_key(key)])
    return found


def present(session: Session, keys: list[str]) -> Steps[list[bool]]:
    if session.arena_map and session.alone:
        found = list(map(session.arena_map.lookup.contains, keys))
        if all(found) or not (None in found or session.has_more):
            return list(map(bool, found))
    return list(map(bool, (yield protocol.Has(next_id(), keys, False)).numbers))


def ping(session: Session) -> Steps[None]:
    """A round trip, which shows that the node is running."""
    yield protocol.Has(next_id(), [], False)


def listing(session: Session, prefix: str = "") -> Steps[dict[str, tuple[int, str | None]]]:
    """Each key's size, and in a cluster the address of its node."""
    prefix = check_key(prefix)
    found: dict[str, tuple[int, str | None]] = {}
    more, after = True, None
    while more:
        reply = yield protocol.List(next_id(), prefix, after)
        *numbers, more = reply.numbers
        nodes = reply.stats.get("nodes") or [None] * len(numbers)
        found.update(zip(reply.keys, zip(numbers, nodes, strict=True), strict=True))
        after = reply.keys[-1] if more else None
    hidden = tuple(f"{folder}/" for folder in _OWN_FOLDERS if not prefix.startswith(folder))
    return {key: each for key, each in found.items() if not key.startswith(hidden)}


def keys(session: Session, prefix: str = "") -> Steps[list[str]]:
    """The keys that start with `prefix`, sorted. Those of queues and weights must be asked for."""
    return list((yield from listing(session, prefix)))


def flush(session: Session) -> Steps[None]:
    """Returns once all earlier changes are safe on disk. Without a disk tier it does nothing."""
    yield protocol.Flush(next_id())


def stats(session: Session) -> Steps[dict[str, Any]]:
    """`capacity`, `used` and `pinned` in bytes, `keys`, and more: see docs/store.md."""
    answer: dict[str, Any] = (yield protocol.Stats(next_id())).stats
    return answer | {"transport": session.choice.transport, "skipped": session.choice.skipped}


def _bytes_to_copy(sources: list[Source | None], *options: object) -> int:
    if all(option is None for option in options):
        return 0
    return sum(source.nbytes for source in sources if source is not None)


_Fetched = tuple[list[Source | None], list[int]]


def fetch(
    session: Session, keys: list[str], timeout: float | None, need_all: bool
) -> Steps[_Fetched]:
    """Each key's bytes or None. For a single key, its version too."""
    arena_map = session.arena_map
    pins = arena_map.lookup.find(arena_map, keys) if arena_map else None
    if pins and not session.alone and not all(pin and pin.version & 1 for pin in pins):
        pins = None
    if pins is not None and (None not in pins or (timeout == 0 and not session.has_more)):
        if need_all and None in pins:
            missing = keys[pins.index(None)]
            del pins  # The traceback must not keep the others pinned.
            raise Missing(f"The store has no key {missing!r}.")
        return list(pins), [pin.version for pin in pins[:1] if pin is not None]
    del pins
    number = next_id()

    def steps(numbers: list[int]) -> Steps[_Fetched]:
        offsets, sizes, versions = numbers[::3], numbers[1::3], numbers[2::3]
        in_arena = [
            bool(version) and at >= 0 for at, version in zip(offsets, versions, strict=True)
        ]
        lent = [list(itertools.compress(each, in_arena)) for each in (offsets, sizes, versions)]
        if arena_map:
            found = map(arena_map.lookup.pin, itertools.repeat(arena_map), *lent)
        else:
            found = iter((yield Stream(lambda streams: streams.download(*lent[:2]))))
        sources: list[Source | None] = [
            next(found) if is_in_arena else None for is_in_arena in in_arena
        ]
        for place in [place for place, at in enumerate(offsets) if at < 0]:
            sources[place] = yield from excerpts(number, keys[place], sizes[place])
        return sources, versions[:1]

    try:
        reply = yield protocol.Get(number, keys, timeout, need_all, True)
        if reply.data:
            return [aligned_copy(np.frombuffer(reply.data, np.uint8))], reply.numbers[2:]
        fetched = yield from steps(reply.numbers)
    except BaseException as error:
        yield from release_after(error, number)
        raise
    yield protocol.Release(number)
    return fetched


def excerpts(get: int, key: str, nbytes: int) -> Steps[Array]:
    """Bytes of a value that the request `get` holds outside the arena."""
    memory, done = aligned_empty((nbytes,), carrier("uint8")), 0
    while done < len(memory):
        reply = yield protocol.Excerpt(next_id(), get, key, done)
        data = reply.data[: len(memory) - done]
        memory.data[done : done + len(data)] = data
        done += len(data)
    return memory
