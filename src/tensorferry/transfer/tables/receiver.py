"""The receiving side: a thread for each connection checks its plans, and copies."""

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable

from tensorferry.errors import Corrupt, PeerLost, TensorferryError, Timeout
from tensorferry.limits import start_thread
from tensorferry.net.reactor import log
from tensorferry.net.stream import MessageStream
from tensorferry.net.streams import tcp_streams
from tensorferry.net.wire import Refusal, Wire
from tensorferry.transfer.ends import Reader
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.tables.expected import ExpectedRequests
from tensorferry.transfer.tables.messages import Pull, Pulled, Registered, Route
from tensorferry.transfer.tables.registrations import Registrations
from tensorferry.transfer.tables.settings import Settings
from tensorferry.transfer.windows import gate_for


class Receiver:
    """Thread-safe. `current` gives what is registered now."""

    def __init__(self, settings: Settings, current: Callable[[], Registrations]) -> None:
        self.expected = ExpectedRequests()
        self._settings, self._current, self._streams = settings, current, tcp_streams()
        self._lock = threading.Lock()
        self._serving: dict[_Connection, threading.Thread] = {}

    def answer(self, wire: Wire) -> None:
        """For a Listener. A caller that only wants the regions hangs up after them."""
        own = self._current()
        wire.send(Registered(own.generation, own.described, time.monotonic()))
        route = wire.receive(Route)
        regions, demand = own.writable[route.to_gpu], self._settings.demand(route)
        reader = Reader(wire, demand, own.rdma[route.to_gpu], regions.device, self._streams)
        with contextlib.ExitStack() as on_failure, self._lock:
            on_failure.callback(reader.close)
            if own is not self._current():
                raise PeerLost("Memory was registered or deregistered meanwhile.")
            wire.deadline = None
            connection = _Connection(wire, reader, regions, self.expected, self._settings)
            serve = functools.partial(self._serve, connection)
            self._serving[connection] = start_thread("pull", serve)
            on_failure.pop_all()

    def disconnect(self) -> None:
        """Once this returns, nothing writes to memory that is no longer registered."""
        with self._lock:
            serving = dict(self._serving)
            for connection in serving:
                connection.interrupt()
        for thread in serving.values():
            thread.join()

    def _serve(self, connection: "_Connection") -> None:
        try:
            connection.serve()
        except TensorferryError as error:
            log.debug("A sender of tables has gone: %s", error)
        finally:
            with self._lock:
                del self._serving[connection]
            connection.close()


class _Connection:
    """Its thread makes every call but `interrupt`."""

    def __init__(
        self,
        wire: Wire,
        reader: Reader,
        regions: Regions,
        expected: ExpectedRequests,
        settings: Settings,
    ) -> None:
        self._wire, self._reader, self._regions = wire, reader, regions
        self._expected, self._settings = expected, settings
        self._gate = gate_for(regions.device)
        self._stream = MessageStream(wire, Pull)
        wire.socket.settimeout(None)  # So one system call both waits and reads.
        self._is_interrupted = False

    def serve(self) -> None:
        while not self._is_interrupted:
            for pull in self._stream.receive() or ():
                refusal = None
                try:
                    self._pull(pull)
                except TensorferryError as error:
                    refusal = Refusal.of(error)
                self._stream.send(Pulled(time.monotonic(), refusal))

    def interrupt(self) -> None:
        """The sender hears of it only from `close`, when no write is running any more."""
        self._is_interrupted = True
        self._gate.begin_close()
        self._reader.interrupt()
        with self._wire.closing, contextlib.suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._reader.close()
        self._wire.close()

    def _pull(self, pull: Pull) -> None:
        self._gate = gate = gate_for(self._regions.device)
        gate.close_at(pull.deadline)
        if self._is_interrupted:  # Looked at afterwards, so that one of the two closes this gate.
            raise PeerLost("The receiver is deregistering memory.")
        with self._expected.writing(pull.request, gate):
            self._settings.check_model(pull.model)
            nbytes = None if gate.closed else self._read(pull)
        if nbytes is None and time.monotonic() >= pull.deadline:
            raise Timeout("The receiver did not finish in time.")
        if nbytes is None:
            raise PeerLost("One side has deregistered memory during the transfer.")
        self._settings.check_model(pull.model)
        self._settings.on_received(self._reader.choice.transport, nbytes)

    def _read(self, pull: Pull) -> int | None:
        """How many bytes it has copied, if they are whole."""
        plan = Plan(pull.source, pull.destination)
        try:
            is_whole = self._reader.read(plan, self._regions, self._gate, [pull.hold])
        except TensorferryError:
            raise
        except OSError as error:
            raise self._wire.lost(error) from error
        except (TypeError, ValueError) as error:
            raise Corrupt(f"The receiver refused the plan: {error}.") from error
        return plan.nbytes if is_whole else None
