"""Messages on a socket that never blocks, for a Channel or a Connection to drive."""

from typing import Any

from tensorferry.errors import StoreFull
from tensorferry.limits import exhausted
from tensorferry.net.wire import RECV_BYTES, Inbox, Message, Wire, frame


class Ping(Message, frozen=True):
    """Asks a silent peer whether it still runs. A Channel answers it with a Pong."""


class Pong(Message, frozen=True):
    pass


class MessageStream:
    """One thread at a time sends, and one receives. `backlog` has what is yet to be sent."""

    def __init__(self, wire: Wire, kinds: Any) -> None:
        self.wire = wire
        self.inbox = Inbox(kinds)
        self.backlog = bytearray()
        self.send_failed = False
        wire.watch_liveness()
        wire.socket.setblocking(False)

    def send(self, message: Message | None) -> bool:
        """Whether the backlog is empty afterwards. `receive` is what reports a loss.

        With None it only sends more of the backlog.
        """
        backlog = self.backlog
        if message is not None:
            backlog += frame(message)
        try:
            del backlog[: self.wire.send_now(backlog)]
        except BlockingIOError:
            pass
        except OSError:
            self.wire.interrupt()  # The loss is reported after the messages that came before it.
            self.send_failed = True
            backlog.clear()
        return not backlog

    def flush(self) -> bool:
        return self.send(None)

    def receive(self) -> list[Any] | None:
        """The messages that have become whole, or None if no byte has arrived."""
        try:
            if data := self.wire.socket.recv(RECV_BYTES):
                return self.inbox.add(data)
            raise ConnectionError("it closed the connection")
        except BlockingIOError:
            return None
        except OSError as error:
            raise self.wire.lost(error) from error
        except MemoryError as error:
            raise exhausted(error) or StoreFull("There is no memory for a message.") from error
