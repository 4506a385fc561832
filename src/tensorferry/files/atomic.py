"""Replacing a file so that a crash at any moment leaves the old one or the new one, whole."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file to write, which becomes `path`, durably, if the block succeeds."""
    folder_path, name = os.path.split(path)
    draft = f".tensorferry-{secrets.token_hex(8)}"
    try:
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, "Is a directory")
        with contextlib.ExitStack() as cleanup:
            folder = os.open(folder_path or ".", os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, folder)
            cleanup.callback(_remove, draft, folder)
            file = cleanup.enter_context(open(_create(draft, folder), "wb"))
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(path).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            if not os.fstat(file.fileno()).st_nlink:
                os.link(f"/proc/self/fd/{file.fileno()}", draft, dst_dir_fd=folder)
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            os.fsync(folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error


def _create(draft: str, folder: int) -> int:
    """With no name where the file system allows it, so that a kill leaves nothing behind."""
    try:
        return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:  # As on NFS.
            raise
        return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)


def _remove(draft: str, folder: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(draft, dir_fd=folder)
