"""The files of large values. Each ends with its entry, so that it can outlive the catalogue."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from tensorferry.net.reactor import log
from tensorferry.node.disk.catalogue import FILE_NAME, Entry, decode, encode, sync_folder

_MAX_TRAILER = 8192  # A key has at most 4,096 bytes.


def _trailer(entry: Entry) -> bytes:
    record = encode(entry)
    return record + len(record).to_bytes(4, "little")


class ValueFiles:
    """Every change is durable when its call returns."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "values"
        self.path.mkdir(mode=0o700, exist_ok=True)

    def names(self) -> set[str]:
        return set(filter(re.compile(FILE_NAME).fullmatch, os.listdir(self.path)))

    def write(self, values: list[tuple[Entry, memoryview]]) -> None:
        for entry, data in values:
            with open(self.path / str(entry.file), "xb") as file:
                file.write(data)
                file.write(_trailer(entry))
                file.flush()
                os.fsync(file.fileno())
        if values:
            sync_folder(self.path)

    def read(self, entry: Entry, into: memoryview) -> bool:
        """Whether the file is there, with the right length. One from format 1 has no trailer."""
        with contextlib.suppress(FileNotFoundError), open(self.path / str(entry.file), "rb") as f:
            return f.readinto(into) == len(into) and f.read(_MAX_TRAILER) in (b"", _trailer(entry))
        return False

    def entry(self, name: str) -> Entry | None:
        """What the file says of itself, if that is sound."""
        with open(self.path / name, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_TRAILER))
            tail = file.read()
        entry = decode(tail[-4 - int.from_bytes(tail[-4:], "little") : -4], Entry)
        return entry if entry and entry.file == name else None

    def remove(self, entries: Iterable[Entry]) -> set[int]:
        """Returns the ids of those whose files could not be removed."""
        stuck, with_files = set(), [entry for entry in entries if entry.file]
        for entry in with_files:
            try:
                (self.path / str(entry.file)).unlink(missing_ok=True)
            except OSError as error:
                log.warning("Cannot free the disk space of a deleted value: %s", error)
                stuck.add(entry.id)
        if with_files:
            sync_folder(self.path)
        return stuck
