"""Asks the prefix cache what it has on a thread of its own, so that no engine step waits."""

import concurrent.futures
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from tensorferry.errors import Exhausted
from tensorferry.integrations.vllm.prefixes import FailSafePrefixCache
from tensorferry.integrations.vllm.prompts import BlockHashes
from tensorferry.kv.prefix import PrefixCache
from tensorferry.limits import submit

# For this long after a lookup starts, the scheduler lets it have the GIL. Most then end in time for
# the request's first step, which is worth far more.
_GRACE_SECONDS = 0.002
_STALL_SECONDS = 0.5  # While one call has taken longer than this, every lookup is a miss.
_QUEUE_SECONDS = 2  # So is one that has waited this long behind others.
_FRESH_SECONDS = 1

_T = TypeVar("_T")


class Lookup(NamedTuple):
    future: Future[int | None]
    started: float
    version: str | None
    earlier: int | None  # What the lookup that this one refreshes found.


class Lookups:
    """Used on the scheduler's thread. A hit ends at a multiple of `alignment` tokens."""

    def __init__(self, prefixes: FailSafePrefixCache, alignment: int) -> None:
        self._prefixes, self._alignment = prefixes, alignment
        self._thread = ThreadPoolExecutor(1, "tensorferry-match")
        self._busy_since: float | None = None

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return self._prefixes.is_down or bool(since and time.monotonic() > since + _STALL_SECONDS)

    def start(
        self, hashes: BlockHashes, stop: int, version: str | None, latest: Lookup | None
    ) -> Lookup:
        """Of the tokens before `stop`. It is `latest`, unless that is out of date."""
        now, earlier = time.monotonic(), None
        if latest and latest.version == version:
            if now < latest.started + _FRESH_SECONDS or not latest.future.done():
                return latest
            earlier = latest.future.result() or 0
        future = self.run(
            version, functools.partial(self._match, hashes, stop, now + _QUEUE_SECONDS)
        )
        return Lookup(future, now, version, earlier)

    def result(self, lookup: Lookup) -> int | None:
        """How many leading tokens are stored, or None if that is not known yet."""
        try:
            return lookup.future.result(lookup.started + _GRACE_SECONDS - time.monotonic()) or 0
        except concurrent.futures.TimeoutError:
            is_late = time.monotonic() > lookup.started + _QUEUE_SECONDS + _STALL_SECONDS
            return 0 if is_late or self.is_stalled else lookup.earlier

    def run(self, version: str | None, call: Callable[[PrefixCache], _T]) -> Future[_T | None]:
        """The result is None if the store has failed or stalled."""
        try:
            if not self.is_stalled:
                return submit(self._thread.submit, self._attempt, version, call)
        except Exhausted:
            pass
        missed: Future[_T | None] = Future()
        missed.set_result(None)
        return missed

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _attempt(self, version: str | None, call: Callable[[PrefixCache], _T]) -> _T | None:
        self._busy_since = time.monotonic()
        try:
            return self._prefixes.attempt(version, call)
        finally:
            self._busy_since = None

    def _match(self, hashes: BlockHashes, stop: int, deadline: float, prefixes: PrefixCache) -> int:
        if time.monotonic() > deadline:
            return 0
        found = stop
        while True:  # A shorter prefix may lack its window or state, so each is asked for.
            found = prefixes.match(hashes=hashes.up_to(found - found % self._alignment))
            if found % self._alignment == 0:
                break
        if found:
            # A stopped node's index can still be read, but a load would wait for it.
            self._prefixes.ping()
        return found
