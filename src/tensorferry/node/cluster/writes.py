"""A client's write in a cluster, from its filled reservation to its answer.

With copies, other nodes first *stage* the bytes. One operation of the directory then makes them all
keepers, so the older value never gives way to one that only this node has.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from tensorferry.errors import PeerLost, StoreFull, Unavailable
from tensorferry.node.arena import Arena
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import Holder, MemberFacts, members
from tensorferry.node.cluster.exchange import Question
from tensorferry.node.cluster.handlers import Resumable, ask, exchange
from tensorferry.node.cluster.inventory import Write
from tensorferry.node.cluster.member import Member
from tensorferry.node.owners import Call
from tensorferry.store import protocol
from tensorferry.store.requests import next_id

# Copies go to the nodes whose ids follow this one's, so that it has few peers in a large cluster.
_NEIGHBOURS = 8
_FRESH_SECONDS = 1
_IN_DOUBT = "The write may yet take effect."


class _Staged(NamedTuple):
    holder: Holder
    epoch: str
    name: str


class Writes:
    """Used under the reactor's lock."""

    def __init__(self, calls: Calls, arena: Arena, member: Member) -> None:
        self._calls, self._arena, self._member = calls, arena, member
        self._numbers = itertools.count()
        self._neighbours: list[MemberFacts] = []
        self._neighbours_until = 0.0

    def publish(self, call: Call, write: Write) -> Resumable[None]:
        """Whatever happens, the reservation is published or discarded."""
        staged: list[_Staged] = []
        epoch = self._member.epoch
        try:
            yield from self._stage(call, write, staged)
            if staged and epoch != self._member.epoch:  # The others let its stages go.
                raise Unavailable("This node has joined again, so nothing was written. Try again.")
            submitted = self._submit(call, write, staged)
        except BaseException:
            self._arena.index.discard(write.reservation)
            self._tell(staged, 0)
            raise
        while not submitted:
            yield
        if isinstance(installs := submitted[0], Exception):
            raise installs
        while not all(each.done for each in installs):
            yield
        for each in installs:
            if each.error:
                raise Unavailable(
                    f"The write took effect, but the node at {each.source.address} has not "
                    f"confirmed its copy. {each.error}"
                )

    def _name(self) -> str:
        return f"{self._member.incarnation}-{next(self._numbers)}"

    def _submit(
        self, call: Call, write: Write, staged: list[_Staged]
    ) -> list[list[Question] | Exception]:
        """The list gets an error, or the questions that install copies, even if the call ends."""
        inventory, name = self._member.inventory, self._name()
        outcome: list[list[Question] | Exception] = []

        def then(first: int | Exception) -> None:
            if isinstance(first, Unavailable):  # In doubt, until the node has joined again.
                outcome.append(Unavailable(f"{first} {_IN_DOUBT}"))
                return wake()
            version = 0 if isinstance(first, Exception) else first
            refusal, installs = inventory.end_write(name, version), self._tell(staged, version)
            for each in installs:
                each.users.add(wake)
            if refusal or isinstance(first, Exception):
                outcome.append(refusal or StoreFull(str(first)))
            elif not first:
                outcome.append(Unavailable("A node that was to keep a copy has left. Try again."))
            else:
                outcome.append(installs)
            wake()

        if self._member.problem:
            raise Unavailable(self._member.problem)
        wake: Callable[[], None] = functools.partial(self._calls.resume, call)
        inventory.writes[name] = write
        stages = [(each.holder.node, each.epoch, each.name) for each in staged]
        self._member.submit("write", inventory.write_arguments(name, stages), then)
        return outcome

    def _tell(self, staged: list[_Staged], first: int) -> list[Question]:
        questions = [Question(s.holder, protocol.Install(next_id(), s.name, first)) for s in staged]
        for question in questions:
            self._member.start_exchange(question)
        return questions

    def _stage(self, call: Call, write: Write, staged: list[_Staged]) -> Resumable[None]:
        tried: set[str] = set()
        problems: list[str] = []
        while lacking := write.copies - 1 - len(staged):
            candidates = yield from self._candidates(call, tried, lacking)
            if len(candidates) < lacking:
                count = 1 + len(staged) + len(candidates)
                text = f"{write.copies} copies need as many nodes, but only {count} can take one"
                raise Unavailable(" ".join([f"{text}, so nothing was written.", *problems]))
            names = [self._name() for _ in range(lacking)]
            questions = [
                Question(Holder(each.node, each.address, True), self._request(name, write))
                for each, name in zip(candidates, names, strict=False)
            ]
            unsure = [_Staged(q.source, "", name) for q, name in zip(questions, names, strict=True)]
            undo = functools.partial(self._abandon, unsure)
            yield from exchange(self._member, self._calls, call, questions, undo)
            for question, each in zip(questions, unsure, strict=True):
                error = question.error
                if not (isinstance(error, PeerLost) and time.monotonic() < question.redial_until):
                    tried.add(each.holder.node)
                if error:
                    problems.append(f"{each.holder.address}: {error}")
                    self._abandon([each] if isinstance(error, PeerLost) else [])
                else:
                    staged.append(each._replace(epoch=question.reply.keys[0]))

    def _abandon(self, staged: list[_Staged]) -> None:
        self._tell(staged, 0)

    def _request(self, name: str, write: Write) -> protocol.Stage:
        member, offsets, data = self._member, write.reservation.offsets, b""
        if sum(write.sizes) <= protocol.INLINE_BYTES:
            data = b"".join(map(self._arena.view, offsets, write.sizes))
        values = write.keys, write.sizes, offsets, data, write.expires, write.copies
        return protocol.Stage(next_id(), name, member.node, member.address, member.epoch, *values)

    def _candidates(self, call: Call, tried: set[str], count: int) -> Resumable[list[MemberFacts]]:
        """Those with the most room first. If the neighbours will not do, it looks at every node."""

        def usable(found: list[MemberFacts]) -> list[MemberFacts]:
            up = [m for m in found if m.alive and not m.draining and m.node not in {me, *tried}]
            return sorted(up, key=lambda each: each.used - each.capacity)

        member, me = self._member, self._member.node
        if time.monotonic() > self._neighbours_until:
            others = sorted(member.alive - {me}, key=lambda node: (node < me, node))[:_NEIGHBOURS]
            self._neighbours = members(
                (yield from ask(member, self._calls, call, "members", others))
            )
            self._neighbours_until = time.monotonic() + _FRESH_SECONDS
        if len(near := usable(self._neighbours)) >= count:
            return near
        return usable(members((yield from ask(member, self._calls, call, "members"))))
