"""What the store holds, in memory and on disk, and what gives way when it is full or old."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence

from tensorferry import _native
from tensorferry.errors import Corrupt, StoreFull
from tensorferry.net.reactor import Reactor
from tensorferry.node.arena import Arena, Record, footprint
from tensorferry.node.eviction import Blocks
from tensorferry.node.tier import Stored, Tier
from tensorferry.store.protocol import WEIGHTS_PREFIX, Chain

_NEVER = 2**63 - 1


class NeedsSpill(Exception):
    """Have the disk tier spill `short` bytes, and then try again."""

    def __init__(self, short: int, refusal: str) -> None:
        super().__init__(refusal)
        self.short = short


def expiry(ttl: float | None) -> int:
    return 0 if ttl is None else min(time.time_ns() + int(ttl * 1e9), _NEVER - 1)


def _of_weights(keys: Iterable[str]) -> set[str]:
    return {key for key in keys if key.startswith(WEIGHTS_PREFIX)}


class Contents:
    """Used under the reactor's lock.

    `on_drop` gets the keys that it removes, and then `on_room` is called. `on_pressure` is called
    when a reservation finds no room, before anything is evicted for it.
    """

    def __init__(
        self,
        reactor: Reactor,
        arena: Arena,
        tier: Tier | None,
        blocks: Blocks,
        *,
        on_drop: Callable[[list[str]], None],
        on_room: Callable[[], None],
        on_pressure: Callable[[], None],
    ) -> None:
        self.arena, self.tier, self._blocks = arena, tier, blocks
        self.evictions = 0
        self._on_drop, self._on_room, self._on_pressure = on_drop, on_room, on_pressure
        self._reactor = reactor
        self._next_expiry = _NEVER
        self._sweep_timer = -1
        self._sweep_pause = 0.0
        # Each rank lists some of these at each step, which must not cost a scan of every key.
        self._weights_keys = _of_weights(tier.stored if tier else ())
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

    def use_chain(self, keys: list[str], found: list[Record | Stored | None], chain: Chain) -> None:
        """From now on, the cache values among these are evicted as blocks."""
        held = [key if each and each.cache else None for key, each in zip(keys, found, strict=True)]
        self._blocks.use(held, time.monotonic_ns(), chain.step, has_head=chain.has_head)
        blocks = [key for key in held if key is not None]
        if self.tier:
            self.tier.was_chained(blocks)
        else:
            self.arena.index.mark_chained(blocks)

    def keys(self, prefix: str, after: str | None) -> list[str]:
        """Sorted. Some may have expired."""
        if prefix.startswith(WEIGHTS_PREFIX):
            named = [key for key in self._weights_keys if key.startswith(prefix)]
            keys = set(itertools.compress(named, self.look_up(named)))
            self._weights_keys -= set(named) - keys  # The disk tier has evicted them.
        else:
            keys = set(self.arena.index.keys(prefix))
            keys.update(k for k in (self.tier.stored if self.tier else ()) if k.startswith(prefix))
        return sorted(keys if after is None else (key for key in keys if key > after))

    def reserve(self, keys: list[str], sizes: list[int]) -> _native.Reservation:
        """Raises StoreFull, or else NeedsSpill or ForkInProgress if a later try may succeed."""
        arena = self.arena
        if len(keys) != len(sizes) or 0 in sizes:
            raise Corrupt("Each key needs one value.")
        if sum(sizes) < arena.capacity and (reservation := arena.reserve(keys, sizes)):
            return reservation
        needed = footprint(keys, sizes)
        refusal = f"The store has no room for {needed:,} bytes"
        if needed > arena.capacity + 63 * len(keys):
            raise StoreFull(f"{refusal}: its capacity is {arena.capacity:,}.")
        self._on_pressure()
        self._sweep_if_due()
        while not (reservation := arena.reserve(keys, sizes)):
            short = needed - arena.index.free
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
        self.was_set(keys, expires, cache)

    @property
    def tracks_keys(self) -> bool:
        """Whether `was_set` has work for a value that never expires."""
        return bool(self.tier or self._blocks)

    def was_set(self, keys: list[str], expires: int, cache: bool) -> None:
        """Follows their publishing, before the lock is released."""
        self._forget_copies(keys)
        self._weights_keys |= _of_weights(keys)
        if not cache:
            self._blocks.forget(keys)
        if self.tier:
            self.tier.was_set(keys, cache)
        if 0 < expires < self._next_expiry:
            self._sweep_at(expires)

    def publish_each(
        self,
        reservation: _native.Reservation,
        keys: list[str],
        versions: list[int],
        expiries: list[int],
        cache: bool,
        copies: list[int],
    ) -> list[str]:
        """With the versions that a cluster's directory gave. Returns the keys that it published.

        It discards a value whose version is 0, or is no newer than the one here. A value that is
        to be kept does replace an evictable copy of itself.
        """
        versions = [
            0 if here and (here.version, not here.cache) >= (version, not cache) else version
            for version, here in zip(versions, self.look_up(keys), strict=True)
        ]
        self.arena.prepare(reservation)
        self.arena.index.publish_each(reservation, versions, expiries, cache)
        published = list(itertools.compress(keys, versions))
        self.was_set(published, min(filter(None, expiries), default=0), cache)
        if max(copies, default=1) > 1:
            counts = itertools.compress(zip(keys, copies, strict=True), versions)
            self.arena.copies |= {key: count for key, count in counts if count > 1}
        return published

    def remove(self, keys: list[str]) -> None:
        self.arena.index.remove(keys)
        self.was_removed(keys)

    def was_removed(self, keys: list[str]) -> None:
        """Follows their removal from the index, before the lock is released."""
        self._forget_copies(keys)
        if self._weights_keys:
            self._weights_keys.difference_update(keys)
        self._blocks.forget(keys)
        if self.tier:
            self.tier.was_removed(keys)
        self._on_drop(keys)
        self._on_room()

    def stats(self) -> dict[str, int]:
        self._sweep_if_due()
        self.arena.reclaim()
        return {
            "capacity": self.arena.capacity,
            "allocated": self.arena.backed,
            "used": self.arena.used,
            "keys": self.tier.count if self.tier else self.arena.index.count,
            "disk_used": self.tier.disk.used if self.tier else 0,
            "evictions": self.evictions + (self.tier.evictions if self.tier else 0),
        }

    def _forget_copies(self, keys: list[str]) -> None:
        for key in keys if self.arena.copies else ():
            self.arena.copies.pop(key, None)

    def _evict(self, nbytes: int) -> bool:
        """Some cache values, and no more than it takes to free `nbytes`. False if none can go."""
        arena, blocks = self.arena, self._blocks
        victims = blocks.evict([])
        if not victims and blocks:
            victims = list(arena.coldest(nbytes, cache_only=True, before=blocks.cutoff))
            victims = victims or self._next_blocks(nbytes)
        victims = victims or list(arena.coldest(nbytes, cache_only=True))
        victims += blocks.evict(victims)
        self.remove(victims)
        self.evictions += len(victims)
        return bool(victims)

    def _next_blocks(self, nbytes: int) -> list[str]:
        pinned, chosen = set(self.arena.pinned()), []
        for key in self._blocks.in_order():
            if (record := self.arena.find(key)) and record.offset not in pinned:
                chosen.append(key)
                if (nbytes := nbytes - footprint([key], [record.nbytes])) <= 0:
                    break
        return chosen

    def _sweep_if_due(self) -> None:
        if self._next_expiry <= time.time_ns():
            self._sweep()

    def _sweep(self) -> None:
        """Free what has expired. Readers check expiry themselves, so this may be late."""
        started, now = time.monotonic(), time.time_ns()
        expired, soonest = self.arena.index.expired(now)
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
