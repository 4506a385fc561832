"""No engine step waits for a copy or a node, and what is given up is never stored or written."""

import threading

import pytest

from tensorferry import PeerLost, Store, StoreFull, Timeout
from tensorferry.integrations.vllm import lookups, prefixes
from tests.integrations.vllm_engine import LAYOUT, Engine, request
from tests.store.conftest import serve  # noqa: F401
from tests.store.test_stopped_node import stopped
from tests.support import eventually


class Stream:
    """Stands for a device's queue of work, which runs only while `running` is set."""

    def __init__(self):
        self.running = threading.Event()

    def synchronize(self):
        assert self.running.wait(30)


@pytest.fixture
def store(closing):
    return closing(Store(capacity="16MiB"))


@pytest.fixture
def stream():
    yield (stream := Stream())
    stream.running.set()


@pytest.fixture
def engine(closing, store, stream):
    return lambda **options: closing(Engine(store=store.address, mark=lambda: stream, **options))


def begin_saving(engine, **more):
    engine.compute(each := request(**more))
    engine.end_step()
    engine.finish(each)


def test_a_save_follows_the_stream_and_holds_its_blocks_until_every_rank_ends(
    engine, store, stream
):
    begin_saving(one := engine(tp=2))
    one.step()
    assert (list(one.pool.held), store.keys()) == (one.table[:4], [])
    stream.running.set()
    one.settle()
    assert one.matches() == 16


def test_saves_beyond_the_backlog_are_dropped_and_counted(engine, stream):
    one = engine()
    for salt in "abc":
        begin_saving(one, cache_salt=salt)
    assert (one.counters(), sum(one.pool.held.values())) == ({"dropped_saves": 2}, 4)
    stream.running.set()
    one.settle()
    assert [one.matches(cache_salt=salt) for salt in "abc"] == [16, 0, 0]


@pytest.mark.parametrize("how", ["timeout", "reset", "sleep"])
def test_a_save_whose_blocks_were_taken_back_stores_nothing(
    engine, store, stream, how, monkeypatch
):
    one = engine(timeout=0.05 if how == "timeout" else 600, store_timeout=1)
    [worker], began, ended = one.workers, threading.Event(), threading.Event()
    stream.synchronize = lambda: began.set() or Stream.synchronize(stream)
    attempt = prefixes.FailSafePrefixCache.attempt
    monkeypatch.setattr(
        worker._prefixes, "attempt", lambda *a: (attempt(worker._prefixes, *a), ended.set())
    )
    begin_saving(one)
    assert began.wait(30)
    if how == "reset":
        one.scheduler.end_holds(worker.end_holds, preempts=False)
    elif how == "sleep":
        worker.sleep()
    one.settle()
    stream.running.set()
    assert ended.wait(30)
    assert store.keys() == []


@pytest.mark.parametrize("how", ["timeout", "abort"])
def test_a_load_that_was_given_up_never_writes(engine, closing, store, stream, how):
    closing(Engine(store=store.address)).prefill(request())
    one, began = engine(timeout=0.05 if how == "timeout" else 600), threading.Event()
    stream.synchronize = lambda: began.set() or Stream.synchronize(stream)
    each = request()
    assert one.admit(each) == 16
    one.step()
    assert began.wait(30)
    if how == "abort":
        one.finish(each)
    assert one.received() == "failed"
    stream.running.set()
    one.workers[0]._loads._thread.shutdown()
    assert one.holds(16, 16)


def test_a_stopped_node_is_a_miss_until_it_runs_again(closing, serve):  # noqa: F811
    node = serve()
    one = closing(Engine(store=node.address, store_timeout=1))
    one.prefill(request())
    with stopped(node.pid):
        begin_saving(one, cache_salt="other")
        one.scheduler.add(each := request())
        assert one.scheduler.available(each, 0) is None
        assert one.available(each) == 0
        one.settle()
        assert one.counters() == {"saved_tokens": 16, "failed_saves": 1}
    eventually(lambda: one.matches() == 16, 30)
    eventually(lambda: one.prefill(request(cache_salt="b")) or one.matches(cache_salt="b"), 30)


def test_matches_that_have_queued_for_too_long_are_misses(closing, store, stream, monkeypatch):
    (one := closing(Engine(store=store.address))).prefill(request())
    monkeypatch.setattr(lookups, "_STALL_SECONDS", 600)
    monkeypatch.setattr(lookups, "_QUEUE_SECONDS", 0)
    one.scheduler._lookups.run(None, lambda _: stream.synchronize())
    one.scheduler.add(each := request())
    assert one.scheduler.available(each, 0) is None
    stream.running.set()
    assert one.available(each) == 0


def test_a_dead_node_costs_only_hits(closing, store):
    one = closing(Engine(store=store.address))
    store.close()
    one.prefill(request())
    assert one.matches() == 0


@pytest.mark.parametrize(
    ("kind", "next_result"), [(StoreFull, 7), (PeerLost, None), (Timeout, None)]
)
def test_only_a_node_that_does_not_answer_is_left_alone(store, monkeypatch, kind, next_result):
    def fail(_):
        raise kind("It failed.")

    monkeypatch.setattr(prefixes, "_PROBE_SECONDS", 600)
    cache = prefixes.FailSafePrefixCache(store, LAYOUT, "m")
    assert cache.attempt(None, fail) is None
    assert cache.attempt(None, lambda _: 7) == next_result
    cache.close()
