"""What a node of a cluster does with each request, where that differs from a node alone."""

import itertools
import re
from typing import Any

from msgspec.structs import astuple

from tensorferry import _native
from tensorferry.errors import Corrupt
from tensorferry.net.reactor import Reactor
from tensorferry.node.arena import Record
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import Entry, entries
from tensorferry.node.cluster.handlers import Resumable, ask, handler
from tensorferry.node.cluster.inventory import Write
from tensorferry.node.cluster.member import Member
from tensorferry.node.cluster.quick_reads import QuickReads
from tensorferry.node.cluster.reads import Reads
from tensorferry.node.cluster.replaced import ReplacedValues
from tensorferry.node.cluster.slices import pieces_of, value_bytes
from tensorferry.node.cluster.writes import Writes
from tensorferry.node.contents import Contents, expiry
from tensorferry.node.loans import Lender
from tensorferry.node.owners import Call, Handler, Loan
from tensorferry.node.service import PAGE_BYTES, StoreService
from tensorferry.node.tier import Stored
from tensorferry.store import protocol
from tensorferry.store.protocol import INLINE_BYTES, Reply


class ClusterStoreService(StoreService):
    READS = StoreService.READS | {protocol.Borrow, protocol.Peek}

    def __init__(
        self,
        reactor: Reactor,
        calls: Calls,
        contents: Contents,
        lender: Lender,
        member: Member,
        reads: Reads,
        quick_reads: QuickReads,
        replaced: ReplacedValues,
    ) -> None:
        super().__init__(reactor, calls, contents, lender)
        self._member, self._reads, self._replaced = member, reads, replaced
        self._quick_reads = quick_reads
        self._writes, self._lock_numbers = Writes(calls, contents.arena, member), itertools.count()

    def handlers(self) -> dict[type, Handler]:
        return super().handlers() | {
            protocol.Borrow: self._borrow,
            protocol.Peek: self._peek,
            protocol.Get: self._quick_reads.get,
            protocol.Delete: handler(self._delete_everywhere),
            protocol.Has: handler(self._has_anywhere),
            protocol.List: handler(self._list_everywhere),
            protocol.Slice: handler(self._slice),
            protocol.Lock: handler(self._lock_everywhere),
        }

    def _publish(
        self,
        call: Call,
        request: protocol.Put | protocol.Commit,
        reservation: _native.Reservation,
        keys: list[str],
        sizes: list[int],
    ) -> None:
        if request.cache and request.copies > 1:
            self._arena.index.discard(reservation)
            raise Corrupt("A cache value cannot have copies.")
        write = Write(reservation, keys, expiry(request.ttl), request.cache, request.copies, sizes)
        call.handler = handler(lambda call, _: self._write(call, write))
        self._calls.resume(call)

    def _write(self, call: Call, write: Write) -> Resumable[Reply]:
        yield from self._writes.publish(call, write)
        self.writes += len(write.sizes)
        self.written_bytes += sum(write.sizes)
        return Reply(call.request.id)

    def _borrow(self, call: Call, request: protocol.Borrow) -> Reply | None:
        if len(request.keys) != len(request.versions):
            raise Corrupt("Each key needs one version.")
        here = self._contents.look_up(request.keys, touch=True)
        found = [
            each if each and each.version == version else self._replaced.find(key, version)
            for key, version, each in zip(request.keys, request.versions, here, strict=True)
        ]
        return self._inline(request, found) or self._lender.lend(call, request.keys, found)

    def _peek(self, call: Call, request: protocol.Peek) -> Reply:
        found = self._contents.look_up([request.key], touch=True)
        return self._inline(request, found) or Reply(request.id, [0, 0, 0])

    def _inline(
        self, request: protocol.Request, found: list[Record | Stored | None]
    ) -> Reply | None:
        """An answer that carries the values, if they are small and in memory."""
        numbers: list[int] = []
        views, nbytes = [], 0
        for each in found:
            if each is None:
                numbers += 0, 0, 0
            elif isinstance(each, Record) and (nbytes := nbytes + each.nbytes) <= INLINE_BYTES:
                numbers += 0, each.nbytes, each.version
                views.append(self._arena.view(each.offset, each.nbytes))
            else:
                return None
        self._lender.reads += len(views)
        self._lender.read_bytes += nbytes
        return Reply(request.id, numbers, data=b"".join(views))

    def _slice(self, call: Call, request: protocol.Slice) -> Resumable[Reply]:
        if reservation := (yield from self._reads.slice(call, request)):
            sizes = [value_bytes(request, pieces_of(request)[1])]
            return (
                yield from self._write(call, Write(reservation, [request.key], 0, True, 1, sizes))
            )
        return Reply(request.id, keys=[request.source])

    def _lock_everywhere(self, call: Call, request: protocol.Lock) -> Resumable[Reply]:
        inventory, (_, names, shared, limit) = self._member.inventory, astuple(request)
        holder = f"{self._member.incarnation}-{next(self._lock_numbers)}"
        call.owner.loans[request.id] = Loan([], {}, lambda: inventory.unlock(holder))
        places = yield from ask(
            self._member, self._calls, call, "lock", holder, names, shared, limit
        )
        inventory.locks[holder] = [names[place] for place in places], shared
        return Reply(request.id, places)

    def _delete_everywhere(self, call: Call, request: protocol.Delete) -> Resumable[Reply]:
        keys, only = list(dict.fromkeys(request.keys)), request.version

        def drop(result: list[Any]) -> None:
            # Another node may have installed a later write before this answer came.
            versions = range(result[0]) if only is None else [only]
            self._member.inventory.drop((key, versions) for key in keys)

        arguments = keys, "" if only is None else str(only)
        _, *result = yield from ask(
            self._member, self._calls, call, "delete", *arguments, effect=drop
        )
        return Reply(request.id, [sum(map(bool, entries(*result)))])

    def _has_anywhere(self, call: Call, request: protocol.Has) -> Resumable[Reply]:
        if request.touch:  # Only this node's own order of eviction is at stake.
            return self._has(call, request)
        found = yield from self._reads.look(call, request.keys)
        return Reply(request.id, [int(entry is not None) for entry in found])

    def _list_everywhere(self, call: Call, request: protocol.List) -> Resumable[Reply]:
        operation, pattern = "scan", re.sub(r"[][*?\\]", r"\\\g<0>", request.prefix) + "*"
        if request.prefix.startswith(protocol.WEIGHTS_PREFIX):
            operation, pattern = "range", request.prefix
        found: dict[str, Entry] = {}
        cursor, after = None, request.after
        while cursor != "0":
            page = ask(self._member, self._calls, call, operation, cursor or "0", pattern)
            cursor, names, *result = yield from page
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
