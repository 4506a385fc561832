"""Brings slices to this host, from any host that has them.

One reader in the cluster locks a slice, and has its node read it from the trainer's. The others
then get it as any cache value, from a random holder. So the trainer's host sends it once, and
the engines' own links carry the rest.
"""

import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from tensorferry.errors import Corrupt, StoreFull
from tensorferry.limits import naming_limits, submit
from tensorferry.store import calls, protocol
from tensorferry.store.client import Store, run_on
from tensorferry.store.locks import Locks, Taken
from tensorferry.store.requests import next_id, releasing
from tensorferry.store.session import Session
from tensorferry.store.steps import Steps, Stream
from tensorferry.store.streams import Gather, gather_locally
from tensorferry.store.values import Source
from tensorferry.tensors.aligned import aligned_empty
from tensorferry.tensors.dtypes import Array
from tensorferry.transfer.plan import Pieces
from tensorferry.weights.layout import Framing

_FROM_TRAINER = 2  # Reads under way. Few, so that every engine host gets a share to pass on.
_FROM_OTHERS = 4
_SAMPLE = 128  # Slices that are looked for in one round.
_BATCH_BYTES = 1 << 20  # Smaller slices are read together.
_POLL_SECONDS = 0.02
_STALL_SECONDS = 5  # Then a slice's lock is ignored: its holder may be stopped.


class Wanted(NamedTuple):
    key: str
    frame: Framing
    pack: str
    pack_bytes: int
    pieces: Pieces


Fetched = dict[str, Source]


def read_privately(session: Session, wanted: Wanted) -> Steps[Array]:
    """Into this process's memory, with no copy kept in the store."""
    with naming_limits:
        value = aligned_empty((wanted.frame.size,), np.dtype(np.uint8))
    start, nbytes, pieces = len(wanted.frame.header), wanted.frame.nbytes, wanted.pieces

    def download(number: int) -> Steps[bool]:
        offset, size, _ = (yield protocol.Get(number, [wanted.pack], 0, True)).numbers
        require_size(wanted.pack, size, wanted.pack_bytes)
        if offset >= 0:
            gather = Gather(nbytes, pieces._replace(offsets=pieces.offsets + offset), start)
            yield Stream(lambda streams: streams.download_into(value, [gather]))
        return bool(offset >= 0)

    if session.arena_map or not (yield from releasing(number := next_id(), download(number))):
        [pack], _ = yield from calls.fetch(session, [wanted.pack], 0, True)
        assert pack is not None
        require_size(wanted.pack, pack.nbytes, wanted.pack_bytes)
        gather_locally(pack, pieces, value[start : start + nbytes])
    return value


def require_size(key: str, found: int, expected: int) -> None:
    if found != expected:
        raise Corrupt(
            f"Another value has been stored under {key!r}, which is part of some weights."
        )


def distribute(store: Store, locks: Locks, wanted: list[Wanted]) -> Fetched:
    """Each slice's value, by its key. They stay on this host while they are referenced."""
    with ThreadPoolExecutor(_FROM_TRAINER + _FROM_OTHERS, "tensorferry-weights") as threads:
        return _Distribution(store, locks, wanted, threads).run()


class _Distribution:
    def __init__(
        self, store: Store, locks: Locks, wanted: list[Wanted], threads: ThreadPoolExecutor
    ) -> None:
        self._store, self._locks, self._threads = store, locks, threads
        shuffled = random.SystemRandom().sample(wanted, len(wanted))  # Engines seed `random` alike.
        self._waiting = {each.key: each for each in shuffled}
        self._running: dict[Future[Fetched], tuple[bool, list[Wanted]]] = {}  # If from the trainer.
        self._fetched: Fetched = {}

    def run(self) -> Fetched:
        progressed = time.monotonic()
        while self._waiting or self._running:
            self._start(is_stalled=time.monotonic() > progressed + _STALL_SECONDS)
            if not self._running:
                time.sleep(_POLL_SECONDS)
                continue
            may_start = self._waiting and len(self._running) < _FROM_TRAINER + _FROM_OTHERS
            done, _ = wait(self._running, _POLL_SECONDS if may_start else None, FIRST_COMPLETED)
            for future in done:
                _, batch = self._running.pop(future)
                self._fetched |= (fetched := future.result())
                self._waiting |= {each.key: each for each in batch if each.key not in fetched}
                if fetched and time.monotonic() <= progressed + _STALL_SECONDS:
                    progressed = time.monotonic()
        return self._fetched

    def _start(self, is_stalled: bool) -> None:
        sample = [self._waiting.pop(k) for k in list(itertools.islice(self._waiting, _SAMPLE))]
        self._waiting |= {each.key: each for each in sample}  # The next round looks at others.
        found = run_on(self._store, calls.present, [each.key for each in sample]) if sample else []
        present = list(itertools.compress(sample, found))
        absent = [each for each, is_present in zip(sample, found, strict=True) if not is_present]
        from_trainer = sum(is_first for is_first, _ in self._running.values())
        for _ in range(_FROM_OTHERS - len(self._running) + from_trainer):
            if present and not is_stalled:
                batch = _take_batch(present)
                self._submit(False, batch, self._get, batch)
        absent = sample if is_stalled else absent
        for _ in range(_FROM_TRAINER - from_trainer):
            limit = len(_take_batch(absent[:]))
            keys = [each.key for each in absent]
            taken = self._locks.take(keys, limit=limit) if keys and not is_stalled else None
            batch = [absent[place] for place in (taken.places if taken else range(limit))]
            if not batch:
                break
            self._submit(True, batch, self._make, batch, taken)
            absent = [each for each in absent if each.key in self._waiting]

    def _submit(
        self, from_trainer: bool, batch: list[Wanted], work: Callable[..., Fetched], *args: object
    ) -> None:
        self._running[submit(self._threads.submit, work, *args)] = from_trainer, batch
        for each in batch:
            del self._waiting[each.key]

    def _get(self, batch: list[Wanted]) -> Fetched:
        """Without those that no host in reach has."""
        values, _ = run_on(self._store, calls.fetch, [each.key for each in batch], 0, False)
        found = [(each, v) for each, v in zip(batch, values, strict=True) if v is not None]
        for each, value in found:
            require_size(each.key, value.nbytes, each.frame.size)
        return {each.key: value for each, value in found}

    def _make(self, batch: list[Wanted], taken: Taken | None) -> Fetched:
        try:
            fetched = self._get(batch)  # Another reader may have just let go of its lock.
            for each in batch:
                if each.key not in fetched:
                    fetched |= self._get([each]) if run_on(self._store, _slice, each) else {}
                if each.key not in fetched:
                    fetched[each.key] = run_on(self._store, read_privately, each)
            return fetched
        finally:
            if taken:
                self._locks.release(taken)


def _take_batch(slices: list[Wanted]) -> list[Wanted]:
    batch, nbytes = [], 0
    while slices and nbytes < _BATCH_BYTES:
        batch.append(slices.pop(0))
        nbytes += batch[-1].frame.size
    return batch


def _slice(session: Session, wanted: Wanted) -> Steps[bool]:
    """Have the node store the slice. False if it has no room, or has the pack itself."""
    number, pieces = next_id(), wanted.pieces
    source = wanted.pack, wanted.pack_bytes, pieces.rows.tolist(), list(pieces.loops), pieces.run

    def ask() -> Steps[bool]:
        return not (yield protocol.Slice(number, wanted.key, wanted.frame.header, *source)).keys

    try:
        return (yield from releasing(number, ask()))
    except StoreFull:
        return False
