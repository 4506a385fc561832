"""A Get in a cluster: ask the directory for the versions, and then gather exactly those."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator

from tensorferry.errors import Missing, PeerLost, Unauthorized, Unavailable
from tensorferry.store import protocol
from tensorferry.store.arena import Record
from tensorferry.store.cluster.directory import Entry, Holder, entries
from tensorferry.store.cluster.flows import Flow, ask, waker
from tensorferry.store.cluster.member import Member
from tensorferry.store.cluster.peers import Peers
from tensorferry.store.cluster.pull import Pull
from tensorferry.store.contents import Contents
from tensorferry.store.owners import Call
from tensorferry.store.protocol import Reply
from tensorferry.store.service import Service
from tensorferry.store.tier import Stored
from tensorferry.transfer.reactor import Reactor

_WATCH_SECONDS = 5  # Then a wait looks again, which renews its watch.
_CHASE_SECONDS = 10


class Reads:
    """Used under the reactor's lock."""

    def __init__(
        self, reactor: Reactor, service: Service, contents: Contents, member: Member, peers: Peers
    ) -> None:
        self._reactor, self._service, self._contents = reactor, service, contents
        self._member, self._peers = member, peers
        self._watchers: dict[str, set[Callable[[], None]]] = {}
        member.on_set = self._on_set

    def look(self, call: Call, keys: list[str]) -> Flow[list[Entry | None]]:
        """The directory's entries, in one snapshot. Cache values found here need none."""
        known = {
            key: Entry(each.version, each.nbytes, each.expires, [])
            for key, each in zip(keys, self._contents.look_up(keys), strict=True)
            if each and each.version & 1
        }
        asked = [key for key in keys if key not in known]
        result = (yield from ask(self._member, self._waker(call), "look", asked)) if asked else None
        answers = iter(entries(*result) if result else ())
        return [known.get(key) or next(answers) for key in keys]

    def get(self, call: Call, request: protocol.Get) -> Flow[Reply]:
        def give_up() -> None:
            call.out_of_time = True
            self._service.resume(call, None)

        if request.timeout and call.timer is None:
            call.timer = self._reactor.call_later(request.timeout, give_up)
        keys, paused = request.keys, 0.0
        unreachable: set[Holder] = set()
        while True:
            may_wait = request.timeout != 0 and not call.out_of_time
            found = yield from self.look(call, keys)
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
            if paused > _CHASE_SECONDS:
                raise Unavailable("The values kept changing, or their node no longer has them.")
            started = time.monotonic()
            with self._alarm(call, min(paused / 8, 0.1)) as (rung, _):
                while not rung:
                    yield
            paused += time.monotonic() - started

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
                if not (owner := entry.holders[0]).alive and owner.node != me:
                    raise Unavailable(
                        f"Key {key!r} is on the node at {owner.address}, which is down."
                    )
                plan[key] = entry, None if is_here or owner.node == me else owner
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
    ) -> Flow[Reply | None]:
        """None if some value is no longer where the plan says."""
        wake, arena, peers = self._waker(call), self._contents.arena, self._peers
        local = [key for key, (_, source) in plan.items() if source is None]
        held: dict[str, Record | Stored] = {}
        for key, here in zip(local, self._contents.look_up(local, touch=True), strict=True):
            if not here or here.version != plan[key][0].version:
                return None
            held[key] = here
        pulls: set[Pull] = set()
        wanted: dict[Holder, dict[str, Entry]] = {}
        for key, (entry, source) in plan.items():
            if source and (pull := peers.under_way.get((key, entry.version))):
                pulls.add(pull)
            elif source:
                wanted.setdefault(source, {})[key] = entry
        offsets = [each.offset for each in held.values() if isinstance(each, Record)]
        on_disk = [key for key, each in held.items() if isinstance(each, Stored)]
        arena.lend(offsets)
        try:
            for source, some in wanted.items():
                pulls.add(peers.pull(source, some, may_spill=not call.spill_failure))
            for pull in pulls:
                pull.users.add(wake)
            while not all(pull.done for pull in pulls) and not any(pull.error for pull in pulls):
                yield
            for pull in pulls:
                self._take(call, pull, plan, held, unreachable)
            while len(held) == len(plan):
                if reply := self._service.lend(call, keys, list(map(held.get, keys))):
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
                peers.leave(pull, wake)

    def _take(
        self,
        call: Call,
        pull: Pull,
        plan: dict[str, tuple[Entry, Holder | None]],
        held: dict[str, Record | Stored],
        unreachable: set[Holder],
    ) -> None:
        ours = [k for k, e in pull.wanted.items() if k in plan and plan[k][0].version == e.version]
        if isinstance(pull.error, PeerLost) and time.monotonic() < pull.doubtful_until:
            return
        if isinstance(pull.error, PeerLost | Unauthorized):
            unreachable.add(pull.source)
            for key in (key for key in ours if not plan[key][0].version & 1):
                where = f"Key {key!r} is on the node at {pull.source.address}"
                raise Unavailable(f"{where}, which cannot be reached. {pull.error}")
        elif pull.error:
            raise type(pull.error)(*pull.error.args)
        held |= {key: pull.found[key] for key in ours if key in pull.found}
        if pull.unhoused:
            arrived = {key: pull.unhoused[key] for key in ours if key in pull.unhoused}
            call.unhoused = (call.unhoused or {}) | arrived

    def _watch(self, call: Call, key: str, seen: Entry | None) -> Flow[None]:
        with self._alarm(call, _WATCH_SECONDS) as (rung, ring):
            self._watchers.setdefault(key, set()).add(ring)
            try:
                result = yield from ask(self._member, self._waker(call), "watch", key)
                while entries(*result) == [seen] and not (rung or call.out_of_time):
                    yield
            finally:
                self._watchers[key].discard(ring)
                if not self._watchers[key]:
                    del self._watchers[key]

    def _on_set(self, key: str | None) -> None:
        for each in list(self._watchers) if key is None else [key]:
            for ring in list(self._watchers.get(each, ())):
                ring()

    @contextlib.contextmanager
    def _alarm(self, call: Call, seconds: float) -> Iterator[tuple[list[bool], Callable[[], None]]]:
        """A list that is empty until the time has passed, or the function has been called."""
        rung: list[bool] = []

        def ring() -> None:
            rung.append(True)
            self._service.resume(call, None)

        timer = self._reactor.call_later(seconds, ring)
        try:
            yield rung, ring
        finally:
            self._reactor.cancel(timer)

    def _waker(self, call: Call) -> Callable[[], None]:
        return waker(self._service, call)
