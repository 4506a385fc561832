"""`Link`: streams a prefill rank's blocks to all the ranks of one decode worker."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from tensorferry.arguments import seconds
from tensorferry.handoff.endpoint import Endpoint
from tensorferry.handoff.job import Report
from tensorferry.handoff.messages import Selection, check_request_id
from tensorferry.kv.groups import Groups
from tensorferry.kv.selection import select
from tensorferry.lifetime import Closing
from tensorferry.net.address import check as check_address

_DIGESTS = str, bytes, type(None)


class Link(Closing):
    """Made by `KVEndpoint.connect`. Thread-safe; it dials again if a decode rank restarts."""

    def __init__(
        self, endpoint: Callable[[], Endpoint], groups: Groups, ranks: Sequence[str]
    ) -> None:
        self._endpoint = endpoint  # It refers to the KVEndpoint, and so keeps that open.
        self._groups = groups
        self._last: tuple[object, Selection] = None, Selection("", (), b"")
        given = [ranks] if isinstance(ranks, str | os.PathLike) else ranks
        self._addresses = [check_address(address) for address in given]
        self._worker = endpoint().connect(self._addresses)

    def __repr__(self) -> str:
        first, *others = self._addresses
        return f"<Link to {first!r}{f' and {len(others)} more' if others else ''}>"

    def write_cache(
        self,
        request_id: str,
        block_ids: Any,
        num_tokens: int,
        *,
        start: int = 0,
        layer: int | tuple[str, int] | None = None,
        timeout: float | None = 60,
        digest: str | bytes | None = None,
        stream: object = None,
    ) -> Future[Report]:
        """Announce that these tokens of one layer, or of all, are ready. Never waits.

        Do not change them until the future is done; then, in success or failure, they are free.
        On a GPU, the work that writes them need only be queued, on the current stream or `stream`.
        """
        group, number = (None, None) if layer is None else self._groups.find_layer(layer)
        # A request's layers come one by one with the same arguments, so those are checked once.
        key = group is not None and _key(group, request_id, block_ids, num_tokens, start, digest)
        last_key, selection = self._last
        if not key or key != last_key:
            selection = select(
                self._groups, request_id, block_ids, num_tokens, start, digest, stream, only=group
            )
            self._last = key, selection
        timeout = seconds("timeout", timeout)
        return self._endpoint().write(self._worker, selection, number, timeout, stream, self)

    def abort(self, request_id: str) -> None:
        """Fail the request's writes, and tell every decode rank at once. Never waits."""
        request = check_request_id(request_id)
        self._endpoint().abort(self._worker, request)

    def close(self) -> None:
        """Abort the requests that have writes under way. The endpoint keeps the connections."""
        self._worker.closed = True
        try:
            endpoint = self._endpoint()
        except ValueError:  # The endpoint is closed, and has ended them.
            return
        endpoint.abort_unfinished(self._worker)


def _key(group: str, request: Any, block_ids: Any, end: Any, start: Any, digest: Any) -> object:
    """Equal for calls that select the same. None unless the arguments are of the usual types."""
    if group and type(block_ids) is not dict:
        return None
    table = block_ids.get(group) if group else block_ids
    is_usual = type(end) is type(start) is int and type(request) is str
    if not (is_usual and type(table) in (list, np.ndarray) and isinstance(digest, _DIGESTS)):
        return None
    copy = table[:] if type(table) is list else (table.dtype, table.shape, table.tobytes())
    return group, request, end, start, digest, copy
