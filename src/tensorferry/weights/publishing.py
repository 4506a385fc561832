"""Stores one rank's part of a version."""

import secrets

import msgspec
import numpy as np

from tensorferry import _native
from tensorferry.errors import Missing, StoreFull, Unavailable
from tensorferry.store.calls import fetch
from tensorferry.store.client import run_on
from tensorferry.store.locks import Locks, Taken
from tensorferry.store.placement import Placement
from tensorferry.store.protocol import check_keys
from tensorferry.store.session import Session
from tensorferry.store.steps import MAY_WAIT, Steps
from tensorferry.tensors.codec import encode
from tensorferry.weights.layout import FORMAT, Layout, Part, decode
from tensorferry.weights.packing import Pack, Packer
from tensorferry.weights.versions import Versions

_LOCK_SECONDS = 7  # A little longer than a dead node's locks last in a cluster.
_UPLOAD_BYTES = 64 << 20


class Publication:
    """One call of `publish`. Its locks end when the caller closes them."""

    def __init__(
        self, versions: Versions, locks: Locks, packer: Packer, version: int, rank: int, ranks: int
    ) -> None:
        self._versions, self._keys, self._store = versions, versions.keys, versions.store
        self._locks, self._packer = locks, packer
        self._version, self._rank, self._ranks = version, rank, ranks
        self._title = versions.title(version)

    def run(self, keep: int) -> None:
        versions, version = self._versions, self._version
        self._wait_for(f"{self._keys.of_rank(self._rank)}{version}", f"as rank {self._rank}")
        try:
            is_needed = self._prepare(keep)
        except Missing:  # The version was whole a moment ago, and has lost a part or been freed.
            is_needed = self._prepare(keep)
        if not is_needed:
            return
        groups = self._claim_groups()
        try:
            self._write(groups)
        except StoreFull:
            self._make_room(keep)
            try:
                self._write(groups)
            except StoreFull as error:
                raise type(error)(
                    f"{self._title} does not fit, and the earlier versions stay. With keep={keep} "
                    f"the store needs room for {keep + 1}, and for any that are open. {error}"
                ) from None
        versions.complete(self._locks, version, self._ranks, self._rank, keep)

    def _prepare(self, keep: int) -> bool:
        """False if the version is complete already, with these very tensors."""
        versions, version = self._versions, self._version
        listed = versions.listed()
        whole = [v for v, n in listed.items() if v >= version and versions.has_all_parts(v, n)]
        if whole and version not in whole:
            raise ValueError(
                f"{self._title} is older than version {whole[-1]}, and versions only grow. To "
                "start again from a lower one, call delete() first."
            )
        if not whole and self._clear(listed, keep):
            return True
        self._require_same_as_listed()
        return False

    def _wait_for(self, lock: str, role: str) -> Taken:
        if taken := self._locks.take_one(lock, timeout=_LOCK_SECONDS):
            return taken
        raise Unavailable(f"{self._title} is being published by another process {role}.")

    def _clear(self, listed: dict[int, int], keep: int) -> bool:
        """Free this rank's earlier attempts. False if the version has turned out to be complete."""
        versions, version, keys = self._versions, self._version, self._keys
        own = {
            key: parsed[1]
            for key in versions.under(keys.of_rank(self._rank))
            if (parsed := keys.parse(key))
        }
        pending = sorted({v for v in own.values() if max(listed, default=-1) < v < version})
        if abandoned := pending[: max(0, len(pending) + 1 - max(keep, 2))]:
            versions.free(self._locks, abandoned.__contains__)
        if version not in own.values() and version not in listed:
            return True
        lock = self._wait_for(keys.lock("write", version), "as well")
        try:
            ranks = versions.listed().get(version)
            if ranks and versions.has_all_parts(version, ranks):
                return False
            index = [keys.index(version, ranks)] if ranks else []  # It has lost a part.
            earlier = sorted(
                (k for k, v in own.items() if v == version), key=lambda k: not k.endswith("/part")
            )
            versions.delete(index + earlier)
            return True
        finally:
            self._locks.release(lock)

    def _claim_groups(self) -> dict[int, str | None]:
        """Those that this rank is to store, with the keys that will say so.

        Of the ranks that hold a group, that is the first to lock it, and none waits for another.
        """
        layout = self._packer.layout
        if self._ranks == 1:
            return dict.fromkeys(range(len(layout.groups)))
        digests = [group.digest(layout.rosters) for group in layout.groups]
        keys = [self._keys.owner(self._version, self._ranks, digest) for digest in digests]
        locked = set(self._locks.take(keys).places)
        owners = self._store.mget(keys, default=None)
        return {
            number: keys[number]
            for number, owner in enumerate(owners)
            if owner == self._rank or (owner is None and number in locked)
        }

    def _make_room(self, keep: int) -> None:
        """Free older versions that are pending, and those whose readers have died."""
        self._versions.free(self._locks, self._version.__gt__)
        self._versions.free_old(self._locks, keep)

    def _write(self, groups: dict[int, str | None]) -> None:
        packer, attempt = self._packer, secrets.token_hex(8)
        prefix = self._keys.packs(self._version, self._rank, attempt)
        part = Part(FORMAT, attempt, packer.layout, list(groups))
        records: dict[str, object] = dict.fromkeys(filter(None, groups.values()), self._rank)
        records[self._keys.part(self._version, self._ranks, self._rank)] = msgspec.msgpack.encode(
            part
        )
        packs = {f"{prefix}{pack.group}.{pack.number}": pack for pack in packer.packs(list(groups))}
        try:
            run_on(self._store, _store_part, packer, packs, records, self._versions.copies)
        except StoreFull:
            self._versions.delete(list(packs))
            raise

    def _require_same_as_listed(self) -> None:
        """A listed version never changes, since engines may have named their KV by it."""
        packer, keys = self._packer, self._keys
        part = None
        if (ranks := self._versions.listed().get(self._version)) is None:
            raise Missing(f"{self._title} has just been freed, or lost with a node.")
        if ranks == self._ranks:
            part = decode(self._store.get(keys.part(self._version, self._ranks, self._rank)), Part)
        if part and _digests(part.layout) == _digests(packer.layout):
            prefix = keys.packs(self._version, self._rank, part.attempt)
            if all(self._is_stored(prefix, pack) for pack in packer.packs(part.stored)):
                return
        raise ValueError(
            f"{self._title} is complete, with other tensors than these from rank {self._rank} of "
            f"{self._ranks}. A version never changes, so publish them under a higher one."
        )

    def _is_stored(self, prefix: str, pack: Pack) -> bool:
        ours = np.empty(self._packer.size(pack), np.uint8)
        self._packer.fill([pack], [ours])
        [stored], _ = run_on(self._store, fetch, [f"{prefix}{pack.group}.{pack.number}"], 0, True)
        return stored is not None and np.array_equal(np.asarray(stored), ours)


def _digests(layout: Layout) -> list[str]:
    return [group.digest(layout.rosters) for group in layout.groups]


def _store_part(
    session: Session,
    packer: Packer,
    packs: dict[str, Pack],
    records: dict[str, object],
    copies: int,
) -> Steps[None]:
    """At once, on the node's host. From another, in batches, since each is first put together."""
    batch: dict[str, Pack] = {}
    nbytes = 0
    for key, pack in packs.items():
        if nbytes >= _UPLOAD_BYTES and not session.arena_map:
            yield from _place(session, packer, batch, {}, copies)
            batch, nbytes = {}, 0
        batch[key], nbytes = pack, nbytes + packer.size(pack)
    yield from _place(session, packer, batch, records, copies)


def _place(
    session: Session,
    packer: Packer,
    packs: dict[str, Pack],
    records: dict[str, object],
    copies: int,
) -> Steps[None]:
    values = [_native.join(encode(value).parts) for value in records.values()]
    sizes = [*map(packer.size, packs.values()), *map(len, values)]
    placement = Placement(
        session.arena_map, check_keys([*packs, *records]), sizes, None, False, copies
    )

    def fill() -> None:
        buffers = placement.buffers()
        packer.fill(list(packs.values()), buffers[: len(packs)])
        for buffer, value in zip(buffers[len(packs) :], values, strict=True):
            buffer.data[:] = value

    return placement.write(fill, MAY_WAIT)
