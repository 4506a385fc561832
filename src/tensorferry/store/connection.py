"""A Store's way to its node, which outlasts forks and restarts."""

import asyncio

from tensorferry.lifetime import LockPerProcess
from tensorferry.store.embedded import EmbeddedNode
from tensorferry.store.session import Session, Target


class Connection:
    """The current session, which is replaced after a fork or a restart of the node."""

    def __init__(self, target: Target, node: EmbeddedNode | None) -> None:
        self.target = target
        self.current: Session | None = None
        self.node = node
        self._closed = False
        self._others: dict[str, Connection] = {}
        self._lock = LockPerProcess()

    def session(self) -> Session:
        session = self.current
        if session and session.usable():
            return session
        with self._lock.mine():
            if not self._closed and not (self.current and self.current.usable()):
                self._end_session()
                self.current = Session(self.target)
            session = self.current
            if self._closed or session is None:
                self._end_session()
                raise ValueError("This store is closed.")
            return session

    async def session_async(self) -> Session:
        session = self.current
        return session if session and session.usable() else await asyncio.to_thread(self.session)

    def other(self, address: str) -> "Connection":
        """A connection to another node of the cluster, which ends with this one."""
        if (other := self._others.get(address)) is None:
            transport = None if self.target.transport == "shm" else self.target.transport
            target = Target(address, self.target.token, transport)
            other = self._others.setdefault(address, Connection(target, None))
        if self._closed:
            other.close()
        return other

    def close(self) -> None:
        self._closed = True
        self._end_session()
        for other in list(self._others.values()):
            other.close()
        node, self.node = self.node, None
        if node:
            node.stop()

    def _end_session(self) -> None:
        session, self.current = self.current, None
        if session:
            session.close()
