"""Pulls values from other nodes, straight into this one's arena, where they stay as copies."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable

import numpy as np

from tensorferry import _native
from tensorferry.capacity import require_memory
from tensorferry.errors import PeerLost, StoreFull
from tensorferry.net.auth import Token
from tensorferry.net.reactor import Reactor
from tensorferry.net.streams import tcp_streams
from tensorferry.node.arena import ForkInProgress, Record
from tensorferry.node.cluster.directory import Entry, Holder
from tensorferry.node.cluster.exchange import Exchange
from tensorferry.node.cluster.link import Link
from tensorferry.node.cluster.outbox import Outbox
from tensorferry.node.cluster.peer import Peer
from tensorferry.node.cluster.pull import Pull
from tensorferry.node.contents import Contents, NeedsSpill
from tensorferry.node.tier import Stored


class Fetcher:
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor, contents: Contents, outbox: Outbox, token: Token) -> None:
        self.under_way: dict[tuple[str, int], Pull] = {}  # By key and version.
        self.peeks: dict[str, list[Callable[[], None]]] = {}  # By key: called when its Peek ends.
        self.fetches = self.fetched_bytes = 0
        self._reactor, self._contents, self._arena = reactor, contents, contents.arena
        self._outbox, self._token = outbox, token
        self._streams = tcp_streams()
        self._peers: dict[Holder, Peer] = {}

    def link(self, source: Holder) -> Link | None:
        """The connection to that node, if there is one already."""
        peer = self._peers.get(source)
        return peer.link if peer else None

    def pull(self, source: Holder, wanted: dict[str, Entry], *, may_spill: bool) -> Pull:
        """Values that find no room are kept outside the arena, so a full node can still read."""
        sizes = [entry.nbytes for entry in wanted.values()]
        try:
            reservation = self._contents.reserve(list(wanted), sizes)
            pull = Pull(source, wanted, reservation, self._arena.data.memory)
        except (StoreFull, NeedsSpill) as error:
            if may_spill and isinstance(error, NeedsSpill):
                raise
            require_memory(sum(sizes), f"to read values from {source.address}")
            pull = Pull(source, wanted, None, np.empty(sum(sizes), np.uint8))
        self.under_way |= {(key, entry.version): pull for key, entry in wanted.items()}
        pull.on_end = functools.partial(self._end, pull)
        self.start(pull)
        return pull

    def start(self, pull: Exchange) -> None:
        if peer := self._peers.get(source := pull.source):
            pull.redial_until = time.monotonic() + 1 if peer.link else 0
            peer.start(pull)
        else:
            forget = functools.partial(self._peers.pop, source)
            peer = self._peers[source] = Peer(self._reactor, source.address, forget)
            peer.start(pull)
            peer.connect(self._token, self._streams)

    def count(self, nbytes: int) -> None:
        self.fetches, self.fetched_bytes = self.fetches + 1, self.fetched_bytes + nbytes

    def keep_peeked(self, key: str, entry: Entry, data: bytes) -> bool:
        """Store the value as a copy. False if there is no room for one without waiting."""
        self.count(len(data))
        try:
            reservation = self._contents.reserve([key], [len(data)])
        except (StoreFull, NeedsSpill, ForkInProgress):
            return False
        self._arena.index.fill(reservation, [data])
        self._publish(reservation, [key], [entry.version], [entry.expires])
        return True

    def leave(self, pull: Pull, user: Callable[[], None]) -> None:
        pull.users.discard(user)
        if not pull.users and pull.found and pull.reservation:
            self._arena.take_back(pull.offsets)
            pull.found = {}

    def drop_peers_except(self, alive: set[str]) -> None:
        for source in [each for each in self._peers if each.node not in alive]:
            if peer := self._peers.get(source):
                peer.close(PeerLost("It has stopped answering the directory."))

    def _keep(self, pull: Pull) -> None:
        versions = [0 if key in pull.gone else e.version for key, e in pull.wanted.items()]
        arrived = itertools.compress(zip(pull.wanted.items(), pull.offsets, strict=True), versions)
        for (key, entry), offset in arrived:
            version, nbytes, expires = entry.version, entry.nbytes, entry.expires
            self.count(nbytes)
            if pull.reservation:
                pull.found[key] = Record(offset, nbytes, version, expires, True, 0)
            else:
                pull.found[key] = Stored(nbytes, version, expires, True)
                pull.off_arena[key] = version, pull.memory.data[offset : offset + nbytes]
        if not pull.reservation:
            return
        self._arena.lend(pull.offsets)  # Its users get them even if newer ones have come.
        expiries = [entry.expires for entry in pull.wanted.values()]
        self._publish(pull.reservation, list(pull.wanted), versions, expiries)

    def _publish(
        self,
        reservation: _native.Reservation,
        keys: list[str],
        versions: list[int],
        expiries: list[int],
    ) -> None:
        with contextlib.suppress(StoreFull):
            ones = [1] * len(keys)
            published = self._contents.publish_each(
                reservation, keys, versions, expiries, True, ones
            )
            self._outbox.add_changed(published)

    def _end(self, pull: Pull) -> None:
        if not pull.error and len(pull.gone) < len(pull.wanted):
            self._keep(pull)
        elif pull.reservation:
            self._arena.index.discard(pull.reservation)
        for key, entry in pull.wanted.items():
            del self.under_way[key, entry.version]
        pull.users.add(last := lambda: None)
        pull.finish()
        self.leave(pull, last)
