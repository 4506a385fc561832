"""The main function of an embedded node. `store/embedded.py` starts it."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from tensorferry.capacity import available_memory
from tensorferry.errors import Exhausted, PeerLost, TensorferryError
from tensorferry.limits import start_thread
from tensorferry.net.auth import Token
from tensorferry.net.wire import Refusal, Wire
from tensorferry.node.daemon import Node, StopRequest, leave
from tensorferry.store.embedded import Start, Started, Stopping


def run_embedded() -> NoReturn:
    """Its owner is on standard input."""
    stop_request, owner = StopRequest(), Wire(socket.socket(fileno=0), "the store's owner")
    try:
        start = owner.receive(Start)
        node = Node(
            Token(start.token),
            [start.listen],
            None,
            available_memory()[0] // 2 if start.capacity is None else start.capacity,
            os.fsdecode(start.folder) if start.folder else None,
            start.disk_capacity,
            allocate_now=start.directory is not None,
            directory=start.directory,
            flush_every=start.flush_every,
        )
        node.join()
        owner.send(Started(node.address))
        stop_request.wait(owner.socket)
        with _heartbeat(owner, start.io_timeout):
            node.stop()
        owner.send(Stopping(done=True))
    except PeerLost:
        pass
    except TensorferryError as error:
        try:
            owner.send(Refusal.of(error))
        except PeerLost:
            print(f"tensorferry: {error}", file=sys.stderr)
        leave(1)
    leave(0)


@contextlib.contextmanager
def _heartbeat(owner: Wire, io_timeout: float | None) -> Iterator[None]:
    """Keeps the owner waiting for as long as the block runs."""
    ended, thread = threading.Event(), None

    def beat() -> None:
        with contextlib.suppress(TensorferryError):
            while not ended.wait(io_timeout and io_timeout / 3):
                owner.send(Stopping(done=False))

    with contextlib.suppress(Exhausted):  # The flush matters more.
        thread = start_thread("heartbeat", beat)
    try:
        yield
    finally:
        ended.set()
        if thread:
            thread.join(1)  # Its owner may not be reading.
