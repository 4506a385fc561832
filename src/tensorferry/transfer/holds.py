"""Holds: a source's promise that certain bytes will not change, which it can revoke at any time.

A hold stands while its id is in its slot of a table that the reader can read. The source clears the
slot before it reuses the bytes, and the reader looks at the slot after it has copied them. So
either the copy was made before any reuse, or the reader finds out. Neither side waits.
"""

import secrets

from tensorferry import _native
from tensorferry.errors import StoreFull
from tensorferry.transfer import shared_memory
from tensorferry.transfer.regions import region_of

MAX_HOLDS = 1 << 16  # An id is a serial number times this, plus the slot.


class HoldTable:
    """The holds of one connection. Not thread-safe."""

    def __init__(self) -> None:
        segment = shared_memory.allocate(MAX_HOLDS * 8)
        self.region = region_of(segment)
        self._words = segment.data.cast("q")
        self._free: list[int] = []
        self._slots_used = 0
        self._serial = secrets.randbits(40)  # So that no other memory passes for this table.

    def take(self) -> int:
        if self._free:
            slot = self._free.pop()
        elif self._slots_used < MAX_HOLDS:
            slot = self._slots_used
            self._slots_used += 1
        else:
            raise StoreFull(f"{MAX_HOLDS:,} transfers to this peer are already waiting.")
        self._serial += 1
        self._words[slot] = hold = self._serial * MAX_HOLDS + slot
        return hold

    def revoke(self, hold: int) -> None:
        self._words[hold % MAX_HOLDS] = 0
        _native.fence()  # The reader must see this before it can see any reuse of the bytes.
        self._free.append(hold % MAX_HOLDS)
