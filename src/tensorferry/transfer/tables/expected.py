"""The requests whose memory a receiver may write."""

import contextlib
import threading
from collections.abc import Iterator

from tensorferry._native import Gate
from tensorferry.errors import Aborted


class ExpectedRequests:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gates: dict[str, set[Gate]] = {}  # Of each request's pulls that are under way.

    def expect(self, request: str) -> None:
        with self._lock:
            self._gates.setdefault(request, set())

    def end(self, request: str) -> None:
        """Nothing more is written for it. This waits only for a write that is running."""
        with self._lock:
            gates = list(self._gates.pop(request, ()))
            for gate in gates:
                gate.begin_close()
        for gate in gates:
            gate.close()

    @contextlib.contextmanager
    def writing(self, request: str, gate: Gate) -> Iterator[None]:
        """Within the block, `end` closes the gate. Aborted if it has come before or by its end."""
        ended = f"The receiver no longer expects request {request}."
        with self._lock:
            if (gates := self._gates.get(request)) is None:
                raise Aborted(ended)
            gates.add(gate)
        try:
            yield
        finally:
            with self._lock:
                gates.remove(gate)
        if self._gates.get(request) is not gates:
            raise Aborted(ended)
