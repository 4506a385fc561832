"""Puts that wait for room and takes that wait for rows, and the order in which they are retried."""

from collections.abc import Callable

from tensorferry.errors import Timeout
from tensorferry.net.reactor import Reactor
from tensorferry.node.calls import Calls
from tensorferry.node.owners import Call
from tensorferry.node.queues.state import QueueState
from tensorferry.queue.protocol import Take


class WaitingCalls:
    """Used under the reactor's lock. Adding a call that already waits does nothing."""

    def __init__(self, reactor: Reactor, calls: Calls) -> None:
        self._reactor, self._calls = reactor, calls
        self._woken: dict[QueueState, None] = {}
        self._short_of_room: set[QueueState] = set()

    def add_put(self, queue: QueueState, call: Call, timeout: float | None) -> None:
        def remove() -> None:
            del queue.puts[call]
            if not queue.puts:
                self._short_of_room.discard(queue)
            self.wake(queue)

        if call not in queue.puts:
            queue.puts[call] = None
            self._short_of_room.add(queue)
            self._wait(call, timeout, remove, f"Queue {queue.name!r} had no room")

    def add_take(self, queue: QueueState, call: Call, request: Take) -> None:
        spec, kind = request.spec, (request.spec, request.requester)

        def remove() -> None:
            del queue.takes[kind][call]
            if not queue.takes[kind]:
                del queue.takes[kind]

        if call not in queue.takes.get(kind, ()):
            queue.takes.setdefault(kind, {})[call] = None
            self.wake(queue)  # First, so that even a take that never waits can let rows in.
            late = f"Task {spec.task!r} of queue {queue.name!r} had no batch with {[*spec.fields]}"
            self._wait(call, request.timeout, remove, late)

    def wake(self, queue: QueueState) -> None:
        """Retry the queue's calls soon, since something has changed that may let them go on."""
        if queue.takes or queue.puts:
            if not self._woken:
                self._reactor.call_later(0, self._retry)
            self._woken[queue] = None

    def on_room(self) -> None:
        """The store has freed space."""
        for queue in self._short_of_room:
            self.wake(queue)

    def _wait(
        self, call: Call, timeout: float | None, remove: Callable[[], None], late: str
    ) -> None:
        def give_up() -> None:
            call.out_of_time = True
            self._calls.resume(call)
            self._calls.resume(call, Timeout(f"{late} within {timeout:g} s."))

        call.on_end, call.timer = remove, self._reactor.call_later(timeout, give_up)

    def _retry(self) -> None:
        woken, self._woken = self._woken, {}
        for queue in woken:
            kinds = list(queue.takes)
            while kinds:  # One take of each kind in turn, and that kind then goes to the back.
                kinds = [kind for kind in kinds if self._retry_first(queue.takes.get(kind))]
                for kind in filter(queue.takes.__contains__, kinds):
                    queue.takes[kind] = queue.takes.pop(kind)
            while self._retry_first(queue.puts):
                pass

    def _retry_first(self, waiters: dict[Call, None] | None) -> bool:
        """Whether there was one, and it has ended."""
        if not waiters:
            return False
        self._calls.resume(call := next(iter(waiters)))
        return call not in waiters
