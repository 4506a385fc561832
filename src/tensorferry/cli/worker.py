"""An object in a child process, for commands that need two sides.

The child runs this file, and needs only the standard library to do so. Calls are pickled, which is
safe here alone: the pipe joins a process to the child that it started.
"""

import importlib
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

# Without the working folder on the path, where a user's file could shadow a library.
_RUN_THIS_FILE = (
    f"import sys; del sys.path[0]; import runpy; runpy.run_path({__file__!r}, None, '__main__')"
)


class Worker:
    """`target` is "module:Class". The first `result` tells whether it could be constructed."""

    def __init__(
        self,
        target: str,
        *args: object,
        python: Sequence[str] = (sys.executable,),
        env: Mapping[str, str] | None = None,
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*python, "-c", _RUN_THIS_FILE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # A library's chatter must not end up in our JSON.
                env=env,
            )
        self._pipe = Connection(ours.detach())
        self._target = target
        self.start(target, *args)

    def start(self, method: str, *args: object, **options: object) -> None:
        self._pipe.send((method, args, options))

    def result(self, timeout: float | None = 120) -> Any:
        """That of the oldest call that is still unanswered. Its exception is raised here."""
        if not self._pipe.poll(timeout):
            raise TimeoutError(f"{self._target} did not answer within {timeout} s.")
        try:
            failed, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait(10)
            raise ChildProcessError(f"{self._target} ended with status {status}.") from None
        if failed:
            raise value
        return value

    def call(self, method: str, *args: object, **options: object) -> Any:
        self.start(method, *args, **options)
        return self.result()

    def close(self) -> None:
        self._pipe.close()
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(pipe: Connection) -> None:
    served = None
    while True:
        name, args, options = pipe.recv()
        try:
            if served is None:
                module, _, attribute = name.partition(":")
                served, value = getattr(importlib.import_module(module), attribute)(*args), None
            else:
                value = getattr(served, name)(*args, **options)
            pipe.send((False, value))
        except Exception as error:  # noqa: BLE001 - It is raised in the parent.
            pipe.send((True, _portable(error)))


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:  # noqa: BLE001 - A library's exception may fail to rebuild in any way.
        return ChildProcessError(f"{type(error).__name__}: {error}")
    return error


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and ends us.
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit()
