"""What a node has after a kill is what it had at some moment since the last flush."""

import contextlib
import random
import shutil
import time
from concurrent.futures import Future

import pytest

from tensorferry import Corrupt, Store, StoreFull
from tensorferry.net.reactor import Reactor
from tensorferry.node.contents import NeedsSpill
from tensorferry.node.daemon import assemble
from tensorferry.node.disk import Disk
from tests.store.clients import is_patterned, patterned
from tests.support import eventually


def test_a_kill_keeps_no_later_change_without_the_earlier_ones(serve, tmp_path):
    node = serve("--dir", tmp_path, capacity="4MiB")
    with Store(node.address) as store:
        store.set("old", patterned(0, 100_000))
        store.flush()
        store.set("new", patterned(1))
        store.delete("old")
        held = store.get("new")  # So it stays in memory, while the keys that name it spill.
        for n in range(6):
            store.set(f"name-{n}", ["new", patterned(n)])
        assert store.stats()["disk_used"] > 1 << 20
        time.sleep(1.3)  # The node frees disk space a second after a deletion.
        node.kill()
        del held
    with Store(dir=tmp_path) as store:
        assert store.keys() == ["old"]
        assert is_patterned(store.get("old"), 0)
        assert len(list((tmp_path / "values").iterdir())) == 1


def after_a_kill(folder):
    """What a copy of the folder holds: each key's bytes, and whether it is a cache value."""
    shutil.rmtree(copy := folder.with_name("copy"), ignore_errors=True)
    found = {}
    with contextlib.closing(Disk(str(shutil.copytree(folder, copy)), None)) as disk:
        assert not disk.found_damage
        for entry in disk.found:
            disk.read(entry.key, entry.id, memoryview(data := bytearray(entry.nbytes)))
            found[entry.key] = bytes(data), entry.cache
    return found


def test_cache_values_that_spilled_survive_a_kill_without_a_flush(embedded, tmp_path):
    def is_kept():
        with contextlib.suppress(Corrupt, OSError):  # It was copied in the midst of a change.
            return "0" in after_a_kill(tmp_path / "live")

    store = embedded(dir=tmp_path / "live", capacity="4MiB")
    for n in range(4):
        store.set(str(n), patterned(n), cache=True)
    eventually(is_kept, 30)


class Run:
    """A node's contents, whose folder is copied and opened around each of its transactions.

    Keys change at those moments too, as they do when clients write while the disk is busy.
    """

    def __init__(self, folder, seed, limit):
        self.folder, self.random, self.reactor = folder, random.Random(seed), Reactor()
        self.states, self.since, self.opened, self.problems = [{}], 0, set(), []
        self.disk = Disk(str(folder / "live"), limit)
        with self.reactor.lock:
            self.contents = assemble(self.reactor, 160 << 10, self.disk, None).contents
            self.tier = self.contents.tier
        self._transaction = self.disk.catalogue.transaction
        self.disk.catalogue.transaction = self._watched

    @contextlib.contextmanager
    def _watched(self):
        with self._transaction() as db:
            yield db
            self.check()
        self.check()
        with contextlib.suppress(NeedsSpill):
            self.change()

    def change(self):
        keys = self.random.sample("abcdefgh", self.random.randint(1, 2))
        with self.reactor.lock:
            state = dict(self.states[-1])
            if self.random.random() < 0.25:
                self.contents.remove(keys)
                state = {key: value for key, value in state.items() if key not in keys}
            else:
                cache = self.random.random() < 0.25
                values = [
                    self.random.randbytes(self.random.choice([9, 9000, 40_000])) for _ in keys
                ]
                reservation = self.contents.reserve(keys, list(map(len, values)))
                self.contents.arena.index.fill(reservation, values)
                self.contents.publish(reservation, keys, None, cache)
                state |= {key: (value, cache) for key, value in zip(keys, values, strict=True)}
            self.states.append(state)

    def job(self, job):
        done = Future()
        self.tier.submit(job, done.set_result)
        error = done.result(60)
        assert error is None or isinstance(error, StoreFull)
        return error is None

    def step(self):
        try:
            self.change()
        except NeedsSpill:
            self.job(lambda: self.tier.spill(40_000))
        if self.random.random() < 0.1:
            self.job(self.tier.committer.tidy)
        elif self.random.random() < 0.1:
            now = len(self.states) - 1
            if self.job(self.tier.flush):
                self.job(lambda: (setattr(self, "since", now), self.check()))

    def check(self):
        found = after_a_kill(self.folder / "live")
        moments = [
            moment
            for moment, state in enumerate(self.states[self.since :], self.since)
            if found == {k: v for k, v in state.items() if k in found or not v[1]}
        ]
        self.opened.update(moments[:1])
        if not moments:
            self.problems.append((len(self.states), {k: len(v[0]) for k, v in found.items()}))


@pytest.mark.parametrize(("seed", "limit"), [(0, None), (1, 200_000), (2, 160_000)])
def test_a_kill_at_any_transaction_leaves_a_past_state(tmp_path, seed, limit):
    run = Run(tmp_path, seed, limit)
    for _ in range(60):
        run.step()
    now = len(run.states) - 1
    assert run.job(run.tier.close)
    run.since = now
    run.check()
    with run.reactor.lock:
        run.reactor.stop()
    assert not run.problems
    assert len(run.opened) > 1
