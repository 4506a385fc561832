"""Lists, completes and frees versions. The store's keys are their only record.

A version is *listed* once it has an index, and *pending* while it is newer than all that are. Its
`write` lock is for listing it, or deleting its records. Readers share its `read` lock.
"""

import secrets
from collections.abc import Callable

import msgspec

from tensorferry.errors import Corrupt, LayoutMismatch, Missing
from tensorferry.store import calls, chains
from tensorferry.store.client import Store, run_on
from tensorferry.store.locks import Locks
from tensorferry.weights.keys import Keys
from tensorferry.weights.layout import Contents, Index, Part, decode, merge

_FIRST_PARTS = 8


class Versions:
    def __init__(self, store: Store, name: str, copies: int) -> None:
        self.copies = copies
        self.store, self.name, self.keys = store, name, Keys(name)
        self._contents: Contents | None = None

    def title(self, version: int) -> str:
        return f"Version {version} of {self.name!r}"

    def listed(self) -> dict[int, int]:
        """Each one's number of ranks, oldest first. In a cluster, some may have lost a part."""
        found = filter(None, map(self.keys.parse, self.under(self.keys.indexes)))
        return dict(
            sorted((v, int(rest[0])) for _, v, rest in found if rest and rest[0].isdecimal())
        )

    def has_all_parts(self, version: int, ranks: int, start: int = 0) -> bool:
        """A part is written with its packs, or after them. So if it is there, they are."""
        parts = self.keys.parts(version, ranks)
        parts = parts[start:] + parts[:start]  # Ranks that wait for others mostly need one trip.
        return self.has(parts[:_FIRST_PARTS]) and self.has(parts[_FIRST_PARTS:])

    def has(self, keys: list[str]) -> bool:
        return run_on(self.store, chains.leading, keys) == len(keys)

    def under(self, prefix: str) -> list[str]:
        return list(run_on(self.store, calls.listing, prefix))

    def delete(self, keys: list[str]) -> None:
        run_on(self.store, calls.delete_all, keys)

    def index(self, version: int, ranks: int) -> Index:
        return decode(self.store.get(self.keys.index(version, ranks)), Index)

    def contents(self, index: Index, version: int) -> Contents:
        """Versions of the same shapes share one, and so its plan."""
        contents = self._contents
        if contents is None or contents.encoded != index.layout:
            self._contents = contents = Contents(index.layout, self.title(version))
        return contents

    def pack_keys(self, version: int, index: Index, contents: Contents) -> list[list[str]]:
        """By group."""
        ranks = {rank for rank, _ in index.homes}
        if len(index.homes) != len(contents.groups) or max(ranks, default=0) >= len(index.attempts):
            raise Corrupt(f"The index of {self.title(version)} is malformed.")
        prefixes = [self.keys.packs(version, rank, a) for rank, a in enumerate(index.attempts)]
        return [
            [f"{prefixes[rank]}{number}.{pack}" for pack in range(group.packs)]
            for (rank, number), group in zip(index.homes, contents.groups, strict=True)
        ]

    def complete(self, locks: Locks, version: int, ranks: int, rank: int, keep: int) -> None:
        """List the version if all its parts are there, unless another rank is doing so."""
        while self.has_all_parts(version, ranks, rank + 1):
            if not (lock := locks.take_one(self.keys.lock("write", version))):
                return
            try:
                is_listed = self._list(version, ranks)
            except Missing:  # A rank is publishing again, and may have found the lock taken.
                continue
            except LayoutMismatch:
                locks.release(lock)
                self.free(locks, version.__eq__)
                raise
            finally:
                locks.release(lock)
            if is_listed:
                self.free_old(locks, keep)
            return

    def free_old(self, locks: Locks, keep: int) -> None:
        whole = [v for v, ranks in self.listed().items() if self.has_all_parts(v, ranks)]
        if kept := whole[-keep:]:
            self.free(
                locks, lambda version: version < kept[-1] and version not in kept, even_listed=True
            )

    def free(
        self, locks: Locks, is_unwanted: Callable[[int], bool], *, even_listed: bool = False
    ) -> None:
        """Delete those versions, but only the records of one that is open."""
        found: dict[int, list[tuple[str, str, list[str]]]] = {}
        for key in self.under(self.keys.prefix):
            if (parsed := self.keys.parse(key)) and not key.startswith(self.keys.signals):
                found.setdefault(parsed[1], []).append((key, parsed[0], parsed[2]))
        for version, keys in found.items():
            if not is_unwanted(version):
                continue
            if not (lock := locks.take_one(self.keys.lock("write", version))):
                continue
            if even_listed or version not in self.listed():
                keys.sort(key=lambda each: each[1] != "index")
                self.delete([key for key, _, rest in keys if rest[:1] != ["packs"]])
                self.free_packs(locks, version, [k for k, _, rest in keys if rest[:1] == ["packs"]])
            locks.release(lock)

    def free_packs(self, locks: Locks, version: int, keys: list[str]) -> None:
        if keys and (lock := locks.take_one(self.keys.lock("read", version))):
            self.delete(keys)
            locks.release(lock)

    def waiting_for(self) -> str:
        """A sentence on the newest pending version, if there is one."""
        published: dict[tuple[int, int], set[str]] = {}
        for kind, version, rest in filter(None, map(self.keys.parse, self.under(self.keys.prefix))):
            if rest[1:] == ["part"] and rest[0].isdecimal():
                published.setdefault((version, int(rest[0])), set()).add(kind)
        if not published:
            return ""
        version, ranks = max(published)
        absent = [r for r in range(ranks) if f"rank.{r}" not in published[version, ranks]]
        some = ", ".join(map(str, absent[:8])) + (" and more" if len(absent) > 8 else "")
        return f" Version {version} lacks rank {some} of {ranks}." if absent else ""

    def _list(self, version: int, ranks: int) -> bool:
        listed = self.listed()
        if listed.get(version) == ranks:
            return False
        parts = [decode(part, Part) for part in self.store.mget(self.keys.parts(version, ranks))]
        index = merge(parts, secrets.token_hex(8))
        packs = self.pack_keys(version, index, self.contents(index, version))
        if not self.has([key for keys in packs for key in keys]):
            raise LayoutMismatch(
                f"{self.title(version)} has lost some of its bytes. Publish it again."
            )
        signal = self.keys.after(max(listed, default=None))
        stale = [key for key in self.under(self.keys.signals) if key != signal]
        self.store.mset(
            [self.keys.index(version, ranks), signal],
            [msgspec.msgpack.encode(index), None],
            copies=self.copies,
        )
        self.delete(stale)
        return True
