"""A private node in a child process. It stops when its owner closes it, or dies."""

import os
import socket
import subprocess
import sys

from tensorferry.errors import PeerLost, Unavailable
from tensorferry.transfer.reactor import log
from tensorferry.transfer.wire import Message, Wire

# Our own path, so that the child finds the same packages, and not the working folder's.
_RUN = "import sys; sys.path[:] = sys.argv[1:]; from tensorferry.node import run_embedded as r; r()"


class Start(Message, frozen=True):
    token: bytes
    capacity: int | None
    folder: bytes | None
    disk_capacity: int | None
    listen: str = "127.0.0.1:0"
    directory: str | None = None


class Started(Message, frozen=True):
    address: str


class Stopped(Message, frozen=True):
    """Everything is flushed."""


class EmbeddedNode:
    def __init__(self, start: Start) -> None:
        ours, theirs = socket.socketpair()
        self._wire = Wire(ours, "the embedded node")
        self._pid = os.getpid()
        self._has_disk = start.folder is not None
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _RUN, *filter(None, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the owner, which may still need the store.
            )
        try:
            self._wire.send(start)
            self.address = self._wire.receive(Started).address
        except BaseException as error:
            self._wire.close()
            status = self.process.wait()
            if isinstance(error, PeerLost):
                raise Unavailable(f"The embedded node ended with status {status}.") from error
            raise

    def stop(self) -> None:
        """Waits for its last flush, and raises if that fails."""
        if self._pid != os.getpid():
            return
        try:
            self._wire.socket.shutdown(socket.SHUT_WR)
            self._wire.receive(Stopped)
        except OSError:
            if self._has_disk:
                log.warning("The embedded node had died. Changes since its last flush are lost.")
        finally:
            self._wire.close()
            self.process.wait()
