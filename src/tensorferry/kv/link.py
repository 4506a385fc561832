"""A prefill rank's line to all the ranks of one decode worker."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tensorferry.arguments import integer, seconds
from tensorferry.errors import Aborted, LayoutMismatch, TensorferryError
from tensorferry.kv.geometry import Geometry
from tensorferry.kv.job import Job, Report
from tensorferry.kv.layout import KVLayout
from tensorferry.kv.messages import Abort
from tensorferry.kv.peer import Consumer, telling
from tensorferry.kv.selection import check_request_id, select
from tensorferry.kv.switchboard import Switchboard, Target
from tensorferry.kv.writes import Write
from tensorferry.lifetime import Closing
from tensorferry.transfer import address as addresses


class Link(Closing):
    """Made by `KVEndpoint.connect`. Thread-safe; it dials again if a decode rank restarts."""

    def __init__(
        self, running: Callable[[], Switchboard], geometry: Geometry, ranks: Sequence[str]
    ) -> None:
        self._running = running  # A method of the endpoint, so this keeps the endpoint open.
        self._geometry = geometry
        self._closed = False
        self._key = object()  # Stands for this link in the switchboard, without keeping it alive.
        given = [ranks] if isinstance(ranks, str | os.PathLike) else ranks
        self._targets = [Target(addresses.check(address)) for address in given]
        peers = self._meet()
        found = sorted((peer.layout.tp_rank, peer.layout.tp_size) for peer in peers)
        if not found or found != [(rank, len(found)) for rank in range(len(found))]:
            raise LayoutMismatch(
                "connect needs one address for each rank of one decode worker, and got: "
                + (", ".join(f"rank {rank} of {size}" for rank, size in found) or "none")
                + "."
            )
        self._served = {t: p.layout for t, p in zip(self._targets, peers, strict=True) if p.source}

    def write_cache(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        layer: int | None = None,
        timeout: float | None = 60,
        digest: str | bytes | None = None,
        stream: object = None,
    ) -> Future[Report]:
        """Announce that these tokens of one layer, or of all, are ready. Never waits.

        Do not change them until the future is done; then, in success or failure, they are free.
        On a GPU, the work that writes them need only be queued, on the current stream or `stream`.
        """
        selection = select(self._geometry, request_id, block_ids, num_tokens, start, digest, stream)
        if layer is not None:
            layer = integer("layer", layer, 0, self._geometry.layout.layers - 1)
        timeout = seconds("timeout", timeout)
        board, sent = self._running(), _Sent(self)
        after = board.memory.before_reading(selection, layer, stream)
        with board.reactor.lock:
            board.check_open()
            if self._closed:
                raise ValueError("This link is closed.")
            write = board.sender.write(
                self._key, sent, selection, layer, timeout, len(self._served), after
            )
            sent._job = weakref.ref(write)
            if not self._served:  # Another rank has the same heads, and serves them.
                write.end()
            for target, layout in self._served.items():
                board.reach(target, functools.partial(_announce, write, layout))
        return sent

    def abort(self, request_id: str) -> None:
        """Fail the request's writes, and tell every decode rank at once. Never waits."""
        message = Abort(check_request_id(request_id))
        board = self._running()
        with board.reactor.lock:
            self._abort(board, message)

    def close(self) -> None:
        """Abort the requests that have writes under way. The endpoint keeps the connections."""
        self._closed = True
        try:
            board = self._running()
        except ValueError:  # The endpoint is closed, and has ended them.
            return
        with board.reactor.lock:
            for request in {write.request for write in board.sender.writes_of(self._key)}:
                self._abort(board, Abort(request))

    def _abort(self, board: Switchboard, message: Abort) -> None:
        for target in self._targets:
            board.reach(target, telling(message))
        for write in board.sender.writes_of(self._key, message.request):
            write.aborted = True
            write.end(Aborted(f"Request {message.request!r} was aborted."))

    def _meet(self) -> list[Consumer]:
        board = self._running()
        outcomes: list[Future[Consumer | TensorferryError]] = [Future() for _ in self._targets]
        with board.reactor.lock:
            for target, outcome in zip(self._targets, outcomes, strict=True):
                board.reach(target, outcome.set_result)
        peers = []
        for outcome in outcomes:
            if isinstance(peer := outcome.result(), TensorferryError):
                raise peer
            peers.append(peer)
        return peers


class _Sent(Future[Report]):
    """The future of a write. Cancelling it takes the blocks back first."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._job: weakref.ref[Job]
        self._link = link  # Which keeps the endpoint open.
        self._pid = os.getpid()

    def cancel(self) -> bool:
        job = self._job()
        if job is None or self._pid != os.getpid():
            return self.cancelled()
        with job.reactor.lock:
            stopped = job.stop(Aborted(f"The write of request {job.request!r} was cancelled."))
        if stopped:
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()


def _announce(write: Write, layout: KVLayout, peer: Consumer | TensorferryError) -> None:
    if isinstance(peer, TensorferryError):
        write.end(peer)
    elif (peer.layout.tp_size, peer.layout.tp_rank) != (layout.tp_size, layout.tp_rank):
        write.end(
            LayoutMismatch(
                f"The peer at {peer.address} has restarted as another rank. Connect again.\n"
                f"  before: {layout}\n  now:    {peer.layout}"
            )
        )
    elif not write.ended:
        write.announce(peer)
