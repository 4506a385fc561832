"""A file of stored values, in checked sections. Checkpoints are made of it: see docs/formats.md."""

import contextlib
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, BinaryIO, TypeVar

import msgspec
import xxhash

from tensorferry import _native
from tensorferry.errors import Corrupt, Unavailable
from tensorferry.files.atomic import replacing
from tensorferry.files.mapping import file_size, open_regular
from tensorferry.store import placement
from tensorferry.store.session import Session
from tensorferry.store.steps import MAY_WAIT, Copy, Steps
from tensorferry.tensors.codec import Encoded

_K = TypeVar("_K")
_T = TypeVar("_T")
_PREFIX = struct.Struct("<QQ")  # A section's: the length of its header, and that one's checksum.
_SECTION_BYTES, _SECTION_VALUES = 16 << 20, 2048
_WRITTEN_AT_ONCE = 1 << 20  # A store with a disk tier may have little memory.


class _Header(msgspec.Struct, array_like=True):
    record: msgspec.Raw
    sizes: list[Annotated[int, msgspec.Meta(ge=1)]]
    checksums: list[int]


def in_sections(sizes: Mapping[_K, int], limit: int = _SECTION_BYTES) -> Iterator[list[_K]]:
    """Values by their sizes, as few at a time as are worth holding in memory together."""
    section: list[_K] = []
    nbytes = 0
    for name, size in sizes.items():
        if section and (nbytes + size > limit or len(section) == _SECTION_VALUES):
            yield section
            section, nbytes = [], 0
        section.append(name)
        nbytes += size
    if section:
        yield section


def write_back(session: Session, values: Mapping[str, Encoded]) -> Steps[None]:
    """Stores values that were read from an archive, by key."""
    for keys in in_sections({key: each.nbytes for key, each in values.items()}, _WRITTEN_AT_ONCE):
        yield from placement.write(session, keys, [values[key] for key in keys], None, False)


class ArchiveWriter:
    """Its calls are steps. Unless `commit` succeeds before `close`, `path` stays as it was.

    `magic` is 8 bytes, of which the last is the version.
    """

    def __init__(self, path: str, magic: bytes) -> None:
        self._draft = contextlib.ExitStack()
        self._file = self._draft.enter_context(replacing(path)).fileno()
        self._magic, self._end = magic, len(magic)

    def add(self, record: object, values: Sequence[Any] = ()) -> Steps[None]:
        """`values` are the bytes of stored ones, as `calls.fetch` gives them."""

        def write() -> None:
            sizes = [value.nbytes for value in values]
            checksums = [xxhash.xxh3_64_intdigest(value) for value in values]
            self._append(msgspec.msgpack.encode([record, sizes, checksums]), values)

        yield Copy(write, MAY_WAIT)

    def commit(self) -> Steps[None]:
        def write() -> None:
            self._append(b"", ())
            with self._draft:
                os.pwrite(self._file, self._magic, 0)

        yield Copy(write, MAY_WAIT)

    def close(self) -> None:
        # Not with the caller's own error: one from a socket would be taken for the file's.
        self._draft.__exit__(GeneratorExit, GeneratorExit(), None)

    def _append(self, header: bytes, values: Sequence[Any]) -> None:
        prefix = _PREFIX.pack(len(header), xxhash.xxh3_64_intdigest(header, self._end))
        parts: list[Any] = [prefix, header, *values]
        nbytes = sum(memoryview(part).nbytes for part in parts)
        with self._draft:  # It adds the path to an error.
            _native.write_file(self._file, self._end, _native.Walk.over(parts))
            if values:  # This starts their way to the disk, for which the commit would else wait.
                os.posix_fadvise(self._file, self._end, nbytes, os.POSIX_FADV_DONTNEED)
            self._draft = self._draft.pop_all()
        self._end += nbytes


class ArchiveReader:
    """Raises Corrupt unless the file is just as it was written. `kind` names it in errors."""

    def __init__(self, path: str, magic: bytes, kind: str) -> None:
        self._path = path
        with contextlib.ExitStack() as on_failure:
            self._file: BinaryIO = on_failure.enter_context(open_regular(path))
            self._size, found = file_size(self._file), self._file.read(len(magic))
            if found[:-1] == magic[:-1] and found > magic:
                raise Unavailable(f"{path} is in format {found[-1]}. Upgrade tensorferry.")
            if found != magic:
                raise Corrupt(f"{path} is not {kind}.")
            self.close = on_failure.pop_all().close

    def read(self, record: type[_T]) -> Steps[tuple[_T, list[Encoded]] | None]:
        """A section's record, which must have that type, and its values. None at the end."""
        section: tuple[_T, list[Encoded]] | None = yield Copy(lambda: self._read(record), MAY_WAIT)
        return section

    def damaged(self, how: object) -> Corrupt:
        return Corrupt(f"{self._path} is damaged: {how}")

    def _read(self, kind: type[_T]) -> tuple[_T, list[Encoded]] | None:
        start = self._file.tell()
        length, checksum = _PREFIX.unpack(self._bytes(_PREFIX.size))
        if xxhash.xxh3_64_intdigest(data := self._bytes(length), start) != checksum:
            raise self.damaged(f"the section at byte {start:,} fails its checksum.")
        if not length:
            if self._file.tell() != self._size:
                raise self.damaged("it goes on after its end.")
            return None
        try:
            header = msgspec.msgpack.decode(data, type=_Header)
            record = msgspec.msgpack.decode(header.record, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise self.damaged(f"{error}.") from error
        values = list(map(self._bytes, header.sizes))
        if list(map(xxhash.xxh3_64_intdigest, values)) != header.checksums:
            raise self.damaged(f"a value after byte {start:,} fails its checksum.")
        return record, [Encoded([value], len(value)) for value in values]

    def _bytes(self, count: int) -> bytes:
        fits = count <= self._size - self._file.tell()
        if not fits or len(data := self._file.read(count)) != count:
            raise self.damaged("it is cut short.")
        return data
