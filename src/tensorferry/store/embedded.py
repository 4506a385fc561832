"""A private node in a child process. It stops when its owner closes it, or dies."""

import contextlib
import os
import socket
import subprocess
import sys

from tensorferry.arguments import seconds
from tensorferry.errors import Exhausted, PeerLost, Unavailable
from tensorferry.lifetime import Origin
from tensorferry.limits import OUT_OF_TASKS, naming_limits
from tensorferry.net.reactor import log
from tensorferry.net.wire import Message, Wire

# Our own path, so that the child finds the same packages, and not the working folder's.
_RUN = """import sys
sys.path[:] = sys.argv[1:]
from tensorferry.node.embedded import run_embedded
run_embedded()"""


class Start(Message, frozen=True):
    token: bytes | None  # None if the node is to follow TENSORFERRY_TOKEN_FILE, as its owner does.
    capacity: int | None
    folder: bytes | None
    disk_capacity: int | None
    listen: str = "127.0.0.1:0"
    directory: str | None = None
    io_timeout: float | None = None
    flush_every: float | None = None


class Started(Message, frozen=True):
    address: str


class Stopping(Message, frozen=True):
    """Sent as a heartbeat during the last flush, and once more when that is done."""

    done: bool


def check_flush_every(name: str, value: object, folder: object) -> float | None:
    if (every := seconds(name, value)) == 0:
        raise ValueError(
            f"{name} must be more than 0 seconds. Leave it out to flush only on demand."
        )
    if every is not None and folder is None:
        raise ValueError(f"{name} needs a dir.")
    return every


class EmbeddedNode:
    @naming_limits
    def __init__(self, start: Start) -> None:
        ours, theirs = socket.socketpair()
        self._wire = Wire(ours, "the embedded node")
        self._origin = Origin()
        self._io_timeout = start.io_timeout
        self._has_disk = start.folder is not None
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(ours.close)
            self.process = _launch(theirs)
            on_failure.pop_all()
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
        """Waits for its last flush, and raises if that fails.

        A silent node is left as it is, so that it can still flush if it runs again.
        """
        if not self._origin.is_here():
            return
        self._wire.io_timeout, is_silent = self._io_timeout, False
        try:
            self._wire.socket.shutdown(socket.SHUT_WR)
            while not self._wire.receive(Stopping).done:
                pass
        except OSError as error:
            if is_silent := isinstance(error.__cause__, TimeoutError):
                log.warning(
                    "The embedded node, process %d, is silent. It ends once it runs again.",
                    self.process.pid,
                )
            elif self._has_disk:
                log.warning("The embedded node had died. Changes since its last flush are lost.")
        finally:
            self._wire.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0 if is_silent else self._io_timeout)


def _launch(to_owner: socket.socket) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [sys.executable, "-c", _RUN, *filter(None, sys.path)],
            stdin=to_owner.fileno(),
            stdout=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the owner, which may still need the store.
        )
    except BlockingIOError as error:  # Only here does EAGAIN stand for a limit.
        text = f"Process {os.getpid()} cannot start a node: it {OUT_OF_TASKS}"
        raise Exhausted(error.errno, text) from error
