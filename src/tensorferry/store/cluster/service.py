"""What a node of a cluster does with each request, where that differs from a node alone."""

import contextlib
import itertools
import re
from collections.abc import Callable
from typing import Any

from tensorferry import _native
from tensorferry.errors import Corrupt, StoreFull, Unavailable
from tensorferry.store import protocol
from tensorferry.store.cluster.directory import Entry, Server, entries
from tensorferry.store.cluster.flows import Flow, ask, handler, waker
from tensorferry.store.cluster.holdings import MAX_JOBS, Write
from tensorferry.store.cluster.member import Member
from tensorferry.store.cluster.peers import Peers
from tensorferry.store.cluster.reads import Reads
from tensorferry.store.contents import Contents, expiry
from tensorferry.store.owners import Call
from tensorferry.store.protocol import Reply
from tensorferry.store.service import PAGE_BYTES, Service
from tensorferry.transfer.auth import Token
from tensorferry.transfer.reactor import Reactor


class ClusterService(Service):
    clustered = True

    def __init__(
        self,
        server: Server,
        token: Token,
        reactor: Reactor,
        contents: Contents,
        stats: Callable[[], dict[str, Any]],
    ) -> None:
        super().__init__(reactor, contents, stats)
        self.member = Member(reactor, contents, server)
        self._peers = Peers(reactor, contents, self.member, token)
        self._reads = Reads(reactor, self, contents, self.member, self._peers)
        self._writes = itertools.count()
        self.handlers |= {
            protocol.Borrow: self._borrow,
            protocol.Get: handler(self._reads.get),
            protocol.Delete: handler(self._delete_everywhere),
            protocol.Has: handler(self._has_anywhere),
            protocol.List: handler(self._list_everywhere),
            protocol.Stats: handler(self._stats_with_members),
        }

    def figures(self) -> dict[str, Any]:
        """What this node knows without asking."""
        member = self.member
        return {
            "directory": member.server.name,
            "problem": member.problem,
            "node": member.node,
            "live_nodes": 0 if member.problem else len(member.alive),
            "round_trips": member.round_trips,
            "fetches": self._peers.fetches,
            "fetched_bytes": self._peers.fetched_bytes,
        }

    def ask(self, call: Call, operation: str, *args: Any) -> Flow[Any]:
        return ask(self.member, waker(self, call), operation, *args)

    def _publish(
        self,
        call: Call,
        request: protocol.Put | protocol.Commit,
        reservation: _native.Reservation,
        keys: list[str],
        sizes: list[int],
    ) -> None:
        holdings, number, expires = self.member.holdings, next(self._writes), expiry(request.ttl)
        name = f"{self.member.incarnation}-{number}"

        def then(first: int | Exception) -> None:
            if isinstance(first, Unavailable):  # In doubt, until the node has joined again.
                return self.resume(call, Unavailable(f"{first} The write may yet take effect."))
            refusal = holdings.end_write(name, first if isinstance(first, int) else 0)
            if refusal or isinstance(first, Exception):
                return self.resume(call, refusal or StoreFull(str(first)))
            self._written(call, sizes)

        args = keys, sizes, str(expires), request.cache, number % MAX_JOBS, name
        try:
            self.member.submit("write", args, then)
        except Unavailable:
            self._arena.shelf.discard(reservation)
            raise
        holdings.writes[name] = Write(reservation, keys, expires, request.cache)

    def _borrow(self, call: Call, request: protocol.Borrow) -> Reply | None:
        if len(request.keys) != len(request.versions):
            raise Corrupt("Each key needs one version.")
        here = self._contents.look_up(request.keys, touch=True)
        found = [
            each if each and each.version == version else self.member.grace.find(key, version)
            for key, version, each in zip(request.keys, request.versions, here, strict=True)
        ]
        reply = self.lend(call, request.keys, found)
        if not reply or sum(reply.numbers[1::3]) > protocol.INLINE_BYTES or call.unhoused:
            return reply
        data = b"".join(map(self._arena.view, reply.numbers[::3], reply.numbers[1::3]))
        return Reply(request.id, reply.numbers, data=data)

    def _delete_everywhere(self, call: Call, request: protocol.Delete) -> Flow[Reply]:
        keys, version = list(dict.fromkeys(request.keys)), request.version
        result = yield from ask(
            self.member,
            waker(self, call),
            "delete",
            keys,
            "" if version is None else str(version),
            effect=lambda: self.member.holdings.drop((key, version) for key in keys),
        )
        return Reply(request.id, [sum(map(bool, entries(*result)))])

    def _has_anywhere(self, call: Call, request: protocol.Has) -> Flow[Reply]:
        if request.touch:  # Only this node's own order of eviction is at stake.
            return self._has(call, request)
        found = yield from self._reads.look(call, request.keys)
        return Reply(request.id, [int(entry is not None) for entry in found])

    def _list_everywhere(self, call: Call, request: protocol.List) -> Flow[Reply]:
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", request.prefix) + "*"
        found: dict[str, Entry] = {}
        cursor, after = None, request.after
        while cursor != "0":
            cursor, names, *result = yield from self.ask(call, "scan", cursor or "0", pattern)
            pairs = zip(names, entries(*result), strict=True)
            found |= {
                key: entry for key, entry in pairs if entry and (after is None or key > after)
            }
        keys, nodes, room = [], [], PAGE_BYTES
        for key in sorted(found):
            if room < 0:
                break
            keys.append(key)
            nodes.append(found[key].holders[0].address)
            room -= 32 + len(key.encode()) + len(nodes[-1])
        sizes = [found[key].nbytes for key in keys]
        return Reply(request.id, [*sizes, int(len(keys) < len(found))], keys, {"nodes": nodes})

    def _stats_with_members(self, call: Call, request: protocol.Stats) -> Flow[Reply]:
        members = []
        with contextlib.suppress(Unavailable):
            members = yield from self.ask(call, "members")
        stats = self._figures()
        stats["cluster"]["nodes"] = [
            {"node": node, "address": address, "alive": bool(alive)}
            | dict(zip(("keys", "used", "capacity"), map(int, figures.split()), strict=True))
            for node, address, alive, figures in sorted(members, key=lambda member: member[1])
        ]
        return Reply(request.id, stats=stats)
