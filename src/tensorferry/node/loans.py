"""Lends values to a reader, and first brings back those that are only on disk."""

import itertools

from tensorferry.node.arena import Arena, Record
from tensorferry.node.calls import Calls
from tensorferry.node.owners import Call, Loan
from tensorferry.node.tier import OffArena, Stored
from tensorferry.store.protocol import Reply


class Lender:
    """Used under the reactor's lock. A loan ends when its request is released."""

    def __init__(self, calls: Calls, arena: Arena) -> None:
        self.reads = self.read_bytes = 0
        self._calls, self._arena = calls, arena

    def lend(
        self, call: Call, keys: list[str], found: list[Record | Stored | None]
    ) -> Reply | None:
        """A Get's answer, or None if the call will be resumed once the disk has been read."""
        request, off_arena = call.request, call.off_arena or {}
        numbers: list[int] = []
        offsets: list[int] = []
        for key, each in zip(keys, found, strict=True):
            if each is None:
                numbers += 0, 0, 0
            elif isinstance(each, Record):
                numbers += each.offset, each.nbytes, each.version
                offsets.append(each.offset)
            elif key in off_arena and off_arena[key][0] == each.version:
                numbers += -1, each.nbytes, each.version
            else:
                self._reload(call, list(itertools.compress(keys, found)), off_arena)
                return None
        on_end = None
        if off_arena:
            (read_queue := self._calls.read_queue(call.channel)).hold()
            on_end = read_queue.release
        call.owner.loans[request.id] = Loan(offsets, off_arena, on_end)
        self._arena.lend(offsets)
        self.reads += len(found) - numbers[2::3].count(0)
        self.read_bytes += sum(numbers[1::3])
        return Reply(request.id, numbers)

    def _reload(self, call: Call, keys: list[str], off_arena: OffArena) -> None:
        def start() -> None:
            if call.is_under_way:
                read_queue.hold()
                self._calls.resume_after_disk(
                    call, lambda tier: tier.reload(keys, off_arena), read_queue.release
                )

        call.off_arena, read_queue = off_arena, self._calls.read_queue(call.channel)
        read_queue.when_free(start)
