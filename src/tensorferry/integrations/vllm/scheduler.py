"""The connector's scheduler side: decides which tokens the workers fetch, load and save."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorferry.integrations.vllm.engine import BlockIds, Engine
from tensorferry.integrations.vllm.events import EventFormat, Events
from tensorferry.integrations.vllm.handoffs import HandOffs
from tensorferry.integrations.vllm.lookups import Lookup, Lookups
from tensorferry.integrations.vllm.metadata import Prefix, StepTransfers
from tensorferry.integrations.vllm.prefixes import FailSafePrefixCache, log
from tensorferry.integrations.vllm.prompts import BlockHashes
from tensorferry.integrations.vllm.saves import Saved, Saves
from tensorferry.integrations.vllm.settings import Settings, open_store
from tensorferry.integrations.vllm.versions import Versions
from tensorferry.kv.groups import by_name
from tensorferry.kv.prefix import step_of


@dataclass
class _Progress:
    saved: Saved
    lookup: Lookup | None = None
    may_load: bool = True  # A load is tried once, so that vLLM recomputes after a failure.
    start: int = 0  # The first token that `available` last counted.
    is_receiving: bool = False  # From a fetch's or load's start until the request first runs.
    has_run: bool = False  # Until then, vLLM counts tokens that any connector is still loading.


class Scheduler:
    """`produces` and `consumes` are vLLM's `kv_role`, which decides how it guards its blocks."""

    def __init__(
        self,
        settings: Settings,
        model: str,
        engine: Engine,
        *,
        produces: bool,
        consumes: bool,
        event_format: EventFormat | None = None,
    ) -> None:
        self.engine, self._consumes = engine, consumes
        self._store, layouts = open_store(settings), engine.ranks[0].stored_layouts
        self._prefixes = self._lookups = self._events = None
        self._step = step_of(by_name(layouts)) if layouts else engine.alignment
        if self._store and layouts:
            self._prefixes = FailSafePrefixCache(self._store, layouts, model)
            self._lookups = Lookups(self._prefixes, engine.alignment)
            if event_format:
                self._events = Events(event_format, self._store, self._lookups, layouts)
        elif self._store:
            log.warning("The shared prefix cache is off: add --enable-prefix-caching.")
        self.versions = versions = Versions(settings, self._store, self._prefixes)
        self._handoffs = HandOffs(
            engine, settings.ttl, lambda: versions.handed_off, produces=produces, consumes=consumes
        )
        self._saves = Saves(engine, self._step, self._events.on_stored if self._events else None)
        self._requests: dict[str, _Progress] = {}

    @property
    def has_work(self) -> bool:
        """Whether the engine must go on stepping with no request, to start or end transfers."""
        has_events = self._events is not None and self._events.are_pending
        # An offer cannot end while its request runs, and a paused engine must become idle.
        has_holds = len(self.engine.holds) > len(self._handoffs.running_holds())
        return has_holds or self._saves.has_work or has_events

    def add(self, request: Any) -> None:
        self.versions.on_request(request)
        self._handoffs.add(request)
        hashes = BlockHashes(request, self._step, self.engine.lookahead)
        progress = _Progress(Saved(request, hashes, self.versions.stored))
        self._requests[request.request_id] = progress
        if self._handoffs.fetchable(request) is None:
            self._look_up(progress, 0)

    def may_load(self, request: Any) -> bool:
        has_tickets = self._handoffs.fetchable(request) is not None
        return has_tickets or bool(self._lookups and self._consumes)

    def available(self, request: Any, computed: int) -> int | None:
        """How many tokens after the first `computed` can be brought in. None if not known yet."""
        progress = self._requests[request.request_id]
        progress.start = computed
        if (stop := self._handoffs.fetchable(request)) is None:
            lookup = self._look_up(progress, computed)
            stop = self._lookups.result(lookup) if self._lookups and lookup else 0
        return None if stop is None else max(0, stop - computed)

    def allocated(self, request: Any, block_ids: Callable[[], BlockIds], count: int) -> None:
        """vLLM has made room for `count` of the tokens that were available."""
        name, progress = request.request_id, self._requests[request.request_id]
        start, stop = progress.start, progress.start + count
        self.versions.on_allocation()
        progress.is_receiving, progress.has_run = count > 0, False
        if not count:
            self._handoffs.release(name)
        elif self._handoffs.fetchable(request) is not None:
            self._handoffs.fetch(name, block_ids(), start, stop)
        else:
            saved, tables = progress.saved, self.engine.tables(block_ids(), stop)
            progress.may_load, saved.tokens = False, stop
            load = Prefix(saved.version, saved.hashes.up_to(stop), tables, start)
            self.engine.transfers.loads[name] = load

    def step(
        self,
        scheduled: dict[str, int],
        blocks_of: Callable[[str], BlockIds],
        states: Mapping[str, list[tuple[int, int, int]]],
    ) -> StepTransfers:
        """`scheduled` is how many tokens of each request this step computes.

        `states` are those that vLLM has cached for each request, as `Saves.save_states` takes them.
        """
        self._handoffs.step(scheduled, blocks_of)
        for name, count in scheduled.items() if self._lookups else ():
            progress = self._requests[name]
            progress.has_run, saved = True, progress.saved
            if not saved.has_prompt and self._may_save(saved):
                computed = saved.request.num_computed_tokens + count
                self._saves.after_prompt_chunk(saved, computed, functools.partial(blocks_of, name))
        for name, each in states.items():
            if name in self._requests and self._may_save(saved := self._requests[name].saved):
                self._saves.save_states(saved, each)
        self._saves.save_final_states()
        transfers, self.engine.transfers = self.engine.transfers, StepTransfers()
        return transfers

    def on_preempted(self, requests: Iterable[str]) -> None:
        for name in requests:
            self._handoffs.cancel_offer(name)

    def on_failed_loads(self, requests: set[str]) -> None:
        for name in requests & self._requests.keys():
            self._requests[name].saved.tokens = 0

    def finish(self, request: Any, block_ids: BlockIds) -> dict[str, Any] | None:
        """If the request is on offer to a decode engine, the parameters that it needs."""
        progress = self._requests.pop(request.request_id)
        if progress.is_receiving:
            self.engine.transfers.aborted_requests.add(request.request_id)
        is_sound = progress.has_run and request.status.name != "FINISHED_ERROR"
        if is_sound and self._may_save(progress.saved):
            self._saves.finish(progress.saved, block_ids)
        return self._handoffs.finish(request)

    def take_counters(self) -> dict[str, float]:
        counters = dict[str, float](self.engine.counters)
        self.engine.counters.clear()
        return counters

    def take_events(self) -> list[Any]:
        return self._events.take() if self._events else []

    def end_holds(
        self, on_workers: Callable[[list[str]], None], *, preempts: bool, offers: bool = False
    ) -> None:
        """vLLM is about to reset its cache, which fails while any block is held.

        `on_workers` must return only once no worker reads the blocks of those holds. With `offers`,
        those of finished requests end too, and their decode engines recompute.
        """
        self._saves.forget_final_states()
        names = self._saves.unfinished_holds()
        names += self._handoffs.cancelled_holds
        names += self._handoffs.running_holds() if preempts else ()
        names = list(self.engine.holds) if offers else names
        if names:
            on_workers(names)
        for name in names:
            self.engine.transfers.saves.pop(name, None)
            self.engine.holds.end(name)
        if self._events:
            self._events.forget()

    def reset(self, *, is_clean: bool) -> None:
        self.versions.reset(is_clean=is_clean)
        self._follow_version()

    def load_weights(self, label: str, *, is_clean: bool) -> None:
        self.versions.load(label, is_clean=is_clean)
        self._follow_version()

    def update_weights(self) -> None:
        stored = self.versions.stored
        self.versions.update_weights()
        if self.versions.stored != stored:
            self._follow_version()

    def _follow_version(self) -> None:
        for progress in self._requests.values():
            saved = progress.saved
            progress.saved = Saved(saved.request, saved.hashes, self.versions.stored)

    def close(self) -> None:
        for each in self._lookups, self._prefixes, self._store:
            if each:
                each.close()

    def _look_up(self, progress: _Progress, computed: int) -> Lookup | None:
        """None if the request cannot load anything."""
        saved, request = progress.saved, progress.saved.request
        stop = self.engine.reusable(request.num_prompt_tokens)
        wanted = self._consumes and progress.may_load and not request.skip_reading_external_kv
        is_longer = stop - stop % self.engine.alignment > computed
        if not (self._lookups and wanted and is_longer and self._may_share(request)):
            return None
        progress.lookup = self._lookups.start(saved.hashes, stop, saved.version, progress.lookup)
        return progress.lookup

    def _may_share(self, request: Any) -> bool:
        return not request.resumable and self.versions.may_share(request)

    def _may_save(self, saved: Saved) -> bool:
        return bool(self._lookups and not self._lookups.is_stalled) and self._may_share(
            saved.request
        )
