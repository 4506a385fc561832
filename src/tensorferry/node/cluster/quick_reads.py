"""The start of a Get, which asks the directory and the value's likely holder at the same time.

The directory alone decides: the holder's bytes count only if they are of the version that it names.
Whatever this does not answer goes on in `reads`, with what the directory has said.
"""

import functools
from typing import Any

import msgspec

from tensorferry.errors import TensorferryError
from tensorferry.net.reactor import Reactor
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import Entry, Holder, entries
from tensorferry.node.cluster.fetcher import Fetcher
from tensorferry.node.cluster.handlers import handler
from tensorferry.node.cluster.member import Member
from tensorferry.node.cluster.reads import Reads
from tensorferry.node.contents import Contents
from tensorferry.node.loans import Lender
from tensorferry.node.owners import Call
from tensorferry.store.protocol import INLINE_BYTES, Get, Peek, Reply
from tensorferry.store.requests import next_id

_MAX_KEYS = 64
_PEEK_SECONDS = 0.25  # Then a pull takes over, which fails if the node stays silent.


class _Read(msgspec.Struct, eq=False):
    call: Call
    request: Get
    guess: Holder | None = None  # The node whose answer to a Peek it may still use.
    peeked: Reply | TensorferryError | None = None
    found: list[Entry | None] | None = None
    timer: int | None = None


class QuickReads:
    """Used under the reactor's lock. It guesses once two small reads in a row name one holder."""

    def __init__(
        self,
        reactor: Reactor,
        calls: Calls,
        contents: Contents,
        lender: Lender,
        member: Member,
        fetcher: Fetcher,
        reads: Reads,
    ) -> None:
        self._reactor, self._calls, self._contents = reactor, calls, contents
        self._member, self._fetcher, self._reads = member, fetcher, reads
        self._lender = lender
        self._usual_get = handler(reads.get)
        self._last: Holder | None = None
        self._likely: Holder | None = None

    def get(self, call: Call, request: Get) -> Reply | None:
        keys, member, fetcher = request.keys, self._member, self._fetcher
        if member.lookups and not member.problem and 0 < len(keys) <= _MAX_KEYS:
            here, read = self._contents.look_up(keys), _Read(call, request)
            has_cached = any(here) and any(each and each.version & 1 for each in here)
            on_entries = functools.partial(self._on_entries, read)
            if not has_cached and member.lookups.look(keys, on_entries):
                member.round_trips += 1
                is_fetching = fetcher.under_way or keys[0] in fetcher.peeks
                if request.takes_data and here == [None] and not is_fetching:
                    self._peek(read)
                return None
        call.handler = self._usual_get
        return self._usual_get(call, request)

    def _peek(self, read: _Read) -> None:
        if self._likely and (link := self._fetcher.link(self._likely)):
            [key] = read.request.keys
            read.guess, self._fetcher.peeks[key] = self._likely, []
            link.ask(Peek(next_id(), key), functools.partial(self._on_peeked, read))

    def _on_peeked(self, read: _Read, outcome: Reply | TensorferryError) -> None:
        read.peeked = outcome
        if read.guess and read.found:
            self._finish(read)

    def _on_entries(self, read: _Read, result: list[Any] | None) -> None:
        holder = None
        if result:
            found = entries(*result)
            if any(node == self._member.node for node, _, _ in result[1]):
                read.found = found if self._is_up_to_date(read.request.keys, found) else None
            else:
                read.found = found
                if len(found) == 1:
                    holder = self._update_guess(found[0], read.guess)
        if holder and holder == read.guess and read.peeked is None:
            read.timer = self._reactor.call_later(_PEEK_SECONDS, lambda: self._finish(read))
            return
        if holder != read.guess:
            read.peeked = None
        self._finish(read)

    def _update_guess(self, entry: Entry | None, guess: Holder | None) -> Holder | None:
        """Returns the node to which this read's Peek should have gone."""
        holder = None
        if entry and entry.nbytes <= INLINE_BYTES:
            holder = guess if entry.version & 1 and guess in entry.holders else entry.holders[0]
        self._likely, self._last = holder if holder == self._last else None, holder
        return holder

    def _is_up_to_date(self, keys: list[str], found: list[Entry | None]) -> bool:
        """False if the directory lists this node for a version that it does not have now."""
        me = self._member.node
        return all(
            (here and here.version == entry.version) or all(h.node != me for h in entry.holders)
            for entry, here in zip(found, self._contents.look_up(keys), strict=True)
            if entry
        )

    def _finish(self, read: _Read) -> None:
        call, key, peeked, found = read.call, read.request.keys[0], read.peeked, read.found
        waiters = self._fetcher.peeks.pop(key) if read.guess else []
        read.guess = None
        entry = found[0] if found else None
        if entry and isinstance(peeked, Reply) and _is_value(peeked, entry):
            self._calls.answer(call, Reply(call.request.id, peeked.numbers, data=peeked.data))
            self._lender.reads += 1
            self._lender.read_bytes += entry.nbytes
            if not self._fetcher.keep_peeked(key, entry, peeked.data):
                self._likely = self._last = None  # A pull can wait for room.
        elif call.is_under_way:
            # Only this try uses `found`: by a later one, an awaited key may have been set.
            call.generator = self._reads.get(call, read.request, found)
            call.handler = self._usual_get
            self._calls.resume(call)
        if read.timer is not None:
            self._reactor.cancel(read.timer)
        for wake in waiters:
            wake()


def _is_value(peeked: Reply, entry: Entry) -> bool:
    return peeked.numbers == [0, entry.nbytes, entry.version] and len(peeked.data) == entry.nbytes
