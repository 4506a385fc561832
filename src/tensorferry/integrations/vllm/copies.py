"""A worker's saves or loads, which run in turn on a thread of their own."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tensorferry.errors import Aborted, Exhausted
from tensorferry.integrations.vllm.prefixes import FailSafePrefixCache
from tensorferry.kv.prefix import PrefixCache, guarded
from tensorferry.limits import submit

Work = Callable[[PrefixCache], int | None]


class _Copy:
    """Entered around each use of the engine's blocks, which can be taken back between uses."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.future: Future[int | None] = Future()
        self.is_revoked = False
        self._in_use = threading.Lock()

    def __enter__(self) -> None:
        self._in_use.acquire()
        if self.is_revoked:
            self._in_use.release()
            raise Aborted("The engine has taken the blocks back.")

    def __exit__(self, *_: object) -> None:
        self._in_use.release()

    def revoke(self, *, wait: bool) -> bool:
        """Whether the blocks are free. They are not used again in either case."""
        self.is_revoked = True
        if is_free := self._in_use.acquire(blocking=wait):
            self._in_use.release()
        return is_free


class Copies:
    """Used from the thread that runs the model. A copy is given up after `timeout` seconds."""

    def __init__(self, prefixes: FailSafePrefixCache, name: str, timeout: float) -> None:
        self._prefixes, self._timeout = prefixes, timeout
        self._thread = ThreadPoolExecutor(1, f"tensorferry-{name}")
        self._copies: dict[str, _Copy] = {}

    def start(self, name: str, version: str | None, after: Any, work: Work) -> None:
        """`after` is the event of the device's work that must come first, or None."""
        self._copies[name] = copy = _Copy(time.monotonic() + self._timeout)
        try:
            copy.future = submit(self._thread.submit, self._run, copy, version, after, work)
        except Exhausted:
            copy.future.set_result(None)

    def abort(self, name: str) -> None:
        if copy := self._copies.get(name):
            copy.revoke(wait=False)

    def take_ended(self) -> dict[str, int | None]:
        """The result of each copy that no longer uses its blocks: None if it has failed."""
        ended: dict[str, int | None] = {}
        now = time.monotonic()
        for name, copy in self._copies.items():
            if copy.future.done():
                ended[name] = copy.future.result()
            elif (copy.is_revoked or now > copy.deadline) and copy.revoke(wait=False):
                ended[name] = None
        for name in ended:
            del self._copies[name]
        return ended

    def end(self, timeout: float, names: Iterable[str] | None = None) -> None:
        """Give these copies, or all, that long to finish. Then none uses its blocks any more."""
        copies = [self._copies[n] for n in self._copies.keys() & (names or self._copies)]
        concurrent.futures.wait([copy.future for copy in copies], timeout)
        for copy in copies:
            copy.revoke(wait=True)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run(self, copy: _Copy, version: str | None, after: Any, work: Work) -> int | None:
        if copy.is_revoked:
            return None
        if after is not None:
            after.synchronize()
        return self._prefixes.attempt(version, lambda prefixes: work(guarded(prefixes, copy)))
