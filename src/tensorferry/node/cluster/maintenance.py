"""An operator's requests: to drain this node, and to forget a dead one."""

from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import members
from tensorferry.node.cluster.handlers import Resumable, ask, handler
from tensorferry.node.cluster.member import Member
from tensorferry.node.contents import Contents
from tensorferry.node.owners import Call, Handler
from tensorferry.node.router import Service
from tensorferry.queue.protocol import PACK_PREFIX
from tensorferry.store.protocol import Drain, Forget, Invalid, Reply


class MaintenanceService(Service):
    def __init__(self, calls: Calls, contents: Contents, member: Member) -> None:
        self._calls, self._contents, self._member = calls, contents, member

    def handlers(self) -> dict[type, Handler]:
        return {Drain: handler(self._drain), Forget: handler(self._forget)}

    def _drain(self, call: Call, request: Drain) -> Resumable[Reply]:
        self._member.is_draining = request.is_on
        yield from ask(self._member, self._calls, call, "drain", request.is_on)
        keys = [key for key in self._contents.keys("", None) if not key.startswith(PACK_PREFIX)]
        sizes = [each.nbytes for each in self._contents.look_up(keys) if each and not each.cache]
        return Reply(request.id, [len(sizes), sum(sizes)], sorted(self._member.queue_names))

    def _forget(self, call: Call, request: Forget) -> Resumable[Reply]:
        everyone = members((yield from ask(self._member, self._calls, call, "members")))
        named = [each for each in everyone if request.node in (each.node, each.address)]
        if not named:
            raise Invalid(
                f"The cluster has no node {request.node!r}. `tensorferry top` lists them."
            )
        dead = [each.node for each in named if not each.alive]
        for node in dead or [named[0].node]:
            state = "more"
            while state == "more":
                state = yield from ask(self._member, self._calls, call, "forget", node)
            if state == "alive":
                raise Invalid(f"The node {request.node!r} is up. Drain it, and stop it first.")
        return Reply(request.id, keys=dead)
