"""The sending side: it learns each receiver's regions, and keeps connections to it."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorferry._native import Table
from tensorferry.errors import PeerLost
from tensorferry.net.listener import Listener
from tensorferry.net.reactor import log
from tensorferry.net.wire import Wire
from tensorferry.transfer.ends import Choice, Source
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.tables.folding import plans_for
from tensorferry.transfer.tables.link import Clocks, Link
from tensorferry.transfer.tables.messages import Registered, Route
from tensorferry.transfer.tables.registrations import Placed, Registrations
from tensorferry.transfer.tables.settings import Settings

_SLOWEST_BYTES_PER_SECOND = 100e6
_ATTEMPTS = 3


class _Outdated(Exception):
    """The receiver has other regions than those that the plan was made for."""


class _Peer(NamedTuple):
    generation: bytes
    placed: Placed


class _Key(NamedTuple):
    """Links with the same key can stand in for each other."""

    address: str
    own_generation: bytes
    peer_generation: bytes
    route: Route


class Sender:
    """Thread-safe. Each concurrent call has a connection to itself, which is kept for the next."""

    def __init__(
        self, settings: Settings, current: Callable[[], Registrations], listener: Listener
    ) -> None:
        self._settings, self._current, self._listener = settings, current, listener
        self._changed = threading.Condition()
        self._peers: dict[str, _Peer] = {}
        self._idle: dict[_Key, list[Link]] = {}
        self._logged: dict[_Key, Choice] = {}
        self._calls: collections.Counter[bytes] = collections.Counter()  # By own generation.

    def send(self, address: str, table: Table, request: str, model: str) -> None:
        seconds = self._settings.timeout + table.nbytes / _SLOWEST_BYTES_PER_SECOND
        with self._using_registrations() as own:
            for _ in range(_ATTEMPTS):
                with contextlib.suppress(_Outdated):
                    peer, plans = self._plan(address, table, own)
                    for route, plan in plans:
                        key = _Key(address, own.generation, peer.generation, route)
                        with self._borrow(key, own) as link:
                            link.send(plan, request, model, time.monotonic() + seconds)
                        self._settings.on_sent(link.choice.transport, plan.nbytes)
                    return
        raise PeerLost(f"The receiver at {address} keeps changing what it has registered.")

    def probe(self, address: str) -> _Peer:
        with self._dial(address) as (wire, peer, _), contextlib.closing(wire):
            return peer

    def disconnect(self) -> None:
        """Once this returns, nothing reads memory that is no longer registered."""
        with self._changed:
            self._changed.wait_for(lambda: set(self._calls) <= {self._current().generation})
        self._close_outdated()

    @contextlib.contextmanager
    def _using_registrations(self) -> Iterator[Registrations]:
        with self._changed:
            own = self._current()
            self._calls[own.generation] += 1
        try:
            yield own
        finally:
            with self._changed:
                self._calls -= collections.Counter([own.generation])
                self._changed.notify_all()

    def _plan(
        self, address: str, table: Table, own: Registrations
    ) -> tuple[_Peer, list[tuple[Route, Plan]]]:
        if peer := self._peers.get(address):
            with contextlib.suppress(ValueError):  # It may have registered more since.
                return peer, plans_for(table, own.as_source, peer.placed)
        peer = self.probe(address)
        try:
            return peer, plans_for(table, own.as_source, peer.placed)
        except ValueError as error:
            raise ValueError(f"Cannot copy to {address}: {error}.") from None

    @contextlib.contextmanager
    def _dial(self, address: str) -> Iterator[tuple[Wire, _Peer, Clocks]]:
        with self._listener.dial(address, self._settings.transport != "tcp", None) as wire:
            wire.watch_liveness()
            theirs = wire.receive(Registered)
            clocks = Clocks(theirs.clock, time.monotonic())
            self._peers[address] = peer = _Peer(theirs.generation, Placed(theirs.regions))
            yield wire, peer, clocks

    @contextlib.contextmanager
    def _borrow(self, key: _Key, own: Registrations) -> Iterator[Link]:
        with self._changed:
            link = idle.pop() if (idle := self._idle.get(key)) else None
        if link and link.has_hung_up():
            link.close()
            link = None
        link = link or self._connect(key, own)
        try:
            yield link
        finally:
            if link.is_sound:
                with self._changed:
                    self._idle.setdefault(key, []).append(link)
            else:
                link.close()

    def _connect(self, key: _Key, own: Registrations) -> Link:
        self._close_outdated()
        route = key.route
        with self._dial(key.address) as (wire, peer, clocks), contextlib.ExitStack() as on_failure:
            if peer.generation != key.peer_generation:
                raise _Outdated
            wire.send(route)
            regions, rdma = own.readable[route.from_gpu], own.rdma[route.from_gpu]
            source = Source(wire, regions, self._settings.demand(route), rdma)
            on_failure.callback(source.close)
            link = Link(wire, source, clocks)
            on_failure.pop_all()
        if self._logged.get(key) != link.choice:
            self._logged[key] = link.choice
            log.info("%s", _describe(key, link.choice))
        return link

    def _close_outdated(self) -> None:
        """Engines restart under new addresses, so nothing else would end links to the old ones."""
        with self._changed:
            for key, links in list(self._idle.items()):
                peer = self._peers.get(key.address)
                generations = self._current().generation, peer and peer.generation
                is_current = generations == (key.own_generation, key.peer_generation)
                for link in [link for link in links if not is_current or link.has_hung_up()]:
                    links.remove(link)
                    link.close()
                    if not links:
                        del self._idle[key]
                        self._logged.pop(key, None)
                        if is_current:  # The receiver has gone.
                            self._peers.pop(key.address)


def _describe(key: _Key, choice: Choice) -> str:
    there, here = ("GPU" if gpu else "host" for gpu in (key.route.from_gpu, key.route.to_gpu))
    reasons = "".join(f" Not {name}: {why}." for name, why in choice.skipped.items())
    return (
        f"tensorferry: {there} memory goes to the {here} memory of {key.address} by "
        f"{choice.transport}.{reasons}"
    )
