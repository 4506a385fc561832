"""`PrefixCache`: the KV blocks of prompts' prefixes, as evictable values of a store."""

import dataclasses
from typing import Any

from tensorferry.arguments import integer
from tensorferry.kv import prefix_keys
from tensorferry.kv.cache import PagedCache, memory_of
from tensorferry.kv.layout import KVLayout
from tensorferry.kv.prefix_blocks import Blocks
from tensorferry.kv.prefix_keys import Hashes
from tensorferry.kv.selection import MAX_BLOCKS, Selection, check_destination, select
from tensorferry.store import alike
from tensorferry.store.client import Store, run_on
from tensorferry.transfer.plan import Numbers


class PrefixCache:
    """One rank's whole blocks, shared through `store`. Thread-safe.

    `cache` may be just a KVLayout where only `match` is needed. In every call, `hashes` may stand
    in for `tokens`, with an entry for each block. Prefixes with different salts never meet.
    On a GPU, a copy comes after the work queued on `stream`, or on the framework's current one.
    """

    def __init__(
        self, store: Store, cache: PagedCache | KVLayout, *, model: str, version: str | None = None
    ) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"Expected a Store, not {type(store).__name__}.")
        if not (isinstance(model, str) and isinstance(version, str | None)):
            raise TypeError("model must be a str, and version a str or None.")
        self.cache = cache
        self._store = store
        self._blocks = None if isinstance(cache, KVLayout) else Blocks(memory_of(cache))
        self._layout = layout = cache if isinstance(cache, KVLayout) else cache.layout
        self._family = prefix_keys.family(model, version, layout)
        ranks = (dataclasses.replace(layout, tp_rank=rank) for rank in range(layout.tp_size))
        self._shares = sorted(set(map(prefix_keys.share, ranks)))

    def match(
        self, tokens: Any = None, *, salt: str | bytes | None = None, hashes: Hashes | None = None
    ) -> int:
        """How many leading tokens every rank has stored. It has no side effect."""
        size = self._layout.block_size
        names = prefix_keys.chain(tokens, hashes, salt, size)
        keys = [self._family + name + share for name in names for share in self._shares]
        return run_on(self._store, alike.leading, keys) // len(self._shares) * size

    def save(
        self,
        tokens: Any = None,
        block_ids: Any = None,
        *,
        start: int = 0,
        salt: str | bytes | None = None,
        hashes: Hashes | None = None,
        stream: object = None,
    ) -> int:
        """Store whole blocks, from the one with token `start`. Returns how many tokens were new.

        `block_ids` is the request's block table from token 0.
        """
        blocks, keys, selection = self._select(tokens, hashes, salt, block_ids, start, stream)
        table, size = selection.blocks, self._layout.block_size
        first = selection.start // size
        whole = selection._replace(start=first * size)
        if queued := blocks.memory.before_reading(whole, None, stream):
            queued.synchronize()

        def gather(places: Numbers, addresses: Numbers) -> None:
            blocks.gather(table[places], addresses)

        return size * run_on(self._store, alike.save, keys, first, blocks.form, gather)

    def load(
        self,
        tokens: Any = None,
        block_ids: Any = None,
        *,
        start: int = 0,
        salt: str | bytes | None = None,
        hashes: Hashes | None = None,
        stream: object = None,
    ) -> int:
        """Fill in what is stored from `start` on. Returns how many leading tokens are now in place.

        An eviction may make that fewer than `match` gave. No other token is written.
        """
        blocks, keys, selection = self._select(tokens, hashes, salt, block_ids, start, stream)
        memory, size = blocks.memory, self._layout.block_size
        if memory.unwritable:
            raise ValueError(f"Cannot load into this cache, because {memory.unwritable}.")
        check_destination(selection, self._layout)
        table, (first, skip) = selection.blocks, divmod(selection.start, size)
        if queued := memory.before_writing(stream):
            queued.synchronize()

        def scatter(places: Numbers, addresses: Numbers, description: bytes) -> None:
            blocks.scatter(table[places], addresses, description, skip * (places[0] == first))

        stop = run_on(self._store, alike.load, keys, first, blocks.form, scatter)
        if arrival := memory.arrival(selection._replace(end=max(selection.start, stop * size))):
            arrival(None, lambda: False)
        return max(int(start), stop * size)

    def clear(self) -> int:
        """Delete every rank's blocks of this model, version and layout. Returns how many."""
        return run_on(self._store, alike.clear, self._family)

    def _select(
        self,
        tokens: Any,
        hashes: Hashes | None,
        salt: str | bytes | None,
        ids: Any,
        start: int,
        stream: object,
    ) -> tuple[Blocks, list[str], Selection]:
        if self._blocks is None:
            raise ValueError("This PrefixCache has only a layout, so it can only match.")
        size, share = self._layout.block_size, prefix_keys.share(self._layout)
        names = prefix_keys.chain(tokens, hashes, salt, size, stream)
        end = len(names) * size
        start = min(integer("start", start, 0, MAX_BLOCKS * size), end)
        selection = select(self._blocks.memory.geometry, "-", ids, end, start, None, stream)
        return self._blocks, [self._family + name + share for name in names], selection
