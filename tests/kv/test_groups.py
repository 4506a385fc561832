"""The hand-off of groups, windows, states and pipeline stages."""

import contextlib
import dataclasses
import itertools
import os
import random

import numpy as np
import pytest

from tensorferry import (
    Aborted,
    KVEndpoint,
    KVLayout,
    LayoutMismatch,
    Missing,
    PagedCache,
    StateCache,
    StateLayout,
    StateTensor,
)
from tests.cuda.machine import ON_GPU
from tests.kv import hybrids
from tests.kv.hybrids import FULL, HALVES, HYBRID, MAX_TOKENS, STATE, WINDOW, Worker, is_encoded

replace = dataclasses.replace


def endpoints(worker, closing, transport=None):
    return [closing(KVEndpoint(caches, transport=transport)) for caches in worker.caches]


def layers_of(rank):
    return [(name, index) for name, group in rank.items() for index in group.layers]


def stream(draw, prefill, senders, receivers, expect, end):
    """Whole or by layer, in chunks, in any order, with `expect` somewhere among the writes."""
    links = [each.connect([r.address for r in receivers]) for each in senders]
    cuts = sorted({0, end, *(draw.randint(0, end) for _ in range(draw.choice([0, 0, 2])))})
    writes = []
    for first, stop in itertools.pairwise(cuts):
        prefill.compute(stop)
        tables = {name: np.array(table) for name, table in prefill.tables(stop).items()}
        for link, rank in zip(links, prefill.ranks, strict=True):
            for layer in draw.choice([[None], layers_of(rank)]):
                writes.append((link, tables, stop, {"start": first, "layer": layer}))
    draw.shuffle(writes)
    early = draw.choice([0, len(writes), draw.randint(0, len(writes))])

    def send(some):
        return [link.write_cache("r", table, stop, **more) for link, table, stop, more in some]

    sent, arrivals = send(writes[:early]), expect()
    return arrivals, [future.result for future in sent + send(writes[early:])]


def hand_over(seed, transport, memory):
    draw = random.Random(seed)
    model = hybrids.random_model(draw)
    other = {
        name: layout if is_encoded(layout) else replace(layout, block_size=draw.randint(1, 5))
        for name, layout in reversed(model.items())
    }
    prefill, decode = (hybrids.random_worker(each, draw, memory) for each in (model, other))
    end = draw.randint(1, MAX_TOKENS)
    start = hybrids.random_start(model, draw, end)
    with contextlib.ExitStack() as stack:
        senders = endpoints(prefill, stack.enter_context, transport)
        receivers = endpoints(decode, stack.enter_context, transport)

        def expect():
            return [each.expect("r", decode.tables(end), end, start=start) for each in receivers]

        if draw.random() < 0.6:
            arrivals, waits = stream(draw, prefill, senders, receivers, expect, end)
        else:
            prefill.compute(end)
            offers = [each.offer("r", prefill.tables(end), end) for each in senders]
            tickets = [offer.ticket for offer in draw.sample(offers, len(offers))]
            arrivals = [r.fetch(tickets, decode.tables(end), end, start=start) for r in receivers]
            waits = [offer.wait for offer in offers]
        if draw.random() < 0.4:
            for incoming, rank in zip(arrivals, decode.ranks, strict=True):
                for layer in layers_of(rank):
                    incoming.wait_layer(layer, timeout=20)
            decode.check(start, end)
        received = sum(incoming.wait(timeout=20).nbytes for incoming in arrivals)
        decode.check(start, end)
        assert sum(wait(timeout=20).nbytes for wait in waits) == received


SEEDS = [range(8), pytest.param(range(8, 60), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
def test_any_model_passes_between_any_two_workers(transport, seeds):
    memory = "gpu" if ON_GPU in os.environ else "shm" if transport == "shm" else "host"
    for seed in seeds:
        hand_over(f"{transport} {seed}", transport, memory)


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
def test_any_model_passes_through_mirrors(seeds):
    for seed in seeds:
        hand_over(seed, "tcp", "mirror")


@pytest.fixture
def worker(closing):
    def start(model=HYBRID, tp=1, stages=None):
        started = Worker(model, random.Random(0), tp, stages)
        started.endpoints = endpoints(started, closing)
        started.addresses = [each.address for each in started.endpoints]
        return started

    return start


def test_a_layer_arrives_without_the_other_groups(worker):
    prefill, decode = worker(), worker()
    prefill.compute(10)
    incoming = decode.endpoints[0].expect("r", decode.tables(10), 10)
    link, table = prefill.endpoints[0].connect(decode.addresses), prefill.tables(10)["state"]
    for index in range(2):
        link.write_cache("r", {"state": table}, 10, layer=("state", index))
    for index in range(2):
        incoming.wait_layer(("state", index), timeout=10)
    assert not incoming.done()
    for name, group in decode.ranks[0].items():
        group.check(decode.tables(10)[name], 0, 10 * (name == "state"))


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_table_that_changes_between_two_layers_is_read_again(worker, kind):
    prefill, decode = worker({"g": FULL}), worker({"g": FULL})
    link, table = prefill.endpoints[0].connect(decode.addresses), kind([0, 1])
    link.write_cache("r", {"g": table}, 8, layer=("g", 0))
    table[1] = -1
    with pytest.raises(ValueError, match="Block id -1"):
        link.write_cache("r", {"g": table}, 8, layer=("g", 1))


@pytest.mark.parametrize("layout", [WINDOW, STATE], ids=["window", "state"])
def test_what_follows_another_length_is_not_taken(worker, layout):
    prefill, decode = worker({"g": layout}), worker({"g": layout})
    sender, receiver = prefill.endpoints[0], decode.endpoints[0]
    ticket = sender.offer("offered", prefill.tables(12), 12).ticket
    with pytest.raises(Missing):
        receiver.fetch([ticket], decode.tables(11), 11).wait(timeout=10)
    incoming = receiver.expect("r", decode.tables(11), 11)
    sender.connect(decode.addresses).write_cache("r", prefill.tables(12), 12).result(10)
    assert not incoming.done()


@pytest.mark.parametrize(
    "chosen",
    [
        [(0, 1)],
        [(0, 1), (2, 3)],
        [(0, 1), (1, 3), (1, 3)],
        [(0, 2), (1, 3)],
        [(0, 3), (2, 3)],
        [(0, 3), (0, 3)],
        [(0, 1), (1, 3), (2, 3)],
    ],
    ids=str,
)
def test_missing_or_repeated_stages_are_refused(worker, chosen):
    whole = worker({"g": FULL})
    staged = worker({"g": FULL}, stages=[{"g": range(*ends)} for ends in chosen])
    with pytest.raises(LayoutMismatch, match="one address for each rank"):
        whole.endpoints[0].connect(staged.addresses)
    tickets = [each.offer("r", staged.tables(4), 4).ticket for each in staged.endpoints]
    with pytest.raises(ValueError, match="one ticket from each prefill rank"):
        whole.endpoints[0].fetch(tickets, whole.tables(4), 4)


@pytest.mark.parametrize("is_expected", [False, True])
def test_an_abort_by_one_stage_fails_every_rank(worker, is_expected):
    prefill, decode = worker(stages=HALVES), worker(tp=2, stages=HALVES)

    def expect():
        return [each.expect("r", decode.tables(8), 8) for each in decode.endpoints]

    arrivals = is_expected and expect()
    prefill.endpoints[0].connect(decode.addresses).abort("r")
    for incoming in arrivals or expect():
        with pytest.raises(Aborted):
            incoming.wait(timeout=10)


def test_an_offer_waits_for_every_stage_of_decode(worker):
    prefill, decode = worker(), worker(stages=HALVES)
    offer = prefill.endpoints[0].offer("r", prefill.tables(8), 8)
    for endpoint in decode.endpoints:
        assert not offer.done()
        endpoint.fetch([offer.ticket], decode.tables(8), 8).wait(timeout=10)
    offer.wait(timeout=10)


def test_a_stage_that_lacks_a_tp_rank_is_refused(worker):
    staged = worker({"g": FULL}, 2, [{"g": range(1)}, {"g": range(1, 3)}])
    with pytest.raises(LayoutMismatch, match="one address for each rank"):
        worker({"g": FULL}).endpoints[0].connect(staged.addresses[:3])


_RESPLIT = {**STATE.tensors, "conv": StateTensor((3, 10), "int16", axis=1, segments=[(2, 5)])}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"full": FULL, "window": WINDOW}, "groups are"),
        (HYBRID | {"full": WINDOW}, "layers in group 'full'"),
        (HYBRID | {"window": replace(WINDOW, window=7)}, "window in group 'window'"),
        (HYBRID | {"window": replace(WINDOW, chunk=8)}, "chunk in group 'window'"),
        (HYBRID | {"window": STATE}, "kind of cache in group 'window'"),
        (HYBRID | {"state": replace(STATE, tensors=_RESPLIT)}, "state in group 'state'"),
    ],
)
def test_other_groups_are_refused(worker, other, message):
    with pytest.raises(LayoutMismatch, match=message):
        worker().endpoints[0].connect(worker(other).addresses)


def test_a_lone_cache_is_not_a_group(worker, closing):
    lone = closing(KVEndpoint(PagedCache.allocate(FULL, 2)))
    with pytest.raises(LayoutMismatch, match="groups are none"):
        lone.connect(worker({"g": FULL}).addresses)


TABLES = {"full": [0, 1, 2], "window": [-1, 1, 2], "state": [0]}


@pytest.mark.parametrize(
    ("tables", "error", "message"),
    [
        ([0, 1, 2], TypeError, "must be a dict"),
        ({"full": [0, 1, 2], "state": [0]}, ValueError, "no table for group 'window'"),
        (TABLES | {"other": []}, ValueError, "no group 'other'"),
        (TABLES | {"state": [0, 1]}, ValueError, "one slot"),
        (TABLES | {"state": 0}, TypeError, r"block_ids\['state'\] must be a flat sequence"),
        (TABLES | {"state": [30]}, ValueError, "outside group 'state'"),
        (TABLES | {"window": [1, 2]}, ValueError, "from token 0"),
        (TABLES | {"window": [0, -1, 2]}, ValueError, "outside group 'window'"),
        (TABLES | {"window": [0, 2, 2]}, ValueError, "repeated"),
    ],
)
def test_bad_tables_are_refused(worker, tables, error, message):
    with pytest.raises(error, match=message):
        worker().endpoints[0].expect("r", tables, 12)


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        (0, TypeError, r"\(group, index\)"),
        ((["full"], 0), TypeError, r"\(group, index\)"),
        (("other", 0), ValueError, "no group 'other'"),
        (("full", 0), ValueError, "from 1 to 2"),
        (("state", 0), ValueError, "no layer of group 'state'"),
    ],
)
def test_bad_layers_are_refused(worker, layer, error, message):
    [endpoint] = worker(stages=[{"full": range(1, 3), "state": range(0)}]).endpoints
    with pytest.raises(error, match=message):
        endpoint.expect("r", TABLES, 12).wait_layer(layer, timeout=10)


def test_an_encoded_window_leaves_the_tokens_before_start_alone(worker):
    decode = worker({"g": replace(WINDOW, encoding="packed")})
    with pytest.raises(ValueError, match="start must be a multiple of 4"):
        decode.endpoints[0].expect("r", decode.tables(12), 12, start=5)


def _paged(**changes):
    return PagedCache.allocate(replace(FULL, **changes), 1)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: replace(FULL, window=0), ValueError, "window must be at least 1"),
        (lambda: replace(FULL, stage=(0, 1)), TypeError, "range of layers"),
        (lambda: replace(FULL, stage=range(2, 4)), ValueError, "consecutive layers of the 3"),
        (lambda: StateTensor(4, "int8"), TypeError, "shape must be a sequence"),
        (lambda: StateTensor((), "int8"), ValueError, "1 to 6 axes"),
        (lambda: StateTensor((4,), "int8", axis=1), ValueError, "axis must be"),
        (lambda: StateTensor((4,), "int8", segments=4), TypeError, "heads, elements"),
        (lambda: StateTensor((4,), "int8", segments=(2, 2)), TypeError, "heads, elements"),
        (lambda: StateTensor((4,), "int8", segments=[(3, 1)]), ValueError, "have 3 elements"),
        (lambda: StateLayout(1, {}), TypeError, "StateTensors"),
        (lambda: replace(STATE, tp_size=3), ValueError, "heads of 'conv' cannot be split"),
        (lambda: StateCache(STATE, {"conv": []}), ValueError, "just the names"),
        (lambda: StateCache.allocate(FULL, 1), TypeError, "must be a StateLayout"),
        (lambda: PagedCache.allocate(STATE, 1), TypeError, "must be a KVLayout"),
        (lambda: KVEndpoint({}), ValueError, "1 to 256 groups"),
        (lambda: KVEndpoint({0: _paged()}), TypeError, "named by text"),
        (lambda: KVEndpoint({"g": KVLayout(1, 1, 1, 1, "int8")}), TypeError, "not KVLayout"),
        (lambda: KVEndpoint({"a": _paged(), "b": _paged(tp_size=2)}), ValueError, "one tp_rank"),
        (lambda: KVEndpoint(_paged(stage=range(0))), ValueError, "no layer in any group"),
    ],
)
def test_bad_layouts_and_caches_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
