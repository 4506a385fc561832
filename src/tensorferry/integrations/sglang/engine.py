"""SGLang's `KVTransferEngine`, on a table endpoint. It does not import SGLang."""

import logging
import threading
from collections.abc import Callable, Sequence

from tensorferry._native import Table
from tensorferry.errors import Aborted, LayoutMismatch, TensorferryError
from tensorferry.transfer.tables.endpoint import TableEndpoint
from tensorferry.transfer.tables.settings import Settings

log = logging.getLogger(__package__)
FAILED = -1


class Chunk(threading.local):
    """What a transfer thread is sending, which SGLang's calls to its engine do not say."""

    def __init__(self) -> None:
        self.requests: dict[str, str] = {}  # As each session knows the request.
        self.model: Callable[[], str] = str
        self.error: Exception | None = None  # Of the latest transfer that failed.
        self.gathered: dict[str, Table] | None = None

    @property
    def was_refused(self) -> bool:
        """Then only this request has failed, and the session is as good as before."""
        return isinstance(self.error, Aborted | LayoutMismatch)


class TransferEngine:
    """Thread-safe. A transfer returns 0 once its bytes are in place, and otherwise FAILED."""

    def __init__(self, settings: Settings) -> None:
        self.endpoint = TableEndpoint(settings)
        self.session_id = self.endpoint.address
        self.ib_device = ",".join(settings.nic_options.nics) or None
        self.chunk = Chunk()

    def get_session_id(self) -> str:
        return self.session_id

    def get_ib_device(self) -> str | None:
        return self.ib_device

    def register(self, ptr: int, length: int) -> None:
        self.batch_register([ptr], [length])

    def deregister(self, ptr: int) -> None:
        self.batch_deregister([ptr])

    def batch_register(self, ptrs: Sequence[int], lengths: Sequence[int]) -> None:
        try:
            self.endpoint.register(zip(ptrs, lengths, strict=True))
        except (TensorferryError, ValueError) as error:
            raise RuntimeError(f"tensorferry cannot register this memory: {error}") from error

    def batch_deregister(self, ptrs: Sequence[int]) -> int:
        self.endpoint.deregister(ptrs)
        return 0

    def transfer_sync(
        self,
        session_id: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        intent: object = None,
    ) -> int:
        return self.batch_transfer_sync(session_id, [buffer], [peer_buffer_address], [length])

    def batch_transfer_sync(
        self,
        session_id: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        intent: object = None,
    ) -> int:
        gathered = self.chunk.gathered
        table = Table() if gathered is None else gathered.setdefault(session_id, Table())
        try:
            table.add(buffers, peer_buffer_addresses, lengths)
        except (TypeError, ValueError) as error:
            # A TypeError's text would list all the arguments' types, and say no more.
            reason = error if isinstance(error, ValueError) else "they are not lists of addresses"
            return self._fail(session_id, ValueError(f"Cannot take these copies: {reason}."))
        return self._send(session_id, table) if gathered is None else 0

    def together(self, transfers: Callable[[], int]) -> int:
        """Make one transfer of those that this thread starts in the call, once it has returned 0.

        Each transfer waits for the GIL of both schedulers, and SGLang may start one for each layer.
        """
        chunk = self.chunk
        if chunk.gathered is not None:
            return transfers()
        gathered: dict[str, Table] = {}
        chunk.gathered = gathered
        try:
            status = transfers()
        finally:
            chunk.gathered = None
        for session_id, table in gathered.items():
            status = status or self._send(session_id, table)
        return status

    def send_probe(self, peer_session_id: str) -> int:
        try:
            self.endpoint.probe(peer_session_id)
        except (TensorferryError, ValueError) as error:
            log.debug("tensorferry: %s is still out of reach: %s", peer_session_id, error)
            return FAILED
        return 0

    def _send(self, session_id: str, table: Table) -> int:
        chunk = self.chunk
        try:
            if (request := chunk.requests.get(session_id)) is None:
                raise Aborted("The request has ended.")
            self.endpoint.send(session_id, table, request, chunk.model())
        except (TensorferryError, OSError, ValueError) as error:  # Any would end SGLang's thread.
            return self._fail(session_id, error)
        return 0

    def _fail(self, session_id: str, error: Exception) -> int:
        self.chunk.error = error.with_traceback(None)
        level = logging.INFO if isinstance(error, Aborted) else logging.ERROR
        log.log(level, "tensorferry: a transfer to %s has failed: %s", session_id, error)
        return FAILED
