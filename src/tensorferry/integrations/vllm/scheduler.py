"""The scheduler's half: which tokens come from elsewhere, and what the workers are to do."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorferry.errors import TensorferryError
from tensorferry.integrations.vllm.orders import Card, HandOff, Orders, Prefix
from tensorferry.integrations.vllm.prefixes import Prefixes, log
from tensorferry.integrations.vllm.prompts import block_hashes
from tensorferry.integrations.vllm.settings import Settings
from tensorferry.kv.prefix import PrefixCache
from tensorferry.kv.prefix_keys import digest
from tensorferry.kv.tickets import make_ticket
from tensorferry.store.client import Store

_TICKETS = "tensorferry_tickets"
_COMPLETE = "FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED"
_MAX_CLAIMS = 16_384


@dataclass
class _Progress:
    request: Any
    hashes: list[bytes]
    whole_blocks: int  # That the prefix cache may hold.
    may_load: bool = True  # Once, so that a load that fails ends in recomputing.
    start: int = 0  # Of the tokens that were last promised.
    saved_blocks: int = 0


class Scheduler:
    """`produces` and `consumes` are vLLM's `kv_role`, which decides how it guards its blocks."""

    def __init__(
        self,
        settings: Settings,
        model: str,
        cards: list[Card],
        block_size: int,
        *,
        produces: bool,
        consumes: bool,
    ) -> None:
        self._settings = settings
        self._produces, self._consumes = produces, consumes
        self._issuers = [card.issuer for card in cards]
        self._block_size = block_size
        self._size = cards[0].layout.block_size  # A kernel may split vLLM's blocks into smaller.
        self._store = Store(settings.store) if settings.store else None
        self._prefixes = self._store and Prefixes(self._store, cards[0].layout, model)
        self._named_version = self._version = self._hand_off_version = self._read_version()
        self._requests: dict[str, _Progress] = {}
        self._unfetched: dict[str, Any] = {}  # Tickets, by request.
        self._claims: OrderedDict[bytes, None] = OrderedDict()
        self._renewed = time.monotonic()
        self._orders = Orders()

    def add(self, request: Any) -> None:
        whole = 0 if request.resumable else request.num_prompt_tokens // self._size
        progress = _Progress(request, block_hashes(request, self._size), whole)
        self._requests[request.request_id] = progress
        params = _params(request)
        if not (params.get("do_remote_prefill") and self._consumes):
            return
        # The samples of one prompt all come with its tickets, and only the first can use them.
        claim = digest(repr(params.get(_TICKETS)), self._digest(progress))
        if claim not in self._claims:
            self._unfetched[request.request_id] = params.get(_TICKETS)
            self._claims[claim] = None
            if len(self._claims) > _MAX_CLAIMS:
                self._claims.popitem(last=False)

    def may_load(self, request: Any) -> bool:
        return request.request_id in self._unfetched or bool(self._prefixes and self._consumes)

    def available(self, request: Any, computed: int) -> int:
        """How many tokens after the first `computed` can be brought in. The last never is."""
        progress, stop = self._requests[request.request_id], request.num_prompt_tokens - 1
        progress.start = computed
        if request.request_id not in self._unfetched:
            hashes = progress.hashes[: min(progress.whole_blocks, stop // self._size)]
            wanted = self._consumes and progress.may_load and len(hashes) * self._size > computed
            stop = self._stored(hashes) if wanted else 0
        return max(0, stop - computed)

    def allocated(self, request: Any, block_ids: list[int], count: int) -> None:
        """vLLM has made room for `count` of the tokens that were available."""
        name, progress = request.request_id, self._requests[request.request_id]
        start, stop = progress.start, progress.start + count
        if not count:
            self._release(name)
        elif name in self._unfetched:
            tickets, table = self._unfetched.pop(name), self._table(block_ids)
            fetch = HandOff(name, tickets, table, start, stop, self._digest(progress))
            self._orders.fetches.append(fetch)
        else:
            progress.may_load = False
            self._orders.loads.append(
                self._prefix(progress, block_ids, start, -(-stop // self._size))
            )

    def step(self, scheduled: dict[str, int], blocks_of: Callable[[str], list[int]]) -> Orders:
        """`scheduled` is how many tokens of each request this step computes."""
        for name, count in scheduled.items() if self._prefixes else ():
            progress = self._requests[name]
            computed = progress.request.num_computed_tokens + count
            blocks = min(computed // self._size, progress.whole_blocks)
            if blocks > progress.saved_blocks:
                start, progress.saved_blocks = progress.saved_blocks * self._size, blocks
                self._orders.saves.append(self._prefix(progress, blocks_of(name), start, blocks))
        if time.monotonic() > self._renewed + self._settings.ttl / 3:
            self._renewed = time.monotonic()
            self._orders.renewals += self._unfetched.values()
        orders, self._orders = self._orders, Orders()
        return orders

    def finish(self, request: Any, block_ids: list[int]) -> dict[str, Any] | None:
        """If the blocks are to be held for a decode engine, the parameters that it needs."""
        progress = self._requests.pop(request.request_id)
        self._release(request.request_id)
        wanted = self._produces and _params(request).get("do_remote_decode")
        if not wanted or request.status.name not in _COMPLETE or request.resumable:
            return None
        name = secrets.token_hex(8)  # Clients have a say in request ids, and may repeat them.
        tickets = [make_ticket(issuer, name) for issuer in self._issuers]
        self._orders.offers[name] = HandOff(
            request.request_id,
            tickets,
            self._table(block_ids),
            0,
            request.num_prompt_tokens,
            self._digest(progress),
        )
        return {"do_remote_prefill": True, "do_remote_decode": False, _TICKETS: tickets}

    def reset(self, *, is_clean: bool) -> None:
        """The weights may have changed. `is_clean` says that vLLM holds no block of the old ones.

        Other engines may go on saving under the old version. So unless the new weights have been
        given a name, the version under which this engine stores is its own.
        """
        old, self._version = self._named_version, secrets.token_hex(16)
        try:
            self._named_version = self._read_version()
        except (TensorferryError, ValueError) as error:
            log.warning("Cannot read the weight version: %s", error)
        self._hand_off_version = self._named_version if is_clean else self._version
        if self._named_version != old and is_clean:
            self._version = self._named_version
        elif self._prefixes:  # A restart brings the old version back, maybe with new weights.
            self._prefixes.attempt(old, PrefixCache.clear)

    def close(self) -> None:
        if self._store:
            self._store.close()

    def _read_version(self) -> str | None:
        if self._store is None or (key := self._settings.version_key) is None:
            return self._settings.version
        version = self._store.get(key)
        if not isinstance(version, str | int):
            raise ValueError(f"The store's {key!r} must be a str or int that names the weights.")
        return str(version)

    def _stored(self, hashes: list[bytes]) -> int:
        if not self._prefixes:
            return 0
        found = self._prefixes.attempt(self._version, lambda cache: cache.match(hashes=hashes)) or 0
        return found - found % self._block_size

    def _release(self, name: str) -> None:
        if name in self._unfetched:
            self._orders.releases.append(self._unfetched.pop(name))

    def _digest(self, progress: _Progress) -> bytes:
        return digest(self._hand_off_version, progress.hashes)

    def _prefix(self, progress: _Progress, block_ids: list[int], start: int, blocks: int) -> Prefix:
        name, hashes = progress.request.request_id, progress.hashes[:blocks]
        return Prefix(name, self._version, hashes, self._table(block_ids), start)

    def _table(self, block_ids: list[int]) -> list[int]:
        split = self._block_size // self._size
        return [block * split + part for block in block_ids for part in range(split)]


def _params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
