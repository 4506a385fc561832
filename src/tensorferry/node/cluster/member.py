"""A node's membership: the thread that joins the cluster, stays in it, and makes every change.

Whatever is waiting goes out in one pipeline, and the results are applied in order before the next.
Any failure ends the epoch. Joining again settles what became of it, and repeats only a write with
copies that the directory may have lost.
"""

import collections
import itertools
import random
import secrets
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

import xxhash

from tensorferry.errors import Unavailable
from tensorferry.net.reactor import Reactor, log
from tensorferry.node.cluster.directory import TIMEOUT_SECONDS, Directory, Notice, Server
from tensorferry.node.cluster.exchange import Exchange
from tensorferry.node.cluster.fetcher import Fetcher
from tensorferry.node.cluster.inventory import BATCH_KEYS, MAX_JOBS, Inventory
from tensorferry.node.cluster.lookups import Lookups
from tensorferry.node.cluster.outbox import Job, Outbox
from tensorferry.node.cluster.watchers import Watchers
from tensorferry.node.contents import Contents
from tensorferry.queue.protocol import PACK_PREFIX

_HEARTBEAT_SECONDS = 1
_RETRY_SECONDS = 0.2
# Nodes that look for repairs in each second. A look that finds none is costly to the directory.
_REPAIRERS = 32
# Keys, by all nodes together. They all announce after a failover, and none may time out in line.
_ANNOUNCED_AT_ONCE = 100_000
_TAKEOVER_SECONDS = 7  # A little longer than a lease.


class Member:
    """Used under the reactor's lock, except for `start` and `leave`."""

    def __init__(
        self,
        reactor: Reactor,
        server: Server,
        contents: Contents,
        inventory: Inventory,
        outbox: Outbox,
        watchers: Watchers,
        fetcher: Fetcher,
        queue_names: Collection[str],
    ) -> None:
        self.server, self.inventory = server, inventory
        self.node = self.address = ""
        self.incarnation = secrets.token_hex(8)
        self.problem: str | None = "This node is joining its cluster."
        self.epoch = ""
        self.alive: set[str] = set()
        self.is_draining = False
        self.short = 0  # The cluster's values that lack copies, as of the last heartbeat.
        self.on_repairs: Callable[[], None] = lambda: None  # At a heartbeat, if there may be some.
        self.round_trips = 0
        self.lookups: Lookups | None = None  # While it is in the cluster.
        self._reactor, self._lock, self._contents = reactor, reactor.lock, contents
        self._outbox, self._watchers, self._fetcher = outbox, watchers, fetcher
        self.queue_names = queue_names
        self._notices: collections.deque[list[Notice]] = collections.deque()
        self._last_listener = threading.Event()  # Set once it has passed on all that it heard.
        self._last_listener.set()
        self._heartbeats = itertools.count()
        self._members_tag = ""
        self._joined: Future[None] = Future()
        self._leaving = False

    def start(self, address: str) -> None:
        """Returns once the node has joined. Without a disk, it is known by its address."""
        tier = self._contents.tier
        self.node = (tier and tier.disk.node) or xxhash.xxh3_64_hexdigest(address.encode())
        self.address = address
        with self._lock:
            self._reactor.spawn("directory", self._run)
        self._joined.result()

    def leave(self) -> None:
        """Returns once earlier operations have ended and the others know, or that has failed."""
        left = threading.Event()
        with self._lock:
            self._leaving = True
            if self.problem:
                return
            self.submit("leave", [self._contents.tier is None], lambda _: left.set())
            self.problem = "This node is stopping."
        left.wait(2 * TIMEOUT_SECONDS)

    def submit(self, operation: str, args: Sequence[Any], then: Callable[[Any], None]) -> None:
        if self.problem:
            raise Unavailable(self.problem)
        self._outbox.add_job(Job(operation, args, then))

    def start_exchange(self, exchange: Exchange) -> None:
        self._fetcher.start(exchange)
        self.alive.add(exchange.source.node)  # It may have joined since the last heartbeat.

    def _run(self) -> None:
        for number in itertools.count():
            try:
                self._run_epoch(f"{self.incarnation}-{number}")
            except Unavailable as error:
                failure = error
            except Exception as error:  # noqa: BLE001 - Every call in the cluster needs this thread.
                log.exception("The directory's thread hit an unexpected error.")
                failure = self.server.failure(repr(error))
            if not self._joined.done():
                return self._joined.set_exception(failure)
            with self._lock:
                if not self.problem:
                    log.warning("%s", failure)
                self.problem, jobs, self._outbox.jobs = str(failure), self._outbox.jobs, []
                lookups, self.lookups = self.lookups, None
                if lookups:
                    lookups.disconnect()
                for job in jobs:
                    job.then(failure)
                self._watchers.wake_all()
                if self._leaving:
                    return None
            time.sleep(_RETRY_SECONDS)

    def _run_epoch(self, name: str) -> None:
        directory, self.epoch = Directory(self.server, self.node, name), name
        lost: list[Unavailable] = []
        ended = threading.Event()

        def hear(notices: list[Notice]) -> None:
            self._notices.append(notices)
            self._outbox.wakeup.set()

        def listen() -> None:
            try:
                directory.listen(hear)
            except Unavailable as error:
                lost.append(error)
                self._outbox.wakeup.set()
            finally:
                ended.set()

        try:
            self._last_listener.wait(TIMEOUT_SECONDS)
            with self._lock:
                self._reactor.spawn("notices", listen)
            self._last_listener = ended
            self._join(directory)
            next_beat = time.monotonic() + _HEARTBEAT_SECONDS
            while not lost:
                self._outbox.wakeup.wait(max(0, next_beat - time.monotonic()))
                if is_due := time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + _HEARTBEAT_SECONDS
                self._round(directory, is_due)
            raise lost[0]
        finally:
            directory.close()

    def _round(self, directory: Directory, beat: bool) -> None:
        with self._lock:
            self._outbox.wakeup.clear()
            self._apply_notices()
            # They stay listed, so that a failure ends them too.
            taken = self._outbox.jobs[:MAX_JOBS]
            jobs = [*self.inventory.updates(), *([self._heartbeat()] if beat else ()), *taken]
        if not jobs:
            return
        results = directory.exchange([job[:2] for job in jobs])
        with self._lock:
            self.round_trips += bool(taken)
            del self._outbox.jobs[: len(taken)]
            for job, result in zip(jobs, results, strict=True):
                job.then(result)
            if self._outbox.jobs:
                self._outbox.wakeup.set()

    def _apply_notices(self) -> None:
        """Only while no write is in doubt, or a notice could be applied before its write."""
        while self._notices:
            notices = self._notices.popleft()
            self.inventory.drop((key, [version]) for key, version in notices if version)
            for key in (key for key, version in notices if not version):
                self._watchers.wake(key)

    def _heartbeat(self) -> Job:
        def heard(result: list[Any] | Exception) -> None:
            if not isinstance(result, Exception):
                if result[0] != self._members_tag:
                    self._members_tag, self.alive = result[0], set(result[1])
                self._fetcher.drop_peers_except(self.alive)
                self.short = result[2]
                if (result[2] or result[3]) and random.random() * len(self.alive) < _REPAIRERS:
                    self.on_repairs()

        arena, tier = self._contents.arena, self._contents.tier
        usage = f"{tier.count if tier else arena.index.count} {arena.used} {arena.capacity}"
        # The tag stays the same if one node goes as another returns, so every 30th asks anew.
        return Job("beat", [usage, self._members_tag if next(self._heartbeats) % 30 else ""], heard)

    def _join(self, directory: Directory) -> None:
        deadline = time.monotonic() + _TAKEOVER_SECONDS
        while True:
            with self._lock:
                locks = [[holder, *held] for holder, held in self.inventory.locks.items()]
            facts = self.address, directory.run, list(self.alive), locks
            state, receipts = directory.ask("join", *facts)
            if state != "taken":
                break
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"A live node of the cluster already has the address {self.address}, or a copy "
                    "of this node's folder. Give each node its own --advertise and --dir."
                )
            time.sleep(_RETRY_SECONDS)
        directory.ask("drain", self.is_draining)
        self._reconcile(directory, receipts, is_new=state == "new")
        while True:  # Until the others have announced, a key could seem absent or older.
            with self._lock:
                queues = list(self.queue_names)
            if not directory.ask("settle", directory.run, queues, True):
                break
            time.sleep(_RETRY_SECONDS / 4)
        self._members_tag = ""
        self._round(directory, beat=True)
        with self._lock:
            if self._leaving:
                raise Unavailable("This node is stopping.")
            self.problem, self.lookups = None, Lookups(self._reactor, directory)
            if list(self.queue_names) != queues:  # One was deleted meanwhile.
                self.submit("settle", [directory.run, list(self.queue_names)], lambda _: None)
        if self._joined.done():
            log.warning("Joined the directory at %s again.", self.server.name)
        else:
            self._joined.set_result(None)

    def _reconcile(self, directory: Directory, receipts: list[str], *, is_new: bool) -> None:
        """Drop what the directory does not list. If it does not know this node, announce it all."""

        def announces(key: str, version: int, has_copies: bool) -> bool:
            is_news = is_new and version >= floor and not (is_forgotten and has_copies)
            # The journal may bring back a row whose pack the directory has seen go.
            return is_news or key.startswith(PACK_PREFIX)

        floor, is_forgotten = directory.ask("floor") if is_new else (0, False)
        with self._lock:
            keys = self.inventory.rejoin(receipts, may_be_lost=is_new and not is_forgotten)
            self._apply_notices()  # Or a key that was deleted would be announced.
        kept: set[str] = set()
        batch = min(BATCH_KEYS, 1 + _ANNOUNCED_AT_ONCE // max(1, len(self.alive)))
        for start in range(0, len(keys), batch):
            with self._lock:
                values = self.inventory.describe(keys[start : start + batch], announces)
            stale = directory.ask("hold", values)
            with self._lock:
                self.inventory.drop_stale(values, stale)
            kept |= {value[0] for value in values} - {values[place][0] for place in stale}
        cursor = None
        while cursor != "0":
            cursor, named = directory.ask("held", cursor or "0")
            if gone := [key for key in named if key not in kept]:
                directory.ask("release", gone)
        for name, write in list(self.inventory.writes.items()):  # No call adds one meanwhile.
            # With no floor, it may have taken effect, and these may be the values of later writes.
            is_needless = not floor and all(directory.ask("look", write.keys)[0])
            first = (
                0
                if is_needless
                else directory.ask("write", *self.inventory.write_arguments(name, []))
            )
            with self._lock:
                self.inventory.end_write(name, first)
