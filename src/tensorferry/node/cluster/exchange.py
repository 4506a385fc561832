"""Requests to another node, and the copies from its memory that follow them."""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from tensorferry.errors import TensorferryError
from tensorferry.node.cluster.directory import Holder
from tensorferry.node.cluster.stripes import Stripe
from tensorferry.store import protocol
from tensorferry.tensors.dtypes import Array

# A request is answered with its reply, and moves with None once they have been copied.
ExchangeSteps = Generator[protocol.Request | Stripe, Any, None]
_NO_MEMORY = np.empty(0, np.uint8)


class Exchange:
    """A Peer runs its `steps`, and then calls `end`, when nothing writes to `memory` any more."""

    def __init__(self, source: Holder, steps: ExchangeSteps, memory: Array = _NO_MEMORY) -> None:
        self.source, self.steps, self.memory = source, steps, memory
        self.users: set[Callable[[], None]] = set()  # Each is called when it is done.
        self.loan: int | None = None  # The request under which the other node holds values.
        self.done = False
        self.redial_until = 0.0  # An earlier PeerLost is retried: the connection may have been old.
        self.error: TensorferryError | None = None
        self.on_end: Callable[[], None] | None = None  # In place of `finish`, which it must call.

    def end(self, error: TensorferryError | None) -> None:
        on_end, self.on_end, self.error = self.on_end or self.finish, None, error
        on_end()

    def finish(self) -> None:
        self.done = True
        for wake in list(self.users):
            wake()


class Question(Exchange):
    """One request. Once it is done, it has a `reply` or an `error`."""

    reply: protocol.Reply

    def __init__(self, source: Holder, request: protocol.Request) -> None:
        super().__init__(source, self._ask(request))

    def _ask(self, request: protocol.Request) -> ExchangeSteps:
        self.reply = yield request
