"""A folder of listeners' socket files, for processes of one host in several network namespaces."""

import contextlib
import os
import re
import socket
import stat

from tensorferry.arguments import path_variable

VARIABLE = "TENSORFERRY_SOCKET_DIR"
_NAME = re.compile(r"[0-9a-f]{32}\.sock")


def folder() -> str | None:
    return path_variable(VARIABLE)


def paths(folder: str | None, incarnation: bytes) -> list[str]:
    """That of a listener's file, if there is a folder."""
    return [os.path.join(folder, f"{incarnation.hex()}.sock")] if folder else []


def remove_stale(folder: str) -> None:
    """Remove the files of listeners that ended without closing, as far as this user may."""
    with contextlib.suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):
                if _is_stale(path := os.path.join(folder, name)):
                    os.unlink(path)


def _is_stale(path: str) -> bool:
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        return False
    # A live listener never sees a datagram socket, which fails with another error. So does one
    # that is bound and has yet to listen.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return True
    return False
