"""What a Store has open: a session with its node, any with other nodes, and an embedded node."""

import functools

from tensorferry.net.reconnect import Reconnector
from tensorferry.store.embedded import EmbeddedNode
from tensorferry.store.session import Session, Target


class Sessions:
    """Each session is replaced after a fork, or a restart of its node."""

    def __init__(self, target: Target, node: EmbeddedNode | None) -> None:
        self.target = target
        self.node = node
        self.own = _reconnector(target)
        self._others: dict[str, Reconnector[Session]] = {}

    def other(self, address: str) -> Reconnector[Session]:
        """With another node of the cluster."""
        if (other := self._others.get(address)) is None:
            transport = None if self.target.transport == "shm" else self.target.transport
            target = self.target._replace(address=address, transport=transport)
            other = self._others.setdefault(address, _reconnector(target))
        if self.own.closed:
            other.close()
        return other

    def close(self) -> None:
        self.own.close()
        for other in list(self._others.values()):
            other.close()
        node, self.node = self.node, None
        if node:
            node.stop()


def _reconnector(target: Target) -> Reconnector[Session]:
    closed = functools.partial(ValueError, "This store is closed.")
    return Reconnector(functools.partial(Session, target), closed)
