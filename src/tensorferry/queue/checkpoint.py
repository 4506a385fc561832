"""Saving a queue to a file, and restoring it, as steps. docs/formats.md is the spec."""

import contextlib
import os

import msgspec

from tensorferry import arguments
from tensorferry.errors import Corrupt, Missing
from tensorferry.queue import calls, protocol
from tensorferry.queue.calls import Handle, abandoning
from tensorferry.queue.protocol import name_is_taken, pack_key
from tensorferry.store import calls as store
from tensorferry.store.archive import ArchiveReader, ArchiveWriter, in_sections, write_back
from tensorferry.store.requests import next_id
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps

_MAGIC = b"TFQUEUE\1"


class _Rows(msgspec.Struct, array_like=True):
    """Sections with the values of its `packs` follow it, each with their numbers as its record."""

    runs: bytes
    packs: dict[int, int]  # The size of each one that no earlier rows have named.


def save(session: Session, queue: Handle, path: str | os.PathLike[str]) -> Steps[None]:
    """Write the queue, as it is at one moment, to a file on this host. Other calls go on.

    Rows in flight count as waiting. Whatever happens, `path` is the old file or the new one.
    """
    number = next_id()

    def write(archive: ArchiveWriter) -> Steps[None]:
        yield from archive.add((yield protocol.Save(number, queue.name, queue.uid)).data)
        while (page := (yield protocol.ReadRows(next_id(), queue.name, queue.uid, number))).data:
            sizes = dict(zip(page.numbers[::2], page.numbers[1::2], strict=True))
            yield from archive.add(_Rows(page.data, sizes))
            for packs in in_sections(sizes):
                yield from _copy_packs(session, queue, packs, archive)
        yield protocol.Abandon(number)

    with contextlib.closing(ArchiveWriter(arguments.path("path", path), _MAGIC)) as archive:
        yield from abandoning(protocol.Abandon(number), write(archive))
        yield from archive.commit()


def _copy_packs(
    session: Session, queue: Handle, packs: list[int], archive: ArchiveWriter
) -> Steps[None]:
    try:
        found, _ = yield from store.fetch(session, [pack_key(queue.uid, n) for n in packs], 0, True)
    except (Missing, Corrupt) as error:
        yield from calls.stats(session, queue)  # Raises if the queue was deleted.
        raise Corrupt(
            f"Queue {queue.name!r} was not saved, since some of its rows cannot be read. Takes set "
            f"those aside: drop them then. {error}"
        ) from None
    yield from archive.add(packs, [source for source in found if source is not None])


def restore(session: Session, name: str, path: str) -> Steps[None]:
    """The queue appears whole, or not at all."""
    number = next_id()

    def read(archive: ArchiveReader) -> Steps[None]:
        with contextlib.suppress(Missing):  # Now, rather than after all of the reading.
            yield from calls.open_queue(session, name, protocol.Settings(None))
            raise ValueError(name_is_taken(name))
        if not (first := (yield from archive.read(bytes))):
            raise archive.damaged("it has no queue.")
        uid, *tasks = (yield protocol.Restore(number, name, first[0])).keys
        while section := (yield from archive.read(_Rows)):
            unwritten = dict(section[0].packs)
            yield protocol.RestoreRows(next_id(), number, section[0].runs, section[0].packs)
            while unwritten:
                packs, values = (yield from archive.read(list[int])) or ([], [])
                if not packs or [unwritten.pop(n, 0) for n in packs] != [v.nbytes for v in values]:
                    raise archive.damaged("its packs are not those that its rows name.")
                keys = [pack_key(uid, n) for n in packs]
                yield from write_back(session, dict(zip(keys, values, strict=True)))
        opened = yield from calls.open_queue(session, name, protocol.Settings(tuple(tasks)), number)
        if not isinstance(opened, Handle):
            raise ValueError(name_is_taken(name))

    with contextlib.closing(ArchiveReader(path, _MAGIC, "a queue's checkpoint")) as archive:
        yield from abandoning(protocol.Abandon(number), read(archive))
