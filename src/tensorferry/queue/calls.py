"""A queue's calls, each written once as steps. `Queue` and `queue.aio` both run these."""

from __future__ import annotations  # Or each nested function would build its types on every call.

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from tensorferry.arguments import seconds
from tensorferry.errors import Corrupt, Missing, PeerLost, StoreFull
from tensorferry.queue import packs, protocol
from tensorferry.queue.checks import (
    check_distinct,
    check_groups,
    check_names,
    check_rows,
    check_version,
)
from tensorferry.queue.columns import as_columns
from tensorferry.queue.protocol import MAX_FIELDS, BatchSpec, Label, Places, Requester, pack_key
from tensorferry.queue.repacking import repack
from tensorferry.queue.unpacking import read_rows
from tensorferry.store import calls as store
from tensorferry.store import placement
from tensorferry.store.batch_mappings import BatchMappings
from tensorferry.store.protocol import MAX_BATCH
from tensorferry.store.requests import next_id
from tensorferry.store.session import Session
from tensorferry.store.steps import Copy, Steps, Via
from tensorferry.store.values import Source, check_framework
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.codec import Encoded
from tensorferry.tensors.dtypes import carrier

FULL_SECONDS = 10  # How long a write with no timeout tries again while the store itself is full.
_T = TypeVar("_T")
_decode_places = msgspec.msgpack.Decoder(Places).decode


class Handle(NamedTuple):
    name: str
    uid: str
    tasks: tuple[str, ...]


class Taken(NamedTuple):
    holder: int
    number: int
    rows: list[int]
    groups: list[Label]
    versions: list[int | None]
    columns: dict[str, list[Any]]


def open_queue(
    session: Session, name: str, settings: protocol.Settings, restore: int | None = None
) -> Steps[Handle | str]:
    """The queue, or else the address of the node to ask for it."""
    reply = yield protocol.Open(next_id(), name, settings, restore)
    return reply.stats.get("home") or Handle(name, reply.keys[0], tuple(reply.keys[1:]))


def put(
    session: Session,
    queue: Handle,
    columns: Mapping[str, Any],
    *,
    rows: Iterable[int] | None = None,
    groups: Iterable[int | str] | None = None,
    version: int | None = None,
    timeout: float | None = None,
) -> Steps[list[int]]:
    """Add rows, or with `rows`, add or replace fields of those. Returns the rows' ids.

    `columns` is a dict or a TensorDict. A column is a list with a store value for each row, or one
    stacked tensor. `groups` has each new row's group id. `version` is that of the weights which
    made these rows. Only new rows wait for room. All of it is written, or none.
    """
    columns = as_columns(columns)
    if rows is not None and groups is not None:
        raise ValueError("groups are for new rows, so they cannot go with rows.")
    fields, timeout = check_names("the columns", columns, MAX_FIELDS), seconds("timeout", timeout)
    ids = None if rows is None else check_rows(rows)
    labels = None if groups is None else check_groups(groups)
    version = None if version is None else check_version(version)
    check_distinct("rows", ids or ())
    count = _count(columns, rows=ids, groups=labels)
    packed = [packs.pack(*each) for each in zip(fields, columns.values(), strict=True)]
    values = [value for _, some in packed for value in some]
    if len(values) > MAX_BATCH:
        raise ValueError("These values are too large for one put.")
    number, nbytes = next_id(), sum(value.nbytes for value in values)
    new_rows, started = count if ids is None else None, time.monotonic()

    def steps() -> Steps[list[int]]:
        grouped = labels is not None
        admit = protocol.Admit(
            number, queue.name, queue.uid, len(values), nbytes, new_rows, grouped, timeout
        )
        [first] = (yield admit).numbers
        keys = [pack_key(queue.uid, first + offset) for offset in range(len(values))]
        deadline = time.monotonic() + FULL_SECONDS if timeout is None else started + timeout
        yield from _write(session, queue, keys, values, deadline)
        described = [column for column, _ in packed]
        [first] = (
            yield protocol.Append(number, queue.name, queue.uid, described, ids, labels, version)
        ).numbers
        return list(range(first, first + count)) if ids is None else ids

    return abandoning(protocol.Abandon(number), steps())


def _count(columns: Mapping[str, Any], **others: Sequence[object] | None) -> int:
    if not columns:
        raise ValueError("There are no columns.")
    counts = {f"column {name!r}": len(each) for name, each in columns.items()}
    counts |= {name: len(each) for name, each in others.items() if each is not None}
    first, count = next(iter(counts.items()))
    for name, other in counts.items():
        if other != count:
            raise ValueError(f"The lengths differ: {first} has {count}, but {name} has {other}.")
    if count > protocol.MAX_ROWS or count * len(columns) > protocol.MAX_WRITTEN:
        raise ValueError(
            f"A put has at most {protocol.MAX_ROWS:,} rows and {protocol.MAX_WRITTEN:,} values."
        )
    return count


def _write(
    session: Session, queue: Handle, keys: list[str], values: list[Encoded], deadline: float
) -> Steps[None]:
    """Room may come at any time, and unannounced: a consumer only has to drop its views."""
    while keys:
        try:
            return (yield from placement.write(session, keys, values, None, False))
        except StoreFull:
            if (left := deadline - time.monotonic()) <= 0:
                raise
        # The node times this pause, which so needs no thread. No pack has the number -1.
        yield from store.fetch(session, [pack_key(queue.uid, -1)], min(left, 0.02), False)


def abandoning(abandon: protocol.Abandon, steps: Steps[_T]) -> Steps[_T]:
    try:
        return (yield from steps)
    except BaseException as error:
        if not isinstance(error, GeneratorExit):
            with contextlib.suppress(PeerLost):
                yield abandon
        raise


def take(
    session: Session,
    queue: Handle,
    spec: BatchSpec,
    requester: Requester,
    timeout: float | None,
    framework: str | None,
) -> Steps[Taken]:
    number = next_id()

    def steps() -> Steps[Taken]:
        reply = yield protocol.Take(number, queue.name, queue.uid, spec, requester, timeout)
        places, copy = _decode_places(reply.data), bool(reply.numbers)
        try:
            columns = yield from _read(session, queue, places, spec.fields, framework, copy)
        except (Missing, Corrupt) as error:
            # This counts as a try, so that a damaged row cannot hold up the rest for ever.
            failed = yield from _unreadable(session, queue, places)
            yield protocol.Settle(next_id(), requester.holder, number, False, failed or None)
            yield from stats(session, queue)  # Raises if the queue was deleted.
            raise _damaged(queue, error) from None
        if copy:
            yield protocol.Copied(number, requester.holder)
        return Taken(requester.holder, number, places.rows, places.groups, places.versions, columns)

    return abandoning(protocol.Abandon(number, requester.holder), steps())


def _unreadable(session: Session, queue: Handle, places: Places) -> Steps[list[int]]:
    bad = set()
    for number in set().union(*places.packs):
        try:
            yield from store.fetch(session, [pack_key(queue.uid, number)], 0, True)
        except (Missing, Corrupt):
            bad.add(number)
    return [row for row, *each in zip(places.rows, *places.packs, strict=True) if bad & set(each)]


def _damaged(queue: Handle, error: Exception) -> Corrupt:
    return Corrupt(f"Some rows of queue {queue.name!r} cannot be read. {error}")


def _read(
    session: Session,
    queue: Handle,
    places: Places,
    fields: Sequence[str],
    framework: str | None,
    copy: bool = False,
) -> Steps[dict[str, list[Any]]]:
    wanted: dict[int, list[int]] = {}
    for numbers, positions in zip(places.packs, places.positions, strict=True):
        start = 0
        for number, run in itertools.groupby(numbers):
            end = start + len(list(run))
            wanted.setdefault(number, []).extend(positions[start:end])
            start = end
    keys = [pack_key(queue.uid, number) for number in wanted]
    if nearby := session.nearby:  # Through the caller's own node, which keeps a copy for its host.
        found, _ = yield Via(nearby, store.fetch(nearby, keys, 0, True))
    else:
        found, _ = yield from store.fetch(session, keys, 0, True)
    sources = [source for source in found if source is not None]

    def finish() -> dict[str, list[Any]]:
        read = _copy_rows if copy else functools.partial(read_rows, mappings=BatchMappings())
        values = {
            number: iter(read(source, positions, framework))
            for (number, positions), source in zip(wanted.items(), sources, strict=True)
        }
        return {
            field: list(map(next, map(values.__getitem__, numbers)))
            for field, numbers in zip(fields, places.packs, strict=True)
        }

    columns: dict[str, list[Any]] = yield Copy(finish, sum(source.nbytes for source in sources))
    return columns


def _copy_rows(source: Source, positions: Sequence[int], framework: str | None) -> list[Any]:
    """As `read_rows`, but they do not keep the rest of the pack."""
    own = repack(source, positions)
    memory = aligned_empty((len(own),), carrier("uint8"))
    memory.data[:] = own
    return read_rows(memory, range(len(positions)), framework)


def get(
    session: Session,
    queue: Handle,
    rows: Iterable[int],
    fields: Iterable[str],
    *,
    framework: str | None = None,
) -> Steps[dict[str, list[Any]]]:
    """A list for each field, with an entry for each row. Missing if one is not there.

    This consumes nothing, and reads rows that are in flight or set aside too.
    """
    ids, names, before = check_rows(rows), check_names("fields", fields, MAX_FIELDS), None
    check_framework(framework)
    while True:  # A field may be replaced between the two steps.
        places = _decode_places(
            (yield protocol.Locate(next_id(), queue.name, queue.uid, ids, names)).data
        )
        try:
            return (yield from _read(session, queue, places, names, framework))
        except Missing as error:
            if places == before:
                raise _damaged(queue, error) from None
            before = places


def settle(session: Session, taken: Taken, ack: bool, failed: list[int] | None) -> Steps[None]:
    yield protocol.Settle(next_id(), taken.holder, taken.number, ack, failed)


def claim(session: Session, taken: Taken, holder: int) -> Steps[Taken]:
    yield protocol.Claim(number := next_id(), taken.holder, taken.number, holder)
    return taken._replace(holder=holder, number=number)


def drop(session: Session, queue: Handle, rows: Iterable[int]) -> Steps[None]:
    """Free these rows, for every task. Later writes to them are ignored."""
    yield protocol.Drop(next_id(), queue.name, queue.uid, check_rows(rows))


def drop_older(session: Session, queue: Handle, version: int) -> Steps[int]:
    """Drop the rows of earlier versions, with their groups, now and whenever more come.

    Returns how many went. Rows in flight go only once their batch has been settled.
    """
    version, count, has_more = check_version(version), 0, True
    while has_more:
        reply = yield protocol.DropOlder(next_id(), queue.name, queue.uid, version)
        count, has_more = count + reply.numbers[0], reply.numbers[1]
    return count


def flush(session: Session, queue: Handle) -> Steps[None]:
    """Flush the store of the queue's own node. Without a disk tier it does nothing."""
    yield from store.flush(session)
    yield from stats(session, queue)  # Raises if a restart has lost the queue.


def failed(session: Session, queue: Handle) -> Steps[list[int]]:
    """The ids of the rows that are set aside, in order. Read, `retry` or `drop` them."""
    rows: list[int] = []
    while page := (
        yield protocol.ListFailed(next_id(), queue.name, queue.uid, rows[-1] if rows else -1)
    ).numbers:
        rows += page
    return rows


def retry(session: Session, queue: Handle, rows: Iterable[int]) -> Steps[None]:
    """Deliver rows that were set aside again, with their groups, and with all of their tries."""
    yield protocol.Retry(next_id(), queue.name, queue.uid, check_rows(rows))


def finish(session: Session, queue: Handle) -> Steps[None]:
    """Take no more new rows. Each task gets a short last batch, and then Finished."""
    yield protocol.Finish(next_id(), queue.name, queue.uid)


def delete(session: Session, queue: Handle) -> Steps[None]:
    """Remove the queue and its rows, for every process. Calls on it then raise Missing."""
    yield protocol.Destroy(next_id(), queue.name, queue.uid)


def stats(session: Session, queue: Handle) -> Steps[dict[str, Any]]:
    """`rows`, `bytes`, and each task's `depth` and `in_flight`, and more: see docs/queue.md."""
    answer: dict[str, Any] = (yield protocol.Describe(next_id(), queue.name, queue.uid)).stats
    return answer
