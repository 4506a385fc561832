"""A process's end for tables: what it has registered, and both its sides."""

import threading
from collections.abc import Iterable

from tensorferry._native import Table
from tensorferry.cuda import lanes
from tensorferry.lifetime import Closing
from tensorferry.net.auth import Token
from tensorferry.net.listener import Listener
from tensorferry.net.reactor import Reactor
from tensorferry.transfer.regions import Region
from tensorferry.transfer.tables.receiver import Receiver
from tensorferry.transfer.tables.registrations import Registrations, region_at
from tensorferry.transfer.tables.sender import Sender
from tensorferry.transfer.tables.settings import Settings


class TableEndpoint(Closing):
    """Thread-safe. Its owner keeps memory alive from `register` until `deregister` has returned."""

    def __init__(self, settings: Settings) -> None:
        if settings.device is not None:
            lanes.prepare(settings.device)
        self._settings = settings
        self._lock = threading.Lock()
        self._regions: dict[int, Region] = {}  # By address.
        self._registrations = Registrations([], settings.nic_options)
        self._receiver = Receiver(settings, lambda: self._registrations)
        self.expected = self._receiver.expected
        token, self._reactor = Token(), Reactor()
        try:
            with self._reactor.lock:
                self._listener = Listener(
                    self._reactor, token, [settings.listen], None, self._receiver.answer
                )
        except BaseException:
            self._reactor.stop()
            raise
        self._sender = Sender(settings, lambda: self._registrations, self._listener)
        self.address = self._listener.address

    def register(self, spans: Iterable[tuple[int, int]]) -> None:
        """Each is an address and a size. They may overlap, and transfers go on meanwhile."""
        regions = [region_at(*span, self._settings.device) for span in spans]
        with self._lock:
            for region in regions:
                known = self._regions.get(region.address, region)
                self._regions[region.address] = max(known, region, key=lambda each: each.nbytes)
            self._registrations = Registrations(self._regions.values(), self._settings.nic_options)

    def deregister(self, addresses: Iterable[int]) -> None:
        """It fails the pulls that are under way here, and waits for this side's sends."""
        with self._lock:
            for address in addresses:
                self._regions.pop(address, None)
            self._registrations = Registrations(self._regions.values(), self._settings.nic_options)
        self._receiver.disconnect()
        self._sender.disconnect()

    def send(self, address: str, table: Table, request: str, model: str = "") -> None:
        """Returns once the receiver has all the bytes. If it raises, no later write begins there.

        Aborted if the receiver does not expect the request, and ValueError for memory that a side
        has not registered.
        """
        self._sender.send(address, table, request, model)

    def probe(self, address: str) -> None:
        """Raises unless the receiver answers, and has the token."""
        self._sender.probe(address)

    def close(self) -> None:
        with self._reactor.lock:
            if self._reactor.stopped:
                return
            self._listener.close()
            self._reactor.stop()
        self.deregister(list(self._regions))
