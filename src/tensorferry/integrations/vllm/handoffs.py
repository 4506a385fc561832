"""The scheduler's part in a hand-off: what prefill offers, and what decode fetches."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorferry.handoff.tickets import make_ticket
from tensorferry.integrations.vllm.engine import BlockIds, Engine
from tensorferry.integrations.vllm.metadata import NULL_BLOCK, HandOff
from tensorferry.integrations.vllm.prompts import prompt_digest, shorten
from tensorferry.kv.prefix_keys import digest

_TICKETS = "tensorferry_tickets"
_COMPLETE = "FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED"
_MAX_USED_TICKETS = 16_384


@dataclass
class _Prompt:
    """A request that takes part in a hand-off. Both sides move its tokens before `stop`."""

    request: Any
    digest: bytes
    stop: int
    tickets: Any = None
    hold: str | None = None  # Set once prefill has offered it.


class HandOffs:
    """`produces` and `consumes` are vLLM's `kv_role`. `version` gives that of the weights."""

    def __init__(
        self,
        engine: Engine,
        ttl: float,
        version: Callable[[], str | None],
        *,
        produces: bool,
        consumes: bool,
    ) -> None:
        self._engine, self._ttl, self._version = engine, ttl, version
        self._produces, self._consumes = produces, consumes
        self._to_offer: dict[str, _Prompt] = {}
        self._to_fetch: dict[str, _Prompt] = {}
        self.cancelled_holds: set[str] = set()  # Until the workers have ended them.
        self._used_tickets: OrderedDict[bytes, None] = OrderedDict()
        self._renewed = time.monotonic()

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        fetches = params.get("do_remote_prefill") and self._consumes
        offers = params.get("do_remote_decode") and self._produces and not request.resumable
        if not (fetches or offers):
            return
        facts = request, prompt_digest(request), self._engine.reusable(request.num_prompt_tokens)
        if fetches:
            self._add_fetch(_Prompt(*facts, params.get(_TICKETS)))
        if offers and self._can_offer(prompt := _Prompt(*facts)):
            self._to_offer[request.request_id] = prompt

    def fetchable(self, request: Any) -> int | None:
        """How many leading tokens a prefill engine has for it, or None if it has no tickets."""
        if prompt := self._to_fetch.get(request.request_id):
            # One that is also offered on may have been shortened.
            return prompt.stop if prompt.stop < request.num_prompt_tokens else 0
        return None

    def fetch(self, name: str, block_ids: BlockIds, start: int, stop: int) -> None:
        prompt, tables = self._to_fetch.pop(name), self._engine.tables(block_ids, stop)
        fetch = HandOff(name, prompt.tickets, tables, start, stop, self._digest(prompt))
        self._engine.transfers.fetches.append(fetch)

    def release(self, name: str) -> None:
        """It will not fetch."""
        if prompt := self._to_fetch.pop(name, None):
            self._engine.transfers.releases.append(prompt.tickets)

    def step(self, scheduled: dict[str, int], blocks_of: Callable[[str], BlockIds]) -> None:
        """A prompt is offered after the step that computes it, while it still has its windows."""
        for name in self._to_offer.keys() & scheduled.keys():
            prompt = self._to_offer[name]
            computed = prompt.request.num_computed_tokens
            is_too_late = self._engine.states and computed > prompt.stop
            if (
                prompt.hold is None
                and prompt.stop <= computed + scheduled[name]
                and not is_too_late
            ):
                self._offer(prompt, blocks_of(name))
        if time.monotonic() > self._renewed + self._ttl / 3:
            self._renewed, transfers = time.monotonic(), self._engine.transfers
            transfers.renewals += (prompt.tickets for prompt in self._to_fetch.values())
            transfers.renewed_offers += self.running_holds()

    def finish(self, request: Any) -> dict[str, Any] | None:
        """The parameters that a decode engine needs, if the request is on offer."""
        self.release(request.request_id)
        if request.status.name not in _COMPLETE:
            self.cancel_offer(request.request_id)
        prompt = self._to_offer.pop(request.request_id, None)
        if prompt is None or prompt.hold is None:
            return None
        self._engine.transfers.renewed_offers.append(prompt.hold)
        return {"do_remote_prefill": True, "do_remote_decode": False, _TICKETS: prompt.tickets}

    def cancel_offer(self, name: str) -> None:
        """If the request runs again, it is offered again."""
        if (prompt := self._to_offer.get(name)) and prompt.hold:
            self._engine.transfers.cancelled_offers.append(prompt.hold)
            self.cancelled_holds.add(prompt.hold)
            prompt.hold = None

    def running_holds(self) -> list[str]:
        """Those of the offers whose requests still run."""
        return [prompt.hold for prompt in self._to_offer.values() if prompt.hold]

    def _add_fetch(self, prompt: _Prompt) -> None:
        # The samples of one prompt all come with its tickets, and only the first can use them.
        key = digest(repr(prompt.tickets), self._digest(prompt))
        if key not in self._used_tickets:
            self._to_fetch[prompt.request.request_id] = prompt
            self._used_tickets[key] = None
            if len(self._used_tickets) > _MAX_USED_TICKETS:
                self._used_tickets.popitem(last=False)

    def _can_offer(self, prompt: _Prompt) -> bool:
        """A state cannot be wound back, so prefill must stop where decode is to go on."""
        request, engine = prompt.request, self._engine
        if not engine.states:
            return True
        return bool(prompt.stop and not request.skip_reading_external_kv) and shorten(
            request, prompt.stop, engine.pool.hash_block_size, engine.lookahead
        )

    def _offer(self, prompt: _Prompt, block_ids: BlockIds) -> None:
        def on_end(_: bool) -> None:
            self.cancelled_holds.discard(hold)
            if prompt.hold == hold:
                prompt.hold = None

        engine, stop = self._engine, prompt.stop
        tables = engine.tables(block_ids, stop)
        if NULL_BLOCK in (blocks := engine.moved(tables, 0, stop)):  # Its window has moved on.
            return
        prompt.hold = hold = engine.holds.take(blocks, on_end)
        prompt.tickets = [make_ticket(rank.issuer, hold) for rank in engine.ranks]
        engine.transfers.offers[hold] = HandOff(
            prompt.request.request_id, prompt.tickets, tables, 0, stop, self._digest(prompt)
        )

    def _digest(self, prompt: _Prompt) -> bytes:
        return digest(self._version(), prompt.digest)
