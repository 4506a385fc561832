"""A Get in a cluster: ask the directory for the versions, and then gather exactly those."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator

from tensorferry import _native
from tensorferry.errors import (
    Exhausted,
    Missing,
    PeerLost,
    Unauthorized,
    Unavailable,
)
from tensorferry.net.reactor import Reactor
from tensorferry.node.arena import Record
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import Entry, Holder, entries
from tensorferry.node.cluster.fetcher import Fetcher
from tensorferry.node.cluster.handlers import Resumable, ask, exchange
from tensorferry.node.cluster.member import Member
from tensorferry.node.cluster.pull import Pull
from tensorferry.node.cluster.slices import SlicePull, pieces_of, value_bytes
from tensorferry.node.cluster.watchers import Watchers
from tensorferry.node.contents import Contents
from tensorferry.node.loans import Lender
from tensorferry.node.owners import Call
from tensorferry.node.tier import Stored
from tensorferry.store import protocol
from tensorferry.store.protocol import Reply

_WATCH_SECONDS = 5  # Then a wait looks again, which renews its watch.
_RETRY_SECONDS = 10


def _where(key: str, entry: Entry) -> str:
    addresses = " and ".join(holder.address for holder in entry.keepers)
    return f"Key {key!r} is on the node{'s' * (entry.kept > 1)} at {addresses}"


class Reads:
    """Used under the reactor's lock."""

    def __init__(
        self,
        reactor: Reactor,
        calls: Calls,
        contents: Contents,
        lender: Lender,
        member: Member,
        fetcher: Fetcher,
        watchers: Watchers,
    ) -> None:
        self._reactor, self._calls, self._contents, self._lender = reactor, calls, contents, lender
        self._member, self._fetcher, self._watchers = member, fetcher, watchers

    def look(self, call: Call, keys: list[str]) -> Resumable[list[Entry | None]]:
        """The directory's entries, in one snapshot. Cache values found here need none."""
        known = {
            key: Entry(each.version, each.nbytes, each.expires, [])
            for key, each in zip(keys, self._contents.look_up(keys), strict=True)
            if each and each.version & 1
        }
        asked = [key for key in keys if key not in known]
        if not asked:
            return [known[key] for key in keys]
        answers = iter(entries(*(yield from ask(self._member, self._calls, call, "look", asked))))
        return [known.get(key) or next(answers) for key in keys]

    def get(
        self, call: Call, request: protocol.Get, seen: list[Entry | None] | None = None
    ) -> Resumable[Reply]:
        """`seen` has the keys' entries, if the directory has been asked since the call began."""

        def give_up() -> None:
            call.out_of_time = True
            self._calls.resume(call)

        if request.timeout and call.timer is None:
            call.timer = self._reactor.call_later(request.timeout, give_up)
        keys, paused = request.keys, 0.0
        unreachable: set[Holder] = set()
        while True:
            may_wait = request.timeout != 0 and not call.out_of_time
            found, seen = seen or (yield from self.look(call, keys)), None
            if self._fetcher.peeks:
                yield from self._await_peeks(call, keys)
            plan = self._plan(keys, found, unreachable)
            absent = next((key for key in reversed(keys) if key not in plan), None)
            if absent is not None and may_wait:
                yield from self._watch(call, absent, found[keys.index(absent)])
                unreachable.clear()
                continue
            if absent is not None and request.need_all:
                raise Missing(f"The store has no key {absent!r}.")
            if reply := (yield from self._gather(call, keys, plan, unreachable)):
                return reply
            # A value was replaced or evicted after the directory's answer, or is about to show.
            if paused > _RETRY_SECONDS:
                raise Unavailable("The values kept changing, or their node no longer has them.")
            started = time.monotonic()
            with self._alarm(call, min(paused / 8, 0.1)) as (fired, _):
                while not fired:
                    yield
            paused += time.monotonic() - started

    def slice(self, call: Call, request: protocol.Slice) -> Resumable[_native.Reservation | None]:
        """The new value, yet to be published. None if the client is to read the whole source."""
        (_, nbytes), arena = pieces_of(request), self._contents.arena
        unreachable: set[Holder] = set()
        while True:
            found = yield from self.look(call, keys := [request.source])
            if not (plan := self._plan(keys, found, unreachable)):
                raise Missing(f"The store has no key {request.source!r}.")
            entry, source = plan[request.source]
            if source is None:
                return None
            reservation = self._contents.reserve([request.key], [value_bytes(request, nbytes)])
            pull = SlicePull(source, request, entry, reservation, arena.data.memory)
            discard = functools.partial(arena.index.discard, reservation)
            yield from exchange(self._member, self._calls, call, [pull], discard)
            if not (pull.error or pull.gone):
                self._fetcher.count(nbytes)
                return reservation
            discard()
            if not pull.error:
                return None
            self._take(call, pull, plan, {}, unreachable)

    def _await_peeks(self, call: Call, keys: list[str]) -> Resumable[None]:
        """Wait for Peeks of these keys, so that no value is fetched twice."""
        peeks, wake = self._fetcher.peeks, functools.partial(self._calls.resume, call)
        for key in peeks.keys() & keys:
            if (waiters := peeks.get(key)) is not None:
                waiters.append(wake)
                while peeks.get(key) is waiters:
                    yield

    def _plan(
        self, keys: list[str], found: list[Entry | None], unreachable: set[Holder]
    ) -> dict[str, tuple[Entry, Holder | None]]:
        """Each present key's entry, and the node to pull it from, or None for this one."""
        plan: dict[str, tuple[Entry, Holder | None]] = {}
        me, turn = self._member.node, random.getrandbits(16)
        for key, entry, here in zip(keys, found, self._contents.look_up(keys), strict=True):
            if entry is None:
                continue
            is_here = not entry.holders or (here and here.version == entry.version)
            if not entry.version & 1:
                if not (up := [h for h in entry.keepers if h.alive or h.node == me]):
                    verb = "are" if entry.kept > 1 else "is"
                    raise Unavailable(f"{_where(key, entry)}, which {verb} down.")
                sources = [h for h in up if h not in unreachable] or up
                is_here = is_here or any(h.node == me for h in up)
                plan[key] = entry, None if is_here else sources[turn % len(sources)]
            elif is_here:
                plan[key] = entry, None
            elif others := [
                h for h in entry.holders if h.alive and h.node != me and h not in unreachable
            ]:
                plan[key] = entry, others[turn % len(others)]
        return plan

    def _gather(
        self,
        call: Call,
        keys: list[str],
        plan: dict[str, tuple[Entry, Holder | None]],
        unreachable: set[Holder],
    ) -> Resumable[Reply | None]:
        """None if some value is no longer where the plan says."""
        wake = functools.partial(self._calls.resume, call)
        arena, fetcher = self._contents.arena, self._fetcher
        local = [key for key, (_, source) in plan.items() if source is None]
        held: dict[str, Record | Stored] = {}
        for key, here in zip(local, self._contents.look_up(local, touch=True), strict=True):
            if not here or here.version != plan[key][0].version:
                return None
            held[key] = here
        pulls: set[Pull] = set()
        wanted: dict[Holder, dict[str, Entry]] = {}
        for key, (entry, source) in plan.items():
            if source and (pull := fetcher.under_way.get((key, entry.version))):
                pulls.add(pull)
            elif source:
                wanted.setdefault(source, {})[key] = entry
        offsets = [each.offset for each in held.values() if isinstance(each, Record)]
        on_disk = [key for key, each in held.items() if isinstance(each, Stored)]
        arena.lend(offsets)
        try:
            for source, some in wanted.items():
                pulls.add(fetcher.pull(source, some, may_spill=not call.spill_failure))
                self._member.alive.add(source.node)  # It may have joined since the last heartbeat.
            for pull in pulls:
                pull.users.add(wake)
            while not all(pull.done for pull in pulls) and not any(pull.error for pull in pulls):
                yield
            for pull in pulls:
                self._take(call, pull, plan, held, unreachable)
            while len(held) == len(plan):
                if reply := self._lender.lend(call, keys, list(map(held.get, keys))):
                    return reply
                yield
                for key, here in zip(on_disk, self._contents.look_up(on_disk), strict=True):
                    if not here or here.version != held[key].version:
                        return None
                    held[key] = here
            return None
        finally:
            arena.take_back(offsets)
            for pull in pulls:
                fetcher.leave(pull, wake)

    def _take(
        self,
        call: Call,
        pull: Pull,
        plan: dict[str, tuple[Entry, Holder | None]],
        held: dict[str, Record | Stored],
        unreachable: set[Holder],
    ) -> None:
        ours = [k for k, e in pull.wanted.items() if k in plan and plan[k][0].version == e.version]
        if isinstance(pull.error, PeerLost) and time.monotonic() < pull.redial_until:
            return
        if isinstance(pull.error, PeerLost | Unauthorized | Exhausted):
            unreachable.add(pull.source)
            for key in (key for key in ours if not plan[key][0].version & 1):
                if unreachable.issuperset(h for h in plan[key][0].keepers if h.alive):
                    where = _where(key, plan[key][0])
                    raise Unavailable(f"{where}, which cannot be reached. {pull.error}")
        elif pull.error:
            raise type(pull.error)(*pull.error.args)
        held |= {key: pull.found[key] for key in ours if key in pull.found}
        if pull.off_arena:
            arrived = {key: pull.off_arena[key] for key in ours if key in pull.off_arena}
            call.off_arena = (call.off_arena or {}) | arrived

    def _watch(self, call: Call, key: str, seen: Entry | None) -> Resumable[None]:
        with self._alarm(call, _WATCH_SECONDS) as (fired, fire), self._watchers.watching(key, fire):
            result = yield from ask(self._member, self._calls, call, "watch", key)
            while entries(*result) == [seen] and not (fired or call.out_of_time):
                yield

    @contextlib.contextmanager
    def _alarm(self, call: Call, seconds: float) -> Iterator[tuple[list[bool], Callable[[], None]]]:
        """A list that is empty until the time has passed, or the function has been called."""
        fired: list[bool] = []

        def fire() -> None:
            fired.append(True)
            self._calls.resume(call)

        timer = self._reactor.call_later(seconds, fire)
        try:
            yield fired, fire
        finally:
            self._reactor.cancel(timer)
