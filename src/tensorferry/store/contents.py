"""What the store holds, in memory and on disk, and what gives way when it is full or old."""

import itertools
import time
from collections.abc import Callable, Sequence

from tensorferry import _native
from tensorferry.errors import Corrupt, StoreFull
from tensorferry.store.arena import Arena, Record, footprint
from tensorferry.store.disk import Disk
from tensorferry.store.tier import Stored, Tier
from tensorferry.transfer.reactor import Reactor

_NEVER = 2**63 - 1


class NeedsSpill(Exception):
    """Have the disk tier spill `short` bytes, and then try again."""

    def __init__(self, short: int, refusal: str) -> None:
        super().__init__(refusal)
        self.short = short


def expiry(ttl: float | None) -> int:
    return 0 if ttl is None else min(time.time_ns() + int(ttl * 1e9), _NEVER - 1)


class Contents:
    """Used under the reactor's lock."""

    def __init__(self, reactor: Reactor, arena: Arena, disk: Disk | None) -> None:
        self.arena = arena
        self.on_drop: Callable[[list[str]], None] = lambda _: None  # Removed, or evicted.
        self.tier = Tier(reactor, arena, disk, lambda keys: self.on_drop(keys)) if disk else None
        self.evictions = 0
        self.on_remove: Callable[[], None] = lambda: None
        self.on_pressure: Callable[[], None] = lambda: None  # A reservation has found no room.
        self._reactor = reactor
        self._next_expiry = _NEVER
        self._sweep_timer = -1
        self._sweep_pause = 0.0
        self._sweep()

    def look_up(self, keys: list[str], *, touch: bool = False) -> list[Record | Stored | None]:
        """Where each key is at this moment: in memory, only on disk, or nowhere."""
        now = time.time_ns()
        found: Sequence[Record | Stored | None] = self.arena.find_all(keys, touch=touch)
        if tier := self.tier:
            if touch:
                tier.was_used(keys)
            found = [each or tier.stored.get(key) for key, each in zip(keys, found, strict=True)]
        return [None if each and 0 < each.expires <= now else each for each in found]

    def keys(self, prefix: str, after: str | None) -> list[str]:
        """Sorted. Some may have expired."""
        keys = set(self.arena.shelf.keys(prefix))
        if self.tier:
            keys.update(key for key in self.tier.stored if key.startswith(prefix))
        return sorted(keys if after is None else (key for key in keys if key > after))

    def reserve(self, keys: list[str], sizes: list[int]) -> _native.Reservation:
        """Raises StoreFull, or else NeedsSpill or Unsettled if a later try may succeed."""
        arena = self.arena
        if len(keys) != len(sizes) or 0 in sizes:
            raise Corrupt("Each key needs one value.")
        if sum(sizes) < arena.capacity and (reservation := arena.reserve(keys, sizes)):
            return reservation
        needed = footprint(keys, sizes)
        refusal = f"The store has no room for {needed:,} bytes"
        if needed > arena.capacity + 63 * len(keys):
            raise StoreFull(f"{refusal}: its capacity is {arena.capacity:,}.")
        self.on_pressure()
        self._sweep_if_due()
        while not (reservation := arena.reserve(keys, sizes)):
            short = needed - arena.shelf.free
            # Compacting moves much, so first make enough room for it to last a while.
            if -short < arena.capacity // 8 and not self.tier and self._evict(max(short, 1)):
                continue
            if reservation := arena.compact(keys, sizes):
                break
            state = f"{refusal}: {arena.used:,} of {arena.capacity:,} are in use."
            if self.tier:
                raise NeedsSpill(short, state)
            if not self._evict(needed):
                remedy = "Delete keys, drop tensors that are held, or raise its capacity."
                raise StoreFull(f"{state} {arena.growth_error or remedy}")
        return reservation

    def publish(
        self, reservation: _native.Reservation, keys: list[str], ttl: float | None, cache: bool
    ) -> None:
        expires = expiry(ttl)
        self.arena.publish(reservation, self.arena.new_versions(len(keys)), expires, cache)
        if self.tier:
            self.tier.was_set(keys)
        if 0 < expires < self._next_expiry:
            self._sweep_at(expires)

    def publish_each(
        self,
        reservation: _native.Reservation,
        keys: list[str],
        versions: list[int],
        expiries: list[int],
        cache: bool,
    ) -> None:
        """With the versions that a cluster's directory gave. One of 0 discards its value."""
        self.arena.prepare(reservation)
        self.arena.shelf.publish_each(reservation, versions, expiries, cache)
        if self.tier:
            self.tier.was_set(itertools.compress(keys, versions))
        if (soonest := min(filter(None, expiries), default=_NEVER)) < self._next_expiry:
            self._sweep_at(soonest)

    def remove(self, keys: list[str]) -> None:
        self.arena.shelf.remove(keys)
        if self.tier:
            self.tier.was_removed(keys)
        self.on_drop(keys)
        self.on_remove()

    def stats(self) -> dict[str, int]:
        self._sweep_if_due()
        self.arena.reclaim()
        return {
            "capacity": self.arena.capacity,
            "allocated": self.arena.backed,
            "used": self.arena.used,
            "keys": self.tier.count if self.tier else self.arena.shelf.count,
            "disk_used": self.tier.disk.used if self.tier else 0,
            "evictions": self.evictions + (self.tier.evictions if self.tier else 0),
        }

    def _evict(self, nbytes: int) -> bool:
        victims = list(self.arena.coldest(nbytes, cache_only=True))
        self.remove(victims)
        self.evictions += len(victims)
        return bool(victims)

    def _sweep_if_due(self) -> None:
        if self._next_expiry <= time.time_ns():
            self._sweep()

    def _sweep(self) -> None:
        """Free what has expired. Readers check expiry themselves, so this may be late."""
        started, now = time.monotonic(), time.time_ns()
        expired, soonest = self.arena.shelf.expired(now)
        for key, stored in self.tier.stored.items() if self.tier else ():
            if stored.expires > now:
                soonest = min(soonest, stored.expires)
            elif stored.expires:
                expired.append(key)
        self.remove(expired)
        self._sweep_pause = max(0.05, 50 * (time.monotonic() - started))  # At most 2% of the time.
        self._sweep_at(soonest)

    def _sweep_at(self, expiry: int) -> None:
        self._next_expiry = expiry
        self._reactor.cancel(self._sweep_timer)
        if expiry != _NEVER:
            delay = max((expiry - time.time_ns()) / 1e9, self._sweep_pause)
            self._sweep_timer = self._reactor.call_later(delay, self._sweep)
