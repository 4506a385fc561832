"""A node's membership: the thread that joins the cluster, stays in it, and runs every operation.

Whatever is waiting goes out in one pipeline, and the results are applied in order before the next.
Any failure ends the session. Joining again settles what became of it, so nothing is ever retried.
"""

import collections
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import xxhash

from tensorferry.errors import Unavailable
from tensorferry.store.cluster.directory import PATIENCE_SECONDS, Directory, Notice, Server
from tensorferry.store.cluster.grace import Grace
from tensorferry.store.cluster.holdings import MAX_JOBS, STEP, Holdings, Job
from tensorferry.store.contents import Contents
from tensorferry.transfer.reactor import Reactor, log

_BEAT_SECONDS = 1
_CHORE_SECONDS = 0.005
_RETRY_SECONDS = 0.2
_TAKEOVER_SECONDS = 7  # A little longer than a lease.


class Member:
    """Used under the reactor's lock, except for `start` and `leave`. Set the hooks before those."""

    def __init__(self, reactor: Reactor, contents: Contents, server: Server) -> None:
        self.server = server
        self.node = self.address = ""
        self.incarnation = secrets.token_hex(8)
        self.problem: str | None = "This node is joining its cluster."
        self.alive: set[str] = set()
        self.round_trips = 0
        self._bell = threading.Event()
        self.grace = Grace(reactor, contents)
        self.holdings = Holdings(contents, self.grace, self._ring_soon)
        self.on_set: Callable[[str | None], None] = lambda _: None  # A watched key; None is all.
        self.on_members: Callable[[], None] = lambda: None
        self.queues: Callable[[], list[str]] = list
        self.vouches_for: Callable[[str], bool] = lambda _: False  # Whatever the directory says.
        self._reactor, self._lock, self._contents = reactor, reactor.lock, contents
        self._jobs: list[Job] = []
        self._notices: collections.deque[list[Notice]] = collections.deque()
        self._last_listener = threading.Event()  # Set once it has passed on all that it heard.
        self._last_listener.set()
        self._will_ring = False
        self._beats = itertools.count()
        self._mark = ""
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
        left.wait(2 * PATIENCE_SECONDS)

    def submit(self, operation: str, args: Sequence[Any], then: Callable[[Any], None]) -> None:
        if self.problem:
            raise Unavailable(self.problem)
        self._jobs.append(Job(operation, args, then))
        self._bell.set()

    def _ring_soon(self) -> None:
        """Chores wait a moment, so that they go together, and after the answer to their call."""

        def ring() -> None:
            self._will_ring = False
            self._bell.set()

        if not self._will_ring:
            self._will_ring = True
            self._reactor.call_later(_CHORE_SECONDS, ring)

    def _run(self) -> None:
        for number in itertools.count():
            try:
                self._session(f"{self.incarnation}-{number}")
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
                self.problem, jobs, self._jobs = str(failure), self._jobs, []
                for job in jobs:
                    job.then(failure)
                self.on_set(None)
                if self._leaving:
                    return None
            time.sleep(_RETRY_SECONDS)

    def _session(self, name: str) -> None:
        directory = Directory(self.server, self.node, name)
        lost: list[Unavailable] = []
        ended = threading.Event()

        def hear(notices: list[Notice]) -> None:
            self._notices.append(notices)
            self._bell.set()

        def listen() -> None:
            try:
                directory.listen(hear)
            except Unavailable as error:
                lost.append(error)
                self._bell.set()
            finally:
                ended.set()

        try:
            self._last_listener.wait(PATIENCE_SECONDS)
            with self._lock:
                self._reactor.spawn("notices", listen)
            self._last_listener = ended
            self._join(directory)
            next_beat = time.monotonic() + _BEAT_SECONDS
            while not lost:
                self._bell.wait(max(0, next_beat - time.monotonic()))
                if is_due := time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + _BEAT_SECONDS
                self._round(directory, is_due)
            raise lost[0]
        finally:
            directory.close()

    def _round(self, directory: Directory, beat: bool) -> None:
        with self._lock:
            self._bell.clear()
            self._apply_notices()
            taken = self._jobs[:MAX_JOBS]  # They stay listed, so that a failure ends them too.
            jobs = [*self.holdings.chores(), *([self._beat()] if beat else ()), *taken]
        if not jobs:
            return
        results = directory.exchange([job[:2] for job in jobs])
        with self._lock:
            self.round_trips += bool(taken)
            del self._jobs[: len(taken)]
            for job, result in zip(jobs, results, strict=True):
                job.then(result)
            if self._jobs:
                self._bell.set()

    def _apply_notices(self) -> None:
        """Only while no write is in doubt, or one could be ahead of the write that it is about."""
        while self._notices:
            notices = self._notices.popleft()
            self.holdings.drop(notice for notice in notices if notice[1])
            for key in (key for key, version in notices if not version):
                self.on_set(key)

    def _beat(self) -> Job:
        def heard(result: list[Any] | Exception) -> None:
            if not isinstance(result, Exception):
                if result[0] != self._mark:
                    self._mark, self.alive = result[0], set(result[1])
                self.on_members()

        arena, tier = self._contents.arena, self._contents.tier
        figures = f"{tier.count if tier else arena.shelf.count} {arena.used} {arena.capacity}"
        # The mark misses one node's going just as another comes back.
        return Job("beat", [figures, self._mark if next(self._beats) % 30 else ""], heard)

    def _join(self, directory: Directory) -> None:
        deadline = time.monotonic() + _TAKEOVER_SECONDS
        while True:
            state, receipts = directory.ask("join", self.address, directory.run, list(self.alive))
            if state != "taken":
                break
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"A live node of the cluster already has the address {self.address}, or a copy "
                    "of this node's folder. Give each node its own --advertise and --dir."
                )
            time.sleep(_RETRY_SECONDS)
        self._reconcile(directory, receipts, is_new=state == "new")
        while True:  # Until the others have announced, a key could seem absent or older.
            with self._lock:
                queues = self.queues()
            if not directory.ask("settle", directory.run, queues):
                break
            time.sleep(_RETRY_SECONDS / 4)
        self._mark = ""
        self._round(directory, beat=True)
        with self._lock:
            if self._leaving:
                raise Unavailable("This node is stopping.")
            self.problem = None
            if self.queues() != queues:  # One was deleted meanwhile.
                self.submit("settle", [directory.run, self.queues()], lambda _: None)
        if self._joined.done():
            log.warning("Joined the directory at %s again.", self.server.name)
        else:
            self._joined.set_result(None)

    def _reconcile(self, directory: Directory, receipts: list[str], *, is_new: bool) -> None:
        """A directory that knows this node is believed. Any other is told what the node holds."""
        with self._lock:
            keys = self.holdings.begin_again(receipts)
            self._apply_notices()  # Or a key that was deleted would be announced.
        kept: set[str] = set()
        for start in range(0, len(keys), STEP):
            with self._lock:
                values = self.holdings.describe(
                    keys[start : start + STEP], lambda key: is_new or self.vouches_for(key)
                )
            stale = directory.ask("hold", values)
            with self._lock:
                self.holdings.drop_stale(values, stale)
            kept |= {value[0] for value in values} - {values[place][0] for place in stale}
        cursor = None
        while cursor != "0":
            cursor, named = directory.ask("held", cursor or "0")
            if gone := [key for key in named if key not in kept]:
                directory.ask("release", gone)
