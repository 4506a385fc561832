"""Makes one connection's reads wait their turn, so that they cannot exhaust the node's memory."""

from collections import deque
from collections.abc import Callable

from tensorferry.node.owners import ReplyChannel


class ReadQueue:
    """Used under the reactor's lock. A connection never waits for another's turn to end."""

    def __init__(self, channel: ReplyChannel) -> None:
        self._channel = channel
        self._replies: deque[Callable[[], None]] = deque()
        self._disk_reads: deque[Callable[[], None]] = deque()
        self._holds = 0

    def when_drained(self, reply: Callable[[], None]) -> None:
        """Call it once the client has received most of its earlier replies."""
        self._replies.append(reply)
        self.on_drain()

    def when_free(self, read: Callable[[], None]) -> None:
        """Call it once there is no hold."""
        self._disk_reads.append(read)
        self._read()

    def hold(self) -> None:
        """For a read of the disk, or for values that are lent from outside the arena."""
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        self._read()

    def on_drain(self) -> None:
        """The channel may no longer be congested."""
        while self._replies and not self._channel.is_congested:
            self._replies.popleft()()

    def _read(self) -> None:
        while self._disk_reads and not self._holds:
            self._disk_reads.popleft()()
