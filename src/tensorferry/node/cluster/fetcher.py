"""Pulls values from other nodes, straight into this one's arena, where they stay as copies."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorferry.capacity import require_memory
from tensorferry.errors import Exhausted, PeerLost, StoreFull, TensorferryError
from tensorferry.limits import submit
from tensorferry.net.auth import Token
from tensorferry.net.reactor import Reactor, log
from tensorferry.net.reconnect import Reconnector
from tensorferry.node.arena import Record
from tensorferry.node.cluster.directory import Entry, Holder
from tensorferry.node.cluster.outbox import Outbox
from tensorferry.node.cluster.pull import Piece, Pull
from tensorferry.node.contents import Contents, NeedsSpill
from tensorferry.node.tier import Stored
from tensorferry.store.session import Session, Target
from tensorferry.store.steps import run

_STREAMS = 6  # To each peer.


class _Peer:
    """It has its own threads, so that a silent node holds up no pull from another."""

    def __init__(self, target: Target) -> None:
        self.pulls: set[Pull] = set()
        self.threads = ThreadPoolExecutor(_STREAMS, "tensorferry-pull")
        lost = functools.partial(PeerLost, f"Lost the node at {target.address}.")
        self.session = Reconnector(functools.partial(Session, target), lost)

    def close(self) -> None:
        self.threads.shutdown(wait=False)
        self.session.close()


class Fetcher:
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor, contents: Contents, outbox: Outbox, token: Token) -> None:
        self.under_way: dict[tuple[str, int], Pull] = {}  # By key and version.
        self.fetches = self.fetched_bytes = 0
        self._lock, self._contents, self._arena = reactor.lock, contents, contents.arena
        self._outbox, self._token = outbox, token
        self._peers: dict[Holder, _Peer] = {}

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
        if (peer := self._peers.get(source)) is None:
            target = Target(source.address, self._token, None, may_share=False)
            peer = self._peers[source] = _Peer(target)
        if peer.session.current:
            pull.doubtful_until = time.monotonic() + 1
        peer.pulls.add(pull)
        self.under_way |= {(key, entry.version): pull for key, entry in wanted.items()}
        pull.running = len(halves := pull.halves())
        for pieces in halves:
            try:
                submit(peer.threads.submit, self._run, peer, pull, pieces)
            except Exhausted as error:
                self._finish(peer, pull, [], error)
        return pull

    def leave(self, pull: Pull, user: Callable[[], None]) -> None:
        pull.users.discard(user)
        if not pull.users and pull.found and pull.reservation:
            self._arena.take_back(pull.offsets)
            pull.found = {}

    def drop_peers_except(self, alive: set[str]) -> None:
        for source in [each for each in self._peers if each.node not in alive]:
            self._drop(source, PeerLost("It has stopped answering the directory."))

    def _run(self, peer: _Peer, pull: Pull, pieces: list[Piece]) -> None:
        gone, failure = [], None
        try:
            gone = run(peer.session.get(), pull.read(pieces))
        except TensorferryError as error:
            failure = error
        except Exception as error:  # noqa: BLE001 - Calls are waiting for this thread.
            log.exception("A pull hit an unexpected error.")
            failure = PeerLost(f"Cannot read from {pull.source.address}: {error!r}.")
        with self._lock:
            self._finish(peer, pull, gone, failure)

    def _finish(
        self, peer: _Peer, pull: Pull, gone: list[str], failure: TensorferryError | None
    ) -> None:
        """One half of the pull has ended."""
        pull.running -= 1
        pull.gone.update(gone)
        if isinstance(failure, PeerLost) and self._peers.get(pull.source) is peer:
            self._drop(pull.source, failure)
        if failure:
            self._end(peer, pull, failure)
        if pull.running:
            return
        if not pull.done and len(pull.gone) < len(pull.wanted):
            self._keep(pull)
        elif pull.reservation:  # Only now is it sure that nothing writes there.
            self._arena.index.discard(pull.reservation)
        self._end(peer, pull, None)

    def _keep(self, pull: Pull) -> None:
        versions = [0 if key in pull.gone else e.version for key, e in pull.wanted.items()]
        arrived = itertools.compress(zip(pull.wanted.items(), pull.offsets, strict=True), versions)
        for (key, entry), offset in arrived:
            version, nbytes, expires = entry.version, entry.nbytes, entry.expires
            self.fetches, self.fetched_bytes = self.fetches + 1, self.fetched_bytes + nbytes
            if pull.reservation:
                pull.found[key] = Record(offset, nbytes, version, expires, True, 0)
            else:
                pull.found[key] = Stored(nbytes, version, expires, True)
                pull.off_arena[key] = version, pull.memory.data[offset : offset + nbytes]
        if not pull.reservation:
            return
        self._arena.lend(pull.offsets)  # Its users get them even if newer ones have come.
        keys, expiries = list(pull.wanted), [entry.expires for entry in pull.wanted.values()]
        here = zip(versions, self._contents.look_up(keys), strict=True)
        newer = [0 if each and each.version >= version else version for version, each in here]
        with contextlib.suppress(StoreFull):
            self._contents.publish_each(pull.reservation, keys, newer, expiries, True)
        self._outbox.add_changed(itertools.compress(keys, newer))

    def _end(self, peer: _Peer, pull: Pull, error: TensorferryError | None) -> None:
        if pull.done:
            return
        pull.done, pull.error = True, error
        peer.pulls.remove(pull)
        for key, entry in pull.wanted.items():
            del self.under_way[key, entry.version]
        users = list(pull.users)
        pull.users.add(last := lambda: None)
        for wake in users:
            wake()
        self.leave(pull, last)

    def _drop(self, source: Holder, error: PeerLost) -> None:
        peer = self._peers.pop(source)
        self._lock.defer(peer.close)
        for pull in list(peer.pulls):
            self._end(peer, pull, error)
