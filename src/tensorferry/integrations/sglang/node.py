"""Calls to a node that may be slow, stopped or gone, each of which is then a miss."""

import concurrent.futures
import logging
from collections.abc import Callable
from typing import Any

from tensorferry._native import Gate
from tensorferry.errors import TensorferryError, Timeout
from tensorferry.integrations.outages import Outages
from tensorferry.limits import submit
from tensorferry.store.client import Store, run_on

_THREADS = 4  # SGLang looks up, loads and saves on a thread each.
_SLOWEST_BYTES_PER_SECOND = 100e6


class Node:
    """Thread-safe. A call has `timeout` seconds, beyond the time that its size is allowed."""

    def __init__(self, address: str, timeout: float) -> None:
        self.store, self._timeout = Store(address, io_timeout=timeout), timeout
        self._outages = Outages(self.store, logging.getLogger(__package__))
        self._threads = concurrent.futures.ThreadPoolExecutor(_THREADS, "tensorferry-hicache")

    def attempt(
        self,
        call: Callable[..., Any],
        *arguments: object,
        nbytes: int = 0,
        gate: Gate | None = None,
    ) -> Any:
        """None if it has failed. The call may then run on, but its gate is closed."""
        if self._outages.is_down:
            return None
        seconds = self._timeout + nbytes / _SLOWEST_BYTES_PER_SECOND
        try:
            outcome = submit(self._threads.submit, run_on, self.store, call, *arguments)
            if not concurrent.futures.wait([outcome], seconds).done:
                outcome.cancel()
                raise Timeout(f"The node at {self.store.address} took over {seconds:.3g} s.")
            return outcome.result()
        except TensorferryError as error:
            self._outages.report(error)
            return None
        finally:
            if gate:
                gate.close()

    def close(self) -> None:
        self._outages.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.store.close()
